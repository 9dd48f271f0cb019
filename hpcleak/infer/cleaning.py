"""From the channels' maps to the band sums of the cleaned sky, its map, and r."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpcleak.arrays import ComplexArray, FloatArray
from hpcleak.backend.weighting import lanes_for
from hpcleak.infer.checks import Judgement, fine_faults, judge_sky, refused, screened_separation
from hpcleak.infer.cleaned_spectra import CleanedSpectra, LensingPrior, LikeliestR
from hpcleak.infer.r_posterior import Bounds, RPosterior
from hpcleak.separate.polarized.experiment import PolarizedExperiment, weighted_map
from hpcleak.separate.polarized.separation import Separation
from hpcleak.separate.polarized.sums import (
    ChannelMaps,
    ChannelSums,
    Expected,
    maps_to_filter,
    own_sums,
)
from hpcleak.separate.polarized.template import TiltTemplate, find_template, without_template
from hpcleak.sky.transforms import scaled
from hpcleak.spectra.analysis import Analysis, Summariser
from hpcleak.spectra.angles import Angles
from hpcleak.spectra.band_model import BandModel
from hpcleak.spectra.bandpowers import Bandpowers
from hpcleak.spectra.cross import CrossSpectra
from hpcleak.spectra.poles import PolarCaps
from hpcleak.spectra.scalar_smoothing import smoothing_complaint


@dataclass(frozen=True)
class Cleaned:
    """`first` is fitted to the channels as they are, and `separation` to what `template` leaves.

    `faults` are the reasons to refuse the sky, which `force` has overridden.
    """

    first: Separation
    template: TiltTemplate | None
    separation: Separation
    spectra: CleanedSpectra
    faults: tuple[str, ...]

    @property
    def posterior(self) -> RPosterior:
        return self.spectra.posterior

    @property
    def likeliest(self) -> LikeliestR:
        return self.spectra.likeliest

    @cached_property
    def bandpowers(self) -> Bandpowers:
        """In the maps' own mean calibration."""
        separation, power = self.separation, self.separation.mean_gain**2
        errors = separation.uncertainty(bool(self.spectra.residual.any()), with_mean_gain=False)
        found = replace(self.spectra, uncertainty=errors).bandpowers
        return replace(found, dl_uk2=power * found.dl_uk2, covariance=power**2 * found.covariance)

    @property
    def residual_dl(self) -> FloatArray:
        """What was taken out of the BB bandpowers."""
        return self.separation.mean_gain**2 * self.spectra.residual_dl

    @property
    def angles(self) -> Angles:
        return self.separation.angles

    @property
    def verdict(self) -> Judgement:
        return judge_sky(self.separation, self.spectra, self.faults)

    def foreground_shift(self, foregrounds: ChannelSums) -> float:
        """What known foregrounds add to r, beyond the template and the residual."""
        experiment, alm = self.separation.experiment, foregrounds.alm
        if self.template:
            alm = self.template.taken_out(experiment, alm)
        cross = CrossSpectra.of(alm, experiment.bands, foregrounds.per_ell)
        left = cross.weighted(self.separation.weights)[1]
        return self.spectra.r_shift(left - self.spectra.residual[1])


