"""Band sums of every pair of maps, from which those of any weighted map follow."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hpcleak.arrays import ComplexArray, FloatArray
from hpcleak.sky.bins import Bins
from hpcleak.sky.transforms import real_modes
from hpcleak.spectra.analysis import Analysis
from hpcleak.spectra.bands import band_weights

FIELD_PAIRS = ((0, 1, 0), (0, 1, 1))
"""The first and the second field of EE, BB and EB."""


@dataclass(frozen=True)
class CrossSpectra:
    """`sums[f, g, band, i, j]` is field f of map i, crossed with field g of map j."""

    sums: FloatArray

    @classmethod
    def of(cls, alm: ComplexArray, bands: Bins, per_ell: FloatArray) -> Self:
        """Of a_ℓm of shape (maps, fields, a_ℓm). `per_ell` weighs each field's C_ℓ, from ℓ = 0."""
        counts = 2 * np.arange(bands.lmax + 1) + 1
        scale = np.repeat(np.sqrt(per_ell[:, : counts.size] / counts), counts, axis=1)
        modes = (real_modes(alm)[..., : counts.sum()] * scale).swapaxes(0, 1)
        parts = np.split(modes, bands.edges[:-1] ** 2, axis=-1)[1:]
        return cls(np.stack([part[:, None] @ part.mT for part in parts], axis=2))

    @classmethod
    def filtered(cls, analysis: Analysis, bands: Bins, alm: ComplexArray) -> Self:
        """Of filtered E and B. One linear filter serves all maps, so weights commute with it."""
        per_ell = (band_weights(analysis, bands).sum(1) * analysis.summary_scale)[:2]
        return cls.of(alm, bands, np.pad(per_ell, ((0, 0), (2, 0))))

    def power(self, field: int) -> FloatArray:
        """One field's sums, of shape (bands, maps, maps)."""
        return self.sums[field, field]

    @property
    def blocks(self) -> FloatArray:
        """Those of E's bands, and then those of B's."""
        return np.concatenate([self.power(0), self.power(1)])

    def weighted(self, weights: FloatArray) -> FloatArray:
        """From weights of shape (…, E B, bands, maps) to that map's (…, EE BB EB, bands)."""
        first, second = (weights[..., fields, :, :] for fields in FIELD_PAIRS)
        return np.sum((first[..., None, :] @ self.sums[FIELD_PAIRS])[..., 0, :] * second, axis=-1)

    def over_pairs(self, shares: FloatArray) -> FloatArray:
        """(EE BB EB, bands), summed over the pairs of maps with these shares."""
        return np.tensordot(self.sums[FIELD_PAIRS], shares, 2)


def unequal_pairs(weights: FloatArray) -> FloatArray:
    """Shares of the pairs of splits with these weights. No split meets its own noise."""
    products = np.outer(weights, weights) - np.diag(weights**2)
    return products / products.sum()
