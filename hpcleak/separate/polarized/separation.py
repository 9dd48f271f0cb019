"""From the channels' band sums to their noise, angles, gains and foregrounds, and the weights."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import null_space

from hpcleak.arrays import FloatArray
from hpcleak.errors import InputError
from hpcleak.separate.polarized.experiment import PolarizedExperiment
from hpcleak.separate.polarized.fit import Blocks, Fit, fit_blocks
from hpcleak.separate.polarized.model import CMB, BlockModel, Parameters
from hpcleak.separate.polarized.noise import smooth_ratio
from hpcleak.separate.polarized.priors import prior_for
from hpcleak.separate.polarized.sums import ChannelSums, Expected
from hpcleak.spectra.angles import Angles, fit_angles
from hpcleak.spectra.cross import CrossSpectra

_STATED_NOISE_SIGMA = 0.2  # in the logarithm of the power: of each channel, and of all together
_ROUNDING = 1e-12  # of a map's power
_MAX_ROUNDS = 5
_SETTLED_CHI2 = 0.3


@dataclass(frozen=True, kw_only=True)
class Separation:
    """Arrays over blocks have the shape (E B, bands). `cross` has the angles taken out."""

    experiment: PolarizedExperiment
    expected: Expected
    cross: CrossSpectra
    angles: Angles
    fit: Fit

    def _by_field(self, blocks: FloatArray) -> FloatArray:
        return blocks.reshape(2, -1, *blocks.shape[1:])

    @cached_property
    def weights(self) -> FloatArray:
        """With the channels along a last axis. They undo the gains."""
        return self._by_field(self.fit.weights)

    @property
    def weight_errors(self) -> FloatArray:
        return self._by_field(self.fit.weight_errors)

    @property
    def gains(self) -> FloatArray:
        return self.fit.covariance.gains

    @cached_property
    def errors(self) -> Parameters:
        return Parameters(np.sqrt(np.diag(self.fit.errors)), self.gains.size)

    @property
    def channel_noise(self) -> FloatArray:
        return self._by_field(self.fit.covariance.noise)

    @property
    def noise_ratio(self) -> FloatArray:
        """Each channel's noise power in the fitted bands, over that which it states."""
        modes = self._by_field(self.fit.blocks.modes)[..., None] * self.experiment.alive + 1e-30
        ratio = self.channel_noise / self.expected.channel_noise
        return np.average(ratio, axis=(0, 1), weights=modes)

    @property
    def noise(self) -> FloatArray:
        """What the weights leave of it."""
        return self._left_of(self.fit.covariance.noise_matrix)

    def _left_of(self, covariance: FloatArray) -> FloatArray:
        weights = self.fit.weights
        return self._by_field(np.einsum("bi,bij,bj->b", weights, covariance, weights))

    @cached_property
    def _widened(self) -> Fit:
        return replace(self.fit, prior=self.fit.prior.widened(self.fit.covariance.at))

    @property
    def mean_gain(self) -> float:
        """It rests on ΛCDM's EE, so maps and bandpowers keep it, and only r has it taken out."""
        return float(np.exp(np.log(self.gains).mean()))

    def uncertainty(self, with_residual: bool, with_mean_gain: bool = True) -> FloatArray:
        """The covariance that the parameters' errors add to the CMB's EE and BB sums.

        Sums under the weights of least variance are independent of those errors. What wary weights
        add to them is not: the fit follows it, and so takes part of its scatter out.
        """
        slopes, at = self.fit.floor_slopes(with_residual, is_wary=False), self.fit.covariance.at
        added = self.fit.floor_slopes(with_residual) - slopes
        if not with_mean_gain:
            gains = Parameters(np.zeros_like(at.vector), at.channels)
            gains.ln_gains[:] = 1 / at.channels
            slopes -= 2 * np.outer(at.local[:, CMB] * self.expected.cmb.ravel(), gains.vector)
        errors, scale = self._widened.errors, (self.expected.cmb + self.noise).reshape(-1, 1)
        slopes, added = slopes / scale, added / scale
        values, vectors = np.linalg.eigh(slopes @ errors @ slopes.T - added @ errors @ added.T)
        return (scale * vectors * values.clip(0)) @ (scale * vectors).T

    @cached_property
    def residual(self) -> FloatArray:
        """What they leave of the foregrounds."""
        last_step = self._by_field(self.fit.floor_slopes() @ self._widened.step)
        return self._left_of(self.fit.covariance.foregrounds) + last_step

    @cached_property
    def sums(self) -> FloatArray:
        """The cleaned map's EE, BB and EB, with what the weights cancel by chance put back."""
        sums = self.cross.weighted(self.weights)
        sums[:2] += self._by_field(self.fit.cancelled)
        return sums


