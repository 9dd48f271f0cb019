"""The ILC with local weights: clean each scale, then add up the map, its error and its spectrum.

Each region's weights have a Gaussian posterior, and are integrated out. The chains draw the gains,
each scale's mean weights, the remnant and the spectrum.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from hpcleak.arrays import BoolArray, ComplexArray, FloatArray
from hpcleak.errors import InputError
from hpcleak.separate.gibbs.bandpowers import Spread
from hpcleak.separate.gibbs.cut_sky import monopole_and_dipole
from hpcleak.separate.gibbs.experiment import require_distinct
from hpcleak.separate.gibbs.fit import SkyFit
from hpcleak.separate.gibbs.gains import Gains
from hpcleak.separate.gibbs.kernels import Model
from hpcleak.separate.gibbs.local import CleanedScale, cleaned_scale
from hpcleak.separate.gibbs.local_sky import LocalExperiment
from hpcleak.separate.gibbs.model import require_positive_power
from hpcleak.separate.gibbs.needlets import resized
from hpcleak.separate.gibbs.pixels import GaussianMap
from hpcleak.separate.gibbs.remnant import family_covariances
from hpcleak.separate.gibbs.scatter import bound_remnant
from hpcleak.separate.gibbs.screening import gains_of, require_one_plane
from hpcleak.separate.gibbs.whitened import WhitenedSky
from hpcleak.sky.foregrounds import nulled_spectra
from hpcleak.sky.instrument import gaussian_beam
from hpcleak.sky.masks import TRUSTED_LEVEL, smooth_mask
from hpcleak.sky.pixels import regrade
from hpcleak.sky.transforms import analyse, dl_per_cl, lmax_of, nside_of, scaled, synthesise

_QUIET_SIGMAS = 6  # of the best bin's error: with a brighter remnant, a tile has no part in D_ℓ
_CANCELLED_WEIGHT = 10  # the same goes for a tenth as much CMB cancelled by chance
_COHERENT_SHARE = 0.5
_PLANE_NSIDE, _PLANE_FWHM_ARCMIN = 16, 540


class Sharing(Protocol):
    """Does `work(0)` up to `work(count − 1)`, wherever it likes, and gives the results in order."""

    def __call__(self, count: int, work: Callable[[int], Any], /) -> list[Any]: ...


def in_turn(count: int, work: Callable[[int], Any]) -> list[Any]:
    return [work(index) for index in range(count)]


def cleaned_scales(
    experiment: LocalExperiment,
    alm: ComplexArray,
    *,
    checked: bool,
    share: Sharing = in_turn,
) -> tuple[Gains, list[CleanedScale]]:
    """`alm` has the shape (splits, channels, a_ℓm). The whole data is the splits' mean."""
    options, scales, nominal = experiment.options, experiment.scales, experiment.nominal_gains
    splits, whole = (alm, alm.mean(axis=0)) if len(alm) > 1 else (alm[:0], alm[0])
    sky, bandpasses = experiment.harmonics(whole), [each.bandpass for each in experiment.channels]

    def calibrate(_: int) -> Gains:
        if checked:
            require_distinct(experiment.channels, whole[:, : experiment.lmax].real)
            require_one_plane(experiment.names, _smooth_maps(experiment, whole))
        return gains_of(experiment.names, sky, options, nominal, checked=checked)

    (gains,) = share(1, calibrate)
    nulled, families = (
        nulled_spectra(options.constraints, bandpasses),
        family_covariances(bandpasses),
    )

    def clean(index: int) -> CleanedScale:  # the costliest first
        scale = scales[-1 - index]
        return cleaned_scale(sky, scale, splits, gains=gains, nulled=nulled, families=families)

    return gains, share(len(scales), clean)[::-1]


def _smooth_maps(experiment: LocalExperiment, alm: ComplexArray) -> FloatArray:
    beam = gaussian_beam(_PLANE_FWHM_ARCMIN, 3 * _PLANE_NSIDE, polarized=False)
    maps = [
        synthesise(scaled(resized(one[None], beam.size - 1), beam), _PLANE_NSIDE) for one in alm
    ]
    return np.where(regrade(experiment.observed, _PLANE_NSIDE) > 0, np.concatenate(maps), np.nan)


