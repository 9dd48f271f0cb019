"""r as the brightest sky is cut away. Foregrounds that the model lacks make it drift.

The filter is calibrated for one mask. So the smaller ones are windows on the filtered maps, and a
few simulated skies measure how much of each band sum a window keeps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from hpcleak.arrays import ComplexArray, FloatArray
from hpcleak.errors import InputError
from hpcleak.infer.cleaning import Cleaned, Cleaning
from hpcleak.separate.polarized.pilot import residual_cl
from hpcleak.separate.polarized.sums import ChannelMaps, first_maps, maps_to_filter
from hpcleak.sky.instrument import pixel_arcmin
from hpcleak.sky.masks import smooth_mask
from hpcleak.sky.transforms import adjoint, lmax_of, nside_of, pixel_area_sr, scaled, synthesise

WINDOW_SKIES = 16
_KEPT_SHARES = (0.8, 0.6, 0.4)  # of the sky's weight
_TAPER_ARCMIN, _TAPER_PIXELS = 360.0, 3


@dataclass(frozen=True)
class _Window:
    """`sky` is the share of the whole sky that it keeps, and `modes` that of the mask's modes.

    `gain` multiplies the cut E and B at each ℓ.
    """

    values: FloatArray
    sky: float
    modes: float
    gain: FloatArray

    def __call__(self, alm: ComplexArray) -> ComplexArray:
        """E and B are each cut as a scalar map, so they stay apart."""
        nside, lmax = nside_of(self.values), lmax_of(alm)
        per_pixel = (self.values * pixel_area_sr(nside)).astype(np.float32)
        rows = alm.reshape(-1, 1, alm.shape[-1])
        cut = [adjoint(synthesise(a, nside) * per_pixel, lmax) for a in rows]
        return scaled(np.reshape(cut, alm.shape), self.gain)


def _windows(cleaning: Cleaning, brightness: FloatArray) -> Iterator[_Window]:
    depth, mask = cleaning.filter.analysis.filter.b_depth, cleaning.filter.experiment.mask
    taper_arcmin = max(_TAPER_ARCMIN, _TAPER_PIXELS * pixel_arcmin(nside_of(mask)))
    for limit in np.quantile(brightness, _KEPT_SHARES, weights=depth, method="inverted_cdf"):
        kept = mask & (brightness <= limit)
        values = smooth_mask(kept, taper_arcmin) / smooth_mask(mask, taper_arcmin).clip(1e-2)
        whole, cut = (each.sum() ** 2 / np.sum(each**2) for each in (depth, depth * values**2))
        yield _Window(values, float(kept.mean()), float(cut / whole), np.ones(3 * nside_of(mask)))


def r_by_mask(
    cleaning: Cleaning,
    whole: Cleaned,
    maps: ChannelMaps,
    cmb: Sequence[FloatArray],
    noise: Sequence[FloatArray],
) -> FloatArray:
    """Rows of the share of the sky, and the likeliest r with its interval. Each is a new fit.

    `cmb` and `noise` are simulated maps at the common resolution, with the spectrum of `whole`.
    """
    by = cleaning.filter
    rows = [(by.experiment.mask.mean(), *astuple(whole.likeliest))]
    alm, simulated = by(maps_to_filter(maps)), [by(list(cmb)), by(list(noise))]
    uncut = np.array([by.sums_in(each).sum(0) for each in simulated])
    for window in _windows(cleaning, residual_cl(whole.separation, first_maps(maps))):
        kept, of_noise = [by.sums_in(window(each)).sum(0) for each in simulated] / uncut
        cut = replace(window, gain=by.experiment.per_ell(kept[..., None] ** -0.5)[:, 0])
        sums = by.sums_of(maps, cut(alm))
        model = replace(by.model, relative_covariance=by.model.relative_covariance / window.modes)
        smaller = replace(
            cleaning,
            filter=replace(by, model=model, window=cut),
            noise_sums=cleaning.noise_sums * of_noise / kept,
        )
        try:
            rows.append((window.sky, *astuple(smaller.clean(sums, force=True).likeliest)))
        except InputError:  # too little sky is left for any fit
            break
    return np.array(rows)
