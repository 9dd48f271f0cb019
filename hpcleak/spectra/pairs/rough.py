"""A first look at a part's maps: where its noise lies, how deep each split is, and its spectra."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from hpcleak.arrays import BoolArray, ComplexArray, FloatArray
from hpcleak.sky.instrument import pixel_arcmin
from hpcleak.sky.masks import gaussian_sum
from hpcleak.sky.pixels import regrade
from hpcleak.sky.transforms import (
    adjoint,
    cross_cl,
    nside_of,
    pixel_area_sr,
    scaled,
    synthesise,
)
from hpcleak.spectra.pairs.fine import edge_taper
from hpcleak.spectra.pairs.smoothing import smooth_cl

_SAMPLES_PER_VARIANCE = 250
_DEPTH_RANGE = 100  # between the variances of two splits
_DOUBT = 20
_TAPER_PIXELS = 6
_EDGE_LAYERS = 6
_PROFILE_ROUNDS = 3


def _smoothed(values: FloatArray, fwhm_pixels: float) -> FloatArray:
    return gaussian_sum(values, fwhm_pixels * pixel_arcmin(nside_of(values)))


def tapered(weights: FloatArray, fwhm_pixels: float = _TAPER_PIXELS) -> FloatArray:
    """Weights that fall smoothly to zero at the edge of the kept sky."""
    return weights * (2 * _smoothed(1.0 * (weights > 0), fwhm_pixels) - 1).clip(1e-3, 1) ** 2


def sky_share(weights: FloatArray) -> float:
    """The share of the full sky's modes that a spectrum with these weights is worth."""
    return float(np.mean(weights**2) ** 2 / np.mean(weights**4))


def pseudo_alm(sky: FloatArray, weights: FloatArray, lmax: int) -> ComplexArray:
    """Scaled so that a white sky keeps its spectrum."""
    scale = pixel_area_sr(nside_of(sky)) / math.sqrt(np.mean(weights**2))
    return adjoint((sky * weights * scale).astype(np.float32), lmax)


def pseudo_cl(sky: FloatArray, weights: FloatArray, lmax: int) -> FloatArray:
    alm = pseudo_alm(sky, weights, lmax)
    return cross_cl(alm, alm)


def small_scales(maps: FloatArray, taper: FloatArray, band_lmax: int) -> FloatArray:
    """Tapered maps less the scales of the bands, so that weights drawn from them bias no band.

    Maps that were smoothed keep the last tenth of their power, wherever that lies.
    """
    nside = nside_of(taper)
    lmax, maps = 3 * nside - 1, (maps * taper).astype(np.float32)
    alm = [adjoint(sky, lmax) * pixel_area_sr(nside) for sky in maps]
    ell, last = np.arange(lmax + 1), min(band_lmax, 5 * nside // 2)
    power = np.cumsum(cross_cl(alm[0], alm[0]).sum(0) * ell * (ell > last // 2))
    cut = min(last, np.searchsorted(power, 0.9 * power[-1]))
    low_pass = np.cos(np.pi / 2 * (5 * (ell / cut - 1)).clip(0, 1)) ** 2
    return maps - np.array([synthesise(scaled(each, low_pass), nside) for each in alm])


def split_spectra(
    alm: Sequence[ComplexArray], share: float
) -> tuple[FloatArray, FloatArray, FloatArray | None]:
    """The splits' weights, the spectrum of their weighted mean, and that of its noise."""
    weights = _split_weights(alm, share) if len(alm) > 1 else np.ones(1)
    mean = sum(np.float32(weight) * each for weight, each in zip(weights, alm, strict=True))
    if len(alm) == 1:
        return weights, _power(alm[0]), None
    scatter = [_power(each - mean) for each in alm]
    return weights, _power(mean), np.tensordot(weights, scatter, 1) / (len(alm) - 1)


def _power(alm: Any) -> FloatArray:
    return cross_cl(alm, alm)


def _split_weights(alm: Sequence[ComplexArray], share: float) -> FloatArray:
    """Inverse variances that sum to 1, from the modes where the sky is faintest."""
    count, total = len(alm), sum(alm[1:], alm[0])
    total_cl = smooth_cl(_power(total), share)
    modes = 2 * np.arange(total_cl.shape[1]) * (np.arange(total_cl.shape[1]) > 1)
    apart = np.zeros((count, count))
    for one, other in combinations(range(count), 2):
        apart[one, other] = apart[other, one] = np.sum(
            _power(alm[one] - alm[other]) / total_cl * modes
        )
    if count == 2:  # the sky does not cancel, and a bright one leaves the two equal
        excess = np.sum(cross_cl(alm[0] - alm[1], total) / total_cl * modes)
        excess /= 1 + _DOUBT / (share * apart[0, 1])
        variances = (apart[0, 1] + np.array([excess, -excess])) / 2
    else:
        variances = (apart.sum(1) - apart.sum() / (2 * count - 2)) / (count - 2)
    weights = 1 / variances.clip(variances.max() / _DEPTH_RANGE)
    return weights / weights.sum()


def noise_pattern(small: FloatArray, taper: FloatArray) -> FloatArray:
    """The relative variance in each pixel, from the splits' scatter or from the one map."""
    squares = ((small - small.mean(0) if len(small) > 1 else small) ** 2).sum((0, 1))
    samples = small.shape[1] * max(1, len(small) - 1)
    fwhm_pixels = math.sqrt(_SAMPLES_PER_VARIANCE / 2.3 / samples)
    # Surveys thin out at their edges faster than a smooth map can follow.
    reach = _EDGE_LAYERS * math.sqrt(pixel_area_sr(nside_of(taper)))
    layer = np.rint(_EDGE_LAYERS * 2 / np.pi * np.arcsin(edge_taper(taper > 0, reach) ** 0.5))
    layer, profile = layer.astype(int), np.ones(_EDGE_LAYERS + 1)
    coverage = _smoothed(taper**2, fwhm_pixels).clip(1e-9)
    for _ in range(_PROFILE_ROUNDS):
        smooth = (_smoothed(squares / profile[layer], fwhm_pixels) / coverage).clip(1e-30)
        found, expected = (
            np.bincount(layer, each, profile.size) for each in (squares / smooth, taper**2)
        )
        profile = (found + 10) / (expected + 10)
    variance = smooth * profile[layer]
    typical = np.median(variance[taper > 0])
    return normalised(variance.clip(typical / 1e3, typical * 1e4), taper > 0)


def normalised(variance: FloatArray, kept: BoolArray) -> FloatArray:
    """A relative variance whose inverse averages 1 over the kept sky."""
    variance = regrade(variance, nside_of(kept))
    return np.where(kept, variance * np.mean(1 / variance[kept]), np.inf)
