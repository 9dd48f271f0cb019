"""From a config's sections to the masks, beams, noise and theory that they describe."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray
from hpcleak.config.inputs import Instrument, Mask, SpectrumFile
from hpcleak.errors import InputError
from hpcleak.io.ell_table import read_ell_table
from hpcleak.io.files import atomic, cache_folder
from hpcleak.io.maps import SkyMap, read_plain_map
from hpcleak.io.tables import read_beam, read_spectra
from hpcleak.io.units import UnitChoice
from hpcleak.io.variances import read_variance
from hpcleak.sky.bandpass import Bandpass
from hpcleak.sky.frames import Frame, rotate_nearest, rotate_sky
from hpcleak.sky.instrument import Noise, depth_pattern, gaussian_beam, white_noise_cl
from hpcleak.sky.masks import band_mask, binary_mask, cap_mask
from hpcleak.sky.pixels import regrade
from hpcleak.sky.theory import ACCURACY, Cosmology, Theory, camb_spectra
from hpcleak.sky.transforms import pixel_area_sr

log = logging.getLogger(__name__)

_MASK_OVERSHOOT = 0.1  # harmonic smoothing rings a little beyond 0 and 1
_THEORY_LMAX_STEP = 500  # nearby requests share one run of CAMB


def load_mask(mask: Mask, nside: int) -> tuple[BoolArray, Frame | None]:
    """The pixels to keep, and their frame if it is known. No source means the full sky."""
    frame = mask.frame
    if mask.file is not None:
        weights = read_mask_weights(mask.file, mask.column, frame=frame)
        _log_mask_rules(mask.file, weights, nside)
        kept, frame = binary_mask(weights.values[0], nside), frame or weights.frame
    elif mask.galactic_band_deg is not None:
        frame = frame or "galactic"
        kept = band_mask(nside, mask.galactic_band_deg, frame)
    elif mask.cap_radius_deg is not None:
        kept = cap_mask(nside, mask.cap_radius_deg, mask.cap_centre_deg)
    else:
        kept = np.ones(12 * nside**2, bool)
    if not kept.any():
        raise InputError(f"{mask.file or 'the mask'} is empty: it keeps no pixel at Nside {nside}")
    if mask.rotate_maps and frame is None:
        raise InputError("mask.rotate_maps needs the mask's frame. Set mask.frame")
    return kept, frame


def read_mask_weights(
    path: Path,
    column: str | int | None,
    *,
    column_key: str = "mask.column",
    frame: Frame | None = None,
) -> SkyMap:
    """A mask as weights from 0 to 1, however it was stored. Unobserved pixels get 0.

    A file that contradicts the config's `frame` is refused.
    """
    stored = read_plain_map(path, "mask", column=column, column_key=column_key)
    weights = np.nan_to_num(stored.values, copy=False)
    low, high = float(weights.min()), float(weights.max())
    if high > 1 + _MASK_OVERSHOOT and (high == 255 or np.isin(weights, (0, high)).all()):
        log.info("%s is stored as 0 to %g, and is divided by that", path.name, high)
        weights /= high
    if weights.min() < -_MASK_OVERSHOOT or weights.max() > 1 + _MASK_OVERSHOOT:
        raise InputError(
            f"{path} is not a mask: its values run from {low:g} to {high:g}, not 0 to 1"
        )
    if frame and stored.frame not in (None, frame):
        raise InputError(f"{path} is {stored.frame}, but mask.frame is {frame}")
    return SkyMap(weights.clip(0, 1, out=weights), stored.frame)


def _log_mask_rules(path: Path, weights: SkyMap, nside: int) -> None:
    if between := np.count_nonzero((weights.values > 0) & (weights.values < 1)):
        log.info("%s has %d pixels between 0 and 1: those above 0.5 are kept", path.name, between)
    if weights.nside != nside:
        rule = "each takes its parent's value"
        if weights.nside > nside:
            rule = "those whose sub-pixels average above 0.5 are kept"
        log.info("%s has Nside %d. Of the pixels at %d, %s", path.name, weights.nside, nside, rule)


def in_mask_frame(sky_map: SkyMap, mask_frame: Frame | None, rotate: bool, name: str) -> SkyMap:
    """The map in the mask's frame. One whose frame is not stated is taken to be there already."""
    if sky_map.frame is None and rotate:
        log.warning("%s states no frame (COORDSYS), so it is not rotated", name)
    if sky_map.frame is None or mask_frame is None or sky_map.frame == mask_frame:
        return sky_map
    _require_rotation(rotate, name, sky_map.frame, mask_frame)
    return SkyMap(rotate_sky(sky_map.values, sky_map.frame, mask_frame), mask_frame)


