"""Signs, in the maps alone, of processing that nobody has stated: a scan filter, or a taper.

The sky and its noise are isotropic. A map-maker's filter removes the modes that run across its
scans, which digs a straight valley through the map's two-dimensional spectrum. Mercator's
projection keeps angles, so there the valley stays straight for scans of any one bearing.
"""

import ducc0
import numpy as np
from scipy import fft, ndimage

from hpcleak.arrays import BoolArray, FloatArray
from hpcleak.sky.pixels import neighbours_of, ring_grid
from hpcleak.sky.transforms import adjoint, cross_cl, nside_of, scaled

_LMAX = 192
_REACH = 2.0  # in Mercator's y: a latitude of 75°
_WIDTHS = (2, 4, 8, 16, 32)  # half of a valley's, in azimuthal orders
_BEARINGS, _RADII = 360, 24
_SIGMAS = 6.25  # the deepest of some thousand valleys is near 3σ by chance
_DEEPEST_BY_CHANCE = 0.85  # foregrounds and pixels are not quite isotropic
_FEWEST_MODES = 24
_FAINTEST_EDGE = 0.75
_FILTERED = (
    "it seems to have been through a map-maker's filter: modes along scans at a bearing of {:.0f}° "
    "have {:.0%} of the power of the others, and filtering turns E into B. State the filter with "
    "observation_matrix or processed_probes"
)
_TAPERED = (
    "it seems to have been multiplied by a taper: the kept pixels at the mask's edge have {:.0%} "
    "of the variance of the rest, and a taper turns E into B. Give the map as it was before that"
)


class _Edge:
    """The outermost kept pixels, beside a sample of the rest."""

    def __init__(self, mask: BoolArray, relative_variance: FloatArray | None) -> None:
        kept = np.flatnonzero(mask)
        around = neighbours_of(kept, nside_of(mask))
        is_edge, stride = ~mask[around[:, ::2]].all(1), 1 + kept.size // 50_000
        self._edge, self._rest = kept[is_edge], kept[~is_edge][::stride]
        self._beside_rest, self._level = around[~is_edge, 0][::stride], 1.0
        if relative_variance is not None and self._edge.size and self._rest.size:
            edge, rest = (np.median(relative_variance[p]) for p in (self._edge, self._rest))
            self._level = min(1.0, float(edge / rest))  # an edge may be deeper than the rest

    def deficit(self, maps: FloatArray) -> tuple[float, float]:
        """The edge's variance over the rest's, and how many σ below 1 that is."""
        if min(self._edge.size, self._rest.size) < _FEWEST_MODES:
            return 1.0, 0.0
        parts = (
            maps[:, self._edge],
            maps[:, self._rest],
            maps[:, self._rest] - maps[:, self._beside_rest],
        )
        edge, rest, step = (max(float(np.median(np.sum(part**2, 0))), 1e-30) for part in parts)
        span = max(1, 3 * np.sqrt(rest / step))  # the pixels that one value is correlated over
        independent = len(maps) / 2 / (span / self._edge.size + span**2 / self._rest.size)
        ratio = edge / rest / self._level
        return float(ratio), float(-np.log(ratio) * np.log(2) * np.sqrt(independent))


