"""Design a part's filter from its own maps."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from hpcleak.arrays import FloatArray
from hpcleak.backend import LANES
from hpcleak.backend.modes import from_batch, own_products
from hpcleak.observe.matrix import ObservationMatrix
from hpcleak.seeds import stream
from hpcleak.sky.bins import Bins
from hpcleak.sky.pixels import pixel_vectors
from hpcleak.sky.transforms import dl_per_cl, draw_alm, nside_of, pixel_area_sr, synthesise
from hpcleak.spectra.filter import Filter, Solver, with_recorded_steps
from hpcleak.spectra.large_scales import large_scale_inverse
from hpcleak.spectra.pairs import rough
from hpcleak.spectra.pairs.part import (
    PartFilter,
    PartMaps,
    PartPlan,
    TemplateWeighting,
    orthonormal,
    without,
)
from hpcleak.spectra.pairs.pipeline import like_the_maps, tapered_at_the_edge
from hpcleak.spectra.pairs.smoothing import smooth_cl
from hpcleak.spectra.pairs.splits import weights_of_splits
from hpcleak.spectra.pairs.steadiness import SteadySolver

_SIGNAL_FLOOR = 0.3  # of the noise: a simulated sky must stand out from what leaks into it
_NOISE_FLOOR = 0.03  # of the faintest field: less noise than this only slows the filter down
_MODELLED_E_TO_B = 8.0
_MODELLED_NOISE = 0.03
_DUSTY_B_TO_E = 0.3
_LEAST_PASSED = 0.05
_USUAL_STEPS, _MOST_STEPS = 18, 36
CHEAP_NSIDE = 128


def all_templates(templates: FloatArray) -> FloatArray:
    """The user's, and for temperature the monopole and dipole."""
    if templates.shape[1] == 2:
        return templates
    offsets = np.vstack([np.ones(templates.shape[-1]), pixel_vectors(nside_of(templates)).T])
    return np.concatenate([templates, offsets[:, None]])


def plan_part(part: PartMaps, bands: Bins, seed: int, steps: int | None = None) -> PartPlan:
    """The filter's spectrum comes from pseudo-spectra, and is then put right by a trial filter."""
    if len(part.matrices) > 1:
        return _plan_each_split(part, bands, seed, steps)
    plan, coadd = first_plan(part, bands)
    weighting = TemplateWeighting(plan, plan.filter.lmax, LANES)
    skies = _trial_skies(plan, seed)
    if plan.fields == 2 and not part.probes:  # whose filter the trial skies would lack
        plan = _corrected(plan, Solver(_with_inverse(plan), LANES, weighting), skies, coadd)
        plan = replace(plan, filter=_with_spectrum(plan, plan.filter.weights, plan.filter.lmax))
    if plan.fields == 1 or part.probes or (part.nside > CHEAP_NSIDE and not part.matrix):
        steps = steps or _USUAL_STEPS
    design = _with_steps(plan, weighting, skies, seed, steps)
    loss = 1 + design.signal_to_noise[: plan.fields, : bands.lmax + 1]
    weights = loss * mode_weights(plan.signal_cl + plan.noise_cl, bands)
    signal_cl = like_the_maps(part.probes, plan, coadd) if part.probes else plan.signal_cl
    return replace(plan, filter=design, mode_weights=weights, signal_cl=signal_cl)


