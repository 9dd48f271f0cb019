"""The few operations that the filter and the simulations ask of a machine, done on cores."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numba import njit
from scipy.sparse import csr_array

from hpcleak.arrays import Array, ComplexArray, FloatArray, IntArray
from hpcleak.backend import LANES
from hpcleak.backend.alm import aligned_zeros, batch_cl, to_lanes
from hpcleak.backend.gaussian import draw_batch
from hpcleak.backend.rings import BatchedMaps, maps_to_lanes
from hpcleak.backend.sparse import plan_filtered_weighting, times
from hpcleak.backend.weighting import Weighting, plan_weighting
from hpcleak.sky.transforms import adjoint, alm_ell

Projection = Callable[[Iterable[FloatArray]], FloatArray]
"""From maps to a batch."""
SolverState = tuple[FloatArray, FloatArray, FloatArray, FloatArray]
"""The solution, the residual, the direction, and Yᵀ N⁻¹ Y of the direction."""


class Backend:
    """Batches stay where the back end computes, which for this one is the host.

    Code for every back end may reshape, slice and multiply batches, and index their rows by
    integers. Any other array that meets a batch must first pass through `to_device`.
    """

    def zeros(self, shape: tuple[int, ...]) -> FloatArray:
        return aligned_zeros(shape)

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def to_lanes(self, skies: Iterable[ComplexArray], lanes: int) -> FloatArray:
        """A batch from the host's a_ℓm, each of shape (2, alm). Spare lanes are zero."""
        return to_lanes(np.array(list(skies)), lanes)

    def draw(self, cl: FloatArray, rngs: Sequence[np.random.Generator], out: FloatArray) -> None:
        """Fill lane k with E and B of spectrum `cl[k]`, from `rngs[k]`."""
        draw_batch(cl, rngs, out)

    def cl(self, first: FloatArray, second: FloatArray) -> FloatArray:
        """EE, BB and EB on the host, of shape (lanes, 3, ℓ from 0)."""
        return batch_cl(first, second)

    def weighting(
        self,
        weights: FloatArray,
        matrix: csr_array | None,
        lmax: int,
        lanes: int,
        *,
        polarized: bool = True,
    ) -> Weighting:
        """Yᵀ Rᵀ W R Y, which is Yᵀ W Y without a matrix."""
        if matrix is None:
            return plan_weighting(weights, lmax, lanes, polarized=polarized)
        return plan_filtered_weighting(matrix, weights, lmax, lanes, polarized=polarized)

    def projection(
        self, weights: FloatArray, matrix: csr_array | None, lmax: int, lanes: int
    ) -> Projection:
        """Yᵀ Rᵀ W of maps of Q and U."""
        weights = weights.astype(np.float32)

        def project(maps: Iterable[FloatArray]) -> FloatArray:
            weighed: Iterable[FloatArray] = (sky * weights for sky in maps)
            if matrix is not None:
                weighed = (times(matrix.T, sky) for sky in weighed)
            return self.to_lanes((adjoint(sky, lmax) for sky in weighed), lanes)

        if lanes != LANES or matrix is not None or not weights.any():
            return project
        transform = BatchedMaps(weights != 0, lmax)

        def in_lanes(maps: Iterable[FloatArray]) -> FloatArray:
            out = self.zeros((alm_ell(lmax).size, 4, lanes))
            transform.adjoint(maps_to_lanes(maps, weights), out)
            return out

        return in_lanes

    def step(
        self,
        state: SolverState,
        ell: IntArray,
        inverse_signal: FloatArray,
        diagonal: FloatArray,
        lengths: FloatArray,
        alpha: float,
        beta: float,
    ) -> None:
        """Everything in a step of the solver but the transforms, in one pass over memory.

        `ell` is each row's ℓ, and the next three are float32 of shape (ℓ, 4). The residual moves
        by α times the direction's image, and the solution by `lengths` times the direction.
        """
        _step(*state, ell, inverse_signal, diagonal, lengths, np.float32(alpha), np.float32(beta))


CORES = Backend()


@njit(cache=True, nogil=True, fastmath={"contract"})
def _step(
    solution: FloatArray,
    residual: FloatArray,
    direction: FloatArray,
    weighed: FloatArray,
    ell: IntArray,
    inverse_signal: FloatArray,
    diagonal: FloatArray,
    lengths: FloatArray,
    alpha: float,
    beta: float,
) -> None:
    for row in range(len(solution)):
        for part in range(4):
            prior, scale = inverse_signal[ell[row], part], diagonal[ell[row], part]
            length = lengths[ell[row], part]
            for lane in range(solution.shape[2]):
                along = direction[row, part, lane]
                left = residual[row, part, lane] - alpha * (
                    weighed[row, part, lane] + prior * along
                )
                solution[row, part, lane] += length * along
                residual[row, part, lane] = left
                direction[row, part, lane] = scale * left + beta * along
