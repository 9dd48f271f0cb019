"""Needlet scales: each channel's map in a window of ℓ, and sums of their products over tiles.

A scale's maps lie on a Gauss–Legendre grid that is just fine enough, where a transform is exact.
A tile is a coarse HEALPix pixel, in RING order, a few of the scale's wavelengths across.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import ducc0
import numba
import numpy as np

from hpcleak.arrays import Array, ComplexArray, FloatArray, IntArray
from hpcleak.sky.instrument import gaussian_beam, pixel_arcmin
from hpcleak.sky.pixels import ring_grid
from hpcleak.sky.transforms import analyse, lmax_of, nside_of, scaled, synthesise

_FIRST_PEAK = 64
_WIDEST_STEP = 400  # between peaks, so that the weights follow the beams as they die
_TILE_NSIDES = (8, 128)
_ELLS_PER_TILE_NSIDE = 6
_SMOOTHING_TILES = 1.2


@dataclass(frozen=True)
class Scale:
    """`window` runs from ℓ = 0 to the scale's last multipole. Those of all scales sum to 1."""

    window: FloatArray

    @property
    def lmax(self) -> int:
        return self.window.size - 1

    @property
    def tile_nside(self) -> int:
        nside = 2 ** round(math.log2(self.lmax / _ELLS_PER_TILE_NSIDE))
        return int(np.clip(nside, *_TILE_NSIDES))

    def variance(self, cl: FloatArray, window: FloatArray) -> FloatArray:
        """Of maps with the spectra `cl`, once they are filtered by `window`."""
        return cl[..., : self.lmax + 1] @ (self._counts * window**2) / (4 * np.pi)

    def modes(self, cl: FloatArray, window: FloatArray) -> float:
        """How many equal modes would measure a variance as well as that filtered map's."""
        power = cl[: self.lmax + 1] * window**2
        return float((self._counts @ power) ** 2 / (self._counts @ power**2))

    @property
    def _counts(self) -> FloatArray:
        return 2.0 * np.arange(self.lmax + 1) + 1


def needlet_scales(lmax: int, first_peak: int = _FIRST_PEAK) -> list[Scale]:
    """cos² windows an octave apart, or `_WIDEST_STEP`. The outer two are flat to the ends."""
    peaks = [min(first_peak, lmax // 2)]
    while (following := peaks[-1] + min(peaks[-1], _WIDEST_STEP)) < 0.9 * lmax:
        peaks.append(following)
    place = np.interp(np.arange(lmax + 1), peaks, np.arange(len(peaks)))
    offsets = np.abs(place - np.arange(len(peaks))[:, None])
    windows = np.where(offsets < 1, np.cos(np.pi / 2 * offsets) ** 2, 0)
    return [Scale(np.trim_zeros(window, "b")) for window in windows]


def resized(alm: ComplexArray, lmax: int) -> ComplexArray:
    """The a_ℓm cut at `lmax`, or padded with zeros to it."""
    own = lmax_of(alm)
    if own == lmax:
        return alm
    result = np.zeros((*alm.shape[:-1], (lmax + 1) * (lmax + 2) // 2), alm.dtype)
    for m in range(min(own, lmax) + 1):
        source, target = (m * (2 * top + 3 - m) // 2 for top in (own, lmax))
        count = min(own, lmax) + 1 - m
        result[..., target : target + count] = alm[..., source : source + count]
    return result


def smooth_weights(weights: FloatArray, nside: int) -> FloatArray:
    """From (tiles, channels) to (pixels, channels). Any sum that all tiles share is kept.

    A step in the weights would scatter a scale's largest modes into its smallest.
    """
    own, mean = nside_of(weights.T), weights.mean(axis=0)
    fwhm_arcmin = _SMOOTHING_TILES * pixel_arcmin(own)
    beam = gaussian_beam(fwhm_arcmin, 4 * own, polarized=False)
    alm = (analyse(one[None], 4 * own, iterations=0) for one in (weights - mean).T.copy())
    return np.column_stack([synthesise(scaled(one, beam), nside)[0] for one in alm]) + mean


@dataclass(frozen=True)
class Grid:
    """The points on which a scale's maps lie, and the tile of each."""

    scale: Scale

    @property
    def shape(self) -> tuple[int, int]:
        """At least three rings cross each tile."""
        rings = max(self.scale.lmax + 1, 8 * self.scale.tile_nside)
        return rings, ducc0.fft.good_size(2 * rings, True)

    def maps(self, alm: ComplexArray, window: FloatArray) -> FloatArray:
        """Shape (channels, rings, points), in the precision of `alm`."""
        lmax = self.scale.lmax
        maps = np.empty((len(alm), *self.shape), alm.real.dtype)
        for one, out in zip(alm, maps, strict=True):
            filtered = scaled(resized(one[None], lmax), window)
            ducc0.sht.synthesis_2d(alm=filtered, map=out[None], spin=0, lmax=lmax, geometry="GL")
        return maps

    def products(self, maps: FloatArray) -> FloatArray:
        """Shape (tiles, channels, channels): the mean of each product of two maps."""
        sums = np.zeros((12 * self.scale.tile_nside**2, len(maps), len(maps)))
        areas = np.zeros(len(sums))
        tile_of = _tile_of(*self.shape, self.scale.tile_nside)
        _add_products(maps, tile_of, ducc0.misc.GL_weights(*self.shape), sums, areas)
        return (sums + np.tril(sums, -1).mT) / areas[:, None, None]

    def combined(self, maps: FloatArray, weights: FloatArray) -> ComplexArray:
        """The a_ℓm of the maps' sum, with `weights` of shape (pixels, channels) at any Nside."""
        total = np.empty((1, *self.shape), maps.dtype)
        _weighted_sum(maps, _tile_of(*self.shape, nside_of(weights.T)), weights, total[0])
        return ducc0.sht.analysis_2d(map=total, spin=0, lmax=self.scale.lmax, geometry="GL")


@lru_cache(4)
def _tile_of(rings: int, points: int, nside: int) -> IntArray:
    tiles, tile_of = ring_grid(nside), np.empty((rings, points), np.int32)
    angles = np.column_stack([np.zeros(points), 2 * np.pi * np.arange(points) / points])
    for ring, theta in enumerate(ducc0.misc.GL_thetas(rings)):
        angles[:, 0] = theta
        tile_of[ring] = tiles.ang2pix(angles)
    return tile_of


@numba.njit(cache=True, fastmath=True)
def _add_products(
    maps: Array, tile_of: IntArray, ring_area: FloatArray, sums: FloatArray, areas: FloatArray
) -> None:
    values = np.empty(len(maps))
    for ring, area in enumerate(ring_area):
        for point, tile in enumerate(tile_of[ring]):
            areas[tile] += area
            for i in range(len(maps)):
                values[i] = maps[i, ring, point]
                for j in range(i + 1):
                    sums[tile, i, j] += area * values[i] * values[j]


@numba.njit(cache=True, fastmath=True)
def _weighted_sum(maps: Array, tile_of: IntArray, weights: FloatArray, total: Array) -> None:
    for ring in range(len(total)):
        for point, tile in enumerate(tile_of[ring]):
            value = 0.0
            for i in range(len(maps)):
                value += weights[tile, i] * maps[i, ring, point]
            total[ring, point] = value