def _require_rotation(rotate: bool, name: str, frame: Frame, mask_frame: Frame) -> None:
    if not rotate:
        raise InputError(
            f"{name} is in the {frame} frame and the mask in the {mask_frame} frame. "
            f"Use a mask in the {frame} frame, or set mask.rotate_maps to true"
        )
    log.info("Rotating %s from the %s frame to the %s", name, frame, mask_frame)


def load_beam(instrument: Instrument, lmax: int, *, polarized: bool) -> FloatArray:
    """b_ℓ from ℓ = 0."""
    if instrument.beam_file is not None:
        return read_beam(
            instrument.beam_file,
            lmax,
            polarized=polarized,
            column=instrument.beam_column,
            squared=instrument.beam_squared,
        )
    if instrument.fwhm_arcmin is None:
        raise InputError("the beam is not given. Set fwhm_arcmin (0 for none) or beam_file")
    return gaussian_beam(instrument.fwhm_arcmin, lmax, polarized=polarized)


def load_spectra(table: SpectrumFile, lmax: int) -> FloatArray:
    """A sky's EE and BB, as C_ℓ in µK² from ℓ = 0."""
    return read_spectra(
        table.file,
        ("EE", "BB"),
        form=table.form,
        lmax=lmax,
        columns=table.columns,
        unit=UnitChoice(given=table.unit, key="prior.spectrum.unit"),
        is_noise=False,
    )


def tabulated_lmax(instrument: Instrument, spectrum: SpectrumFile | None) -> int | None:
    """The last ℓ that the tables of the beam and of the spectrum both reach, if there are any."""
    tables = [(instrument.beam_file, instrument.beam_column)]
    if spectrum is not None:
        tables.append((spectrum.file, spectrum.columns[0] if spectrum.columns else None))
    lasts = [int(read_ell_table(path, column).ell.max()) for path, column in tables if path]
    return min(lasts, default=None)


def load_noise(
    instrument: Instrument,
    nside: int,
    lmax: int,
    *,
    frame: Frame | None = None,
    rotate: bool = False,
    polarized: bool = True,
    frequency_ghz: float | None = None,
    bandpass: Bandpass | None = None,
) -> Noise:
    """The noise of one Stokes map at `nside`. `frame` and `rotate` are the mask's."""
    weight, relative_variance, anisotropy, to_mean = 1.0, None, None, 1.0
    unit = UnitChoice(frequency_ghz=frequency_ghz, bandpass=bandpass)
    if path := instrument.hits_file or instrument.variance_file:
        stored, anisotropy = _read_weights(path, instrument, polarized, unit)
        weights = stored.values[0]
        if frame and stored.frame and frame != stored.frame:
            _require_rotation(rotate, str(path), stored.frame, frame)
            weights = rotate_nearest(weights, stored.frame, frame)
            if anisotropy is not None:
                log.info(
                    "%s is rotated, so Q and U both get the mean of their variances", path.name
                )
                anisotropy = None
        if anisotropy is not None:
            anisotropy = _regraded_anisotropy(anisotropy, weights, nside)
        weight, relative_variance = depth_pattern(weights, nside)
        if instrument.depth_at == "deepest":
            to_mean = float(stored.values.max()) / pixel_area_sr(stored.nside) / weight
    if (table := instrument.noise_spectrum) is not None:
        (cl,) = read_spectra(
            table.file,
            ["BB" if polarized else "TT"],
            form=table.form,
            lmax=lmax,
            columns=None if table.column is None else [table.column],
            unit=replace(unit, given=table.unit, key="noise_spectrum.unit"),
        )
        return Noise.of_spectrum(to_mean * cl, relative_variance)
    knee = (instrument.knee_ell, instrument.knee_slope) if instrument.knee_ell else None
    white_cl = to_mean * _white_cl(instrument, weight)
    return replace(Noise.with_knee(white_cl, knee, lmax, relative_variance), anisotropy=anisotropy)


