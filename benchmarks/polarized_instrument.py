"""r from maps as an instrument delivers them, on the skies of ../shared/challenge.py.

    python -m benchmarks.polarized_instrument runs/delivered [CASE ...] [--skies 100]

Each case is one run, which then cleans skies with r = 0. The first few are cleaned again with
tensors added, which shows how much of them is found. A rerun goes on.
"""

import argparse
import json
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import healpy as hp
import numpy as np

import hpcleak
from benchmarks.challenge_rows import HEADINGS, TENSOR_R, challenge, outcome, remembered, table_row
from benchmarks.delivered import scans
from hpcleak.stages.spectra.probes import write_probes

NOISE_SIMULATIONS, CALIBRATION_SKIES, WITH_TENSORS = 100, 320, 4


@dataclass(frozen=True)
class Plain:
    """The Simons Observatory's six bands at Nside 64 with d1s1 foregrounds, one map for each."""

    splits: int = 1

    @cached_property
    def sky(self):
        return challenge("so", nside=64, splits=self.splits, bandwidth=0.0)

    def noise(self, channel, seed, split):
        return self.sky.noise(channel, seed, split)

    def observe(self, q_u, channel, split):
        return self.sky.observe(q_u)

    def maps(self, r, seed):
        sky, maps = self.sky, []
        for channel, alm in enumerate(sky.cmb_alm(r, seed) + sky.foreground_alm):
            signal = sky.through_beam(alm, channel)
            seen = (signal + self.noise(channel, seed, k) for k in range(self.splits))
            maps.append([self.observe(each, channel, k) for k, each in enumerate(seen)])
        return np.where(sky.mask, maps, hp.UNSEEN)

    def describe(self, folder, number, channel):
        """Write what the user knows of a channel, and change its keys."""

    def run(self, folder):
        if not (path := folder / "config.yaml").exists():
            config = self.sky.write(folder, 0.0, 0) | {"posterior": {}}  # lensing is known
            config["simulate"] = {"realisations": CALIBRATION_SKIES}
            for number, (channel, splits) in enumerate(
                zip(config["channels"], self.maps(0.0, 0), strict=True)
            ):
                for name, q_u in zip(
                    channel.get("splits") or [channel["file"]], splits, strict=True
                ):
                    self.sky.write_map(folder / name, q_u)
                self.describe(folder, number, channel)
            path.write_text(json.dumps(config))
        self.prepare(path)
        hpcleak.run(hpcleak.load_config(path))
        return hpcleak.Cleaner(folder / "run")

    def prepare(self, config):
        """Whatever the user does between writing the config and running it."""


def without_noise_keys(channel):
    for key in ("noise_uk_arcmin", "knee_ell", "knee_slope", "hits_file"):
        del channel[key]


class Striped(Plain):
    """Each scan has an offset of its own, at one polarization angle."""

    @cached_property
    def scan(self):
        return scans(self.sky.mask, 70, 60)[0]

    def noise(self, channel, seed, split):
        noise, mask = self.sky.noise(channel, seed, split), self.sky.mask
        size = 0.5 * np.median(np.abs(noise[:, mask]))
        offsets = np.random.default_rng([seed, 9, channel]).normal(0, size, self.scan.max() + 1)
        noise[:, mask] += np.outer([1.2, 0.7], offsets[self.scan])
        return noise

    def describe(self, folder, number, channel):
        without_noise_keys(channel)
        channel["noise_simulations"] = f"noise/{number}_{{index:03d}}.fits"
        (folder / "noise").mkdir(exist_ok=True)
        for index in range(NOISE_SIMULATIONS):
            path = folder / channel["noise_simulations"].format(index=index)
            self.sky.write_map(path, self.noise(number, 10**6 + index, 0))


