"""The back end's operations on the GPU that CuPy has been told to use."""

from collections.abc import Callable, Iterable
from itertools import chain

import cupy
import numpy as np
from cupyx.scipy.sparse import csr_matrix
from scipy.sparse import csr_array

from hpcleak.arrays import Array, ComplexArray, FloatArray, IntArray
from hpcleak.backend.cores import Backend, Projection, SolverState
from hpcleak.backend.gpu.circles import DeviceTransform, RingWeighting
from hpcleak.backend.gpu.draws import gaussian_alm, white_maps
from hpcleak.backend.gpu.runtime import DeviceArray, upload
from hpcleak.backend.host_draws import threaded
from hpcleak.backend.sparse import pixels_read
from hpcleak.backend.weighting import Weighting
from hpcleak.seeds import Streams
from hpcleak.sky.instrument import Noise
from hpcleak.sky.transforms import alm_ell, draw_alm, lmax_of

_FFT_PLANS = 64  # CuPy keeps 16, and a sky's transforms would push the solver's out


class DeviceMatrix:
    """A map-maker's R and its transpose. cuSPARSE is slow to transpose, so both are held."""

    def __init__(self, matrix: csr_array) -> None:
        self._host = matrix  # its id is the key of this copy, so it must stay alive
        self._rows, self._columns = csr_matrix(matrix), csr_matrix(matrix.T.tocsr())

    def __call__(self, maps: DeviceArray, *, transposed: bool = False) -> DeviceArray:
        product = (self._columns if transposed else self._rows) @ maps.view(np.float32).T
        return cupy.ascontiguousarray(product.T).view(np.complex64)


class GpuBackend(Backend):
    """Batches are CuPy's arrays. So may maps be, as Q + iU of shape (lanes, pixels)."""

    def __init__(self) -> None:
        cupy.fft.config.get_plan_cache().set_size(_FFT_PLANS)
        self._matrices: dict[int, DeviceMatrix] = {}

    def zeros(self, shape: tuple[int, ...]) -> DeviceArray:
        return cupy.zeros(shape, np.float32)

    def to_device(self, array: Array) -> DeviceArray:
        return upload(array)

    def to_host(self, array: DeviceArray) -> Array:
        return cupy.asnumpy(array)

    def to_lanes(self, skies: Iterable[ComplexArray], lanes: int) -> DeviceArray:
        parts = (np.ascontiguousarray(sky, np.complex64).view(np.float32) for sky in skies)
        stacked = _stacked((sky.reshape(2, -1, 2) for sky in parts), lanes)
        return cupy.ascontiguousarray(stacked.transpose(2, 1, 3, 0)).reshape(-1, 4, lanes)

    def maps_to_lanes(self, maps: Iterable[FloatArray], lanes: int) -> DeviceArray:
        """From the host's maps of Q and U. Spare lanes are zero."""
        side_by_side = cupy.ascontiguousarray(_stacked(maps, lanes).transpose(0, 2, 1))
        return side_by_side.reshape(lanes, -1).view(np.complex64)

    def draw(self, cl: FloatArray, rngs: Streams, out: DeviceArray) -> None:
        gaussian_alm(cl, rngs, out)

    def cl(self, first: DeviceArray, second: DeviceArray) -> FloatArray:
        ells, products = lmax_of(first.T) + 1, self.zeros((len(first), 3, first.shape[2]))
        for e, b in ((0, 2), (1, 3)):  # real parts, then imaginary
            products[:, 0] += first[:, e] * second[:, e]
            products[:, 1] += first[:, b] * second[:, b]
            products[:, 2] += first[:, e] * second[:, b] + first[:, b] * second[:, e]
        sums, row = 0.5 * products[:ells], ells
        for m in range(1, ells):  # in a fixed order, which a scattered sum would not keep
            sums[m:] += products[row : (row := row + ells - m)]
        return self.to_host(sums).T * [[2], [2], [1]] / (2.0 * np.arange(ells) + 1)

    def matrix(self, matrix: csr_array) -> DeviceMatrix:
        """One copy serves every operator."""
        if id(matrix) not in self._matrices:
            self._matrices[id(matrix)] = DeviceMatrix(matrix)
        return self._matrices[id(matrix)]

    def transform(self, nside: int, lmax: int, lanes: int) -> DeviceTransform:
        return DeviceTransform(np.ones(12 * nside**2, bool), lmax, lanes)

    def noise(self, noise: Noise, nside: int, lanes: int) -> Callable[[Streams], DeviceArray]:
        """In each lane, what `noise.draw` gives for Q and U."""
        pixels, lmax = 12 * nside**2, noise.excess_cl.shape[-1] - 1
        excess_cl, transform = np.broadcast_to(noise.excess_cl, (2, lmax + 1)), None
        if excess_cl.any() or not noise.white_cl:
            transform = self.transform(nside, lmax, lanes)
        units = (noise.patterned(unit) for unit in np.eye(2)[..., None] * np.ones(pixels))
        of_q, of_u = (upload(q + 1j * u, np.complex64) for q, u in units)

        def draw(rngs: Streams) -> DeviceArray:
            maps = white_maps(rngs, noise.sigma_uk(nside), pixels, lanes) if noise.white_cl else 0
            if transform is not None:
                alm = threaded(lambda rng: draw_alm(excess_cl, rng), rngs)
                maps += transform.synthesise(self.to_lanes(alm, lanes))
            patterned = maps.real * of_q
            patterned += maps.imag * of_u
            return patterned

        return draw

    def weighting(
        self,
        weights: FloatArray,
        matrix: csr_array | None,
        lmax: int,
        lanes: int,
        *,
        polarized: bool = True,
    ) -> Weighting:
        if matrix is None:
            return RingWeighting(weights, lmax, lanes, polarized=polarized)
        transform = DeviceTransform(pixels_read(matrix), lmax, lanes, polarized=polarized)
        times, by_pixel = self.matrix(matrix), upload(weights, np.float32)

        def weigh(alm: DeviceArray, out: DeviceArray) -> None:
            maps = times(transform.synthesise(alm))
            maps *= by_pixel
            maps = times(maps, transposed=True)
            transform.adjoint(maps, out)

        return weigh

    def projection(
        self, weights: FloatArray, matrix: csr_array | None, lmax: int, lanes: int
    ) -> Projection:
        transform = DeviceTransform(weights if matrix is None else pixels_read(matrix), lmax, lanes)
        by_pixel = upload(weights, np.float32)

        def project(maps: DeviceArray | Iterable[FloatArray]) -> DeviceArray:
            if not isinstance(maps, cupy.ndarray):
                maps = self.maps_to_lanes(maps, lanes)
            maps = maps * by_pixel
            if matrix is not None:
                maps = self.matrix(matrix)(maps, transposed=True)
            transform.adjoint(maps, out := self.zeros((alm_ell(lmax).size, 4, lanes)))
            return out

        return project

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
        solution, residual, direction, weighed = state
        solution += direction * lengths[ell][:, :, None]
        residual -= (weighed + inverse_signal[ell][:, :, None] * direction) * float(alpha)
        direction *= float(beta)
        direction += diagonal[ell][:, :, None] * residual


def _stacked(items: Iterable[FloatArray], lanes: int) -> DeviceArray:
    """Of shape (lanes, …), where spare lanes are zero. The host holds one item at a time."""
    first = next(items := iter(items))
    stacked = cupy.zeros((lanes, *first.shape), np.float32)
    for lane, item in enumerate(chain([first], items)):
        stacked[lane] = upload(item, np.float32)
    return stacked
