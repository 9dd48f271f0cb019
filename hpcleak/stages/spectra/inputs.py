"""From a config's channels to parts."""

import logging
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray
from hpcleak.config.inputs import Mask
from hpcleak.config.spectra import SpectraChannel, SpectraConfig
from hpcleak.errors import InputError
from hpcleak.io.bandpasses import read_bandpass
from hpcleak.io.maps import read_map_header
from hpcleak.io.matrices import load_matrix
from hpcleak.io.noise_files import load_noise_maps
from hpcleak.io.provenance import file_hash
from hpcleak.observe.matrix import ObservationMatrix
from hpcleak.observe.observation import Observation
from hpcleak.observe.probe_maps import USUAL_PROBES, ProbePlan
from hpcleak.sky.bandpass import Bandpass
from hpcleak.sky.frames import Frame
from hpcleak.sky.presets import preset_bands
from hpcleak.spectra.pairs.given import STOKES_OF_PARTS, mask_at, part_of
from hpcleak.spectra.pairs.part import PartMaps
from hpcleak.spectra.pairs.simulated import SKIES
from hpcleak.stages.channels import ChannelReader, require_mask_frame
from hpcleak.stages.inputs import in_mask_frame, load_mask, read_mask_weights
from hpcleak.stages.probes import plan_probes, require_processed, with_probes
from hpcleak.stages.spectra.configs import read_in_any_unit

log = logging.getLogger(__name__)