def _trial_skies(plan: PartPlan, seed: int) -> list[FloatArray]:
    rngs = [stream(seed, "trial sky", sky) for sky in range(LANES // plan.fields)]
    return [
        plan.observed(synthesise(draw_alm(plan.signal_cl, rng), plan.nside) + plan.draw_noise(rng))
        for rng in rngs
    ]


def _with_steps(
    plan: PartPlan,
    weighting: TemplateWeighting,
    skies: Sequence[FloatArray],
    seed: int,
    steps: int | None,
) -> Filter:
    design = with_recorded_steps(Solver(_with_inverse(plan), LANES, weighting), skies, steps)
    design = replace(design, steps=design.steps[: steps or _MOST_STEPS])
    return SteadySolver(design, LANES, weighting).at_a_steady_step(seed)


def _plan_each_split(part: PartMaps, bands: Bins, seed: int, steps: int | None) -> PartPlan:
    """The splits' differences hold sky, so all filters are designed as the first split's is."""
    assert part.noise is not None
    count, noise = len(part.maps_uk), part.noise
    noise = replace(noise, white_cl=count * noise.white_cl, excess_cl=count * noise.excess_cl)
    first = replace(part, maps_uk=part.maps_uk[:1], matrices=part.matrices[:1], noise=noise)
    plans = [plan := plan_part(first, bands, seed, steps)]
    steps = steps or (_USUAL_STEPS if plan.fields == 1 else None)
    for matrix in part.matrices[1:]:
        own = replace(plan, filter=replace(plan.filter, matrix=matrix))
        weighting = TemplateWeighting(own, own.filter.lmax, LANES)
        design = _with_steps(own, weighting, _trial_skies(own, seed), seed, steps)
        plans.append(replace(own, filter=design))
    modes = [PartFilter(p, 1).of_maps([m]) for p, m in zip(plans, part.maps_uk, strict=True)]
    return replace(
        plan,
        later_filters=[each.filter for each in plans[1:]],
        noise_cl=plan.noise_cl / count,
        split_weights=weights_of_splits(np.concatenate(modes, -1)),
        subtracts_noise=False,
    )


def first_plan(part: PartMaps, bands: Bins) -> tuple[PartPlan, FloatArray]:
    """A plan whose filter has no steps yet, and the splits' weighted mean."""
    area_sr, kept, lmax = pixel_area_sr(part.nside), part.mask > 0, part.transfer.size - 1
    templates = all_templates(part.templates)
    basis = orthonormal(templates, part.mask * area_sr)
    maps = np.array([without(basis, part.mask * area_sr, sky * kept) for sky in part.maps_uk])
    taper = rough.tapered(1.0 * kept)
    variance = _relative_variance(part, maps, taper, int(bands.ell_max[bands.stop - 1]))
    window = taper * _with_mask(1 / np.sqrt(variance), part.mask)
    share = rough.sky_share(np.sqrt(window))
    noise_gain = float(np.average(variance[kept], weights=window[kept] ** 2))
    alm = [rough.pseudo_alm(sky, window, lmax) for sky in maps]
    shares, total_cl, measured_cl = rough.split_spectra(alm, share)
    passed = _share_passed(part, window, share)
    total_cl, measured_cl = total_cl / passed, None if measured_cl is None else measured_cl / passed
    stated_cl = None
    if part.noise is not None:
        stated_cl = part.noise.cl * np.mean(part.noise.pattern(part.nside)[kept] / variance[kept])
        if part.noise_maps:  # which have been through the filter
            stated_cl = stated_cl / passed
    noise_cl = noise_of(total_cl, measured_cl, stated_cl, noise_gain, share)
    signal_cl = signal_of(total_cl, noise_cl * noise_gain, share)
    if len(signal_cl) == 2:
        signal_cl[1] = _cautious_b(signal_cl, noise_cl * noise_gain, window, part.matrix, share)

    least_cl = noise_cl[:, 2 : bands.lmax + 1].min()
    floor_cl = _white_cl(signal_cl, noise_cl, bands.lmax) - least_cl
    weights: FloatArray = _with_mask(1 / (variance * least_cl + floor_cl), part.mask)
    weights /= weights[kept].mean()
    if part.probes:
        faintest = np.median(
            (signal_cl / noise_cl.clip(floor_cl + least_cl))[:, 2 : bands.lmax + 1], 1
        )
        weights = tapered_at_the_edge(weights, faintest.min())
    plan = PartPlan(
        filter=Filter(weights, np.ones((2, 0)), np.zeros(0), np.zeros(0), part.matrix),
        templates=orthonormal(templates, weights * area_sr),
        transfer=part.transfer,
        signal_cl=signal_cl,
        noise_cl=noise_cl,
        relative_variance=variance,
        split_weights=shares,
        subtracts_noise=len(maps) == 1 and part.noise is not None,
        mode_weights=np.ones((len(signal_cl), bands.lmax + 1)),
        anisotropy=part.noise.anisotropy if part.noise else None,
    )
    return replace(plan, filter=_with_spectrum(plan, weights, None)), np.tensordot(shares, maps, 1)


def _cautious_b(
    signal_cl: FloatArray,
    noise_cl: FloatArray,
    window: FloatArray,
    matrix: ObservationMatrix | None,
    share: float,
) -> FloatArray:
    """B's pseudo-spectrum, far lower where it is mostly leak: too much B would let E through."""
    e_alone = draw_alm(signal_cl * [[1], [0]], stream(0, "leak of the pseudo-spectrum"))
    sky = synthesise(e_alone, nside_of(window))
    leak_cl = rough.pseudo_cl(matrix(sky) if matrix else sky, window, signal_cl.shape[1] - 1)
    (e_cl, b_cl), leak_cl = signal_cl, smooth_cl(leak_cl, share)[1]
    # Where B is never far below E, as in dust, it is not so on the scales that the cut confuses.
    is_bright = e_cl >= min(e_cl.max(), _MODELLED_E_TO_B * noise_cl[0].min())
    usual = np.median(((b_cl - leak_cl) / e_cl)[is_bright]).clip(0, 1)
    least_cl = e_cl * usual * min(usual / _DUSTY_B_TO_E, 1) ** 2
    return np.max([b_cl - 4 * leak_cl, least_cl, 1e-4 * leak_cl, _SIGNAL_FLOOR * noise_cl[1]], 0)


def _share_passed(part: PartMaps, window: FloatArray, share: float) -> FloatArray | float:
    """Roughly, how much of white noise's power the map-maker leaves at each ℓ."""
    if part.probes:
        return part.probes.passed.clip(_LEAST_PASSED)
    if not (matrix := part.matrix):
        return 1.0
    lmax = part.transfer.size - 1
    white = stream(0, "white noise").standard_normal(part.maps_uk.shape[1:], np.float32)
    after, before = (rough.pseudo_cl(each, window, lmax) for each in (matrix(white), white))
    return (smooth_cl(after, share) / smooth_cl(before, share)).clip(_LEAST_PASSED, 1)


def _relative_variance(
    part: PartMaps, maps: FloatArray, taper: FloatArray, band_lmax: int
) -> FloatArray:
    kept = taper > 0
    if part.relative_variance is not None:
        return rough.normalised(part.relative_variance, kept)
    if part.noise is not None and len(maps) == 1:
        return np.where(kept, 1.0, np.inf)
    taper = taper if len(maps) == 1 else 1.0 * kept  # the sky cancels from the splits' scatter
    return rough.noise_pattern(rough.small_scales(maps, taper, band_lmax), taper)


def noise_of(
    total_cl: FloatArray,
    measured_cl: FloatArray | None,
    stated_cl: FloatArray | None,
    gain: float,
    share: float,
) -> FloatArray:
    """The splits' word comes first. With none at all, the map's least power counts as noise.

    `gain` is the pseudo-spectrum of noise whose own is 1.
    """
    if measured_cl is not None:
        noise_cl = smooth_cl(measured_cl, share) / gain
    elif stated_cl is not None:
        noise_cl = np.broadcast_to(stated_cl[..., : total_cl.shape[1]], total_cl.shape)
    else:
        noise_cl = np.full_like(total_cl, smooth_cl(total_cl, share).mean(0).min() / gain)
    return noise_cl.clip(1e-14 * total_cl.max())


def _with_mask(weights: FloatArray, mask: FloatArray) -> FloatArray:
    """The lesser of the two, since a mask may hold the hits already."""
    return np.minimum(weights / np.quantile(weights[mask > 0], 0.98), mask / mask.max())


def signal_of(total_cl: FloatArray, noise_cl: FloatArray, share: float) -> FloatArray:
    return smooth_cl(total_cl - noise_cl, share, _SIGNAL_FLOOR * noise_cl)


def _white_cl(signal_cl: FloatArray, noise_cl: FloatArray, lmax: int) -> float:
    """The noise that the filter takes as its unit."""
    levels = np.median(signal_cl[:, 2 : lmax + 1], axis=1)
    floors = noise_cl[:, 2 : lmax + 1].min(), _NOISE_FLOOR * levels.min(), 1e-5 * levels.max()
    return float(max(floors))


def _with_spectrum(plan: PartPlan, weights: FloatArray, lmax: int | None) -> Filter:
    """Noise that varies over the sky weighs the pixels at each ℓ by that ℓ's own signal to noise.

    But whatever is far brighter than the white noise must be modelled in full, or it would leak.
    """
    band_lmax = plan.mode_weights.shape[1] - 1
    white_cl = _white_cl(plan.signal_cl, plan.noise_cl, band_lmax)
    noise_cl = plan.noise_cl.clip(white_cl)
    bright_cl = (plan.signal_cl - noise_cl).clip(0) + _MODELLED_NOISE * noise_cl
    ratio = plan.signal_cl / noise_cl + bright_cl * (1 / white_cl - 1 / noise_cl)
    ratio = np.broadcast_to(ratio.clip(1e-6), (2, ratio.shape[1]))
    leaks = np.flatnonzero(ratio[0] > _MODELLED_E_TO_B * (1 + ratio[1]))
    lmax = lmax or max(band_lmax, int(leaks.max(initial=0)))
    return Filter(
        weights, ratio[:, : lmax + 1].copy(), np.zeros(0), np.zeros((0, 2)), plan.filter.matrix
    )


def _with_inverse(plan: PartPlan) -> Filter:
    design, polarized = plan.filter, plan.fields == 2
    matrix = design.matrix if polarized else None  # it only preconditions
    inverse = large_scale_inverse(
        design.weights, design.signal_to_noise, matrix, polarized=polarized
    )
    return replace(design, large_scale_inverse=inverse)


def _corrected(
    plan: PartPlan, solver: Solver, skies: Sequence[FloatArray], coadd: FloatArray
) -> PartPlan:
    """Scale the spectra by the filtered map's power over that of filtered skies that have them."""
    lmax = plan.filter.lmax
    *_, (_, solved) = islice(
        solver.conjugate_gradients(solver.project([*skies, coadd])), _USUAL_STEPS
    )
    modes = from_batch(solved, plan.fields, lmax)[..., : len(skies) + 1]
    power = np.einsum("lsff->sfl", own_products([modes], np.arange(lmax + 2))).astype(float)
    share = rough.sky_share(np.sqrt(plan.filter.weights))
    ratio = np.ones_like(plan.signal_cl)
    counts = 2 * np.arange(lmax + 1) + 1
    ratio[:, : lmax + 1] = power[-1] / counts / smooth_cl(power[:-1].mean(0) / counts, share)
    signal_cl = signal_of((plan.signal_cl + plan.noise_cl) * ratio, plan.noise_cl, share)
    return replace(plan, signal_cl=signal_cl)


def mode_weights(total_cl: FloatArray, bands: Bins) -> FloatArray:
    """Those that average D_ℓ over each reported band, and that whiten the guard bands.

    Weights that followed a sky's own scatter within a band would bias it low. So its spectrum
    only gives each band's modes a mean variance of 1.
    """
    total_cl, reported = total_cl[:, : bands.lmax + 1], bands.edges[[bands.start, bands.stop]]
    weights = 1 / total_cl
    weights[:, slice(*reported)] = dl_per_cl(bands.lmax)[slice(*reported)]
    variances = (weights * total_cl) @ bands.means(bands.lmax).T
    return np.sqrt(weights * ((1 / variances) @ bands.members(bands.lmax)))
