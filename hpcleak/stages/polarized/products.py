"""The files that a polarized run ends with."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcleak import __version__
from hpcleak.arrays import Array, FloatArray
from hpcleak.config.polarized import PolarizedConfig
from hpcleak.infer.checks import null_test
from hpcleak.infer.cleaning import Cleaned, Cleaning, cleaned_map
from hpcleak.infer.forecast import judge_forecast, summarise
from hpcleak.infer.mask_sizes import WINDOW_SKIES, r_by_mask
from hpcleak.io.hdf5 import create_file, write_quantities
from hpcleak.io.maps import write_map
from hpcleak.io.provenance import Settings
from hpcleak.io.sacc_file import write_sacc
from hpcleak.io.tables import write_csv
from hpcleak.seeds import stream
from hpcleak.separate.polarized.index_maps import index_maps
from hpcleak.separate.polarized.separation import Separation
from hpcleak.separate.polarized.sums import ChannelMaps, first_maps
from hpcleak.sky.transforms import dl_per_cl
from hpcleak.spectra.bandpowers import Bandpowers
from hpcleak.stages.polarized.declared import POLARIZED
from hpcleak.stages.polarized.inputs import PolarizedInputs, is_forced

_MADE_BY = f"hpcleak {__version__}"


def write_products(
    config: PolarizedConfig,
    inputs: PolarizedInputs,
    cleaning: Cleaning,
    skies: Mapping[str, FloatArray] | None,
    settings: Settings,
) -> None:
    """`skies` holds the forecast's columns. Maps that are refused leave no file."""
    experiment, maps_uk = inputs.experiment, inputs.first_sky(config)
    cleaned = cleaning.clean(
        cleaning.cross_sums(maps_uk), force=is_forced(config), known=inputs.faults
    )
    spectra, fwhm_arcmin = cleaned.spectra, experiment.resolution.fwhm_arcmin
    posterior, likeliest, bandpowers = spectra.posterior, spectra.likeliest, cleaned.bandpowers
    separation, verdict, analysis = cleaned.separation, cleaned.verdict, spectra.analysis
    null_ratio, null_error = null_test(cleaned.first)
    cmb, channels = cleaned_map(cleaned, first_maps(maps_uk)), _channel_columns(separation)

    notes = [verdict.text, *["The sky is simulated."] * config.simulated, _MADE_BY]
    write_csv(config.output / "r.csv", posterior.columns, notes)
    _write_bandpowers(config, cleaned, notes)
    _write_weights(config, separation)
    _write_channels(config, channels, notes)
    header = {"FWHM": fwhm_arcmin} | ({"FORCED": True} if cleaned.faults else {})
    write_map(config.output / "cmb.fits", cmb, unit="uK_CMB", frame=inputs.frame, header=header)

    lmax = analysis.filter.lmax
    quantities: dict[str, tuple[Array, str]] = {
        "r_edges": (posterior.r_edges, "1"),
        "lensing_edges": (posterior.lensing_edges, "1"),
        "probability": (posterior.probability, "1"),
        "likeliest_r": (np.array([likeliest.r, likeliest.lo, likeliest.hi]), "1"),
        "r_by_range": (spectra.by_range(), "1"),
        "r_by_mask": (by_mask(config.seed, inputs, cleaning, cleaned, maps_uk), "1"),
        "index_maps": (index_maps(cleaned.first, first_maps(maps_uk)), "1"),
        "ell_min": (bandpowers.ell_min, "1"),
        "ell_max": (bandpowers.ell_max, "1"),
        "dl": (bandpowers.dl_uk2, "uK^2"),
        "dl_error": (_errors(bandpowers), "uK^2"),
        "fiducial_ee_dl": (analysis.fiducial_cl[0] * dl_per_cl(lmax), "uK^2"),
        "bb_templates_dl": (analysis.bb_templates_cl * dl_per_cl(lmax), "uK^2"),
        "band_edges": (experiment.bands.edges, "1"),
        "frequency_ghz": (np.array([each.frequency_ghz for each in experiment.channels]), "GHz"),
        "weights": (separation.weights, "1"),
        "weights_std": (separation.weight_errors, "1"),
        "residual_dl": (cleaned.residual_dl, "uK^2"),
        "null_ratio": (null_ratio, "1"),
        "null_error": (null_error, "1"),
        **{name: (each, "deg" if "deg" in name else "1") for name, each in channels.items()},
        "cmb": (cmb.astype(np.float32), "uK"),
    }
    attrs: dict[str, Any] = {
        "sky_verdict": verdict.text,
        "sky_is_good": verdict.is_good,
        "is_forced": bool(cleaned.faults),
        "fwhm_arcmin": fwhm_arcmin,
        "channel_names": json.dumps([each.name for each in experiment.channels]),
        "products": list(POLARIZED.products(config)),
    }
    if skies is not None:
        summary = summarise(np.array(config.forecast.r), skies)
        verdict = judge_forecast(summary, config.forecast.skies)
        write_csv(config.output / "forecast.csv", summary, [verdict.text, _MADE_BY])
        quantities |= {name: (values, "1") for name, values in summary.items()}
        quantities["sky_r"] = (skies["r"], "1")
        attrs |= {"forecast_verdict": verdict.text, "forecast_is_good": verdict.is_good}
    with create_file(config.output / POLARIZED.summary, "r", settings) as file:
        file.attrs.update(attrs)
        write_quantities(file, quantities)