class PartReader:
    """Reads each part when it is first asked for. Parts are counted channel by channel."""

    def __init__(self, config: SpectraConfig) -> None:
        self.config = config
        stokes = STOKES_OF_PARTS[config.stokes]
        self._parts = [(number, some) for number in range(len(config.channels)) for some in stokes]
        self.channels = [config.names[number] for number, _ in self._parts]
        self.part, self._mask = cache(self._read), cache(self._read_mask)
        self._without_probes = cache(self._read_without_probes)
        self._observation = cache(self._read_observation)

    @property
    def bandpasses(self) -> dict[str, Bandpass]:
        return {
            name: read_bandpass(each.bandpass_file, each.frequency_ghz or np.nan)
            for name, each in zip(self.config.names, self.config.channels, strict=True)
        }

    @cached_property
    def frame(self) -> Frame | None:
        """The masks', or else the first that a map states. All headers are judged here."""
        config = self.config
        masks = [config.mask, *(each.mask for each in config.channels if each.mask)]
        frames = {
            mask.frame or (read_map_header(mask.file).frame if mask.file else None)
            for mask in masks
        } | {"galactic" for mask in masks if mask.galactic_band_deg and not mask.frame}
        if len(frames := frames - {None}) > 1:
            raise InputError(f"the masks are in different frames: {sorted(frames)}")  # type: ignore[type-var]
        frame = next(iter(frames), None)
        for name, entry in zip(config.names, config.channels, strict=True):
            headers = {path: read_map_header(path, entry.columns) for path in entry.files}
            if len({header.nside for header in headers.values()}) > 1:
                raise InputError(f"the splits of the channel {name} differ in Nside")
            for path, header in headers.items():
                require_mask_frame(header, frame, self._rotates(entry), path)  # type: ignore[arg-type]
                frame = frame or header.frame
        return frame  # type: ignore[return-value]

    def _rotates(self, entry: SpectraChannel) -> bool:
        return self.config.mask.rotate_maps or bool(entry.mask and entry.mask.rotate_maps)

    def _read_mask(self, mask: Mask, nside: int) -> FloatArray:
        if mask.file is None:
            return load_mask(mask, nside)[0].astype(np.float32)
        stored = read_mask_weights(mask.file, mask.column, frame=mask.frame)
        if not (weights := mask_at(stored.values[0], nside)).any():
            raise InputError(f"{mask.file} is empty: it keeps no whole pixel at Nside {nside}")
        log.info(
            "%s is a weight on %.1f%% of the sky at Nside %d, less any pixel that it partly cuts",
            *(mask.file.name, 100 * np.mean(weights > 0), nside),
        )
        return weights

    def probe_plan(self, index: int) -> ProbePlan:
        """Splits tell their own noise. That of one map, if only keys give it, is processed too."""
        observation, part = self._without_probes(index)
        is_single = observation.splits == 1 and observation.noise_maps is None
        if is_single and part.noise is None:
            raise InputError(
                f"channel {observation.name}: probes need to know its noise. Give splits, "
                "noise_simulations or the noise keys"
            )
        count = self.config.spectra.realisations or USUAL_PROBES
        with_noise = is_single and bool(observation.noise.cl.any())
        return plan_probes(observation, self.config.seed, count=count, with_noise=with_noise)

    @property
    def probed_parts(self) -> list[int]:
        """Those of the channels that have `processed_probes`."""
        channels = self.config.channels
        return [k for k, (number, _) in enumerate(self._parts) if channels[number].processed_probes]

    def require_processed_probes(self) -> None:
        for index in self.probed_parts:
            require_processed(self.probe_plan(index), self._observation(index))

    def _read_observation(self, index: int) -> Observation:
        observation, channels = self._without_probes(index)[0], self.config.channels
        if not (folder := channels[self._parts[index][0]].processed_probes):
            return observation
        plan = self.probe_plan(index)
        return with_probes(plan, folder, observation.lmax, channels=len(self.channels))

    def _read(self, index: int) -> PartMaps:
        part, seen = self._without_probes(index)[1], self._observation(index)
        if seen.probes is None:
            return part
        return replace(
            part,
            maps_uk=part.maps_uk * seen.mask,
            mask=part.mask * seen.mask,
            noise_maps=seen.noise_maps.maps if seen.noise_maps else (),
            probes=seen.probes,
        )

    def _read_without_probes(self, index: int) -> tuple[Observation, PartMaps]:
        number, stokes = self._parts[index]
        config, name, frame = self.config, self.channels[index], self.frame
        entry = config.channels[number]
        states_noise = entry.states_noise
        rotation = Mask(frame=frame, rotate_maps=self._rotates(entry))
        reader = ChannelReader(rotation, frame, polarized=stokes == "QU")
        try:
            if entry.knee_ell and not states_noise:
                raise InputError("knee_ell needs noise_uk_arcmin. Give both, or neither")
            filled_in = _filled_in(entry, stokes, states_noise)
            maps = reader.maps(filled_in, number)
            assert maps is not None
            if entry.frequency_ghz is None and np.isnan(maps).all():
                raise InputError("no pixel can be read. A unit such as MJy/sr needs frequency_ghz")
            nside = read_map_header(entry.files[0], entry.columns).nside
            seen = reader.observed(filled_in, maps, nside, with_noise=states_noise)
            templates = self._templates(entry, stokes, maps.shape[1:])
            masks = [self._mask(mask, nside) for mask in (config.mask, entry.mask) if mask]
            mask = np.min(masks, 0)
            observation, matrices = self._with_pipeline(seen.observation, entry, mask > 0)
            states_noise |= entry.noise_simulations is not None
            if len(matrices) > 1 and not states_noise:
                raise InputError(
                    "splits with matrices of their own differ in sky too, and so cannot tell their "
                    "noise. Give the noise keys or noise_simulations"
                )
        except InputError as error:
            raise InputError(f"channel {name}: {error}") from error
        averaged = config.spectra.pixel_window is not False
        seen = replace(seen, observation=replace(observation, averaged_pixels=averaged))
        part = part_of(name, seen, mask, templates, states_noise=states_noise)
        part = replace(part, matrices=matrices)
        return replace(seen.observation, name=name, mask=part.mask > 0), part

    def _with_pipeline(
        self, observation: Observation, entry: SpectraChannel, kept: BoolArray
    ) -> tuple[Observation, list[ObservationMatrix]]:
        """With the channel's noise simulations; and its one matrix, or one for each split."""
        if not (kept := kept & observation.mask).any():
            return observation, []
        paths = [path for path in entry.matrix_files if path]
        if len(paths) > 1 and len({file_hash(path) for path in paths}) == 1:
            paths = paths[:1]
        output, polarized = self.config.output, observation.polarized
        if matrices := [load_matrix(path, kept, output, polarized=polarized) for path in paths]:
            kept &= np.all([each.observed for each in matrices], 0)
            observation = replace(observation, mask=kept)
        if entry.noise_simulations:
            pattern, unit = entry.noise_simulations, entry.noise_simulations_unit
            maps = load_noise_maps(pattern, kept, self.frame, unit, polarized=observation.polarized)
            if len(maps.maps) < SKIES:
                raise InputError(
                    f"{pattern} matches {len(maps.maps)} simulations, and spectra need {SKIES}"
                )
            noise = maps.model(kept, observation.lmax)
            observation = replace(observation, noise=noise, noise_maps=maps)
        return observation, matrices

    def _templates(self, entry: SpectraChannel, stokes: str, shape: tuple[int, ...]) -> FloatArray:
        maps = []
        for each in entry.templates or ():
            if stokes in (each.stokes or stokes):
                sky = read_in_any_unit(each.file, stokes, each.columns)
                sky = in_mask_frame(sky, self.frame, self._rotates(entry), str(each.file))
                if sky.values.shape != shape:
                    raise InputError(f"the template {each.file} does not have the maps' Nside")
                maps.append(sky.values)
        return np.reshape(maps, (len(maps), *shape))


def _filled_in(entry: SpectraChannel, stokes: str, states_noise: bool) -> SpectraChannel:
    """With stand-ins for the keys that only this job can do without."""
    values = {"frequency_ghz": entry.frequency_ghz or np.nan}
    if not states_noise:
        values["noise_uk_arcmin"] = 1.0  # hits then give the noise's pattern alone
    elif entry.preset and stokes == "I":
        band = preset_bands(entry.preset)[entry.preset]
        if entry.noise_uk_arcmin == band.polarized_uk_arcmin:
            values["noise_uk_arcmin"] = band.intensity_uk_arcmin
    return entry.model_copy(update=values)