def local_fit(experiment: LocalExperiment, gains: Gains, parts: Sequence[CleanedScale]) -> SkyFit:
    lmax, trusted, nside = experiment.lmax, experiment.trusted, nside_of(experiment.observed)
    alm = np.sum([resized(each.alm, lmax) for each in parts], axis=0)
    windows = np.array([np.pad(each.window, (0, lmax - each.lmax)) for each in experiment.scales])
    kept = regrade(trusted, nside)
    remnants = [
        part.remnant_variance / scale.variance(experiment.levels.least_cl(scale), scale.window)
        for part, scale in zip(parts, experiment.scales, strict=True)
    ]
    flaws = [*remnants, *(_CANCELLED_WEIGHT * part.cancelled_share for part in parts)]
    worst = np.maximum.reduce([regrade(each, nside) for each in flaws])
    taper = _taper(experiment, kept == 1, worst)
    variance, noise_cl, unevenness = _noise(experiment, parts, windows, taper)
    whitened = WhitenedSky(
        options=experiment.options,
        taper=taper,
        fiducial_cl=experiment.fiducial_cl[: lmax + 1],
        noise_cl=noise_cl,
        unevenness=unevenness,
    )
    spread = whitened.spread()
    binning = whitened.binning_of(spread)

    def as_dl(shares: Sequence[FloatArray]) -> FloatArray:
        """From each scale's share of the cleaned map's variance, tile by tile."""
        means = [np.average(regrade(each, nside), weights=taper**2) for each in shares]
        return whitened.expected_dl(binning, means @ windows * whitened.map_cl)

    cancelled = as_dl([part.cancelled_share for part in parts])
    noise_dl = whitened.expected_dl(binning, noise_cl)
    signal_dl = whitened.measured_dl(binning, alm[:1]) + cancelled - noise_dl
    model = _model(
        experiment, spread, gains, parts, windows, (signal_dl, noise_dl, as_dl(remnants))
    )
    variance += sum(regrade(p.weights_variance + p.remnant_variance, nside) for p in parts)
    variance += _offset_variance(parts[0], kept)
    counts = (2 * np.arange(experiment.signal_cl.size) + 1) / (4 * np.pi)
    variance += counts[lmax + 1 :] @ experiment.signal_cl[lmax + 1 :]
    std_uk = regrade(np.sqrt(variance), nside_of(trusted))[trusted].astype(np.float32)
    return SkyFit(
        model=model,
        pixels=GaussianMap(trusted, trusted_values(alm[:1], trusted, kept), std_uk),
        spread=spread,
        windows=binning.windows,
        fiducial_cl=whitened.fiducial_cl,
        band_ells=np.array([np.flatnonzero(each)[[0, -1]].clip(2) for each in windows]).T,
        binary_mask=trusted,
        smooth_mask=taper,
        cancelled_dl=cancelled,
        bandpowers_of=lambda other: whitened.measured_dl(binning, analyse(other[None], lmax)),
        cleaned_splits=lambda _: np.array(
            [trusted_values(a[None], trusted, kept) for a in alm[1:]]
        ),
    )


def trusted_values(alm: ComplexArray, trusted: BoolArray, kept: FloatArray) -> FloatArray:
    """The map without its monopole and dipole there. `kept` is `trusted`, averaged coarsely."""
    nside, root = nside_of(kept), np.sqrt(kept)
    coarse = synthesise(resized(alm, min(3 * nside - 1, lmax_of(alm))), nside)[0]
    shapes = monopole_and_dipole(kept.size)
    fitted = np.linalg.lstsq((shapes * root).T, coarse * root)[0] @ shapes
    offsets = resized(analyse(fitted[None], 1, iterations=1).astype(alm.dtype), lmax_of(alm))
    return synthesise(alm - offsets, nside_of(trusted))[0, trusted]


def _offset_variance(largest: CleanedScale, kept: FloatArray) -> float:
    """A weight's error has one sign all over a bright place, and so moves the map's offsets."""
    sigma = regrade(np.sqrt(largest.weights_variance), nside_of(kept))[kept > 0]
    return float(_COHERENT_SHARE * (sigma.mean() - np.median(sigma))) ** 2