class Stretched(Plain):
    """The variance is three times as large at one polarization angle, which turns with latitude."""

    @cached_property
    def root(self):
        angle = hp.pix2ang(self.sky.nside, np.arange(self.sky.mask.size))[0] / 2
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        return turn * np.sqrt([1.5, 0.5])[:, None]

    def noise(self, channel, seed, split):
        return np.einsum("ijp,jp->ip", self.root, self.sky.noise(channel, seed, split))

    def describe(self, folder, number, channel):
        sigma = channel.pop("noise_uk_arcmin") / hp.nside2resol(self.sky.nside, arcmin=True)
        variance = sigma**2 / np.where(self.sky.mask, self.sky.hits, np.inf)
        (qq, qu), (_, uu) = np.einsum("ikp,jkp->ijp", self.root, self.root) * variance
        del channel["hits_file"]
        channel |= {"variance_file": f"variance_{number}.fits", "variance_form": "variance"}
        path = folder / channel["variance_file"]
        self.sky.write_map(path, [qq, qu, uu], ["QQ", "QU", "UU"], "uK_CMB^2")


@dataclass(frozen=True)
class Polynomials(Plain):
    """For each channel, how many polynomials each split's scans lose."""

    counts: tuple = ((4,),) * 6

    @cached_property
    def filters(self):
        return {n: replace(self.sky, polynomials=n) for each in self.counts for n in each}

    def observe(self, q_u, channel, split):
        return self.filters[self.counts[channel][split]].observe(q_u)

    def describe(self, folder, number, channel):
        names = [f"matrix_{count}.npz" for count in self.counts[number]]
        for name, count in zip(names, self.counts[number], strict=True):
            self.filters[count].write_matrix(folder / name)
        channel["observation_matrix"] = names if names[1:] else names[0]


class StretchedPolynomials(Polynomials, Stretched):
    def describe(self, folder, number, channel):
        Stretched.describe(self, folder, number, channel)
        Polynomials.describe(self, folder, number, channel)


@dataclass(frozen=True)
class Probed(Plain):
    """A filter that the run knows only by its probes."""

    m_cut: int = 0
    polynomials: int = 0

    @cached_property
    def filtered(self):
        return replace(self.sky, m_cut=self.m_cut, polynomials=self.polynomials)

    def observe(self, q_u, channel, split):
        return self.filtered.observe(q_u)

    def describe(self, folder, number, channel):
        channel["processed_probes"] = "processed"

    def prepare(self, config):
        if (done := config.with_name("processed")).exists():
            return
        write_probes(config, (), probes := config.with_name("probes"))
        for path in probes.glob("*/*.fits"):
            self.sky.write_map(path, self.filtered.observe(hp.read_map(path, (0, 1))))
        probes.rename(done)


CASES = {
    "plain": Plain(),
    "striped": Striped(),
    "stretched": Stretched(),
    "one-matrix": Polynomials(),
    "own-matrices": StretchedPolynomials(
        splits=2, counts=((1, 2), (2, 2), (3, 2), (2, 3), (3, 3), (1, 3))
    ),
    "probed-m-cut": Probed(m_cut=30),
    "probed-polynomials": Probed(polynomials=4),
}


def scores(case, folder, skies):
    """For each sky, its outcome at r = 0, and for the first few that with tensors."""
    cleaner = case.run(folder)

    def outcomes(index):
        values = (0.0, TENSOR_R)[: 1 + (index < WITH_TENSORS)]
        return [outcome(partial(cleaner.clean, case.maps(r, 1000 + index))) for r in values]

    return [remembered(folder / f"sky-{index}.json", outcomes, index) for index in range(skies)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--skies", type=int, default=100)
    options = parser.parse_args()
    print(f"| case | {HEADINGS} tensors found |")
    for name in options.cases or CASES:
        found = scores(CASES[name], options.folder / name, options.skies)
        rise = np.array([(b["r"] - a["r"]) / TENSOR_R for a, b in found[:WITH_TENSORS]])
        tensors = f"{rise.mean():.2f} ± {rise.std(ddof=1) / np.sqrt(rise.size):.2f}"
        print(f"| {name} | {table_row(0.0, [each[0] for each in found])} {tensors} |", flush=True)


if __name__ == "__main__":
    main()
