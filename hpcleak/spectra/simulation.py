"""Blocks of training skies. Realisation k has its own stream, whatever computes it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from hpcleak.arrays import ComplexArray, FloatArray
from hpcleak.backend import LANES
from hpcleak.backend.alm import aligned_zeros, batch_cl
from hpcleak.backend.cores import CORES, Backend
from hpcleak.backend.gaussian import draw_batch
from hpcleak.backend.host_draws import threaded
from hpcleak.backend.legendre import MAX_ELL
from hpcleak.backend.weighting import plan_weighting, simulated_lanes
from hpcleak.observe.device_maps import DeviceMaps, can_draw_on_a_gpu
from hpcleak.observe.observation import Observation
from hpcleak.observe.skies import SkySource
from hpcleak.seeds import Streams
from hpcleak.sky.prior import SpectrumPrior
from hpcleak.sky.transforms import alm_ell, cross_cl, dl_per_cl, draw_alm, lmax_of
from hpcleak.spectra.analysis import Analysis, Summariser
from hpcleak.spectra.filter import Filter, NoiseWeighting
from hpcleak.spectra.masked import MaskedSpectra
from hpcleak.spectra.ranges import predicted_lmax, summary_lmax

if TYPE_CHECKING:  # it needs CuPy
    from hpcleak.backend.gpu.device import GpuBackend

Block = dict[str, FloatArray]
Simulator = Callable[[range], Block]


def training_skies(observation: Observation, prior: SpectrumPrior, seed: int) -> SkySource:
    return SkySource([observation], prior, seed, "sky")


def example_maps(skies: SkySource, analysis: Analysis) -> tuple[FloatArray, FloatArray]:
    """The first sky at the analysis's Nside: whole and without noise, and as observed."""
    sky, (observation,) = skies.sky(0), skies.observations
    whole = replace(analysis.downgrade, input_mask=np.ones_like(observation.mask))
    return whole(observation.see(sky.alm, sky.truth.rng)), analysis.downgrade(sky.maps_uk[0])


def plan_simulator(
    skies: SkySource, analysis: Analysis, lanes: int, backend: Backend = CORES
) -> Simulator:
    """A function from up to `lanes` realisation numbers to their rows of the training set.

    Only filtered summaries can be made on a GPU.
    """
    (observation,) = skies.observations
    if is_drawn_in_batches(observation, analysis, backend):
        return _in_batches(skies, Summariser(analysis, lanes, backend))
    if (
        not (analysis.is_filtered or analysis.downgrade.is_needed or observation.has_eb_noise)
        and observation.noise.relative_variance is None
        and observation.lmax <= summary_lmax(analysis.nside)
    ):
        return _without_maps(skies, analysis, lanes)
    return _through_maps(skies, Summariser(analysis, lanes, backend))


def is_drawn_in_batches(observation: Observation, analysis: Analysis, backend: Backend) -> bool:
    """Whether a `SkyProjection` makes the skies. If not, a core makes each one's map."""
    if backend is CORES:
        return _draws_in_lanes(observation, analysis)
    return analysis.is_filtered and can_draw_on_a_gpu(observation)


def _needs_no_sky_map(observation: Observation, analysis: Analysis) -> bool:
    """The filter is linear, so a plain sky's share of Yᵀ N⁻¹ d is one batched step."""
    is_plain = observation.is_one_synthesis and not analysis.downgrade.is_needed
    return is_plain and analysis.is_filtered


def _draws_in_lanes(observation: Observation, analysis: Analysis) -> bool:
    """Whether cores do. It sets how a sky's stream is used, so a GPU must follow."""
    is_batched = simulated_lanes(observation.nside) == LANES and observation.lmax <= MAX_ELL
    return is_batched and _needs_no_sky_map(observation, analysis)


class SkyProjection:
    """Yᵀ N⁻¹ d of a batch of skies and of their noise. A stream serves the sky first."""

    def __init__(self, observation: Observation, summariser: Summariser) -> None:
        analysis, lanes, backend = summariser.analysis, summariser.lanes, summariser.backend
        self._observation, self._project = observation, summariser.solver.project
        self._maps, self._weigh = None, None
        if backend is not CORES:
            gpu = cast("GpuBackend", backend)
            self._maps = DeviceMaps(observation, analysis.downgrade, gpu, lanes)
        if _needs_no_sky_map(observation, analysis):
            self._weigh = _plan_weighing(analysis.filter, observation.lmax, lanes, backend)

    def of_skies(self, alm: FloatArray, rngs: Streams) -> FloatArray:
        """The a_ℓm carry their beam already."""
        if self._weigh is None:
            assert self._maps is not None
            return self._project(self._maps.downgraded(self._maps.see(alm, rngs)))
        return self._weigh(alm)

    def of_noise(self, rngs: Streams, skies: range) -> FloatArray:
        if self._maps is None:
            return self._project(map(self._observation.draw_noise, rngs, skies))
        return self._project(self._maps.downgraded(self._maps.draw_noise(rngs, skies)))


