"""The likeliest model of the channels' band sums, found by Fisher scoring, and its weights.

The sums of a block are those of a number of Gaussian modes, so they follow a Wishart distribution
(Delabrouille et al. 2003).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from hpcleak.arrays import FloatArray
from hpcleak.separate.polarized.model import (
    CMB,
    LOCALS,
    NOISE,
    BlockModel,
    Covariance,
    Parameters,
)
from hpcleak.separate.polarized.moments import DUST_TILT, INDEX_SIGMA, SYNCHROTRON_TILT
from hpcleak.separate.polarized.priors import ModelPrior

# What a moment leaves is one Galaxy's, so it does not average out as noise does.
DISTRUST = 3.0
_MAX_STEPS = 80
_MAX_HALVINGS = 12
_CONVERGED = 0.02  # what another step would gain in ln L
_LONGEST_STEP, _LONGEST_GAIN = 1.5, 0.2  # in the logarithm of a power, and of a gain


@dataclass(frozen=True)
class Blocks:
    """`sums` has the shape (blocks, channels, channels), and so has `usable`.

    The columns of `usable` are the combinations of channels that a block may use, then zeros.
    """

    sums: FloatArray
    modes: FloatArray
    usable: FloatArray


@dataclass(frozen=True)
class Fit:
    blocks: Blocks
    prior: ModelPrior
    covariance: Covariance

    @cached_property
    def _root(self) -> FloatArray:
        usable = self.blocks.usable
        unused = np.eye(usable.shape[1]) * ~np.any(usable, 1, keepdims=True)
        return np.linalg.cholesky(usable.mT @ self.covariance.total @ usable + unused)

    @cached_property
    def whitening(self) -> FloatArray:
        """Takes the channels to modes of unit variance, and to zeros for those left out."""
        return np.linalg.solve(self._root, self.blocks.usable.mT)

    @cached_property
    def precision(self) -> FloatArray:
        return self.whitening.mT @ self.whitening

    @cached_property
    def white_sums(self) -> FloatArray:
        return self.whitening @ self.blocks.sums @ self.whitening.mT

    @cached_property
    def white_residuals(self) -> FloatArray:
        used = np.any(self.blocks.usable, 1, keepdims=True)
        return self.white_sums - np.eye(used.shape[-1]) * used

    @cached_property
    def cost(self) -> float:
        """−ln of the posterior. It is infinite where the covariance is not positive."""
        try:
            ln_det = 2 * np.log(np.einsum("bii->bi", self._root)).sum(1)
        except np.linalg.LinAlgError:
            return np.inf
        offset = self.covariance.at.vector - self.prior.mean
        misfit = self.blocks.modes @ (np.einsum("bii->b", self.white_sums) + ln_det)
        return float(misfit + offset @ self.prior.precision @ offset) / 2

    @cached_property
    def _white_derivatives(self) -> FloatArray:
        whitening = self.whitening[:, None]
        return whitening @ self.covariance.derivatives() @ whitening.mT

    @cached_property
    def _gradient_and_information(self) -> tuple[FloatArray, FloatArray]:
        at, half = self.covariance.at, self.blocks.modes[:, None, None] / 2
        rows = self._white_derivatives.reshape(*at.positions.shape, -1)
        slopes = half * rows @ self.white_residuals.reshape(len(rows), -1, 1)
        curvatures = half * (rows @ rows.mT)
        size, where = at.vector.size, at.positions
        pairs = (size * where[:, :, None] + where[:, None]).ravel()
        return (
            np.bincount(where.ravel(), slopes.ravel())
            - self.prior.precision @ (at.vector - self.prior.mean),
            np.bincount(pairs, curvatures.ravel()).reshape(size, size) + self.prior.precision,
        )

    @cached_property
    def _factor(self) -> tuple[FloatArray, bool]:
        return cho_factor(self._gradient_and_information[1], check_finite=False)

    @cached_property
    def step(self) -> FloatArray:
        return cho_solve(self._factor, self._gradient_and_information[0], check_finite=False)

    @property
    def is_converged(self) -> bool:
        return bool(self.step @ self._gradient_and_information[0] / 2 < _CONVERGED)

    @cached_property
    def errors(self) -> FloatArray:
        """The covariance of the parameters."""
        return cho_solve(self._factor, np.eye(self.step.size), check_finite=False)

    def moved(self, step: FloatArray) -> "Fit":
        model, at = self.covariance.model, self.covariance.at
        moved = Covariance(model, Parameters(at.vector + step, at.channels))
        return Fit(self.blocks, self.prior, moved)

    @property
    def misfit(self) -> tuple[float, int]:
        """χ² of the fitted blocks' sums about the model, and its degrees of freedom."""
        used = self.blocks.usable.any(1).sum(1) * (self.blocks.modes > 0)
        chi_squared = self.blocks.modes @ np.sum(self.white_residuals**2, axis=(1, 2)) / 2
        fitted = self.step.size - np.sum(self.errors * self.prior.precision)
        return float(chi_squared), max(0, round(np.sum(used * (used + 1)) / 2 - fitted))

    @property
    def worst_channel(self) -> int:
        """That whose departure from what the others foretell of it fits least well."""
        alone = self.whitening / np.linalg.norm(self.whitening, axis=1, keepdims=True).clip(1e-300)
        return int(np.argmax(self.blocks.modes @ np.sum((self.white_residuals @ alone) ** 2, 1)))

    @cached_property
    def _white_cmb(self) -> FloatArray:
        return self.whitening @ self.covariance.gains

    @cached_property
    def _least_variance(self) -> FloatArray:
        return self._white_cmb / np.sum(self._white_cmb**2, axis=1, keepdims=True)

    @cached_property
    def _white_weights(self) -> FloatArray:
        moments = self.covariance.higher_moments @ self.whitening.mT
        feared = np.eye(moments.shape[-1]) + (DISTRUST - 1) * moments.mT @ moments
        weights = np.linalg.solve(feared, self._white_cmb[..., None])[..., 0]
        return weights / np.sum(weights * self._white_cmb, axis=1, keepdims=True)

    @cached_property
    def weights(self) -> FloatArray:
        """Those that keep the CMB and leave least, of shape (blocks, channels).

        The higher moments count `DISTRUST` times.
        """
        return np.einsum("bi,bic->bc", self._white_weights, self.whitening)

    def floor_slopes(self, with_residual: bool = True, *, is_wary: bool = True) -> FloatArray:
        """How the part of each block's cleaned sum that is not CMB changes with the parameters.

        Unless it `is_wary`, that is for the weights of least variance.
        """
        weights = self._white_weights if is_wary else self._least_variance
        slopes = np.einsum("bpi,bi->bp", self._pulls(weights), weights)
        own = slopes[:, -LOCALS:]
        own[:, CMB if with_residual else np.arange(LOCALS) != NOISE] = 0
        rows = np.zeros((len(slopes), self.prior.mean.size))
        np.put_along_axis(rows, self.covariance.at.positions, slopes, axis=1)
        return rows

    def _pulls(self, white_weights: FloatArray) -> FloatArray:
        return np.einsum("bpij,bj->bpi", self._white_derivatives, white_weights)

    @cached_property
    def _white_weight_errors(self) -> FloatArray:
        """The covariance of the weights' part that holds no CMB."""
        cmb, where = self._white_cmb, self.covariance.at.positions
        pulls = self._pulls(self._least_variance)
        pulls -= (pulls @ self._least_variance[..., None]) * cmb[:, None]
        return pulls.mT @ self.errors[where[:, :, None], where[:, None]] @ pulls

    @property
    def weight_errors(self) -> FloatArray:
        spread = self.whitening.mT @ self._white_weight_errors @ self.whitening
        return np.sqrt(np.einsum("bii->bi", spread).clip(0))

    @property
    def cancelled(self) -> FloatArray:
        """The power that fitted weights take from each block by chance."""
        return np.einsum("bii->b", self._white_weight_errors) * (self.blocks.modes > 0)


