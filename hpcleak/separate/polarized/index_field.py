"""The dust's spectral index as a smooth field, from a noisy map of the dust times that field.

One index serves Q and U, and all the dust's structure about a point. So the field foretells much
of that product where the map itself is mostly noise. Its prior is Gaussian, with a power law for
its spectrum, and the map sets that law's level and slope.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpcleak.arrays import ComplexArray, FloatArray
from hpcleak.sky.transforms import (
    alm_ell,
    analyse,
    cross_cl,
    draw_alm,
    lmax_of,
    nside_of,
    scaled,
    synthesise,
)

_PIVOT_ELL = 20
_SLOPE, _SLOPE_SIGMA = -2.6, 0.4  # of C_ℓ: about that of the dust itself
_LEVEL_SIGMA = 1.5  # in the logarithm of the power, about the first guess
_SHARE_PER_LN_ELL = 0.15  # of the field's variance, at the pivot
_MAX_STEPS, _TOLERANCE = 60, 1e-2
_ROUNDS, _LEAST_SHARE = 3, 0.25


@dataclass(frozen=True)
class IndexFilter:
    """The Wiener filter, for a map whose depth has been evened out.

    `dust` is Q and U, evened out alike. `noise_cl` is that of the map's E and B, and `is_used`
    marks the multipoles to read. `law` holds ln C_ℓ of the field at the pivot, and its slope.
    """

    dust: FloatArray
    noise_cl: FloatArray
    is_used: FloatArray
    law: FloatArray

    @property
    def lmax(self) -> int:
        return self.noise_cl.shape[1] - 1

    @cached_property
    def _ln_ell(self) -> FloatArray:
        return np.log((np.arange(self.lmax + 1) + 1) / (_PIVOT_ELL + 1))

    @cached_property
    def _rms(self) -> FloatArray:
        return np.exp((self.law[0] + self.law[1] * self._ln_ell) / 2)

    @cached_property
    def _weights(self) -> FloatArray:
        return self.is_used / np.where(self.is_used, self.noise_cl, 1)

    def coarser(self, nside: int) -> "IndexFilter":
        """On these pixels, if it has finer ones, and to ℓ = 2 Nside."""
        dust, nside = self.dust, min(nside, nside_of(self.dust))
        if nside < nside_of(dust):
            seen, dust = (
                synthesise(analyse(each, 3 * nside - 1, iterations=0), nside)
                for each in (dust.any(0, keepdims=True).astype(np.float32), dust)
            )
            dust *= seen >= 0.5
        kept = slice(2 * nside + 1)
        return IndexFilter(dust, self.noise_cl[:, kept], self.is_used[:, kept], self.law)

    def field(self, unit_alm: ComplexArray, nside: int) -> FloatArray:
        """From a_ℓm that are in units of their prior."""
        return synthesise(scaled(unit_alm, self._rms), nside)[0]

    def _analysed(self, maps: FloatArray) -> ComplexArray:
        return analyse(maps, self.lmax, iterations=0)

    def _seen(self, unit_alm: ComplexArray) -> ComplexArray:
        return self._analysed(self.dust * self.field(unit_alm, nside_of(self.dust)))

    def _pull(self, tilt_alm: ComplexArray) -> ComplexArray:
        weighed = synthesise(scaled(tilt_alm, self._weights), nside_of(self.dust))
        return scaled(self._analysed(np.sum(self.dust * weighed, 0, keepdims=True)), self._rms)

    @cached_property
    def _preconditioner(self) -> FloatArray:
        power = np.sum(self.dust**2, axis=0)
        return 1 / (1 + self._rms**2 * power[power > 0].mean() * self._weights.max(0).mean())

    def solve(self, tilt_alm: ComplexArray) -> ComplexArray:
        """The likeliest field, in units of its prior, by conjugate gradients."""
        residual = self._pull(tilt_alm[:, alm_ell(lmax_of(tilt_alm)) <= self.lmax])
        found, direction = np.zeros_like(residual), scaled(residual, self._preconditioner)
        size, gains = _dot(residual, direction), []
        for _ in range(_MAX_STEPS * (size > 0)):
            pushed = direction + self._pull(self._seen(direction))
            length = size / _dot(direction, pushed)
            found += length * direction
            gains.append(length * size)
            if sum(gains[-3:]) < _TOLERANCE * _dot(found, found):
                break
            residual -= length * pushed
            better = scaled(residual, self._preconditioner)
            last, size = size, _dot(residual, better)
            direction = better + size / last * direction
        return found

    def simulated(self, rng: np.random.Generator) -> tuple[ComplexArray, ...]:
        """A field from the prior, noise for the map, and what `solve` makes of the two."""
        truth, noise = draw_alm(np.ones((1, self.lmax + 1)), rng), draw_alm(self.noise_cl, rng)
        observed = synthesise(noise, nside_of(self.dust)) * self.dust.any(0)
        return truth, noise, self.solve(self._seen(truth) + self._analysed(observed))

    def best_law(self, tilt_alm: ComplexArray, rng: np.random.Generator) -> FloatArray:
        """That under which a simulated map gives a field as strong as this map's.

        That is where the likelihood peaks (MacKay 1992). The two are compared octave by octave.
        """
        fitted, precision = self, np.diag([_LEVEL_SIGMA**-2, _SLOPE_SIGMA**-2])
        ell = np.arange(self.lmax + 1)
        octave, counts = np.log2(ell / 4 + 1).astype(int), 2 * ell + 1
        in_view = np.bincount(octave, counts) * self.dust.any(0).mean()
        ln_ell = np.bincount(octave, self._ln_ell) / np.bincount(octave)
        rows = np.vander(ln_ell, 2, increasing=True).T
        for _ in range(_ROUNDS):
            found, measured = (
                np.bincount(octave, counts * cross_cl(each, each)[0]) + 1
                for each in (fitted.solve(tilt_alm), fitted.simulated(rng)[2])
            )
            # Noise hides part of the field, so the ratio shows only a share of any change. That is
            # more than the share of all modes that is measured, since the dust is patchy.
            share = np.sqrt(measured / in_view).clip(max=1)
            weights = measured * share / 4  # both powers scatter
            pull = rows @ (weights * np.log(found / measured) / share.clip(_LEAST_SHARE))
            pull -= precision @ (fitted.law - self.law)
            step = np.linalg.solve(rows * weights @ rows.T + precision, pull)
            fitted = replace(fitted, law=fitted.law + step)
        return fitted.law


def first_law(variance: float) -> FloatArray:
    """For a field with about this variance."""
    cl = _SHARE_PER_LN_ELL * variance * 2 * np.pi / _PIVOT_ELL**2
    return np.array([np.log(cl), _SLOPE])


def _dot(first: ComplexArray, second: ComplexArray) -> float:
    real = slice(lmax_of(first) + 1)  # m > 0 stands for −m too
    return float(2 * np.vdot(first, second).real - np.vdot(first[:, real], second[:, real]).real)
