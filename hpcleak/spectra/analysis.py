"""What is done to every map, simulated or real, to reduce it to spectra."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcleak.arrays import BoolArray, ComplexArray, FloatArray
from hpcleak.backend import LANES
from hpcleak.backend.alm import batch_ell, from_lanes
from hpcleak.backend.cores import CORES, Backend
from hpcleak.backend.weighting import simulated_lanes
from hpcleak.observe.aliasing import aliased_cl, window_of
from hpcleak.observe.observation import Observation
from hpcleak.observe.resolution import Downgrade
from hpcleak.observe.skies import SkySource
from hpcleak.sky.pixels import regrade
from hpcleak.sky.prior import SpectrumPrior
from hpcleak.sky.transforms import dl_per_cl, nside_of, pixel_area_sr
from hpcleak.spectra.filter import Filter, Solver, with_recorded_steps
from hpcleak.spectra.masked import FilledAnalysis, MaskedSpectra
from hpcleak.spectra.ranges import summary_lmax
from hpcleak.spectra.step_weights import design_for_weighed_steps, with_weighed_steps

_NOISE_FLOOR_SHARE = 0.02  # of BB: below this, noise only slows the filter down
_MIN_SIGNAL_TO_NOISE = 1e-6


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """All that `predict` needs to treat a map as the simulations were treated.

    Spectra run from ℓ = 0 to the filter's lmax. `transfer` is the beam times the pixel window,
    and `white_cl` the noise that the filter takes as its unit.
    """

    input_mask: BoolArray
    averaged_pixels: bool
    is_filtered: bool
    filter: Filter
    beam: FloatArray
    transfer: FloatArray
    white_cl: float
    noise_cl: FloatArray
    fiducial_cl: FloatArray
    bb_templates_cl: FloatArray

    @property
    def nside(self) -> int:
        return nside_of(self.filter.weights)

    @cached_property
    def downgrade(self) -> Downgrade:
        return Downgrade(self.input_mask, self.nside, self.averaged_pixels)

    @cached_property
    def summary_scale(self) -> FloatArray:
        """Takes the filtered EE, BB and EB, from ℓ = 2, to roughly the sky's D_ℓ plus noise."""
        kept = slice(2, summary_lmax(self.nside) + 1)
        signal = self.filter.signal_to_noise[:, kept]
        per_field = (1 + signal) ** 2 * dl_per_cl(self.filter.lmax)[kept] / self.transfer[kept] ** 2
        return np.vstack([per_field, np.sqrt(per_field.prod(0))]) / self.downgrade.mask.mean()

    @property
    def summary_noise_dl(self) -> FloatArray:
        """Roughly the noise's part of a summary."""
        lmax = summary_lmax(self.nside)
        blur = self.transfer if self.is_filtered else self.beam / self.downgrade.mask.mean() ** 0.5
        return (dl_per_cl(lmax) * (self.noise_cl / blur**2)[: lmax + 1])[2:]


