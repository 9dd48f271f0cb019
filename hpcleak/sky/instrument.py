"""Beams and noise."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray
from hpcleak.sky.normals import normals
from hpcleak.sky.pixels import regrade
from hpcleak.sky.transforms import draw_alm, nside_of, pixel_area_sr, synthesise

RADIANS_PER_ARCMIN = math.pi / 10800


def pixel_arcmin(nside: int) -> float:
    return pixel_area_sr(nside) ** 0.5 / RADIANS_PER_ARCMIN


def gaussian_beam(fwhm_arcmin: float, lmax: int, *, polarized: bool) -> FloatArray:
    """b_ℓ from ℓ = 0 (Challinor et al. 2000). Polarization's is given as 1 below ℓ = 2."""
    sigma = fwhm_arcmin * RADIANS_PER_ARCMIN / math.sqrt(8 * math.log(2))
    ell = np.arange(lmax + 1)
    return np.exp(-(ell * (ell + 1) - 4 * polarized).clip(0) * sigma**2 / 2)


def white_noise_cl(depth_uk_arcmin: float) -> float:
    return (depth_uk_arcmin * RADIANS_PER_ARCMIN) ** 2


def depth_pattern(weights: FloatArray, nside: int) -> tuple[float, FloatArray]:
    """From hits or inverse variances: their mean per steradian, and `Noise.relative_variance`."""
    per_sr = regrade(weights, nside) / pixel_area_sr(nside_of(weights))
    mean = per_sr[per_sr > 0].mean()
    with np.errstate(divide="ignore"):
        return float(mean), mean / per_sr


@dataclass(frozen=True)
class Noise:
    """White noise plus a correlated excess, in µK² sr, both scaled by a map of relative variance.

    `relative_variance` is infinite where nothing was observed, and its inverse averages 1 over the
    other pixels. None means uniform noise.
    """

    white_cl: float
    excess_cl: FloatArray
    relative_variance: FloatArray | None = None
    aliased_variance: float = 0.0  # in a pixel, from above the last ℓ of a spectrum with no white
    anisotropy: FloatArray | None = None  # (QQ − UU, 2 QU) over QQ + UU, in each pixel

    @classmethod
    def of_spectrum(cls, cl: FloatArray, relative_variance: FloatArray | None) -> Self:
        """The spectrum's least value counts as white."""
        white_cl = float(cl[2:].min())
        return cls(white_cl, (cl - white_cl).clip(0), relative_variance)

    @classmethod
    def with_knee(
        cls,
        white_cl: float,
        knee: tuple[float, float] | None,
        lmax: int,
        relative_variance: FloatArray | None,
    ) -> Self:
        """`knee` is the ℓ at which 1/f noise equals the white, and its slope."""
        excess_cl = np.zeros(lmax + 1)
        if knee is not None:
            excess_cl[2:] = white_cl * (np.arange(2, lmax + 1) / knee[0]) ** knee[1]
        return cls(white_cl, excess_cl, relative_variance)

    @property
    def cl(self) -> FloatArray:
        """N_ℓ from ℓ = 0, where the relative variance is 1."""
        return self.white_cl + self.excess_cl

    def pattern(self, nside: int) -> FloatArray:
        """The relative variance in each pixel."""
        return np.ones(12 * nside**2) if self.relative_variance is None else self.relative_variance

    def observed(self, nside: int) -> BoolArray:
        return np.isfinite(self.pattern(nside))

    def sigma_uk(self, nside: int) -> float:
        """Of the white part in a pixel, where the relative variance is 1."""
        return math.sqrt(self.white_cl / pixel_area_sr(nside))

    def draw(self, rng: np.random.Generator, nside: int, components: int) -> FloatArray:
        """Noise maps of shape (components, pixels) in single precision; 0 where unobserved."""
        excess_cl = np.broadcast_to(self.excess_cl, (components, self.excess_cl.shape[-1]))
        if self.white_cl:
            maps = normals(rng, self.sigma_uk(nside), components * 12 * nside**2)
            maps = maps.reshape(components, -1)
            if excess_cl.any():
                maps += synthesise(draw_alm(excess_cl, rng), nside)
        else:
            maps = synthesise(draw_alm(excess_cl, rng), nside)
        return self.patterned(maps)

    def patterned(self, maps: FloatArray) -> FloatArray:
        """Maps of uniform noise, given each pixel's own covariance. They are used up."""
        if self.anisotropy is not None:
            maps = _stretched(maps, *self.anisotropy)
        if self.relative_variance is not None:
            maps *= np.sqrt(np.where(self.observed(nside_of(maps)), self.relative_variance, 0))
        return maps


def _stretched(q_u: FloatArray, plus: FloatArray, cross: FloatArray) -> FloatArray:
    """Times the square root of [[1 + plus, cross], [cross, 1 − plus]]."""
    (q, u), diagonal = q_u, 1 + np.sqrt((1 - plus**2 - cross**2).clip(0))
    mixed = [(diagonal + plus) * q + cross * u, cross * q + (diagonal - plus) * u]
    return (mixed / np.sqrt(2 * diagonal)).astype(np.float32)
