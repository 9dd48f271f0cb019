"""How well r is measured, over simulated skies whose r is known."""

from collections.abc import Mapping

import numpy as np

from hpcleak.arrays import FloatArray
from hpcleak.infer.checks import Judgement
from hpcleak.infer.cleaning import Cleaned
from hpcleak.separate.polarized.sums import ChannelSums

SKY_COLUMNS = ("r", "r_lo", "r_hi", "r_upper_95", "is_detection", "foreground_shift")
_HEADLINE = ("true_r", "quoted_sigma_r", "bias", "bias_error", "coverage")
_ALLOWED_BIAS = 0.5  # of σ(r)
_FEWEST_SKIES = 50
_NOMINAL_COVERAGE = 0.6827


def score_sky(cleaned: Cleaned, foregrounds: ChannelSums) -> dict[str, float]:
    """`foreground_shift` is what foregrounds add to the likeliest r, beyond their fitted part."""
    posterior, found = cleaned.spectra.posterior, cleaned.spectra.likeliest
    shift = cleaned.foreground_shift(foregrounds)
    limit = posterior.r_quantile(0.95)
    return dict(
        zip(
            SKY_COLUMNS,
            (found.r, found.lo, found.hi, limit, posterior.is_detection, shift),
            strict=True,
        )
    )


def summarise(true_r: FloatArray, skies: Mapping[str, FloatArray]) -> dict[str, FloatArray]:
    """From columns of shape (sets, skies), one value for each set."""
    error = skies["r"] - true_r[:, None]
    covered = (skies["r_lo"] <= true_r[:, None]) & (true_r[:, None] <= skies["r_hi"])
    return {
        "true_r": true_r,
        "sigma_r": error.std(1, ddof=1),
        "quoted_sigma_r": (skies["r_hi"] - skies["r_lo"]).mean(1) / 2,
        "bias": error.mean(1),
        "bias_error": error.std(1, ddof=1) / np.sqrt(error.shape[1]),
        "foreground_bias": skies["foreground_shift"].mean(1),
        "total_error": np.sqrt(np.mean(error**2, 1)),
        "coverage": covered.mean(1),
        "detected": skies["is_detection"].mean(1),
        "median_upper_95": np.median(skies["r_upper_95"], 1),
    }


def judge_forecast(summary: Mapping[str, FloatArray], skies: int) -> Judgement:
    """σ(r) is half the width of the interval that a sky gets, which is what a user would quote.

    Coverage may stray by three times its own error, and the bias by twice its own.
    """
    allowed = 3 * np.sqrt(_NOMINAL_COVERAGE * (1 - _NOMINAL_COVERAGE) / skies)
    bias = np.abs(summary["bias"]) - 2 * summary["bias_error"]
    biased = bias > _ALLOWED_BIAS * summary["quoted_sigma_r"]
    miscovered = np.abs(summary["coverage"] - _NOMINAL_COVERAGE) > allowed
    rows = (summary[name] for name in _HEADLINE)
    text = " ".join(
        f"At r = {r:g}, σ(r) = {sigma:.2g}, the bias is {bias:.1e} ± {error:.1e}, and the 68% "
        f"interval holds the truth in {coverage:.0%} of {skies} skies."
        for r, sigma, bias, error, coverage in zip(*rows, strict=True)
    )
    if biased.any():
        text += " That bias is over half of σ(r): cut more of the Galaxy, or add channels."
    elif miscovered.any():
        text += " The intervals are not calibrated: add channels, or raise ilc.nside."
    elif skies < _FEWEST_SKIES:
        text += f" It takes {_FEWEST_SKIES} skies to test the intervals: raise forecast.skies."
    return Judgement(not (biased | miscovered).any() and skies >= _FEWEST_SKIES, text)