def usable_combinations(experiment: PolarizedExperiment, noise: FloatArray) -> FloatArray:
    """For each block, those of the live channels that meet the constraints, in units of noise."""
    count = len(experiment.channels)
    usable = np.zeros((len(noise), count, count))
    for block, alive, variance in zip(
        usable, np.tile(experiment.alive, (2, 1)), noise, strict=True
    ):
        scale = variance[alive] ** -0.5
        rows = experiment.nulled[:, alive] * scale
        free = np.eye(alive.sum())
        if len(rows):
            free = null_space(rows / np.linalg.norm(rows, axis=1, keepdims=True), rcond=1e-10)
        if np.linalg.norm(scale @ free) < 1e-6 * np.linalg.norm(scale):
            raise InputError(
                f"{alive.sum()} live channels cannot keep the CMB and null {len(rows)} spectra: "
                f"that takes {len(rows) + 1} different frequencies. Use fewer constraints"
            )
        block[alive, : free.shape[1]] = scale[:, None] * free
    return usable


def channel_noise(
    experiment: PolarizedExperiment, expected: Expected, sums: ChannelSums
) -> tuple[FloatArray, FloatArray]:
    """As splits measure it, or else as stated; and the covariance of the logarithm of its level."""
    noise, is_stated = expected.channel_noise.copy(), sums.nulls == 0
    covariance = _STATED_NOISE_SIGMA**2 * (
        np.outer(is_stated, is_stated) + np.diag(1.0 * is_stated)
    )
    power = np.einsum("bii->i", sums.both.power(0))
    for channel in np.flatnonzero(sums.nulls).tolist():
        alive = experiment.alive[:, channel]
        used = alive & experiment.is_fitted[0]
        counted = (used if used.any() else alive) * sums.nulls[channel]
        ratio = sums.null_sums[..., channel] / noise[..., channel]
        if sums.null_sums[0, :, channel].sum() < _ROUNDING * power[channel]:
            name = experiment.channels[channel].name
            raise InputError(f"the splits of channel {name} are equal, and need independent noise")
        smooth, covariance[channel, channel] = smooth_ratio(
            ratio, counted * expected.modes, experiment.centres
        )
        noise[..., channel] *= smooth
    return noise, covariance


def separate(experiment: PolarizedExperiment, expected: Expected, sums: ChannelSums) -> Separation:
    """The model and the angles are fitted in turn, until the angles stay put."""
    count, bands = len(experiment.channels), len(experiment.bands)
    noise, ln_noise_covariance = channel_noise(experiment, expected, sums)
    unit, cmb, noise = expected.unit.ravel(), expected.cmb.ravel(), noise.reshape(-1, count)
    model = BlockModel(experiment.passbands, unit, cmb, noise, sums.nulls == 0)
    prior = prior_for(experiment.centres, ln_noise_covariance)
    usable = usable_combinations(experiment, model.noise)
    modes, better = (expected.modes * experiment.is_fitted).ravel(), Angles.none(count)
    at = None
    for attempt in range(_MAX_ROUNDS):
        angles, cross = better, better.taken_out(sums.both)
        blocks = Blocks(cross.blocks, modes, usable)
        fit = fit_blocks(model, blocks, prior.cooled(at) if at else prior, at)
        at = fit.covariance.at
        wiener = (fit.covariance.signal @ fit.precision)[:bands]
        better = fit_angles(sums.both, modes[bands:], fit.precision[bands:], wiener)
        if attempt and better.chi_squared(angles.radians) < _SETTLED_CHI2:
            break
    return Separation(experiment=experiment, expected=expected, cross=cross, angles=angles, fit=fit)
