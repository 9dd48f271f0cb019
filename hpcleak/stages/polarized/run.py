"""`hpcleak run` on Q/U channels: the weights, the leakage filter's calibration, and r."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from hpcleak.arrays import FloatArray
from hpcleak.config.polarized import PolarizedConfig
from hpcleak.infer.checks import refused, screened_separation
from hpcleak.infer.cleaning import Cleaning
from hpcleak.infer.forecast import SKY_COLUMNS, score_sky
from hpcleak.io.hdf5 import open_file
from hpcleak.io.provenance import Settings
from hpcleak.io.store import Column, Layout, open_store
from hpcleak.parallel.work import share_work
from hpcleak.parallel.world import ALONE, World
from hpcleak.separate.polarized.experiment import cleaned_observation
from hpcleak.separate.polarized.pilot import residual_cl, tapered_sums
from hpcleak.separate.polarized.probed_channels import common_probes, unlike_filter_faults
from hpcleak.separate.polarized.sums import first_maps
from hpcleak.stages.calibration import Calibration
from hpcleak.stages.lifecycle import Running, running
from hpcleak.stages.polarized.channel_skies import store_channel_skies
from hpcleak.stages.polarized.cleaned_maps import store_cleaned_noise
from hpcleak.stages.polarized.cleaner import load_cleaning, load_filter
from hpcleak.stages.polarized.declared import CALIBRATION_FOLDER, POLARIZED
from hpcleak.stages.polarized.inputs import PolarizedInputs, is_forced, load_inputs
from hpcleak.stages.polarized.products import write_products

log = logging.getLogger(__name__)


def polarized(config: PolarizedConfig, world: World = ALONE, *, overwrite: bool = False) -> None:
    """Collective. Skips or resumes what an earlier call began."""
    with running(POLARIZED, config, world, overwrite) as run:
        if not run.is_finished:
            _run(config, world, run)
        world.on_root(lambda: _give_verdicts(config))


def _run(config: PolarizedConfig, world: World, run: Running) -> None:
    inputs = world.on_root(lambda: load_inputs(config, check_probes=True))
    weights, residual, forced = _first_weights(config, inputs, run, world)
    noise_maps, faults = store_cleaned_noise(config, inputs, weights, run.fixed, world)
    inputs = replace(inputs, faults=inputs.faults + forced + faults)
    cleaned = cleaned_observation(inputs.experiment, weights, residual)
    probes = common_probes(inputs.common_beam, inputs.common_beam.quietest, inputs.experiment.mask)
    Calibration(
        folder=config.output / CALIBRATION_FOLDER,
        seed=config.seed,
        observation=replace(cleaned, noise_maps=noise_maps, probes=probes),
        nside=config.ilc.nside,
        prior=inputs.prior,
        bands=inputs.experiment.bands,
        realisations=config.simulate.realisations,
        filter_steps=config.simulate.filter_steps,
        frame=inputs.frame,
        rotate_maps=config.mask.rotate_maps,
        settings=run.fixed,
        band_settings=run.fixed,
    ).run(world, run.overwrite)
    by = world.on_root(lambda: load_filter(config, inputs))
    store_channel_skies(config, inputs, by, run.fixed, world)
    cleaning = world.on_root(lambda: load_cleaning(config, inputs))
    skies = _forecast(config, inputs, cleaning, run.settings, world) if config.simulated else None
    world.on_root(lambda: write_products(config, inputs, cleaning, skies, run.settings))


class _Pilot(NamedTuple):
    """First weights, the residual that they leave, and any faults that were forced."""

    weights: FloatArray
    residual_cl: FloatArray
    faults: tuple[str, ...]


def _pilot(config: PolarizedConfig, inputs: PolarizedInputs) -> _Pilot:
    """Plain faults are refused here, at once."""
    experiment, maps = inputs.experiment, inputs.first_sky(config)
    expected, sums = tapered_sums(experiment, inputs.prior.fiducial_cl, maps)
    refused(inputs.faults, is_forced(config))
    # Tapered maps know nothing of a map-maker's filter, and cannot judge a sky that has one.
    is_lenient = is_forced(config) or config.is_probed or experiment.channels[0].matrix is not None
    separation, _ = screened_separation(experiment, expected, sums, is_lenient)
    faults: tuple[str, ...] = ()
    if config.is_probed:
        faults = unlike_filter_faults(inputs.common_beam, separation, inputs.prior.fiducial_cl)
    residual = residual_cl(separation, first_maps(maps))
    return _Pilot(separation.weights, residual, refused(faults, is_forced(config)))


def _first_weights(
    config: PolarizedConfig, inputs: PolarizedInputs, run: Running, world: World
) -> _Pilot:
    """Those of `_pilot`, for the simulations. A resumed run must use the very same weights."""
    pilot = world.on_root(lambda: _pilot(config, inputs))
    weights = pilot.weights
    path = config.output / "channels.h5"
    layout = Layout("channels", (1,), {"weights": Column(weights.shape, "f8", "1")}, run.fixed)
    with open_store(path, layout, world, overwrite=run.overwrite) as store:

        def begin() -> None:
            run.begin()
            if not store.done[0]:
                store.write((0,), {"weights": weights[None]})

        world.on_root(begin)

    def stored() -> FloatArray:
        with open_file(path, "channels") as file:
            return file["weights"][0]

    return pilot._replace(weights=world.on_root(stored))


def _forecast(
    config: PolarizedConfig,
    inputs: PolarizedInputs,
    cleaning: Cleaning,
    results: Settings,
    world: World,
) -> Mapping[str, FloatArray]:
    """Every sky goes the way of real maps, with weights of its own."""
    forecast, path = config.forecast, config.output / "forecast.h5"
    settings = {key: value for key, value in results.items() if key != "forecast.skies"}
    columns = dict.fromkeys(SKY_COLUMNS, Column((), "f8", "1"))
    layout = Layout("forecast", (len(forecast.r), forecast.skies), columns, settings)
    foregrounds = cache(lambda: cleaning.cross_sums(inputs.maps_uk))
    # channels.h5 has vouched for all but the free settings, and those may change unasked.
    with open_store(path, layout, world, overwrite=True) as store:

        def run_sky(item: tuple[int, ...]) -> None:
            maps = inputs.simulated_sky(config.seed, forecast.r[item[0]], item[1])
            scores = score_sky(cleaning.clean(cleaning.cross_sums(maps), force=True), foregrounds())
            store.write(item, {name: np.array([value]) for name, value in scores.items()})

        share_work(world, list(map(tuple, np.argwhere(~store.done).tolist())), run_sky, "forecast")

    def read() -> dict[str, FloatArray]:
        with open_file(path, "forecast") as file:
            return {name: file[name][:, : forecast.skies] for name in SKY_COLUMNS}

    return world.on_root(read)


def _give_verdicts(config: PolarizedConfig) -> None:
    with open_file(config.output / POLARIZED.summary, "r") as file:
        for name in ("sky", "forecast")[: 1 + config.simulated]:
            level = logging.INFO if file.attrs[f"{name}_is_good"] else logging.WARNING
            log.log(level, "%s", file.attrs[f"{name}_verdict"])
