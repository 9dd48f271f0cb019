"""Smoothing Q and U as scalars makes a B that follows from E. This is its matched filter."""

import numpy as np

from hpcleak.arrays import ComplexArray
from hpcleak.sky.instrument import gaussian_beam, pixel_arcmin
from hpcleak.sky.pixels import neighbours_of
from hpcleak.sky.transforms import adjoint, lmax_of, nside_of, pixel_area_sr, scaled, synthesise
from hpcleak.spectra.filter import Filter
from hpcleak.spectra.ranges import summary_lmax

_WIDTH_PIXELS = 1.5  # this pattern serves any wider smoothing too
_EDGE_PIXELS = 2  # beside a mask, B follows E in any map
_LOWEST_ELL = 10  # below it, B's power depends on r
_SIGMAS = 4.0
_SMOOTHED = (
    "its B follows its E, by {:.0f}σ, as when Q and U are smoothed or resampled as two scalar "
    "maps. Smooth them as a spin-2 field, as healpy does with I, Q and U"
)


def smoothing_complaint(design: Filter, filtered: ComplexArray) -> str | None:
    sigmas = scalar_smoothing_sigmas(design, filtered)
    return _SMOOTHED.format(sigmas) if sigmas > _SIGMAS else None


def scalar_smoothing_sigmas(design: Filter, filtered: ComplexArray) -> float:
    """How clearly the filtered E and B show it. By chance this has an rms just under 1."""
    nside, lmax = nside_of(design.weights), lmax_of(filtered)
    area, ell = pixel_area_sr(nside), np.arange(lmax + 1)
    width_arcmin = _WIDTH_PIXELS * pixel_arcmin(nside)
    sky = synthesise(scaled(filtered, design.signal_to_noise * [[1], [0]]), nside)
    change = (gaussian_beam(width_arcmin, lmax, polarized=False) - 1) * area
    as_scalars = [synthesise(scaled(adjoint(each[None], lmax), change), nside) for each in sky]
    expected_b = adjoint(np.concatenate(as_scalars), lmax)[1:]

    used = (ell >= _LOWEST_ELL) & (ell <= summary_lmax(nside))
    whitening = np.sqrt(1 + design.signal_to_noise[1])
    found = synthesise(scaled(filtered[1:], used * whitening), nside)[0]
    expected = synthesise(scaled(expected_b, used / whitening), nside)[0]
    inside, around = design.weights > 0, neighbours_of(np.arange(found.size), nside)
    for _ in range(_EDGE_PIXELS):
        inside &= inside[around].all(1)
    found, expected, depth = (
        each[inside].astype(float) for each in (found, expected, design.b_depth)
    )
    pixels_per_mode = inside.size / np.sum(used * (2 * ell + 1))
    variance = expected**2 @ depth * (found @ found) * pixels_per_mode
    return float(found @ expected * np.sqrt(depth.sum() / variance)) if variance > 0 else 0.0