def _taper(experiment: LocalExperiment, kept: BoolArray, remnant_share: FloatArray) -> FloatArray:
    """The mask, drawn back and smoothed, without the places where the foreground stays bright."""
    fwhm_arcmin = experiment.options.mask_fwhm_arcmin
    if kept.any():
        quiet = _QUIET_SIGMAS * np.sqrt(2 / experiment.options.bins.modes.max())
        kept = kept & (remnant_share <= max(quiet, 3 * np.median(remnant_share[kept])))
    core = kept & (smooth_mask(kept, fwhm_arcmin) >= TRUSTED_LEVEL)
    if not core.any():
        raise InputError(
            f"the patch is too small: nothing is left once the mask is smoothed by "
            f"{fwhm_arcmin:g}′. Lower ilc.mask_fwhm_arcmin"
        )
    return smooth_mask(core, fwhm_arcmin)


def _noise(
    experiment: LocalExperiment,
    parts: Sequence[CleanedScale],
    windows: FloatArray,
    taper: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The cleaned map's noise: each coarse pixel's variance, its C_ℓ, and its unevenness."""
    nside, counts = nside_of(taper), (2 * np.arange(windows.shape[1]) + 1) / (4 * np.pi)
    variance, noise_cl, unevenness = np.zeros(taper.size), np.zeros(counts.size), []
    squared, previous = taper**2 / np.sum(taper**2), None
    for index, part in enumerate(parts):
        weights = regrade(part.weights.T, nside)
        for other, factor in ((weights, windows[index]), (previous, 2 * windows[index - 1])):
            if other is not None:
                local = weights * other * experiment.relative_noise
                spectra = experiment.levels.noise_cl * windows[index] * factor
                variance += (added := spectra @ counts @ local)
                noise_cl += local @ squared @ spectra
            if other is weights:
                mean = np.average(added, weights=squared)
                unevenness.append(np.average(added**2, weights=squared**2) / max(mean**2, 1e-300))
        previous = weights
    return variance, noise_cl, np.maximum(unevenness @ windows, 1)


def _model(
    experiment: LocalExperiment,
    spread: Spread,
    gains: Gains,
    parts: Sequence[CleanedScale],
    windows: FloatArray,
    spectra: tuple[FloatArray, FloatArray, FloatArray],
) -> Model:
    """Here y is the error of a scale's mean weights. `spectra`: the signal, noise and remnant."""
    (signal_dl, noise_dl, remnant_dl), bins, terms = spectra, spread.bins, len(gains.errors)
    channels, means = len(gains.mean), spread.bins.means(experiment.lmax)
    first, second = np.tril_indices(channels + 1)
    power = np.zeros((len(bins), len(parts), first.size))
    power[..., -1] = signal_dl[:, None] * (means @ windows.T)
    padded = [np.vstack([p.mean_errors[terms:], np.zeros((channels, channels))]) for p in parts]
    fiducial_dl = experiment.fiducial_cl[: experiment.lmax + 1] * dl_per_cl(experiment.lmax)
    model = Model(
        to_masked=np.empty((len(bins), 0)),
        masked_noise=np.empty(0),
        band_start=np.zeros(len(parts) + 1, int),
        cross=np.empty((0, first.size)),
        basis=np.array([np.vstack([np.eye(channels), part.mean_weights]) for part in parts]),
        scatter=np.array(
            [np.transpose(np.linalg.qr(each, mode="r")) for each in padded], order="C"
        ),
        power=power.reshape(len(bins), -1),
        noise=np.zeros((len(bins), len(parts) * channels)),
        dof=spread.dof,
        least_power=1e-12 * means @ fiducial_dl,
        prior=np.tile((first == second).astype(float), (len(parts), 1)),
        gains=gains.mean,
        gain_errors=np.ascontiguousarray(gains.errors),
        gain_pull=np.array([part.mean_errors[:terms].T for part in parts], order="C"),
        steady_noise=noise_dl,
        remnant=remnant_dl.clip(0),
    )
    require_positive_power(bins, model)
    bound_remnant(model)
    return model
