"""An observation's maps for a batch of skies, made on a GPU as `Observation` makes each one."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcleak.arrays import IntArray
from hpcleak.backend.host_draws import threaded
from hpcleak.observe.observation import Observation
from hpcleak.observe.resolution import Downgrade
from hpcleak.seeds import Streams
from hpcleak.sky.pixels import nested_order
from hpcleak.sky.transforms import alm_ell, draw_alm, pixel_area_sr

if TYPE_CHECKING:  # it needs CuPy
    from hpcleak.backend.gpu.device import GpuBackend

MOST_DRAWN_NSIDE = 2048  # one finer sky would fill a GPU


def can_draw_on_a_gpu(observation: Observation) -> bool:
    """Whether binning and aliasing are all that lie between a sky's map and one synthesis."""
    unbinned = replace(observation, binned=False, smallest_scales_cl=np.zeros(1))
    return unbinned.is_one_synthesis and observation.drawn_nside <= MOST_DRAWN_NSIDE


def device_size(observation: Observation) -> tuple[int, int]:
    """The largest Nside and ℓ of the transforms that make its maps."""
    return observation.drawn_nside, max(observation.lmax, 3 * observation.nside - 1)


class DeviceMaps:
    """Maps are the device's Q + iU, of shape (lanes, pixels). Each step is planned at first use."""

    def __init__(
        self, observation: Observation, downgrade: Downgrade, gpu: "GpuBackend", lanes: int
    ) -> None:
        self._observation, self._downgrade, self._gpu = observation, downgrade, gpu
        self._lanes, self._nside = lanes, observation.nside

    def see(self, alm: Any, rngs: Streams) -> Any:
        """The a_ℓm carry the observation's `transfer` already."""
        transform, sub_pixels = self._drawing
        maps, unresolved_cl = transform.synthesise(alm), self._observation.unresolved_cl
        if len(sub_pixels) > 1:
            maps = _averaged(maps, sub_pixels)
        if unresolved_cl.any():
            drawn = threaded(lambda rng: draw_alm(np.tile(unresolved_cl, (2, 1)), rng), rngs)
            maps += self._aliasing.synthesise(self._gpu.to_lanes(drawn, self._lanes))
        return self._filtered(maps)

    def draw_noise(self, rngs: Streams, skies: range) -> Any:
        if self._observation.noise_maps is not None:
            maps = map(self._observation.draw_noise, rngs, skies)
            return self._gpu.maps_to_lanes(maps, self._lanes)
        first, *others = (draw(rngs) for draw in self._noises)
        return self._filtered(sum(others, first))

    def downgraded(self, maps: Any) -> Any:
        """As `Downgrade` does it, but for the last mask, which the filter's weights hold."""
        if not self._downgrade.is_needed:
            return maps
        input_mask, fine, low_pass, coarse, edge, sub_pixels = self._downgrading
        maps = maps * input_mask
        fine.adjoint(maps, alm := self._gpu.zeros((len(low_pass), 4, self._lanes)))
        alm *= low_pass
        smooth = coarse.synthesise(alm)
        if len(edge):
            smooth[:, edge] = _averaged(maps, sub_pixels)
        return smooth

    def _filtered(self, maps: Any) -> Any:
        matrix = self._observation.matrix
        return maps if matrix is None else self._gpu.matrix(matrix.qu)(maps)

    @cached_property
    def _drawing(self) -> tuple[Any, Any]:
        fine = self._observation.drawn_nside
        transform = self._gpu.transform(fine, self._observation.lmax, self._lanes)
        return transform, self._gpu.to_device(_sub_pixels(fine, self._nside))

    @cached_property
    def _aliasing(self) -> Any:
        return self._gpu.transform(self._nside, 3 * self._nside - 1, self._lanes)

    @cached_property
    def _noises(self) -> list[Any]:
        parts = self._observation.noise_parts or [self._observation.noise]
        return [self._gpu.noise(part, self._nside, self._lanes) for part in parts]

    @cached_property
    def _downgrading(self) -> tuple[Any, ...]:
        gpu, downgrade, lmax = self._gpu, self._downgrade, 3 * self._downgrade.nside - 1
        low_pass = pixel_area_sr(self._nside) * downgrade.low_pass[alm_ell(lmax), None, None]
        return (
            gpu.to_device(downgrade.input_mask.astype(np.float32)),
            gpu.transform(self._nside, lmax, self._lanes),
            gpu.to_device(low_pass.astype(np.float32)),
            gpu.transform(downgrade.nside, lmax, self._lanes),
            gpu.to_device(np.flatnonzero(downgrade.edge)),
            gpu.to_device(_sub_pixels(self._nside, downgrade.nside)[:, downgrade.edge]),
        )


def _sub_pixels(fine: int, coarse: int) -> IntArray:
    """The fine pixels in each coarse one, both in RING order: (sub-pixels, pixels)."""
    return nested_order(fine).reshape(12 * coarse**2, -1)[np.argsort(nested_order(coarse))].T


def _averaged(maps: Any, sub_pixels: Any) -> Any:
    return maps[:, sub_pixels].sum(1) / len(sub_pixels)
