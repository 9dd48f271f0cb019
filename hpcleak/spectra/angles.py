"""Polarization angles, from the E that they turn into B.

A map whose polarization is turned by α is cos 2α times the true one, plus sin 2α times the true
one turned by 45°. So if each map is filtered twice, as it is and turned by 45°, the band sums at
any angles follow exactly, whatever the mask. The angles are those that leave the least B.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hpcleak.arrays import Array, FloatArray
from hpcleak.spectra.cross import CrossSpectra

_PRIOR_SIGMA = np.radians(5.0)  # bounds only the angles that the maps say nothing of
_ROUNDS = 6


def turned(maps: FloatArray) -> FloatArray:
    """Q and U, along the last axis but one, with the polarization turned by 45°."""
    return np.stack([-maps[..., 1, :], maps[..., 0, :]], -2)


@dataclass(frozen=True)
class Angles:
    """Each map is the sky's Q + iU times exp(2iα), in the COSMO convention. α is in radians.

    `absorbed` is the B, of shape (bands, maps, maps), that fitting them takes away by chance.
    """

    radians: FloatArray
    covariance: FloatArray
    absorbed: FloatArray | float

    @classmethod
    def none(cls, maps: int) -> Self:
        return cls(np.zeros(maps), np.eye(maps) * _PRIOR_SIGMA**2, 0.0)

    @property
    def degrees(self) -> FloatArray:
        return np.degrees(self.radians)

    @property
    def error_deg(self) -> FloatArray:
        return np.degrees(np.sqrt(np.diag(self.covariance)))

    def chi_squared(self, others: FloatArray | float = 0.0) -> float:
        """Of their distance from other angles."""
        apart = self.radians - others
        return float(apart @ np.linalg.solve(self.covariance, apart))

    def taken_out(self, both: CrossSpectra) -> CrossSpectra:
        """From the sums of the maps and then of the `turned` maps, those of the true maps."""
        count = self.radians.size
        sums = _turned_back(both, self.radians)[..., :count, :count]
        sums[1, 1] += self.absorbed
        return CrossSpectra(sums)

    def taken_out_of_maps(self, maps: FloatArray) -> FloatArray:
        """Of shape (maps, Q U, pixels)."""
        return self.turned_back(maps, turned(maps))

    def turned_back(self, skies: Array, turned_skies: Array) -> Array:
        """The true skies, as maps or as filtered a_ℓm."""
        twice = 2 * self.radians[:, None, None]
        return np.cos(twice) * skies - np.sin(twice) * turned_skies


def _turned_back(both: CrossSpectra, radians: FloatArray) -> FloatArray:
    cos, sin = np.diag(np.cos(2 * radians)), np.diag(np.sin(2 * radians))
    rotation = np.block([[cos, -sin], [sin, cos]])
    return rotation @ both.sums @ rotation.T


def fit_angles(
    both: CrossSpectra, modes: FloatArray, b_precision: FloatArray, e_wiener: FloatArray
) -> Angles:
    """`both` holds the maps and then the `turned` maps. Bands with no `modes` are left out.

    The matrices have the shape (bands, maps, maps). `b_precision` is the inverse of the mean of
    the BB sums, and `e_wiener` takes the maps' E to its part that is not noise.
    """
    count = b_precision.shape[1]
    radians, weights = np.zeros(count), modes[:, None, None] * b_precision
    for _ in range(_ROUNDS):
        with_e = _turned_back(both, radians)[1, 1, :, :, count:] @ e_wiener.mT
        templates = 4 * e_wiener @ with_e[:, count:]
        score = 2 * np.einsum("bij,bji->i", weights, with_e[:, :count]) - radians / _PRIOR_SIGMA**2
        covariance = np.linalg.inv((weights * templates).sum(0) + np.eye(count) / _PRIOR_SIGMA**2)
        radians = radians + covariance @ score
    return Angles(radians, covariance, (modes > 0)[:, None, None] * covariance * templates)
