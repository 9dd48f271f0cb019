"""Take from the channels what the dust's index field makes, and fit the model to what is left.

The field is found from combinations of channels that hold no CMB, so it cannot take any CMB
away. Whatever it fails to explain is still the model's to find, as it would be without it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpcleak.arrays import ComplexArray, FloatArray
from hpcleak.seeds import stream
from hpcleak.separate.polarized.experiment import PolarizedExperiment, weighted_map
from hpcleak.separate.polarized.fit import fit_blocks
from hpcleak.separate.polarized.index_field import IndexFilter, first_law
from hpcleak.separate.polarized.model import Leftover
from hpcleak.separate.polarized.moments import (
    DUST,
    DUST_TILT,
    IS_DUST,
    SYNCHROTRON,
    SYNCHROTRON_TILT,
)
from hpcleak.separate.polarized.separation import Separation
from hpcleak.separate.polarized.sums import ChannelSums
from hpcleak.sky.transforms import analyse, lmax_of, scaled, synthesise
from hpcleak.spectra.cross import CrossSpectra

MapFilter = Callable[[list[FloatArray]], ComplexArray]
_FIELD_NSIDE = 48  # the field ends at twice this ℓ, past which r has little say
_LAW_NSIDE = 32
_SIMULATIONS = 7  # with the template, their maps fill one batch of the filter
# Synchrotron is patchy and partly follows the dust, so the field would take it up.
_NULLED = [DUST, SYNCHROTRON, SYNCHROTRON_TILT]


@dataclass(frozen=True, kw_only=True)
class TiltTemplate:
    """The dust times its index field, as Q and U in µK_RJ and as filtered a_ℓm.

    The channels see it with `spectrum`, of shape (E B, bands, channels).
    """

    maps: FloatArray
    alm: ComplexArray
    spectrum: FloatArray
    leftover: Leftover

    def taken_out(self, experiment: PolarizedExperiment, alm: ComplexArray) -> ComplexArray:
        """Of the channels' filtered a_ℓm."""
        spectrum = experiment.per_ell(self.spectrum).swapaxes(0, 1)[..., : lmax_of(alm) + 1]
        return alm - scaled(self.alm, spectrum)


def _nulling(precision: FloatArray, spectra: FloatArray) -> FloatArray:
    """The precision of those combinations of channels that null the rows of `spectra`."""
    pulls = spectra @ precision
    return precision - pulls.mT @ np.linalg.solve(pulls @ spectra.mT, pulls)


@dataclass(frozen=True)
class _Weights:
    """For a map of the dust and one of its tilt, of shape (blocks, channels). Neither has CMB."""

    separation: Separation

    def by_field(self, blocks: FloatArray) -> FloatArray:
        return blocks.reshape(2, -1, blocks.shape[-1])

    @cached_property
    def dust(self) -> FloatArray:
        fit = self.separation.fit
        precision = _nulling(fit.precision, self.separation.gains[None])
        return np.einsum("bi,bij->bj", fit.covariance.weighted[:, DUST], precision)

    @cached_property
    def tilt(self) -> FloatArray:
        fit = self.separation.fit
        nulled = np.vstack([self.separation.gains, fit.covariance.spectra[0, _NULLED]])
        spectrum = fit.covariance.spectra[:, DUST_TILT]
        weights = np.einsum("bi,bij->bj", spectrum, _nulling(fit.precision, nulled))
        return weights / np.sum(weights * spectrum, axis=1, keepdims=True)

    @cached_property
    def _with_dust(self) -> FloatArray:
        """The covariance of the tilt's map with the channels' dust, through all its moments."""
        covariance = self.separation.fit.covariance
        moments = covariance.higher_moments[:, IS_DUST[DUST_TILT:]]
        return np.einsum("bki,bkj,bj->bi", moments, moments, self.tilt)

    @cached_property
    def spectrum(self) -> FloatArray:
        """That of the dust which the tilt's map foretells."""
        return self._with_dust / np.sum(self._with_dust * self.tilt, axis=1, keepdims=True)

    @cached_property
    def _with_error(self) -> FloatArray:
        """The covariance of the tilt's error with the channels' foregrounds, and their noise."""
        covariance = self.separation.fit.covariance
        foregrounds = np.einsum("bij,bj->bi", covariance.foregrounds, self.tilt) - self._with_dust
        return np.array([foregrounds, covariance.noise * self.tilt])

    @cached_property
    def _error_power(self) -> FloatArray:
        return np.sum(self._with_error * self.tilt, axis=(0, 2))

    @cached_property
    def error_cl(self) -> FloatArray:
        """Of the tilt's E and B. The other foregrounds in it count as more noise."""
        experiment = self.separation.experiment
        stated = self.separation.expected.channel_noise.reshape(self.tilt.shape)
        excess = self._error_power / np.sum(self.tilt**2 * stated, axis=1)
        squares = experiment.per_ell(self.by_field(self.tilt**2 * excess[:, None]))
        return np.sum(squares * experiment.noise_cl, axis=1)

    @cached_property
    def root_depth(self) -> FloatArray:
        """Evens out the tilt's noise over the mask, and is 0 outside."""
        experiment, modes = self.separation.experiment, self.separation.fit.blocks.modes
        shares = modes / self._error_power @ (self._with_error[1] * self.tilt)
        variances = [np.where(experiment.mask, c.relative_variance, 1) for c in experiment.channels]
        return np.sqrt(experiment.mask / np.average(variances, 0, shares), dtype=np.float32)

    def leftover(self, missed: FloatArray, with_error: FloatArray) -> Leftover:
        """From the band sums of what the template misses: with itself, and with the tilt's error.

        The template follows that error a little, and so takes part of it out of the channels.
        """
        shared = self.spectrum * (with_error / self._error_power)[:, None]
        half = self._with_error[..., None] * shared[:, None]
        foregrounds, noise = half + half.mT
        return Leftover(
            weights=self.tilt * self.separation.gains,
            spectrum=self.spectrum / self.separation.gains,
            missed=missed,
            foregrounds=foregrounds,
            noise=noise,
            before=self.separation.fit.covariance.at.local,
        )


