"""Bring a channel's masked Q/U maps to the common beam and Nside.

Foregrounds cancel only where every channel shows the same sky through the same beam. So what lies
under the mask is first replaced by a continuation of the sky beside it, which is the same linear
map for every channel, and only then is the beam changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray
from hpcleak.errors import InputError
from hpcleak.observe.observation import Observation
from hpcleak.observe.resolution import Resolution
from hpcleak.separate.polarized.continuation import Continuation, layers_from
from hpcleak.separate.polarized.refiltering import Refiltering, refiltered
from hpcleak.separate.polarized.splits import sum_and_nulls
from hpcleak.separate.polarized.unfiltering import Unfiltering
from hpcleak.sky.gaps import observed_pixels
from hpcleak.sky.instrument import RADIANS_PER_ARCMIN, pixel_arcmin
from hpcleak.sky.pixels import regrade
from hpcleak.sky.transforms import adjoint, nside_of, pixel_area_sr, scaled, synthesise

_FULL_TO_NSIDES = 2.3
_REACH_PIXELS = 2


@dataclass(frozen=True)
class BeamChange:
    """From maps with `beam`, on the pixels of `continuation`, to `resolution`."""

    continuation: Continuation
    beam: FloatArray
    resolution: Resolution
    unfiltering: Unfiltering | None = None

    @cached_property
    def factor(self) -> FloatArray:
        """What multiplies the a_ℓm. It tapers to 1 where the map's own pixels cannot hold them."""
        nside, map_nside = self.resolution.nside, nside_of(self.continuation.known)
        wanted, _ = self.resolution.transfer(self.beam, map_nside)
        if map_nside != nside:
            return wanted
        beyond = (np.arange(wanted.size) / nside - _FULL_TO_NSIDES) / (3 - _FULL_TO_NSIDES)
        taper = np.cos(np.pi / 2 * beyond.clip(0, 1)) ** 2
        return 1 + (wanted - 1) * taper

    def _resampled(self, maps: FloatArray, factor: FloatArray) -> FloatArray:
        alm = adjoint(maps, self.resolution.lmax)
        return synthesise(
            scaled(alm, factor * pixel_area_sr(nside_of(maps))), self.resolution.nside
        )

    def __call__(self, maps: FloatArray) -> FloatArray:
        maps = self.continuation(maps)
        if nside_of(maps) != self.resolution.nside:
            return self._resampled(maps, self.factor)
        # Only the change goes through the transforms, so their error is a share of that alone.
        if self.unfiltering is None:
            return maps + self._resampled(maps, self.factor - 1)
        # The change belongs before the filter. What the guessed sky does not explain of the map,
        # which is nothing for a projection, is changed after it.
        sky, matrix = self.unfiltering(maps), self.unfiltering.matrix
        rest = self.continuation(maps - matrix(sky))
        change = matrix(self._resampled(sky, self.factor - 1))
        return maps + change + self._resampled(rest, self.factor - 1)


@dataclass(frozen=True)
class CommonBeam:
    """For all channels. Only their `known` pixels are read, and those that a refiltering needs."""

    channels: Sequence[Observation]
    known: BoolArray
    resolution: Resolution
    widest_arcmin: float
    refilterings: Sequence[Sequence[Refiltering]]
    """For each channel, from the matrices of its maps to the one that `channels` state."""

    @cached_property
    def changes(self) -> list[BeamChange]:
        reach = max(self.widest_arcmin, _REACH_PIXELS * pixel_arcmin(self.resolution.nside))
        continuations = {
            nside: Continuation.of(regrade(self.known, nside) == 1, reach)
            for nside in {each.nside for each in self.channels}
        }
        matrix = self.channels[0].matrix  # that of all, which then have one Nside
        unfiltering = Unfiltering(matrix, *continuations.values()) if matrix else None
        return [
            BeamChange(continuations[c.nside], c.beam, self.resolution, unfiltering)
            for c in self.channels
        ]

    @cached_property
    def quietest(self) -> int:
        """The channel that stands for the cleaned map."""
        ell = self.resolution.nside
        depths = [c.beam[ell] ** 2 / c.noise.cl[ell] for c in self.channels]
        return int(np.argmax(depths))

    def applied_to(self, number: int, splits: FloatArray) -> FloatArray:
        """From a channel's (splits, Q U, pixels) to their `sum_and_nulls`."""
        channel, change = self.channels[number], self.changes[number]
        known = change.continuation.known
        if splits.shape[1:] != (2, known.size) or not len(splits):
            raise InputError(
                f"channel {channel.name} has the shape {splits.shape}, which is not "
                f"(splits, 2, {known.size})"
            )
        ways = self.refilterings[number]
        read = ways[0].seen if ways else known
        if missing := np.count_nonzero(read & ~np.all([*map(observed_pixels, splits)], axis=0)):
            raise InputError(
                f"channel {channel.name} lacks {missing} pixels that the run's maps had"
            )
        return np.array([change(each) for each in sum_and_nulls(refiltered(splits, ways), known)])


def width_arcmin(beam: FloatArray, nside: int) -> float:
    """The FWHM of the Gaussian that falls as this beam does, by ℓ = 1.5 Nside or by half."""
    ell = 3 + int(np.argmax(np.append(beam[3 : 3 * nside // 2] < beam[2] / 2, True)))
    fall = np.log(max(1, beam[2] / max(beam[ell], 1e-300)))
    sigma = np.sqrt(2 * fall / (ell * (ell + 1) - 6))
    return round(float(sigma * np.sqrt(8 * np.log(2)) / RADIANS_PER_ARCMIN), 4)


def known_pixels(mask: BoolArray, channels: Sequence[Observation]) -> BoolArray:
    """On the coarsest channel's grid, the pixels that the mask keeps whole and that all saw."""
    nside = min(each.nside for each in channels)
    known = regrade(mask, nside) == 1
    for each in channels:
        known &= regrade(each.mask, nside) == 1
    if not known.any():
        raise InputError("the channels share no observed pixel that the mask keeps")
    return known


def analysed_pixels(known: BoolArray, nside: int, beam_arcmin: float) -> BoolArray:
    """Those at `nside` that are known whole, and lie half a beam from any that are not."""
    margin = int(beam_arcmin / 2 / pixel_arcmin(nside_of(known)))
    clear = layers_from(~known, margin) > margin
    kept = (regrade(known, nside) == 1) & (regrade(clear, nside) >= 0.5)
    if not kept.any():
        raise InputError(
            f"no pixel of Nside {nside} lies whole within the mask, half of a {beam_arcmin:g}′ "
            "beam from its edge. Raise the Nside or widen the mask"
        )
    return kept