@dataclass(frozen=True)
class ChannelFilter:
    """One filter for all channels, so that it commutes with their weights.

    `window`, if there is one, cuts the filtered skies further.
    """

    experiment: PolarizedExperiment
    analysis: Analysis
    model: BandModel
    window: Callable[[ComplexArray], ComplexArray] | None = None

    @cached_property
    def _summariser(self) -> Summariser:
        return Summariser(self.analysis, lanes_for(self.analysis.nside))

    @cached_property
    def _weights(self) -> FloatArray:
        """Of each band's filtered EE and BB, from ℓ = 0."""
        weights = self.model.weights * self.analysis.summary_scale[:, None]
        return np.pad(weights[:2], ((0, 0), (0, 0), (2, 0)))

    def __call__(self, maps: list[FloatArray]) -> ComplexArray:
        alm = self._summariser.filtered_alm([self.analysis.downgrade(each) for each in maps])
        return self.window(alm) if self.window else alm

    def sums_in(self, alm: ComplexArray) -> FloatArray:
        """Each filtered map's own EE and BB sums."""
        return own_sums(alm, self._weights)

    def own_sums(self, maps: list[FloatArray]) -> FloatArray:
        return self.sums_in(self(maps))

    def sums_of(self, maps: ChannelMaps, alm: ComplexArray) -> ChannelSums:
        """`alm` is the filtered `maps_to_filter`."""
        return ChannelSums.of(self.experiment, maps, alm, self._weights.sum(1))

    @cached_property
    def _caps(self) -> PolarCaps:
        return PolarCaps(self.analysis.filter)

    def smoothing_faults(self, weights: FloatArray, sums: ChannelSums) -> tuple[str, ...]:
        """Of Q and U as scalars. It is sought in the cleaned map, which has no foregrounds."""
        if self.model.is_of_filtered_maps:
            return ()
        alm = scaled(sums.alm, self.experiment.per_ell(weights).swapaxes(0, 1)).sum(0)
        complaint = self._caps.complaint(alm[1]) or smoothing_complaint(self.analysis.filter, alm)
        return (f"the cleaned map: {complaint}",) if complaint else ()


@dataclass(frozen=True, kw_only=True)
class Cleaning:
    """`noise_sums` are those of simulated noise: (skies, channels, E B, bands).

    `gap_leak` is the BB that the way to the common beam makes of E, in each band. Where it differs
    between channels, it has the shape (bands, channels, channels).
    """

    filter: ChannelFilter
    noise_sums: FloatArray
    gap_leak: FloatArray
    takes_template: bool
    marginalises_residual: bool
    r_prior: Bounds
    lensing: LensingPrior

    @cached_property
    def expected(self) -> Expected:
        by = self.filter
        return Expected.calibrated(by.experiment, by.analysis, by.model, self.noise_sums)

    def cross_sums(self, maps: ChannelMaps) -> ChannelSums:
        return self.filter.sums_of(maps, self.filter(maps_to_filter(maps)))

    def clean(
        self, sums: ChannelSums, *, force: bool = False, known: tuple[str, ...] = ()
    ) -> Cleaned:
        """Raises InputError for a sky that gives no r to trust, unless it is forced.

        `known` are the faults that the maps showed before they were summed.
        """
        refused(known, force)
        first, faults = screened_separation(self.filter.experiment, self.expected, sums, force)
        known += refused(self.filter.smoothing_faults(first.weights, sums), force)
        separation, template = first, None
        if self.takes_template and self.marginalises_residual and not faults:
            template = find_template(first, sums, self.filter, self.filter.analysis.filter.b_depth)
            separation = without_template(first, sums, template)
        residual = separation.residual * self.marginalises_residual
        model = self.filter.model
        leak, weights = self.gap_leak, separation.weights[1] * separation.gains
        leak = leak if leak.ndim == 1 else np.einsum("bi,bij,bj->b", weights, leak, weights)
        aliased = model.aliased + np.outer([0, 1], leak)
        spectra = CleanedSpectra(
            analysis=self.filter.analysis,
            model=replace(model, noise=separation.noise + residual, aliased=aliased),
            sums=separation.sums,
            residual=residual,
            uncertainty=separation.uncertainty(self.marginalises_residual),
            r_prior=self.r_prior,
            lensing=self.lensing,
        )
        faults = known + faults or fine_faults(separation, spectra, force)
        return Cleaned(first, template, separation, spectra, faults)


def cleaned_map(cleaned: Cleaned, maps_uk: FloatArray) -> FloatArray:
    """Q and U, with each band of E and of B under its own weights; NaN outside the mask."""
    separation, template = cleaned.separation, cleaned.template
    experiment, weights = separation.experiment, separation.weights
    maps = separation.angles.taken_out_of_maps(maps_uk * experiment.mask)
    if template:
        weights = np.dstack([weights, -np.sum(weights * template.spectrum, axis=-1)])
        maps = np.vstack([maps, [template.maps]])
    found = weighted_map(experiment, weights, maps, iterations=1)
    return np.where(experiment.mask, separation.mean_gain * found, np.nan)