def can_find_template(experiment: PolarizedExperiment) -> bool:
    """Every band must have a map of the tilt. A constraint may have nulled that, or the dust."""
    frequency_ghz = np.array([each.frequency_ghz for each in experiment.channels])
    fewest = min(np.unique(frequency_ghz[alive]).size for alive in experiment.alive)
    return fewest >= len(_NULLED) + 2 and not len(experiment.nulled)


def _index_filter(weights: _Weights, dust: FloatArray) -> IndexFilter:
    """With a first guess at the field's law. `dust` has its depth evened out."""
    experiment, fit = weights.separation.experiment, weights.separation.fit
    is_used = experiment.is_fitted @ experiment.bands.members(experiment.resolution.lmax)
    variance = np.exp(fit.covariance.at.local[fit.blocks.modes > 0, DUST_TILT]).mean()
    return IndexFilter(dust, weights.error_cl, is_used, first_law(variance))


def find_template(
    separation: Separation, sums: ChannelSums, filtered: MapFilter, filter_depth: FloatArray
) -> TiltTemplate:
    """`filtered` is the channels' filter, which gives each pixel the weight `filter_depth`."""
    experiment, weights = separation.experiment, _Weights(separation)
    nside, root = experiment.resolution.nside, weights.root_depth
    maps = separation.angles.taken_out_of_maps(sums.maps) * root
    dust, tilt = (
        weighted_map(experiment, weights.by_field(each), maps, iterations=0) * experiment.mask
        for each in (weights.dust, weights.tilt)
    )
    wiener, rng = _index_filter(weights, dust).coarser(_FIELD_NSIDE), stream(0, "index field")
    tilt_alm = analyse(tilt, wiener.lmax, iterations=0)
    wiener = replace(wiener, law=wiener.coarser(_LAW_NSIDE).best_law(tilt_alm, rng))

    as_observed = 1 / np.where(experiment.mask, root, np.inf)
    field = wiener.field(wiener.solve(tilt_alm), nside)
    # A mean would subtract the noise of the dust's map too. The model's own index takes it up.
    made = [dust * (field - np.float32(np.average(field, weights=filter_depth)))]
    for _ in range(_SIMULATIONS):
        truth, error, found = wiener.simulated(rng)
        made += [dust * wiener.field(truth - found, nside), synthesise(error, nside)]
    alm = filtered([each * as_observed for each in made])
    pairs = np.split(alm[1:], _SIMULATIONS)
    mean = np.mean([CrossSpectra.of(a, experiment.bands, sums.per_ell).blocks for a in pairs], 0)
    return TiltTemplate(
        maps=made[0] * as_observed,
        alm=alm[0],
        spectrum=weights.by_field(weights.spectrum),
        leftover=weights.leftover(*mean[:, 0].T),
    )


def without_template(
    separation: Separation, sums: ChannelSums, template: TiltTemplate
) -> Separation:
    """The angles stay as they were fitted."""
    experiment, fit, angles = separation.experiment, separation.fit, separation.angles
    alm = template.taken_out(experiment, angles.turned_back(sums.alm, sums.turned_alm))
    cross = CrossSpectra.of(alm, experiment.bands, sums.per_ell)
    cross.sums[1, 1] += angles.absorbed
    model = replace(fit.covariance.model, leftover=template.leftover)
    refit = fit_blocks(model, replace(fit.blocks, sums=cross.blocks), fit.prior, fit.covariance.at)
    return replace(separation, cross=cross, fit=refit)