def _first_guess(model: BlockModel, blocks: Blocks, prior: ModelPrior) -> Parameters:
    """Ample powers: a scoring step comes down to a power safely, and overshoots from below."""
    at = Parameters(prior.mean.copy(), model.noise.shape[1])
    spectra = model.passbands.spectra(at.indices)[:2]
    seen = np.einsum("bii->bi", blocks.sums)[:, None] / spectra**2
    seen = np.where(np.any(blocks.usable, 2, keepdims=True).mT, seen, np.inf).min(2)
    fitted = blocks.modes > 0
    at.local[fitted, :2] = np.log(seen / model.unit[:, None])[fitted]
    at.local[:, [DUST_TILT, SYNCHROTRON_TILT]] += 2
    return at


def _trials(fit: Fit) -> Iterator[FloatArray]:
    """Ever shorter steps. The first keeps its direction but for the powers that would leap."""
    step = Parameters(fit.step.copy(), fit.covariance.at.channels)
    shorter = max(1, *np.abs(step.indices) / INDEX_SIGMA, *np.abs(step.ln_gains) / _LONGEST_GAIN)
    for logarithms in (step.local[:, :CMB], step.ln_noise):
        logarithms.clip(-_LONGEST_STEP, _LONGEST_STEP, out=logarithms)
    yield from (step.vector / shorter / 2**k for k in range(3))
    longest = np.abs(Parameters(fit.step, step.channels).local[:, :CMB]).max() / _LONGEST_STEP
    yield from (fit.step / max(shorter, longest) / 2**k for k in range(_MAX_HALVINGS))


def fit_blocks(
    model: BlockModel, blocks: Blocks, prior: ModelPrior, start: Parameters | None = None
) -> Fit:
    fit = Fit(blocks, prior, Covariance(model, start or _first_guess(model, blocks, prior)))
    for steps in range(_MAX_STEPS):
        if steps and fit.is_converged:
            break
        better = next((each for each in map(fit.moved, _trials(fit)) if each.cost < fit.cost), None)
        if better is None:
            break
        fit = better
    return fit
