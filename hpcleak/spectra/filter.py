"""The inverse-variance filter: solve (S⁻¹ + Yᵀ N⁻¹ Y) x = Yᵀ N⁻¹ d for a batch of skies.

Everything is in units of the white noise, and x includes the beam. The solver is conjugate
gradients whose step sizes were recorded once, so that the filter is linear and the same for every
sky. The filtered a_ℓm are S⁻¹ x, which converge in far fewer steps than Yᵀ N⁻¹ (d − Y x).
Stored steps hold only for their preconditioner, so all that sets it is stored with them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from hpcleak.arrays import FloatArray
from hpcleak.backend.alm import batch_cl
from hpcleak.backend.cores import CORES, Backend, Projection, SolverState
from hpcleak.observe.matrix import ObservationMatrix, plan_observed_weighting
from hpcleak.sky.transforms import alm_ell, lmax_of, nside_of, pixel_area_sr
from hpcleak.spectra.large_scales import LARGE_SCALE_LMAX, large_scale_inverse

MAX_AUTOMATIC_STEPS = 100
WATCHED_EDGES = (2, 10, 30, 65)
# The share of the information that may be lost in each watched band, for E and for B.
_ALLOWED_LOSS = np.array([[0.06, 0.03, 0.01], [0.025, 0.01, 0.005]])


@dataclass(frozen=True)
class Filter:
    """`weights` is N⁻¹ in each pixel, and `signal_to_noise` is S for E and B from ℓ = 0."""

    weights: FloatArray
    signal_to_noise: FloatArray
    large_scale_inverse: FloatArray
    steps: FloatArray
    matrix: ObservationMatrix | None = None
    """The map-maker's R. With it, R Y stands for Y throughout."""
    dense_share: float = 0.25
    """Of the large-scale inverse. More raises the largest eigenvalue, and slows small scales."""
    b_share: float = 1.0
    """Scales B in the diagonal preconditioner."""
    step_weights: FloatArray | None = None
    """In place of α: how much of each step's direction and of its residual enters the solution.

    The shape is (steps, direction or residual, E B, ℓ). Residuals count on large scales alone.
    """

    @classmethod
    def without_steps(
        cls,
        weights: FloatArray,
        signal_to_noise: FloatArray,
        matrix: ObservationMatrix | None = None,
        dense_lmax: int = LARGE_SCALE_LMAX,
    ) -> Self:
        inverse = large_scale_inverse(weights, signal_to_noise, matrix, lmax=dense_lmax)
        return cls(weights, signal_to_noise, inverse, np.empty((0, 2)), matrix)

    @property
    def lmax(self) -> int:
        return self.signal_to_noise.shape[1] - 1

    @property
    def dense_lmax(self) -> int:
        return lmax_of(self.large_scale_inverse[:, ::4])

    @property
    def b_depth(self) -> FloatArray:
        """What each pixel tells of B at a typical ℓ. In deep pixels the sky's own B limits it."""
        return self.weights / (1 + self.weights * np.median(self.signal_to_noise[1]))

    @property
    def weights_sr(self) -> FloatArray:
        return self.weights * pixel_area_sr(nside_of(self.weights))


class NoiseWeighting:
    """The filter's two uses of N⁻¹, for one weight in each pixel."""

    def __init__(
        self, design: Filter, lanes: int, lmax: int | None = None, backend: Backend = CORES
    ) -> None:
        self.lmax, self.lanes, self.matrix = lmax or design.lmax, lanes, design.matrix
        self.weights_sr, self._backend = design.weights_sr.astype(np.float32), backend
        self._weigh = plan_observed_weighting(
            design.weights_sr, self.matrix, self.lmax, lanes, backend=backend
        )

    def weigh(self, alm: FloatArray, out: FloatArray) -> None:
        """Write Yᵀ N⁻¹ Y of a batch into `out`."""
        self._weigh(alm, out)

    def project(self, maps: Iterable[FloatArray]) -> FloatArray:
        """Yᵀ N⁻¹ d of each map, as a batch."""
        return self._project(maps)

    @cached_property
    def _project(self) -> Projection:
        matrix = None if self.matrix is None else self.matrix.qu
        return self._backend.projection(self.weights_sr, matrix, self.lmax, self.lanes)


