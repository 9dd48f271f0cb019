"""How far faults that the config does not state move r, on LiteBIRD's d1s1 challenge skies.

    python -m benchmarks.challenge_faults runs/challenge --skies 40

Each fault is put on the same skies, so a shift is measured far better than r is. The last rows
show what the allowance for faults costs a sky that has none. A rerun goes on.
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import healpy as hp
import numpy as np

from benchmarks.challenge_rows import challenge, finished_run, outcome, remembered
from hpcleak.infer.cleaned_spectra import LensingPrior

ERRORS_OF_THE_INSTRUMENT = (
    "separate.polarized.priors._GAIN_SIGMA",
    "separate.polarized.priors._COMMON_GAIN_SIGMA",
    "separate.polarized.priors._NOISE_SHAPE_SIGMA",
    "separate.polarized.separation._STATED_NOISE_SIGMA",
    "spectra.angles._PRIOR_SIGMA",
)
TRUSTING = {"none, with lensing fixed": True, "none, with no fault fitted": False}


def turned(maps, degrees):
    both = (maps[:, 0] + 1j * maps[:, 1]) * np.exp(2j * np.radians(degrees))[:, None]
    return np.stack([both.real, both.imag], 1)


def faulty_skies(sky, seed):
    channels, rng = range(len(sky.channels)), np.random.default_rng(seed)
    maps = sky.sky(0.0, seed)[:, 0]
    noise = np.array([sky.noise(i, seed, 0) for i in channels])
    lensing = np.array([sky.through_beam(sky.cmb_alm(0.0, seed) * [[0], [1]], i) for i in channels])
    signs, is_119 = rng.choice([-1, 1], (2, len(maps))), np.arange(len(maps)) == 7
    uneven = 1 + 2 * np.array(hp.pix2vec(sky.nside, np.arange(sky.mask.size)))[2] ** 4
    uneven /= uneven[sky.mask].mean()
    return {
        "none": maps,
        "noise 10% high in all channels": maps + 0.1 * noise,
        "noise 10% high at 119 GHz": maps + 0.1 * noise * is_119[:, None, None],
        "noise power 3 times as high at the poles": maps + (uneven**0.5 - 1) * noise,
        "angles of 1° in all": turned(maps, np.ones(len(maps))),
        "angles of ±1° in each": turned(maps, signs[0]),
        "gains of +3% in all": 1.03 * maps,
        "gains of ±3% in each": maps * (1 + 0.03 * signs[1, :, None, None]),
        "lensing 3% high": maps + (1.03**0.5 - 1) * lensing,
    }


def trusting(cleaner, maps, *, fits_instrument):
    """With lensing fixed; and with gains, noise and angles as stated, unless they are fitted."""
    cleaning = replace(cleaner.cleaning, lensing=LensingPrior((1.0, 1.0)))
    with ExitStack() as stack:
        for name in () if fits_instrument else ERRORS_OF_THE_INSTRUMENT:
            stack.enter_context(patch(f"hpcleak.{name}", 1e-6))
        return outcome(partial(cleaning.clean, cleaning.cross_sums(maps)))


def scores(sky, cleaner, seed):
    skies = {name: maps[:, None] for name, maps in faulty_skies(sky, seed).items()}
    found = {name: outcome(partial(cleaner.clean, maps)) for name, maps in skies.items()}
    maps = cleaner.at_one_resolution(skies["none"])
    return found | {
        name: trusting(cleaner, maps, fits_instrument=fits) for name, fits in TRUSTING.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--skies", type=int, default=40)
    options = parser.parse_args()
    sky, found = challenge("litebird"), []
    cleaner = finished_run(sky, options.folder / "litebird")
    for index in range(options.skies):
        path = options.folder / f"faults-{index}.json"
        found.append(remembered(path, scores, sky, cleaner, 1000 + index))

    def column(name, key):
        return np.array([each[name][key] for each in found])

    def sigma(name):
        return (column(name, "hi") - column(name, "lo")) / 2

    print("| sky | shift of r, in σ | its scatter | σ without it, over σ | detections | refused |")
    for name in found[0]:
        shifts = (column(name, "r") - column("none", "r")) / sigma("none")
        print(
            f"| {name} | {shifts.mean():+.2f} | {shifts.std():.2f} | "
            f"{sigma('none').mean() / sigma(name).mean():.3f} | "
            f"{column(name, 'detected').sum()} of {len(found)} | {column(name, 'refused').sum()} |"
        )


if __name__ == "__main__":
    main()
