"""The search of each channel's maps for a filter or a taper that the config does not state."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray
from hpcleak.observe.observation import Observation
from hpcleak.seeds import stream
from hpcleak.sky.pixels import regrade
from hpcleak.spectra.anisotropy import ProcessingSearch

_SEARCH_NSIDE = 256
_FILTERED_SKIES = 8


@dataclass(frozen=True)
class ChannelSearch:
    """A channel that states a filter is searched for a taper alone."""

    channels: Sequence[Observation]
    states_filter: Sequence[bool]
    known: BoolArray

    @cached_property
    def _searches(self) -> list[ProcessingSearch]:
        made: dict[bytes, ProcessingSearch] = {}
        found = []
        for channel, is_filtered in zip(self.channels, self.states_filter, strict=True):
            nside, variance = min(channel.nside, _SEARCH_NSIDE), channel.relative_variance
            if is_filtered:
                usual = np.median(variance[channel.mask])
                variance = np.minimum(variance, usual) * _filtered_variance(channel)
            variance = regrade(variance, nside)
            if (key := variance.tobytes()) not in made:
                made[key] = ProcessingSearch(regrade(self.known, nside) == 1, variance)
            found.append(made[key])
        return found

    def faults_of(self, number: int, splits: FloatArray) -> tuple[str, ...]:
        """In one channel's maps as delivered, of shape (splits, Q U, pixels)."""
        channel, search = self.channels[number], self._searches[number]
        maps = regrade(np.nan_to_num(splits.mean(0)), min(channel.nside, _SEARCH_NSIDE))
        complaint = search.taper_complaint if self.states_filter[number] else search.complaint
        return (f"channel {channel.name}: {found}",) if (found := complaint(maps)) else ()

    def faults(self, maps_uk: Iterable[FloatArray]) -> tuple[str, ...]:
        """Those of the first channel that has any."""
        return next(filter(None, starmap(self.faults_of, enumerate(maps_uk))), ())


def _filtered_variance(channel: Observation) -> FloatArray:
    """In each pixel. A filter too takes power from the mask's edge, where its scans end."""
    skies = range(_FILTERED_SKIES)
    if channel.probes is not None:
        maps = (channel.probes.kinds[0].processed[sky] for sky in skies)
    else:
        assert channel.matrix is not None
        shape, matrix = (2, channel.mask.size), channel.matrix
        maps = (matrix(stream(0, "edge", sky).standard_normal(shape)) for sky in skies)
    return np.asarray(sum(np.sum(each**2, axis=0) for each in maps))