class Solver:
    """A filter with its transforms planned, for batches of `lanes` skies on `backend`."""

    def __init__(
        self,
        design: Filter,
        lanes: int,
        weighting: NoiseWeighting | None = None,
        backend: Backend = CORES,
    ) -> None:
        self.design, self.lanes, self.backend = design, lanes, backend
        weighting = weighting or NoiseWeighting(design, lanes, backend=backend)
        self.weigh, self.project = weighting.weigh, weighting.project
        inverse_signal = np.repeat(1 / design.signal_to_noise.T, 2, 1)
        typical_weight = np.average(design.weights, weights=design.weights)
        shares = np.repeat([1, design.b_share], 2)
        diagonal = (shares / (inverse_signal + typical_weight)).astype(np.float32)
        ell = alm_ell(design.lmax)
        large_scales = np.flatnonzero(ell <= design.dense_lmax)
        dense = design.large_scale_inverse - np.diag(diagonal[ell[large_scales]].flat)
        self._inverse_signal = backend.to_device(inverse_signal.astype(np.float32))
        self._diagonal, self._ell = backend.to_device(diagonal), backend.to_device(ell)
        self._large_scales = backend.to_device(large_scales)
        self._dense = backend.to_device(np.float32(design.dense_share) * dense)
        self._ones = backend.to_device(np.ones_like(diagonal))
        self._step_weights = None
        if design.step_weights is not None:
            by_part = np.repeat(design.step_weights.swapaxes(2, 3), 2, 3)
            self._step_weights = backend.to_device(np.ascontiguousarray(by_part, np.float32))

    def solve(self, residual: FloatArray) -> FloatArray:
        """x, the Wiener-filtered sky. The right-hand side is used up."""
        state = self._start(residual)
        for index, (alpha, beta) in enumerate(self.design.steps):
            if index + 1 < len(self.design.steps):  # the last step's residual is never used
                self.weigh(state[2], state[3])
            lengths = None
            if self._step_weights is not None:
                lengths, of_residual = self._step_weights[index]
                self._add_large_scales(of_residual, residual, state[0])
            self._advance(state, alpha, beta, lengths)
        return state[0]

    def solve_transposed(self, batch: FloatArray) -> FloatArray:
        """The transpose of `solve`, which is its own unless the steps have weights.

        It takes the same steps backwards. The batch may be used up.
        """
        if self._step_weights is None:
            return self.solve(batch)
        residual, direction, weighed = (self.backend.zeros(batch.shape) for _ in range(3))
        state, still = (batch, residual, direction, weighed), self._ones * np.float32(0)
        for index in reversed(range(len(self.design.steps))):
            alpha, beta = self.design.steps[index]
            lengths, of_residual = self._step_weights[index]
            residual *= np.float32(beta)
            weighed[:] = batch  # a product would take one batch more of memory
            weighed *= lengths[self._ell][:, :, None]
            residual += weighed
            if has_begun := index + 1 < len(self.design.steps):
                self.weigh(direction, weighed)
            self._advance(state, alpha * has_begun, 1, still)
            self._add_large_scales(of_residual, batch, direction)
        return direction

    def _add_large_scales(self, per_ell: FloatArray, batch: FloatArray, out: FloatArray) -> None:
        rows = self._large_scales
        out[rows] += per_ell[self._ell[rows]][:, :, None] * batch[rows]

    def filtered(self, residual: FloatArray) -> FloatArray:
        """S⁻¹ x, the inverse-variance filtered sky."""
        return self.over_signal(self.solve(residual))

    def over_signal(self, batch: FloatArray) -> FloatArray:
        """S⁻¹ times a batch, in place."""
        batch *= self._inverse_signal[self._ell][:, :, None]
        return batch

    def _start(self, residual: FloatArray) -> SolverState:
        solution, direction, weighed = (self.backend.zeros(residual.shape) for _ in range(3))
        state = solution, residual, direction, weighed
        self._advance(state, 0, 0)
        return state

    def _advance(
        self, state: SolverState, alpha: float, beta: float, lengths: FloatArray | None = None
    ) -> None:
        """Move by α along the direction, which becomes β of itself plus the scaled residual."""
        lengths = self._ones * np.float32(alpha) if lengths is None else lengths
        per_ell = self._inverse_signal, self._diagonal, lengths
        self.backend.step(state, self._ell, *per_ell, alpha, beta)
        large = self._dense @ state[1][self._large_scales].reshape(-1, self.lanes)
        state[2][self._large_scales] += large.reshape(-1, 4, self.lanes)

    def conjugate_gradients(self, residual: FloatArray) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield each step's (α, β) and solution. Only the first half of the lanes set the step."""
        solution, _, direction, weighed = state = self._start(residual)

        def dot(first: FloatArray, second: FloatArray, per_ell: FloatArray | int = 1) -> float:
            cl = self.backend.cl(first, second)[: max(1, self.lanes // 2), :2].sum(0)
            return float(np.sum(cl * per_ell * (2 * np.arange(cl.shape[1]) + 1)))

        inverse_signal = self.backend.to_host(self._inverse_signal).T[::2]
        size = start = dot(residual, direction)
        while size > 1e-12 * start:
            self.weigh(direction, weighed)
            prior = dot(direction, direction, inverse_signal)
            alpha, previous = size / (dot(direction, weighed) + prior), direction.copy()
            self._advance(state, alpha, 0)
            last_size, size = size, dot(residual, direction)
            previous *= np.float32(size / last_size)
            direction += previous
            yield np.array([alpha, size / last_size]), solution


def with_recorded_steps(solver: Solver, maps: Iterable[FloatArray], count: int | None) -> Filter:
    """Record the steps on typical `maps`: `count`, or until twice as many change little."""
    residual, backend = solver.project(maps), solver.backend
    watched = backend.to_device(np.flatnonzero(alm_ell(solver.design.lmax) < WATCHED_EDGES[-1]))
    steps, solutions = [], []
    for step, solution in solver.conjugate_gradients(residual):
        steps.append(step)
        if len(steps) == count:
            break
        if count is None:
            solutions.append(backend.to_host(solution[watched]))
            if has_settled(solver.design, solutions, _ALLOWED_LOSS):
                steps = steps[: (len(steps) + 1) // 2]
                break
    return replace(solver.design, steps=np.array(steps))


def has_settled(design: Filter, solutions: Sequence[FloatArray], allowed_loss: FloatArray) -> bool:
    """Whether half of the steps lose no more than is allowed. Each solution ends at ℓ = 64."""
    half = (len(solutions) + 1) // 2
    early, late = solutions[half - 1], solutions[-1]

    def band_sums(first: FloatArray, second: FloatArray) -> FloatArray:
        cl = batch_cl(first, second)[:, :2].sum(0)
        power = cl * (2 * np.arange(cl.shape[1]) + 1) / design.signal_to_noise[:, : cl.shape[1]]
        return np.array([power[:, low:high].sum(1) for low, high in pairwise(WATCHED_EDGES)]).T

    needed = (1 - allowed_loss) * band_sums(early, early) * band_sums(late, late)
    agree = (band_sums(early, late) ** 2 >= needed).all()
    return len(solutions) > 3 and (half == MAX_AUTOMATIC_STEPS or bool(agree))
