"""r on the skies of ../shared/challenge.py, for each of its foregrounds.

    python -m benchmarks.challenge_rows so runs/challenge --skies 200

One run, on the d1s1 sky, serves all rows. The maps and the filter are linear, so each sky's CMB
and noise are filtered once, and added to each row's filtered foregrounds. A rerun goes on.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import hpcleak
from hpcleak.arrays import ComplexArray, FloatArray
from hpcleak.separate.polarized.sums import ChannelSums, first_maps, maps_to_filter

SHARED = Path(__file__).resolve().parents[2] / "shared"
EXPERIMENTS: dict[str, dict[str, Any]] = {
    "litebird": {"experiment": "litebird", "nside": 64, "splits": 1},
    "so": {"experiment": "so", "nside": 128, "splits": 4, "bandwidth": 0.25},
}
TENSOR_R = 0.01


def challenge(name: str, **options: Any) -> Any:
    sys.path.append(str(SHARED))
    return import_module("challenge").Challenge(**EXPERIMENTS[name] | options)


def finished_run(sky: Any, folder: Path, keys: Sequence[str] = ()) -> Any:
    if not (folder / "challenge.yaml").exists():
        sky.write(folder, 0.0, 0)
    hpcleak.run(hpcleak.load_config(folder / "challenge.yaml", keys))
    return hpcleak.Cleaner(folder / "run")


@dataclass(frozen=True)
class Part:
    """One part of a sky, at the common resolution and filtered."""

    maps: list[FloatArray]
    alm: ComplexArray

    def __add__(self, other: "Part") -> "Part":
        """`other` holds no noise, so it has no nulls."""
        maps, alm = [each.copy() for each in self.maps], self.alm.copy()
        alm[: len(other.alm)] += other.alm
        for stack, added in zip(maps, first_maps(other.maps), strict=True):
            stack[0] += added
        return Part(maps, alm)


@dataclass(frozen=True)
class Rows:
    cleaner: Any
    sky: Any
    rows: list[tuple[str, int]]

    def part(self, maps_uk: FloatArray) -> Part:
        maps = self.cleaner.at_one_resolution(maps_uk)
        return Part(maps, self.cleaner.cleaning.filter(maps_to_filter(maps)))

    def _seen(self, alm: ComplexArray) -> Part:
        """Of each channel's own a_ℓm."""
        maps = [self.sky.observe(self.sky.through_beam(each, i)) for i, each in enumerate(alm)]
        return self.part(np.array(maps)[:, None])

    @cached_property
    def _foregrounds(self) -> list[Part]:
        skies = (replace(self.sky, foregrounds=kind, foreground_seed=k) for kind, k in self.rows)
        return [self._seen(each.foreground_alm) for each in skies]

    @cached_property
    def _bare(self) -> Any:
        return replace(self.sky, foregrounds="none")

    def sums(self, seed: int, with_tensors: bool) -> Iterator[tuple[str, int, float, ChannelSums]]:
        """The rough and the layered skies take turns at their foreground seeds."""
        parts = {0.0: self.part(self._bare.sky(0.0, seed))}
        if with_tensors:
            added = self.sky.cmb_alm(TENSOR_R, seed) - self.sky.cmb_alm(0.0, seed)
            parts[TENSOR_R] = parts[0.0] + self._seen(np.array([added] * len(self.sky.channels)))
        for (kind, k), foregrounds in zip(self.rows, self._foregrounds, strict=True):
            seeds = [each for other, each in self.rows if other == kind]
            for r, part in parts.items() if k == seeds[seed % len(seeds)] else ():
                whole = part + foregrounds
                yield kind, k, r, self.cleaner.cleaning.filter.sums_of(whole.maps, whole.alm)


def outcome(clean: Any) -> dict[str, Any]:
    """`clean` takes `force`."""
    found = clean(force=True)
    best = found.likeliest
    scores = {"r": best.r, "lo": best.lo, "hi": best.hi, "detected": found.posterior.is_detection}
    return scores | {"refused": bool(found.faults)}


def remembered(path: Path, work: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, kept as JSON so that a rerun goes on."""
    if not path.exists():
        path.write_text(json.dumps(work(*arguments)))
    return json.loads(path.read_text())


def sky_scores(rows: Rows, index: int) -> list[tuple[str, float, dict[str, Any]]]:
    return [
        (kind, r, outcome(partial(rows.cleaner.cleaning.clean, sums)))
        for kind, _, r, sums in rows.sums(1000 + index, with_tensors=index % 2 == 0)
    ]


def table_row(true_r: float, skies: list[dict[str, Any]]) -> str:
    """A refused sky claims no detection."""
    r, lo, hi, detected, refused = (
        np.array([each[key] for each in skies]) for key in ("r", "lo", "hi", "detected", "refused")
    )
    error = 1e3 * (r - true_r)
    return (
        f"{len(r)} | {np.sqrt(np.mean(error**2)):.2f} | {500 * np.mean(hi - lo):.2f} | "
        f"{error.mean():+.2f} ± {error.std() / np.sqrt(len(r)):.2f} | "
        f"{error.mean() / error.std():+.2f} | {np.mean((lo <= true_r) & (true_r <= hi)):.0%} | "
        f"{np.mean(detected & ~refused):.1%} | {refused.mean():.1%} |"
    )


HEADINGS = "skies | total error | quoted σ | bias | in σ | coverage | detected | refused |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--skies", type=int, default=200, help="at r = 0; half as many at 0.01")
    parser.add_argument("--foreground-seeds", type=int, nargs="+", default=[5, 6, 7])
    parser.add_argument("--polynomials", type=int, default=0, help="filter the d1s1 skies alone")
    parser.add_argument("--set", action="append", default=[], help="a key of the run's config")
    options = parser.parse_args()
    name, seeds = options.experiment, options.foreground_seeds
    sky = challenge(name, polynomials=options.polynomials)
    kinds = {"d0s0": seeds[:1], "d1s1": seeds[:1], "rough": seeds, "layers": seeds}
    if options.polynomials:
        name, kinds = f"{name}-polynomials-{options.polynomials}", {"d1s1": seeds[:1]}
    cleaner = finished_run(sky, options.folder / name, options.set)
    rows = Rows(cleaner, sky, [(kind, k) for kind, each in kinds.items() for k in each])
    found = []
    for index in range(options.skies):
        path = options.folder / f"{name}-{index}.json"
        found += remembered(path, sky_scores, rows, index)
    print(f"| sky | true r | {HEADINGS}")
    for kind, r in ((kind, r) for r in (0.0, TENSOR_R) for kind in kinds):
        print(f"| {kind} | {r:g} | {table_row(r, [s for *row, s in found if row == [kind, r]])}")


if __name__ == "__main__":
    main()