def _regraded_anisotropy(anisotropy: FloatArray, weights: FloatArray, nside: int) -> FloatArray:
    """That of a mean of sub-pixels with these weights."""
    total = regrade(weights, nside)
    return regrade(anisotropy * weights, nside) / np.where(total > 0, total, 1)


def _read_weights(
    path: Path, instrument: Instrument, polarized: bool, unit: UnitChoice
) -> tuple[SkyMap, FloatArray | None]:
    """Hits, or inverse variance in 1/µK², with 0 where unobserved; and the anisotropy."""
    if instrument.hits_file is not None:
        hits = read_plain_map(path, "hits", column=instrument.hits_column, polarized=polarized)
        weights, frame, anisotropy = np.nan_to_num(hits.values, copy=False), hits.frame, None
    else:
        variance = read_variance(
            path,
            replace(unit, given=instrument.variance_unit, key="variance_unit"),
            polarized=polarized,
            columns=instrument.variance_columns,
            form=instrument.variance_form,
        )
        weights, frame, anisotropy = variance.values, variance.frame, variance.anisotropy
        np.divide(1, weights, out=weights, where=weights > 0)
    if weights.min() < 0 or not weights.any():
        fault = "negative values" if weights.any() else "no observed pixel"
        kind = "hits" if instrument.hits_file else "variance"
        raise InputError(f"{path} is not a map of {kind}: it has {fault}")
    return SkyMap(weights, frame), anisotropy


def _white_cl(instrument: Instrument, mean_weight_per_sr: float) -> float:
    if instrument.noise_uk_arcmin is not None:
        return white_noise_cl(instrument.noise_uk_arcmin)
    if instrument.sigma0_uk is not None:
        return float(instrument.sigma0_uk**2 / mean_weight_per_sr)
    if instrument.variance_file is not None:
        return float(1 / mean_weight_per_sr)
    raise InputError(
        "the noise is not given. Set noise_uk_arcmin (0 for none), noise_spectrum, "
        "variance_file, or sigma0_uk with hits_file"
    )


def load_theory(cosmology: Cosmology, lmax: int) -> Theory:
    """CAMB's spectra, kept in the cache folder where that can be written."""
    computed_lmax = -(-lmax // _THEORY_LMAX_STEP) * _THEORY_LMAX_STEP
    key = repr((cosmology, computed_lmax, ACCURACY, metadata.version("camb"))).encode()
    path = cache_folder() / "theory" / f"{hashlib.sha256(key).hexdigest()[:24]}.npz"
    try:
        with path.open("rb") as file:  # the archive's checksum catches a damaged entry
            spectra = np.load(file)["spectra"]
    except (OSError, EOFError, ValueError, BadZipFile):
        log.info("Running CAMB to ℓ = %d. Its spectra are kept for later runs", computed_lmax)
        theory = camb_spectra(cosmology, computed_lmax)
        spectra = np.array([theory.lensed_scalar, theory.tensor_per_r])
        with suppress(OSError), atomic(path) as partial:
            np.savez(partial, spectra=spectra)
    return Theory(*spectra[..., : lmax + 1])