class ProcessingSearch:
    """Looks at maps of shape (1 or 2, pixels), in the pixels that `mask` keeps."""

    def __init__(self, mask: BoolArray, relative_variance: FloatArray | None = None) -> None:
        self._mask, self._lmax = mask, min(2 * nside_of(mask), _LMAX)
        self._edge = _Edge(mask, relative_variance)
        columns = fft.next_fast_len(2 * self._lmax + 2, real=True)
        step = 2 * np.pi / columns
        self._theta = 2 * np.arctan(np.exp(np.arange(-_REACH, _REACH, step)))
        grid = np.stack(np.meshgrid(self._theta, step * np.arange(columns), indexing="ij"), -1)
        inside = mask[ring_grid(nside_of(mask)).ang2pix(grid)].astype(np.float32)
        self._window = (2 * self._blurred(inside, 1.0) - 1).clip(0) * inside
        self._plan_valleys(grid.shape[:2], step)

    def complaint(self, maps: FloatArray) -> str | None:
        return self.filter_complaint(maps) or self.taper_complaint(maps)

    def filter_complaint(self, maps: FloatArray) -> str | None:
        ratio, sigmas, bearing_deg = self.deepest_valley(np.where(self._mask, maps, 0))
        return _FILTERED.format(bearing_deg, ratio) if sigmas > _SIGMAS else None

    def taper_complaint(self, maps: FloatArray) -> str | None:
        ratio, sigmas = self._edge.deficit(np.where(self._mask, maps, 0))
        return _TAPERED.format(ratio) if ratio < _FAINTEST_EDGE and sigmas > _SIGMAS else None

    def _plan_valleys(self, shape: tuple[int, ...], step: float) -> None:
        """Cells of the spectrum in radius and bearing, and which of them each strip takes."""
        down, across = (2 * np.pi * fft.fftfreq(size, step) for size in shape)
        radius, angle = np.hypot(down[:, None], across), np.arctan2(across, down[:, None])
        sin = np.sin(self._theta)[:, None]
        top = self._lmax * np.sum(self._window * sin) / max(self._window.sum(), 1)
        ring = (radius / max(top, 1) * _RADII).astype(int).clip(max=_RADII)
        self._cell = (
            ring * _BEARINGS + np.rint(angle / np.pi * _BEARINGS).astype(int) % _BEARINGS
        ).ravel()
        self._counts = self._by_cell(np.ones(shape))
        self._radius = radius.round().astype(int).ravel()
        offset = (np.arange(_RADII)[:, None] + 0.5) / _RADII * top
        turn = (np.arange(_BEARINGS) / _BEARINGS + 0.5) % 1 * np.pi - np.pi / 2
        aside, along = offset * np.sin(turn), offset * np.cos(turn)
        strips = [
            [
                (low * w <= aside) & (aside < high * w) & (along > 2 * w)
                for low, high in ((-1, 1), (-3, -1), (1, 3))
            ]
            for w in _WIDTHS
        ]
        self._strips = fft.rfft(np.array(strips, float)).conj()
        self._points = self._in_strips(self._counts).clip(1e-9)
        self._mode_share = np.mean(self._window**2) ** 2 / max(np.mean(self._window**4), 1e-30)

    def _by_cell(self, values: FloatArray) -> FloatArray:
        sums = np.bincount(self._cell, values.ravel(), (_RADII + 1) * _BEARINGS)
        return sums.astype(float).reshape(-1, _BEARINGS)[:_RADII]

    def _in_strips(self, cells: FloatArray) -> FloatArray:
        """Shape (widths, the strip and its two flanks, bearings)."""
        return fft.irfft(np.sum(self._strips * fft.rfft(cells), axis=2))

    @staticmethod
    def _blurred(image: FloatArray, pixels: float) -> FloatArray:
        size = int(4 * pixels) | 1
        return ndimage.uniform_filter(image, size, mode=("constant", "wrap"))

    def deepest_valley(self, maps: FloatArray) -> tuple[float, float, float]:
        """A strip's power over that of its fainter flank, the deficit in σ, and its bearing."""
        alm = adjoint(maps.astype(np.float32), self._lmax)
        cl = ndimage.uniform_filter1d(cross_cl(alm, alm).sum(0), 9)
        alm = scaled(alm, np.divide(1, np.sqrt(cl.clip(0)), out=np.zeros_like(cl), where=cl > 0))
        rows, columns = self._window.shape
        image = ducc0.sht.synthesis(
            alm=alm,
            theta=self._theta,
            lmax=self._lmax,
            nphi=np.full(rows, columns, np.uint64),
            phi0=np.zeros(rows),
            ringstart=np.arange(rows, dtype=np.uint64) * np.uint64(columns),
            spin=2 * (len(maps) - 1),
        ).reshape(-1, rows, columns)
        # Bright or noisy parts would leave few modes that count.
        local = self._blurred(np.sum(image**2, 0) * self._window, 3) / self._blurred(
            self._window, 3
        ).clip(1e-6)
        image *= self._window / np.sqrt(local.clip(1e-30))
        power = np.sum(np.abs(fft.fft2(image)) ** 2, 0).ravel()
        by_radius = np.bincount(self._radius, power) / np.bincount(self._radius).clip(1)
        means = (
            self._in_strips(self._by_cell(power / by_radius[self._radius].clip(1e-30)))
            / self._points
        )
        modes = self._points * self._mode_share * len(maps) / 2
        ratio = (means[:, 0] / means[:, 1:].min(1).clip(1e-30)).clip(1e-6)
        sigmas = -np.log(ratio) / np.sqrt(
            1 / modes[:, 0].clip(1e-9) + 1 / modes[:, 1:].min(1).clip(1e-9)
        )
        sigmas *= (ratio < _DEEPEST_BY_CHANCE) & (modes.min(1) > _FEWEST_MODES)
        width, bearing = np.unravel_index(sigmas.argmax(), sigmas.shape)
        return (
            ratio[width, bearing],
            sigmas[width, bearing],
            (90 + 180 * int(bearing) / _BEARINGS) % 180,
        )
