"""Whether the ILC's errors hold, over simulated skies whose CMB is known."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from hpcleak.arrays import FloatArray
from hpcleak.separate.gibbs.posterior import Posterior
from hpcleak.sky.bins import Bins

PIXEL_COVERAGE = (0.62, 0.80)
BIN_COVERAGE = (0.61, 0.74)
BIN_BIAS = 0.01
_FULL_SKIES = 1000  # the ranges above are for this many; fewer skies scatter more
_FEWEST_SKIES = 100
_SIGMAS = 3
_ONE_SIGMA = 0.6827


def scores(posterior: Posterior, cmb_uk: FloatArray) -> dict[str, FloatArray]:
    """What one sky adds. Maps hold the trusted pixels."""
    trusted, (low, high) = posterior.pixels.trusted, posterior.dl_interval
    return {
        "residual": (posterior.mean_map - cmb_uk)[trusted],
        "std": posterior.std_map[trusted],
        "dl": posterior.dl_mode,
        "dl_lo": low,
        "dl_hi": high,
    }


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """Maps are means over the skies, in µK; spectra are D_ℓ in µK², one row for each sky."""

    bins: Bins
    input_dl: FloatArray
    mode_dl: FloatArray
    low_dl: FloatArray
    high_dl: FloatArray
    sky_coverage: FloatArray
    mean_residual: FloatArray
    rms_residual: FloatArray
    mean_std: FloatArray
    scatter_of_std: FloatArray
    coverage_map: FloatArray

    @property
    def pixel_coverage(self) -> float:
        return float(self.sky_coverage.mean())

    @property
    def real_error(self) -> float:
        return float(np.sqrt(np.mean(self.rms_residual**2)))

    @property
    def quoted_error(self) -> float:
        return float(np.sqrt(np.mean(self.mean_std**2 + self.scatter_of_std**2)))

    @property
    def bin_coverage(self) -> FloatArray:
        return np.mean((self.low_dl <= self.input_dl) & (self.input_dl <= self.high_dl), axis=0)

    @property
    def bias(self) -> FloatArray:
        """Of each bin's mean mode, as a share of the input."""
        return self.mode_dl.mean(axis=0) / self.input_dl - 1

    @property
    def bias_error(self) -> FloatArray:
        return self.mode_dl.std(axis=0, ddof=1) / np.sqrt(len(self.mode_dl)) / self.input_dl

    @property
    def faults(self) -> list[str]:
        skies = len(self.mode_dl)
        # What chance adds, in one sky's standard deviations, beyond what the ranges allow for.
        slack = _SIGMAS * max(skies**-0.5 - _FULL_SKIES**-0.5, 0)
        faults, scatter = [], float(self.sky_coverage.std(ddof=1))
        if _outside(self.pixel_coverage, PIXEL_COVERAGE, slack * scatter):
            faults.append(f"the maps' errors are too {_way(self.pixel_coverage)}")
        for index, coverage in enumerate(self.bin_coverage):
            where = self.bins.label(index)
            if _outside(coverage, BIN_COVERAGE, slack * np.sqrt(_ONE_SIGMA * (1 - _ONE_SIGMA))):
                faults.append(f"the error at {where} is too {_way(coverage)}")
            if abs(self.bias[index]) > BIN_BIAS + _SIGMAS * self.bias_error[index]:
                faults.append(f"the spectrum at {where} is biased by {self.bias[index]:+.1%}")
        return faults

    @property
    def calibrated(self) -> bool:
        return len(self.mode_dl) >= _FEWEST_SKIES and not self.faults

    @property
    def verdict(self) -> str:
        faults, coverage = self.faults, self.bin_coverage
        more = f", and {len(faults) - 3} more faults" * (len(faults) > 3)
        opening = f"not calibrated: {'; '.join(faults[:3])}{more}" if faults else "calibrated"
        if len(self.mode_dl) < _FEWEST_SKIES:
            opening = f"untested: it takes {_FEWEST_SKIES} skies to tell"
        return (
            f"The errors are {opening}. Over {len(self.mode_dl)} skies the 68% interval holds the "
            f"truth in {self.pixel_coverage:.0%} of pixels, and for each bin in "
            f"{coverage.min():.0%} to {coverage.max():.0%} of skies. The map's real error is "
            f"{self.real_error:.2f} µK and its quoted error {self.quoted_error:.2f} µK."
        )


def _outside(value: float, bounds: tuple[float, float], slack: float) -> bool:
    return not bounds[0] - slack <= value <= bounds[1] + slack


def _way(coverage: float) -> str:
    return "small" if coverage < _ONE_SIGMA else "large"


def coverage_of(
    batches: Iterable[Mapping[str, FloatArray]], bins: Bins, input_dl: FloatArray
) -> Coverage:
    """Each batch holds the `scores` of some skies, stacked."""
    sums, by_sky = np.zeros((5, 1)), []
    for batch in batches:
        residual, std = batch["residual"].astype(float), batch["std"].astype(float)
        covered = np.abs(residual) <= std
        sums = sums + [each.sum(axis=0) for each in (residual, residual**2, std, std**2, covered)]
        by_sky.append((batch["dl"], batch["dl_lo"], batch["dl_hi"], covered.mean(axis=1)))
    mode, low, high, sky_coverage = map(np.concatenate, zip(*by_sky, strict=True))
    mean, square, mean_std, variance, coverage = sums / len(mode)
    return Coverage(
        bins=bins,
        input_dl=input_dl,
        mode_dl=mode,
        low_dl=low,
        high_dl=high,
        sky_coverage=sky_coverage,
        mean_residual=mean,
        rms_residual=np.sqrt(square),
        mean_std=mean_std,
        scatter_of_std=np.sqrt((variance - mean_std**2).clip(0)),
        coverage_map=coverage,
    )
