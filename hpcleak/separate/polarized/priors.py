"""What is known before the maps are seen: mostly, that foregrounds' spectra are smooth in ℓ.

Each of a block's parameters is a Gaussian process in ln ℓ, which E and B partly share. The levels
span the Galaxy's models from one spectrum everywhere to PySM's roughest, so the maps set them.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from hpcleak.arrays import FloatArray
from hpcleak.separate.polarized.model import CMB, LOCALS, WARMTH, Parameters
from hpcleak.separate.polarized.moments import (
    DUST_BEND,
    DUST_TILT,
    INDEX_MEAN,
    INDEX_SIGMA,
    SYNCHROTRON_TILT,
)

REIONISATION_LMAX = 25
_GAIN_SIGMA, _COMMON_GAIN_SIGMA = 0.03, 0.02
_NOISE_SHAPE_SIGMA = 0.1
_PIVOT_ELL = 50.0
# The errors of ΛCDM's EE: of its level, of a band, and of a band of the reionisation bump.
_EE_SIGMA, _EE_BAND_SIGMA, _REIONISATION_SIGMA = 0.007, 0.02, 0.5
_FREE = 1e4
_USUAL_RMS = {DUST_TILT: 0.06, DUST_BEND: 0.35, SYNCHROTRON_TILT: 0.12}
_WARMEST_TILT = 0.05  # what a scatter of 14% in the dust's temperature makes


@dataclass(frozen=True, kw_only=True)
class _Process:
    """Each pair is a mean and its error: at the pivot, by ln ℓ, and of B less E."""

    level: tuple[float, float]
    slope: tuple[float, float]
    b_less_e: tuple[float, float]
    bends: float

    def mean(self, x: FloatArray, is_b: FloatArray) -> FloatArray:
        return self.level[0] + self.slope[0] * x + self.b_less_e[0] * (is_b - 0.5)

    def covariance(self, x: FloatArray, is_b: FloatArray) -> FloatArray:
        bends = self.bends**2 * np.exp(-np.abs(np.subtract.outer(x, x)))
        own = self.b_less_e[1] ** 2 + bends + self.bends**2 * np.eye(x.size)
        shared = self.level[1] ** 2 + self.slope[1] ** 2 * np.outer(x, x) + 1.5 * bends
        return shared + np.equal.outer(is_b, is_b) * own / 2


def _power(dl: float, slope: float, b_less_e: float) -> _Process:
    return _Process(level=(np.log(dl), 4), slope=(slope, 0.5), b_less_e=(b_less_e, 1), bends=0.5)


def _scatter(rms: float, b_less_e: float) -> _Process:
    """A moment has about as much B as E, where its foreground has less."""
    return _Process(
        level=(2 * np.log(rms), 3), slope=(0.2, 0.4), b_less_e=(b_less_e, 0.4), bends=0.25
    )


def _share(rms: float, error: float = 0.7) -> _Process:
    return _Process(level=(2 * np.log(rms), error), slope=(0, 0.2), b_less_e=(0, 0.2), bends=0.1)


def _noise(sigma: float) -> _Process:
    """The filter weighs the sky otherwise for B than for E, so an unstated depth parts the two."""
    return _Process(level=(0, 0), slope=(0, sigma / 4), b_less_e=(0, sigma), bends=sigma / 8)


_MOMENT_PROCESSES = [
    _power(0.2, -0.4, -0.6),  # D_ℓ of dust, in µK_RJ² at 353 GHz
    _power(3.0, -0.8, -1.2),  # and of synchrotron, at 23 GHz
    _scatter(0.04, 0.6),  # of the dust's tilt
    _share(0.25, 1.5),  # of its bend
    _scatter(0.08, 1.3),  # of the synchrotron's tilt
    _share(1.4),  # and of the tilts' squares
    _share(0.7),
    _Process(level=(0, 0.3), slope=(0, 0.15), b_less_e=(0, 0.1), bends=0.1),  # of the missed tilt
]
_SHAPE_PROCESSES = [
    _Process(level=(0.2, 0.4), slope=(0, 0.15), b_less_e=(0, 0.1), bends=0.15),  # correlation
    _Process(level=(0.25, 0.25), slope=(0, 0.05), b_less_e=(0, 0.03), bends=0.05),  # warmth
]


@dataclass(frozen=True)
class ModelPrior:
    mean: FloatArray
    precision: FloatArray

    def cooled(self, at: Parameters) -> "ModelPrior":
        """Where the dust's tilt at `at` is more than its temperature can make, its index makes it.

        The warmth and the bend are shares of that tilt, so they are then smaller.
        """
        share = min(1.0, _WARMEST_TILT / np.exp(at.local[:, DUST_TILT].mean() / 2))
        mean, scale = (Parameters(v, at.channels) for v in (self.mean.copy(), 0 * self.mean + 1))
        mean.local[:, DUST_BEND] += 2 * np.log(share)
        mean.local[:, WARMTH] *= share
        scale.local[:, WARMTH] = share
        return ModelPrior(mean.vector, self.precision / np.outer(scale.vector, scale.vector))

    def widened(self, at: Parameters) -> "ModelPrior":
        """For one last step from `at`, in which the moments' powers may pass below 0.

        A power that is barely seen is otherwise too large on average, and r then too small.
        """
        precision = self.precision
        for moment, rms in _USUAL_RMS.items():
            level = Parameters(np.zeros_like(self.mean), at.channels)
            level.local[:, moment] = 1
            pull = precision @ level.vector
            sigma = rms**2 / np.exp(at.local[:, moment].mean())
            precision = precision - np.outer(pull, pull) / (sigma**-2 + pull @ level.vector)
        return ModelPrior(self.mean, precision)


def prior_for(ell: FloatArray, ln_noise_covariance: FloatArray) -> ModelPrior:
    """For E's bands and then B's, centred on `ell`.

    The CMB's EE is ΛCDM's, which calibrates the maps. Its BB is free.
    """
    x, is_b = np.tile(np.log(ell / _PIVOT_ELL), 2), np.repeat([0.0, 1.0], ell.size)
    mean, channels = np.ones((x.size, LOCALS)), len(ln_noise_covariance)
    precision = np.zeros((*mean.shape, *mean.shape))
    processes = [*_MOMENT_PROCESSES, _noise(_NOISE_SHAPE_SIGMA), *_SHAPE_PROCESSES]
    for k, process in enumerate(processes):
        mean[:, k] = process.mean(x, is_b)
        precision[:, k, :, k] = np.linalg.inv(process.covariance(x, is_b))
    own = np.where(ell < REIONISATION_LMAX, _REIONISATION_SIGMA, _EE_BAND_SIGMA)
    ee = np.linalg.inv(_EE_SIGMA**2 + np.diag(own**2))
    precision[:, CMB, :, CMB] = block_diag(ee, np.eye(ell.size) / _FREE**2)
    return ModelPrior(
        np.r_[INDEX_MEAN, np.zeros(2 * channels), mean.ravel()],
        block_diag(
            np.diag(INDEX_SIGMA**-2),
            np.linalg.inv(_GAIN_SIGMA**2 * np.eye(channels) + _COMMON_GAIN_SIGMA**2),
            np.linalg.inv(ln_noise_covariance),
            precision.reshape(mean.size, -1),
        ),
    )
