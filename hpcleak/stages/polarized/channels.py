"""The channels of a run to r. Their files are read twice, so that only one is held at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray
from hpcleak.config.channels import Channel
from hpcleak.config.polarized import PolarizedConfig
from hpcleak.errors import InputError
from hpcleak.io.noise_files import NoiseFiles, load_noise_maps
from hpcleak.observe.noise_maps import NoiseMaps
from hpcleak.observe.observation import Observation
from hpcleak.separate.polarized.common_beam import CommonBeam
from hpcleak.separate.polarized.refiltering import Refiltering, refiltered
from hpcleak.separate.polarized.splits import measured_noise, sum_and_nulls
from hpcleak.separate.polarized.sums import ChannelMaps
from hpcleak.separate.polarized.unstated import ChannelSearch
from hpcleak.sky.pixels import regrade
from hpcleak.stages.channels import ChannelReader


@dataclass(frozen=True)
class RefilteredNoise(Sequence[FloatArray]):
    """The user's noise simulations, with each split brought to the common filter."""

    files: NoiseFiles
    ways: Sequence[Refiltering]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: Any) -> Any:
        paths = self.files.files[index]
        splits = [*map(self.files.read, paths)] if self.ways[1:] else [self.files[index]]
        return refiltered(np.array(splits), self.ways).mean(0)


def _needs_measuring(entry: Channel) -> bool:
    return len(entry.files) > 1 and not entry.states_noise and not entry.noise_simulations


def _with_measured_noise(seen: Observation, splits: FloatArray | None) -> Observation:
    nulls = sum_and_nulls(np.asarray(splits), seen.mask)[1:]
    pattern = seen.noise.relative_variance
    return replace(seen, noise=measured_noise(nulls, seen.mask, pattern, seen.lmax))


def with_stand_in_noise(config: PolarizedConfig) -> PolarizedConfig:
    """So that the channels can be read before their splits or simulations give their noise."""
    entries = [
        entry.model_copy(update={"noise_uk_arcmin": 1.0})
        if _needs_measuring(entry) or (entry.noise_simulations and not entry.states_noise)
        else entry
        for entry in config.channels
    ]
    return config.model_copy(update={"channels": entries})


def stated_channels(config: PolarizedConfig, reader: ChannelReader) -> list[Observation]:
    """Splits stand in for noise keys that are left out; but not yet, if a matrix made them."""
    found = reader.each(with_stand_in_noise(config), config.ilc.nside, with_noise=True)
    return [
        _with_measured_noise(each.observation, each.maps_uk)
        if _needs_measuring(entry) and not config.has_matrices
        else each.observation
        for entry, each in zip(config.channels, found, strict=True)
    ]


def with_own_noise(
    config: PolarizedConfig,
    reader: ChannelReader,
    channels: Sequence[Observation],
    refilterings: Sequence[Sequence[Refiltering]],
    known: BoolArray,
) -> list[Observation]:
    """That of processed probes, of the user's simulations, or of splits under one filter."""
    found = []
    for number, (entry, each) in enumerate(zip(config.channels, channels, strict=True)):
        ways, kept = refilterings[number], regrade(known, each.nside) == 1
        if each.noise_maps is not None:
            found.append(replace(each, noise=each.noise_maps.model(kept, each.lmax)))
        elif pattern := entry.noise_simulations:
            read = ways[0].seen if ways else kept
            maps = load_noise_maps(pattern, read, reader.frame, entry.noise_simulations_unit)
            if ways:
                files = cast(NoiseFiles, maps.maps)
                if len(ways) not in (1, len(files.files[0])):
                    raise InputError(
                        f"channel {each.name} has a matrix for each of {len(ways)} splits, so "
                        f"{pattern} needs as many splits"
                    )
                maps = NoiseMaps(RefilteredNoise(files, ways))
            found.append(replace(each, noise=maps.model(kept, each.lmax), noise_maps=maps))
        elif _needs_measuring(entry) and config.has_matrices:
            splits = refiltered(np.asarray(reader.maps(entry, number)), ways)
            found.append(_with_measured_noise(replace(each, mask=known), splits))
        else:
            found.append(each)
    if silent := [each.name for each in found if not each.noise.cl[2] > 0]:
        raise InputError(f"channel {silent[0]} has no noise, and the weights are set by it")
    return found


def common_maps(
    config: PolarizedConfig, reader: ChannelReader, beam: CommonBeam, search: ChannelSearch
) -> tuple[ChannelMaps, tuple[str, ...]]:
    """Without splits, an array of shape (channels, Q U, pixels); and what the search finds."""
    stacks: list[FloatArray] = []
    faults: tuple[str, ...] = ()
    for number, entry in enumerate(config.channels):
        splits = np.asarray(reader.maps(entry, number))
        stacks.append(beam.applied_to(number, splits))
        faults = faults or search.faults_of(number, splits)
    return stacks if any(len(each) > 1 for each in stacks) else np.concatenate(stacks), faults
