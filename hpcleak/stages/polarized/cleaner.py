"""A finished run to r, applied to other skies of the same experiment."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from hpcleak.arrays import FloatArray
from hpcleak.config.polarized import PLANCK_LENSING_ERROR, PolarizedConfig
from hpcleak.errors import InputError
from hpcleak.infer.cleaned_spectra import LensingPrior
from hpcleak.infer.cleaning import ChannelFilter, Cleaned, Cleaning
from hpcleak.io.analyses import load_calibration
from hpcleak.io.hdf5 import settings_in
from hpcleak.io.provenance import changed_keys, started_config
from hpcleak.separate.polarized.sums import ChannelMaps
from hpcleak.separate.polarized.template import can_find_template
from hpcleak.sky.gaps import healpix_array
from hpcleak.stages.polarized.channel_skies import read_channel_skies
from hpcleak.stages.polarized.declared import CALIBRATION_FOLDER, POLARIZED
from hpcleak.stages.polarized.inputs import PolarizedInputs, load_inputs


def load_filter(config: PolarizedConfig, inputs: PolarizedInputs) -> ChannelFilter:
    analysis, _, model = load_calibration(config.output / CALIBRATION_FOLDER)
    assert model is not None
    return ChannelFilter(inputs.experiment, analysis, model)


def load_cleaning(config: PolarizedConfig, inputs: PolarizedInputs) -> Cleaning:
    """A finished run's calibration, for maps at the common resolution."""
    by, priors = load_filter(config, inputs), config.posterior
    simulated = read_channel_skies(config, inputs, by)
    error = PLANCK_LENSING_ERROR if priors.lensing_error is None else priors.lensing_error
    # The template's own simulations know neither a map-maker's filter nor the user's noise.
    is_plain = not (by.model.is_of_filtered_maps or inputs.noise_simulations)
    return Cleaning(
        filter=by,
        noise_sums=simulated["sums"],
        gap_leak=simulated["gap_leak"].mean(0),
        takes_template=is_plain and can_find_template(inputs.experiment),
        marginalises_residual=priors.marginalise_residual,
        r_prior=priors.r,
        lensing=LensingPrior(priors.lensing_amplitude, error),
    )


class Cleaner:
    """The run to r in a folder. Its config's input files must be as they were."""

    def __init__(self, run: str | Path) -> None:
        config = started_config(Path(run).expanduser())
        if not isinstance(config, PolarizedConfig):
            raise InputError(f"{run} is a run of the {config.job} job, and not a run to r")
        stored = settings_in(config.output / POLARIZED.summary)
        if changed := changed_keys(stored, POLARIZED.settings(config)):
            raise InputError(f"{changed[0]} has changed since the run in {run} was made")
        self.config, self.inputs = config, load_inputs(config)
        self.cleaning = load_cleaning(config, self.inputs)

    def clean(self, maps_uk: FloatArray | Sequence[ArrayLike], *, force: bool = False) -> Cleaned:
        """Of maps as observed, of shape (channels, splits, Q U, pixels), in µK_CMB.

        Channels that differ in Nside or in their splits come as a list. Maps that give no r to
        trust raise InputError, unless they are forced.
        """
        sums = self.cleaning.cross_sums(self.at_one_resolution(maps_uk))
        known = self.inputs.search.faults(healpix_array(each, "maps_uk", 3) for each in maps_uk)
        return self.cleaning.clean(sums, force=force, known=known)

    def at_one_resolution(self, maps_uk: FloatArray | Sequence[ArrayLike]) -> ChannelMaps:
        delivered, beam = self.inputs.delivered, self.inputs.common_beam
        if not isinstance(maps_uk, Sequence | np.ndarray) or len(maps_uk) != len(delivered):
            raise InputError(f"maps_uk must hold the maps of {len(delivered)} channels")
        return [
            beam.applied_to(number, healpix_array(maps, f"channel {channel.name} of maps_uk", 3))
            for number, (channel, maps) in enumerate(zip(delivered, maps_uk, strict=True))
        ]