def _plan_weighing(
    design: Filter, lmax: int, lanes: int, backend: Backend
) -> Callable[[FloatArray], FloatArray]:
    """Yᵀ N⁻¹ Y, from skies that reach `lmax` to the filter's own multipoles."""
    if backend is CORES and design.matrix is None:  # these can stop early
        out_lmax, weights = design.lmax, design.weights_sr
        weigh = plan_weighting(weights, lmax, lanes, out_lmax=out_lmax)
    else:
        out_lmax, weigh = lmax, NoiseWeighting(design, lanes, lmax, backend).weigh
    rows = backend.to_device(np.flatnonzero(alm_ell(out_lmax) <= design.lmax))

    def weighed(alm: FloatArray) -> FloatArray:
        weigh(alm, out := backend.zeros((alm_ell(out_lmax).size, 4, lanes)))
        return out if out_lmax == design.lmax else out[rows]

    return weighed


def _block(
    parameters: Sequence[FloatArray], spectra: FloatArray, target: Sequence[FloatArray]
) -> Block:
    spectra = spectra[: len(target)]
    return {
        "parameters": np.array(parameters),
        "summaries": spectra[:, :2],
        "summary_eb": spectra[:, 2],
        "target": np.array(target),
    }


def _draw_block(
    skies: SkySource, realisations: range
) -> tuple[Sequence[FloatArray], FloatArray, Streams]:
    parameters, cl, rngs = zip(*map(skies.truth, realisations), strict=True)
    return parameters, np.array(cl), rngs


def _through_maps(skies: SkySource, summariser: Summariser) -> Simulator:
    analysis = summariser.analysis
    top = predicted_lmax(analysis.nside)

    def simulate(realisations: range) -> Block:
        parameters, maps, target = [], [], []
        for sky in map(skies.sky, realisations):
            predicted = sky.alm[:, alm_ell(lmax_of(sky.alm)) <= top]
            parameters.append(sky.truth.parameters)
            maps.append(analysis.downgrade(sky.maps_uk[0]))
            target.append((cross_cl(predicted, predicted) * dl_per_cl(top))[:, 2:])
        return _block(parameters, summariser.summarise(maps), target)

    return simulate


def _in_batches(skies: SkySource, summariser: Summariser) -> Simulator:
    (observation,), backend, lanes = skies.observations, summariser.backend, summariser.lanes
    analysis, projection = summariser.analysis, SkyProjection(observation, summariser)
    top = predicted_lmax(analysis.nside)
    to_target = (dl_per_cl(top) / observation.transfer[: top + 1] ** 2)[2:]

    def draw(cl: FloatArray, rngs: Streams) -> FloatArray:
        def as_sky_source_does(lane: int) -> ComplexArray:
            return draw_alm(cl[lane], rngs[lane])

        if not _draws_in_lanes(observation, analysis):
            return backend.to_lanes(threaded(as_sky_source_does, range(len(cl))), lanes)
        backend.draw(cl, rngs, alm := backend.zeros((alm_ell(observation.lmax).size, 4, lanes)))
        return alm

    def simulate(realisations: range) -> Block:
        parameters, cl, rngs = _draw_block(skies, realisations)
        alm = draw(cl * observation.transfer**2, rngs)
        target = backend.cl(alm, alm)[: len(cl), :2, 2 : top + 1] * to_target
        projected = projection.of_skies(alm, rngs)
        del alm  # the largest batch of all
        projected += projection.of_noise(rngs, realisations)
        filtered = summariser.solver.filtered(projected)
        return _block(parameters, summariser.spectra(filtered, filtered), list(target))

    return simulate


def _without_maps(skies: SkySource, analysis: Analysis, lanes: int) -> Simulator:
    """Uniform noise on a band-limited sky: draw their sum, and then the sky's share of it."""
    lmax, top = summary_lmax(analysis.nside), predicted_lmax(analysis.nside)
    masked_spectra = MaskedSpectra(analysis.downgrade.mask, lanes)
    window_squared = (analysis.transfer / analysis.beam) ** 2
    noise_cl = analysis.noise_cl / analysis.beam**2
    alm = aligned_zeros((alm_ell(lmax).size, 4, lanes))
    predicted = slice(2, top + 1)

    def simulate(realisations: range) -> Block:
        parameters, cl, rngs = _draw_block(skies, realisations)
        signal_cl = cl * window_squared
        draw_batch(signal_cl + noise_cl, rngs, alm)
        total_cl = batch_cl(alm, alm)[:, :2]
        target = [
            _signal_given_total(total[:, predicted], signal[:, predicted], noise_cl[predicted], rng)
            * (dl_per_cl(lmax) / window_squared)[predicted]
            for total, signal, rng in zip(total_cl, signal_cl, rngs, strict=False)
        ]
        return _block(parameters, masked_spectra(alm), target)

    return simulate


def _signal_given_total(
    total_cl: FloatArray, signal_cl: FloatArray, noise_cl: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Draw the signal's own spectrum, from ℓ = 2, given that of signal plus noise.

    Each signal mode is Gaussian about its Wiener estimate, so their power is a non-central χ².
    """
    modes = 2 * np.arange(2, noise_cl.size + 2) + 1
    share = signal_cl / (signal_cl + noise_cl)
    variance = share * noise_cl
    along = share * np.sqrt(modes * total_cl) + np.sqrt(variance) * rng.standard_normal(share.shape)
    return (along**2 + variance * rng.chisquare(modes - 1, share.shape)) / modes
