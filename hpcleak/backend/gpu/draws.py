"""The random numbers that cores draw, from the same streams, on the device."""

import cupy
import numpy as np

from hpcleak.arrays import FloatArray
from hpcleak.backend.gaussian import ROWS_PER_DRAW, amplitudes
from hpcleak.backend.gpu.runtime import DeviceArray, launch, upload
from hpcleak.seeds import Streams
from hpcleak.sky.normals import PAIRS_PER_DRAW, normal_pairs
from hpcleak.sky.transforms import alm_ell


def gaussian_alm(cl: FloatArray, rngs: Streams, out: DeviceArray) -> None:
    """What `draw_batch` draws."""
    lmax, lanes, draws = cl.shape[-1] - 1, out.shape[2], -(-len(out) // ROWS_PER_DRAW)
    bits = _random_bits(rngs, 2 * ROWS_PER_DRAW * draws, lanes).reshape(-1, 2, ROWS_PER_DRAW)
    normal_pairs(bits, parts := cupy.empty(bits.shape, np.float32))
    in_lanes = parts.reshape(lanes, draws, 4, ROWS_PER_DRAW).transpose(1, 3, 2, 0)
    out[...] = in_lanes.reshape(-1, 4, lanes)[: len(out)]
    out *= upload(np.repeat(amplitudes(cl, lanes), 2, 1))[upload(alm_ell(lmax))]
    out[: lmax + 1, 0::2] *= 2**0.5  # m = 0 is real
    out[: lmax + 1, 1::2] = 0


def white_maps(rngs: Streams, sigma: float, pixels: int, lanes: int) -> DeviceArray:
    """What `normals` draws for Q and U. Spare lanes hold finite numbers of no meaning."""
    bits, maps = _random_bits(rngs, pixels, lanes), cupy.empty((lanes, pixels), np.complex64)
    q_u = maps.view(np.float32).reshape(lanes, pixels, 2).transpose(0, 2, 1)
    for start in range(0, pixels, PAIRS_PER_DRAW):
        stop = start + PAIRS_PER_DRAW
        normal_pairs(bits[:, 2 * start : 2 * stop].reshape(lanes, 2, -1), q_u[..., start:stop])
    maps *= 2**0.5 * sigma
    return maps


def _random_bits(rngs: Streams, count: int, lanes: int) -> DeviceArray:
    """Each generator's `random_raw(count)` as uint32, (lanes, 2 × count). They move on by it."""
    states = [dict(rng.bit_generator.state) for rng in rngs]
    if any(state["bit_generator"] != "SFC64" for state in states):
        raise ValueError("the GPU draws from SFC64 alone")
    numbers = np.zeros((lanes, 4), np.uint64)
    numbers[: len(states)] = [state["state"]["state"] for state in states]
    on_device, words = upload(numbers), cupy.empty((lanes, count), np.uint64)
    launch("sfc64", (lanes,), 1, int(count), on_device, words)
    for rng, state, after in zip(rngs, states, cupy.asnumpy(on_device), strict=False):
        rng.bit_generator.state = state | {"state": {"state": after}}
    return words.view(np.uint32)