def plan_analysis(
    observation: Observation,
    nside: int,
    prior: SpectrumPrior,
    *,
    is_filtered: bool,
    steps: int | None,
    seed: int,
    modelled_e_to_b: float = 8.0,
) -> Analysis:
    """Design the filter for an observation, and record its steps on skies of the fiducial spectrum.

    The filter reaches to where E falls to `modelled_e_to_b` times the noise and B.
    """
    fiducial_cl, top = prior.fiducial_cl, min(observation.lmax, 3 * nside - 1)
    downgrade = Downgrade(observation.mask, nside, observation.averaged_pixels)
    averaged = observation.averaged_pixels or downgrade.is_needed
    transfer = observation.beam[: top + 1] * window_of(nside, top, averaged)
    signal_cl = fiducial_cl[:, : top + 1] * transfer**2
    bb_level = float(np.median(signal_cl[1, 2 : summary_lmax(nside)]))
    white_cl = max(
        observation.noise.white_cl, _NOISE_FLOOR_SHARE * bb_level, 1e-5 * signal_cl[0, nside]
    )

    # Correlated noise and aliased power are stationary, so they count as signal.
    stationary_cl = signal_cl + observation.noise.excess_cl[: top + 1]
    aliased = aliased_cl(observation.smallest_scales_cl, nside, top) * averaged
    variance: FloatArray = np.ones(12 * nside**2)
    if observation.noise.relative_variance is not None:
        variance = regrade(observation.noise.relative_variance, nside)
    if downgrade.is_needed:
        aliased_variance = aliased @ (2 * np.arange(top + 1) + 1) / (4 * np.pi)
        variance += downgrade.edge * aliased_variance * pixel_area_sr(nside) / white_cl
    else:
        stationary_cl += aliased
    signal_to_noise = np.maximum(stationary_cl / white_cl, _MIN_SIGNAL_TO_NOISE)
    leaks = np.flatnonzero(signal_to_noise[0] > modelled_e_to_b * (1 + signal_to_noise[1]))
    kept = slice(max(summary_lmax(nside), int(leaks.max(initial=0))) + 1)

    # Below Nside 256 the larger dense block would cost as much as it saves.
    is_weighed = steps is None and nside >= 256 and simulated_lanes(nside) == LANES
    begin = design_for_weighed_steps if is_weighed else Filter.without_steps
    design = begin(downgrade.mask / variance, signal_to_noise[:, kept], observation.matrix)
    solver = Solver(design, simulated_lanes(nside))
    skies = SkySource([observation], fiducial_cl, seed, "filter")
    maps = (downgrade(skies.sky(lane).maps_uk[0]) for lane in range(solver.lanes))
    return Analysis(
        input_mask=observation.mask,
        averaged_pixels=observation.averaged_pixels,
        is_filtered=is_filtered,
        filter=(
            with_weighed_steps(solver, maps)
            if is_weighed
            else with_recorded_steps(solver, maps, steps)
        ),
        beam=observation.beam[kept],
        transfer=transfer[kept],
        white_cl=white_cl,
        noise_cl=observation.noise.cl[kept],
        fiducial_cl=fiducial_cl[:, kept],
        bb_templates_cl=prior.bb_templates[:, kept],
    )


class Summariser:
    """An analysis with its transforms planned, for up to `lanes` maps at a time.

    A summary is EE, BB and EB for 2 ≤ ℓ ≤ 2 Nside, in µK².
    """

    def __init__(self, analysis: Analysis, lanes: int, backend: Backend = CORES) -> None:
        self.analysis, self.lanes, self.backend = analysis, lanes, backend
        self.solver = Solver(analysis.filter, lanes, backend=backend)

    def summarise(self, maps: Sequence[FloatArray]) -> FloatArray:
        """Of maps that `analysis.downgrade` has prepared; shape (maps, 3, ℓ)."""
        if self.analysis.is_filtered:
            filtered = self.filtered(maps)
            return self.spectra(filtered, filtered)[: len(maps)]
        return self._masked(self._deconvolved(maps))[: len(maps)]

    def filtered(self, maps: Iterable[FloatArray]) -> FloatArray:
        return self.solver.filtered(self.solver.project(maps))

    def filtered_alm(self, maps: Sequence[FloatArray]) -> ComplexArray:
        """Of any number of maps; shape (maps, E B, a_ℓm)."""
        starts = range(0, len(maps), self.lanes)
        batches = (from_lanes(self.filtered(maps[at : at + self.lanes])) for at in starts)
        return np.concatenate(list(batches))[: len(maps)]

    def spectra(self, first: FloatArray, second: FloatArray) -> FloatArray:
        scale = self.analysis.summary_scale
        return self.backend.cl(first, second)[..., 2 : scale.shape[1] + 2] * scale

    @cached_property
    def _masked(self) -> MaskedSpectra:
        return MaskedSpectra(self.analysis.downgrade.mask, self.lanes)

    @cached_property
    def _filled(self) -> FilledAnalysis:
        return FilledAnalysis(self.analysis.downgrade.mask, self.analysis.filter.lmax, self.lanes)

    def _deconvolved(self, maps: Sequence[FloatArray]) -> FloatArray:
        """A beam cannot be undone on a cut sky, so the Wiener-filtered sky first fills the cut."""
        alm = self._filled(maps, self.solver.solve(self.solver.project(maps)))
        alm /= self.analysis.beam.astype(np.float32)[batch_ell(alm), None, None]
        return alm
