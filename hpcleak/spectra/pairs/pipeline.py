"""Calibrating skies that went through the user's own pipeline: sums of usual and red probes."""

import numpy as np
from scipy.optimize import nnls

from hpcleak.arrays import FloatArray
from hpcleak.observe.probes import Probes
from hpcleak.sky.instrument import pixel_arcmin
from hpcleak.sky.transforms import nside_of
from hpcleak.spectra.pairs import rough
from hpcleak.spectra.pairs.part import AnyPlan, PartPlan
from hpcleak.spectra.pairs.smoothing import smooth_cl

_SOME_PROBES = 8
_LEAST_RED = 1e-6
_WIDEST_TAPER_DEG, _LEFT_BY_TAPER = 15, 0.7


def tapered_at_the_edge(weights: FloatArray, signal_to_noise: float) -> FloatArray:
    """With as much more noise at the mask's edge as tapers a sky of this strength.

    A filter turns the largest scales into ringing there, and the maps no longer tell their power.
    """
    kept = weights > 0
    fwhm_pixels = 60 * _WIDEST_TAPER_DEG / pixel_arcmin(nside_of(weights))
    taper = rough.tapered(1.0 * kept, fwhm_pixels)
    while taper[kept].mean() < _LEFT_BY_TAPER and (fwhm_pixels := 0.85 * fwhm_pixels) > 1:
        taper = rough.tapered(1.0 * kept, fwhm_pixels)
    return weights / (1 + weights * signal_to_noise * (1 / np.where(kept, taper, 1) - 1))


def like_the_maps(probes: Probes, plan: PartPlan, coadd: FloatArray) -> FloatArray:
    """The spectra of ΛCDM, plus as much of the red probes as the maps' pseudo-spectra hold."""
    window, lmax = rough.tapered(plan.filter.weights**0.5), 2 * plan.nside
    share = rough.sky_share(window)

    def pseudo_cl(maps: list[FloatArray]) -> FloatArray:
        return np.mean([rough.pseudo_cl(sky, window, lmax) for sky in maps], 0)

    shapes = [pseudo_cl([k.processed[n] for n in range(_SOME_PROBES)]) for k in probes.kinds]
    total_cl = pseudo_cl([coadd])
    weights = np.sqrt(np.arange(lmax + 1)) / smooth_cl(total_cl, share)
    shapes.append((plan.noise_cl * probes.passed)[:, : lmax + 1])
    basis = (np.array(shapes) * weights).reshape(len(shapes), -1)
    sizes = np.linalg.norm(basis, axis=1)
    found = nnls(basis.T / sizes, (total_cl * weights).ravel())[0] / sizes
    powers = [
        max(p, _LEAST_RED) if k.is_red else 1 for p, k in zip(found, probes.kinds, strict=False)
    ]
    return np.tensordot(powers, [kind.cl for kind in probes.kinds], 1) * plan.transfer**2


def probe_powers(plan: PartPlan) -> FloatArray:
    """How much of each kind of probe makes up the plan's spectra."""
    assert plan.probes is not None
    cl = plan.signal_cl / plan.transfer.clip(1e-100) ** 2 * (plan.transfer > 1e-10)
    return plan.probes.powers(cl).clip(_LEAST_RED)


def coloured_cl(plan: AnyPlan) -> FloatArray:
    """The spectra of a plan's skies, in two independent shares: (usual or red, fields, ℓ)."""
    if not (isinstance(plan, PartPlan) and plan.probes):
        return np.array([plan.signal_cl, 0 * plan.signal_cl])
    cl = np.zeros((2, *plan.signal_cl.shape))
    for power, kind in zip(probe_powers(plan), plan.probes.kinds, strict=True):
        cl[int(kind.is_red)] += power * kind.cl * plan.transfer**2
    return cl


def share_passed(plan: AnyPlan) -> FloatArray:
    """Of each ℓ, by a filter that has no matrix."""
    probes = plan.probes if isinstance(plan, PartPlan) else None
    return probes.passed if probes else np.ones_like(plan.transfer)
