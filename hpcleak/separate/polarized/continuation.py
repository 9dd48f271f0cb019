"""Carry a masked sky a short way past its edge, by one linear map that needs no transform."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit

from hpcleak.arrays import BoolArray, FloatArray, IntArray
from hpcleak.sky.instrument import pixel_arcmin
from hpcleak.sky.pixels import ring_grid
from hpcleak.sky.transforms import nside_of


def layers_from(known: BoolArray, count: int) -> IntArray:
    """How many steps each pixel lies from the known ones, up to `count` + 1."""
    grid, layer = ring_grid(nside_of(known)), np.where(known, 0, count + 1).astype(np.int32)
    front = np.flatnonzero(known)
    for step in range(1, count + 1):
        reached = np.zeros(known.size + 1, bool)  # a missing neighbour is −1
        for start in range(0, front.size, 2**20):
            reached[grid.neighbors(front[start : start + 2**20])] = True
        front = np.flatnonzero(reached[:-1] & (layer > step))
        layer[front] = step
    return layer


@dataclass(frozen=True)
class Continuation:
    """Layer by layer, each masked pixel takes the mean of its neighbours further in."""

    known: BoolArray
    pixels: IntArray
    neighbours: IntArray  # −1 where a neighbour is not further in
    fade: FloatArray

    @classmethod
    def of(cls, known: BoolArray, reach_arcmin: float) -> Self:
        """The sky goes on for `reach_arcmin`, and fades to 0 over twice as far again."""
        nside = nside_of(known)
        count = 3 * int(np.ceil(reach_arcmin / pixel_arcmin(nside)))
        layer = layers_from(known, count)
        pixels = np.flatnonzero((layer > 0) & (layer <= count))
        pixels = pixels[np.argsort(layer[pixels], kind="stable")]
        around = ring_grid(nside).neighbors(pixels)
        around = np.where(layer[around] < layer[pixels, None], around, -1).astype(np.int32)
        faded = (1.5 * layer[pixels] / (count + 1) - 0.5).clip(0)
        return cls(known, pixels, around, np.cos(np.pi / 2 * faded).astype(np.float32) ** 2)

    def __call__(self, maps: FloatArray) -> FloatArray:
        """Of shape (Q U, pixels). Whatever lay under the mask, NaN included, has no effect."""
        maps = np.where(self.known, maps, 0).astype(np.float32, copy=False)
        _continue(maps, self.pixels, self.neighbours)
        maps[:, self.pixels] *= self.fade
        return maps


@njit(cache=True, nogil=True)
def _continue(maps: FloatArray, pixels: IntArray, neighbours: IntArray) -> None:
    for sky in maps:
        for row, pixel in enumerate(pixels):
            total, count = 0.0, 0
            for other in neighbours[row]:
                if other >= 0:
                    total, count = total + sky[other], count + 1
            sky[pixel] = total / count
