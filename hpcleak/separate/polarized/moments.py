"""The spectra of dust and synchrotron, and the ways in which they change over the sky.

A foreground whose indices vary is its mean spectrum plus the derivatives of that by the indices,
each with a map of its own (Chluba et al. 2017). Those are its moments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from hpcleak.arrays import FloatArray
from hpcleak.sky.bandpass import KELVIN_PER_GHZ, Bandpass, cmb_per_rj

# The indices are those of dust, ln T of dust, that of synchrotron, and the running of the two.
# Planck's means, and errors that hold every patch of sky that has been measured.
INDEX_MEAN = np.array([1.54, np.log(19.6), -3.05, 0.0, 0.0])
INDEX_SIGMA = np.array([0.15, 0.15, 0.25, 0.02, 0.05])

DUST, SYNCHROTRON, DUST_TILT, DUST_BEND, SYNCHROTRON_TILT = range(5)
DUST_SQUARE, SYNCHROTRON_SQUARE, MISSED_TILT = range(5, 8)
IS_DUST = np.array([1, 0, 1, 1, 0, 1, 0, 1], bool)
"""The rows of `Passbands.spectra`. The squares are the tilts' own.

`MISSED_TILT` is the dust's tilt again: the part that a template of it is expected to miss.

A change of the dust's temperature is mostly a tilt. The bend is the rest of it, for a unit tilt.
"""

_DUST_PIVOT_GHZ, _CMB_GHZ, _SYNCHROTRON_PIVOT_GHZ = 353.0, 100.0, 23.0


@dataclass(frozen=True)
class Passbands:
    """Channel c sees `shares[c]` of the thermodynamic temperature at each of `frequency_ghz`."""

    frequency_ghz: FloatArray
    shares: FloatArray

    @classmethod
    def of(cls, bandpasses: Sequence[Bandpass]) -> Self:
        frequencies, shares = zip(*(each.nodes for each in bandpasses), strict=True)
        return cls(np.concatenate(frequencies), block_diag(*shares))

    def spectra(self, indices: FloatArray) -> FloatArray:
        """Shape (moments, channels), in µK_CMB for 1 µK_RJ at the pivot."""
        beta, ln_kelvin, index, dust_running, synchrotron_running = indices
        ghz = self.frequency_ghz
        ln_dust, ln_synchrotron = np.log(ghz / [[_DUST_PIVOT_GHZ], [_SYNCHROTRON_PIVOT_GHZ]])
        x, pivot, low = (
            KELVIN_PER_GHZ * each / np.exp(ln_kelvin) for each in (ghz, _DUST_PIVOT_GHZ, _CMB_GHZ)
        )
        dust = np.exp((beta + 1 + dust_running * ln_dust) * ln_dust) * np.expm1(pivot) / np.expm1(x)
        warmer, at_low = (pivot / np.expm1(-pivot) - each / np.expm1(-each) for each in (x, low))
        synchrotron = np.exp((index + synchrotron_running * ln_synchrotron) * ln_synchrotron)
        rows = [
            dust,
            synchrotron,
            dust * ln_dust,
            dust * (warmer / at_low * np.log(low / pivot) - ln_dust),
            synchrotron * ln_synchrotron,
            dust * ln_dust**2 / 2,
            synchrotron * ln_synchrotron**2 / 2,
            dust * ln_dust,
        ]
        return (rows * cmb_per_rj(ghz)) @ self.shares.T