def by_mask(
    seed: int, inputs: PolarizedInputs, cleaning: Cleaning, cleaned: Cleaned, maps_uk: ChannelMaps
) -> FloatArray:
    """The quietest channel's simulations stand for the cleaned map's."""
    streams = [stream(seed, "mask sizes", sky) for sky in range(WINDOW_SKIES)]
    cmb, noise = inputs.cmb_and_noise(max(0, cleaned.likeliest.r), streams)
    return r_by_mask(cleaning, cleaned, maps_uk, cmb, noise)


def _errors(bandpowers: Bandpowers) -> FloatArray:
    return np.sqrt(np.diag(bandpowers.covariance)).reshape(3, -1)


def _write_bandpowers(config: PolarizedConfig, cleaned: Cleaned, notes: list[str]) -> None:
    found = cleaned.bandpowers
    columns: dict[str, Array] = {"ell_min": found.ell_min, "ell_max": found.ell_max}
    for name, dl, error in zip(("ee", "bb", "eb"), found.dl_uk2, _errors(found), strict=True):
        columns |= {name: dl, f"{name}_error": error}
    columns["bb_residual"] = cleaned.residual_dl
    units = "D_ell in uK^2, free of noise, beam and pixel window; bb_residual was taken out of bb"
    write_csv(config.output / "bandpowers.csv", columns, [units, *notes])
    centres, metadata = (found.ell_min + found.ell_max) / 2, {"notes": " ".join(notes)}
    path = config.output / "bandpowers.sacc"
    write_sacc(path, found.dl_uk2, found.covariance, found.windows, centres, metadata)


def _write_weights(config: PolarizedConfig, separation: Separation) -> None:
    weights, edges = separation.weights, separation.experiment.bands.edges
    field, band, channel = np.indices(weights.shape).reshape(3, -1)
    columns = {
        "field": np.array(["E", "B"])[field],
        "ell_min": edges[band],
        "ell_max": edges[band + 1] - 1,
        "channel": np.array([each.title for each in config.channels])[channel],
        "frequency_ghz": np.array([each.frequency_ghz for each in config.channels])[channel],
        "weight": weights.ravel(),
        "weight_std": separation.weight_errors.ravel(),
    }
    write_csv(config.output / "weights.csv", columns, [_MADE_BY])


def _channel_columns(separation: Separation) -> dict[str, FloatArray]:
    gains, noise = separation.gains, np.sqrt(separation.noise_ratio)
    return {
        "angle_deg": separation.angles.degrees,
        "angle_error_deg": separation.angles.error_deg,
        "gain": gains,
        "gain_error": gains * separation.errors.ln_gains,
        "noise": noise,
        "noise_error": noise * separation.errors.ln_noise / 2,
    }


def _write_channels(
    config: PolarizedConfig, found: Mapping[str, FloatArray], notes: list[str]
) -> None:
    columns: dict[str, Array] = {
        "channel": np.array([each.title for each in config.channels]),
        "frequency_ghz": np.array([each.frequency_ghz for each in config.channels]),
        **found,
    }
    meaning = (
        "each map is gain times the sky's Q + iU times exp(2i angle), in the COSMO convention; "
        "noise is the rms over the stated one"
    )
    write_csv(config.output / "channels.csv", columns, [meaning, *notes])
