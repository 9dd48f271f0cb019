"""The one stage of the run to r. Its cost comes from rates measured on one core."""

import math

from hpcleak.config.polarized import PolarizedConfig
from hpcleak.stages.leakage.costs import filter_bytes
from hpcleak.stages.stage import Cost, Stage

CALIBRATION_FOLDER = "leakage"
_KEYS = ("seed", "mask", "channels", "ilc", "simulate", "bandpowers", "posterior")
NOISE_SKIES = 32
_WORKING = ("null_skies", "responses", "channel_noise", "cleaned_noise")
_PRODUCTS = (
    "r.csv",
    "bandpowers.csv",
    "bandpowers.sacc",
    "weights.csv",
    "cmb.fits",
    "channels.csv",
)


def _stores(config: PolarizedConfig) -> dict[str, tuple[int, ...]]:
    stores = {f"{CALIBRATION_FOLDER}/simulations.h5": (config.simulate.realisations,)}
    forecast = {"forecast.h5": (len(config.forecast.r), config.forecast.skies)}
    return {**stores, **(forecast if config.simulated else {})}


def _filtered_maps(config: PolarizedConfig) -> int:
    """For each sky: every channel twice, and the differences of its splits."""
    return sum(1 + (len(each.files) or config.forecast.splits or 1) for each in config.channels)


def _memory_bytes(config: PolarizedConfig) -> float:
    """The filter's, a few copies of the maps that it takes, and one channel's files."""
    nside, splits = config.ilc.nside, max(len(each.files) for each in config.channels)
    maps = 4 * _filtered_maps(config) * 2 * 12 * nside**2 * 8
    return filter_bytes(nside, nside) + maps + splits * min(10 * config.largest_file_bytes, 5e9)


def _cost(config: PolarizedConfig) -> Cost:
    nside, skies = config.ilc.nside, config.simulate.realisations
    forecast_skies = len(config.forecast.r) * config.forecast.skies * config.simulated
    per_sky = _filtered_maps(config) + 16  # the dust's template fills a batch
    maps = 1.2 * skies + NOISE_SKIES * len(config.channels) + per_sky * forecast_skies
    seconds = 0.012 * maps * (nside / 64) ** 3 + 1.5 * forecast_skies
    return Cost(10, seconds, max(math.ceil(skies / 16), forecast_skies), 2e4 * nside**1.5)


POLARIZED = Stage(
    name="polarized",
    runs="hpcleak.stages.polarized.run:polarized",
    chapters="hpcleak.stages.polarized.chapters:of_r",
    script="run",
    keys=lambda config: (*_KEYS, *["foregrounds", "forecast"] * config.simulated),
    free=("simulate.realisations", "posterior", "forecast.skies"),
    summary="r.h5",
    stores=_stores,
    unit="skies",
    exported=(
        "channels.h5",
        "matrix-*.h5",
        *(f"{CALIBRATION_FOLDER}/{n}.h5" for n in ("analysis", "calibration")),
    ),
    working=tuple(f"{CALIBRATION_FOLDER}/{name}.h5" for name in _WORKING),
    products=lambda config: (*_PRODUCTS, *["forecast.csv"] * config.simulated),
    figures=(
        "r_posterior",
        "bandpowers",
        "cmb",
        "weights",
        "null_test",
        "forecast",
        "r_by_range",
        "r_by_mask",
        "indices",
        "channels",
    ),
    memory_bytes=_memory_bytes,
    cost=_cost,
)
