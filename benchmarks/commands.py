"""The commands and their Python calls, on an odd mask: wall clock and peak memory, on idle cores.

    python -m benchmarks.commands [small] [tools] [large] [ranks]    these four unless given
    .venv-hpc/bin/python -m benchmarks.commands maps    1 and 1000 maps, beside NaMaster

A cold command starts with no compiled kernels and no theory spectra.
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import healpy as hp
import numpy as np

import hpcleak
from benchmarks.clock import command_cost
from benchmarks.healpy_skies import Telescope
from benchmarks.skies import peers_ms
from hpcleak.backend import LANES
from hpcleak.io.maps import write_map
from hpcleak.stages.leakage.inputs import load_observation

CONFIG = """
output: run
recipe: {recipe}
sky: {{nside: {nside}}}
mask: {{file: odd.fits}}
instrument: {{fwhm_arcmin: {fwhm}, noise_uk_arcmin: 2.1}}
simulate: {{realisations: {realisations}}}
train: {train}
"""


def timed(label: str, *words: object, ranks: int = 1, cold_in: Path | None = None) -> float:
    cost = command_cost(*words, ranks=ranks, cold_in=cold_in)
    print(f"{label}: {cost}", flush=True)
    return cost.wall_s


def called[T](label: str, call: Callable[[], T]) -> T:
    start = time.perf_counter()
    result = call()
    print(f"Python, {label}: {time.perf_counter() - start:.3f} s", flush=True)
    return result


def odd_survey(folder: Path, recipe: str, nside: int, realisations: int, train: str = "{}") -> Path:
    """A tilted strip and an island, with holes in both."""
    x, y, z = hp.pix2vec(64, np.arange(12 * 64**2))
    kept = (np.abs(x + y / 2 + z / 3 - 0.2) < 0.35) | (y < -0.9)
    hp.write_map(folder / "odd.fits", kept * (np.sin(9 * x) * np.sin(11 * z) < 0.9), dtype=float)
    values = {"recipe": recipe, "nside": nside, "realisations": realisations, "train": train}
    (folder / "config.yaml").write_text(CONFIG.format(fwhm=7680 / nside, **values))
    print(f"Nside {nside}, recipe {recipe}, {realisations} skies:")
    return folder / "config.yaml"


def stages(config: Path) -> None:
    for stage in ("simulate", "train", "evaluate"):
        timed(stage, stage, config)
    timed("report", "report", config.parent / "run")


def predict(folder: Path, count: int) -> float:
    """Returns the milliseconds that a map takes among `count`."""
    predictor = called("Predictor", lambda: hpcleak.Predictor(folder / "run"))
    observation, prior, _ = load_observation(predictor.config)
    telescope = Telescope(
        observation.nside, observation.lmax, predictor.config.instrument.fwhm_arcmin
    )
    maps, _ = telescope.maps([prior.fiducial_cl] * LANES, np.random.default_rng(0))
    paths = [folder / f"map{k}.fits" for k in range(count)]
    for k, path in enumerate(paths):
        if k < LANES:
            write_map(path, maps[k], unit="uK_CMB", frame=None)
        else:
            path.symlink_to(paths[k % LANES])
    words = "predict", folder / "run", "--out", folder / "out"
    timed("predict, 1 map, cold", *words, paths[0], cold_in=folder / "cold-predict")
    command_cost(*words, paths[0])
    timed("predict, 1 map", *words, paths[0])
    each_ms = 1e3 * timed(f"predict, {count} maps", *words, *paths) / count
    print(f"  {each_ms:.0f} ms a map")
    called("read_map", lambda: hpcleak.read_map(paths[0], "QU"))

    def everything(batch: list[np.ndarray]) -> object:
        wanted = ["spectra", *["bandpowers", "posterior"] * predictor.gives_bandpowers]
        return [getattr(result, name) for result in predictor.analyse(batch) for name in wanted]

    for batch in (maps[:1], maps):
        for state in ("first call", "again"):
            called(f"analyse {len(batch)}, {state}", lambda batch=batch: everything(batch))
    return each_ms


def small(folder: Path) -> None:
    config = odd_survey(folder, "default", 32, 1200)
    elsewhere = f"--set=output={folder / 'other'}"
    timed("run, cold", "run", config, elsewhere, cold_in=folder / "cold")
    shutil.rmtree(folder / "other")
    command_cost("simulate", config, elsewhere)  # fills the caches
    stages(config)
    timed("run, with all done", "run", config)
    predict(folder, 1000)
    loaded = called("load_config", lambda: hpcleak.load_config(config, [f"output={folder}/py"]))
    called("run", lambda: hpcleak.run(loaded))
    timed("simulate, ten times the skies", "simulate", config, "--set=simulate.realisations=12000")
    timed("train, on those", "train", config, "--set=simulate.realisations=12000")
    hundred = elsewhere, "--set=train.members=100", "--set=train.epochs=2"
    timed("train, 100 members of 2 epochs", "train", config, *hundred)
    timed("evaluate, with those", "evaluate", config, *hundred)
    words = folder / "other", folder / "map0.fits", "--out", folder / "other-out", "--force"
    timed("predict, 1 map, with those", "predict", *words)


def tools(folder: Path) -> None:
    config = odd_survey(folder, "default", 32, 120, "{epochs: 1}")
    command_cost("run", config)
    write_map(folder / "fine.fits", np.ones((2, 12 * 512**2), "f4"), unit="K_CMB", frame=None)
    run, out = folder / "run", ("--out", folder / "out")
    timed("--help", "--help")
    timed("init", "init", folder / "example.yaml")
    timed("status", "status", run)
    timed("gather", "gather", run)
    timed("export", "export", run, "--out", folder / "run.tar.gz")
    timed("submit --dry-run", "submit", folder / "example.yaml", "--dry-run")
    timed("fetch --dry-run", "fetch", "--dry-run")
    timed("doctor", "doctor")
    timed("prepare, Nside 512", "prepare", folder / "fine.fits", *out)
    timed("mask smooth", "mask", "smooth", folder / "odd.fits", *out)
    timed("mask band, Nside 512", "mask", "band", 20, "--nside=512", "--out", folder / "band.fits")


def large(folder: Path) -> None:
    stages(odd_survey(folder, "paper", 512, 480, "{members: 2, epochs: 2}"))
    predict(folder, LANES)


def maps(folder: Path) -> None:
    stages(odd_survey(folder, "default", 256, 96, "{epochs: 1}"))
    ours_ms, peer_ms = predict(folder, 1000), peers_ms("common", 256, "namaster_pure")
    print(f"namaster_pure, which reads and writes nothing: {peer_ms['namaster_pure']} ms")
    print(f"  a map takes {ours_ms / peer_ms['namaster_pure']:.2f} of that")


def ranks(folder: Path) -> None:
    """Each time is that of extending a run, less that of extending it by two blocks."""
    config, seconds = odd_survey(folder, "paper", 256, 96), []
    words = "simulate", config, "--set=simulate.filter_steps=1"
    for count, total in ((1, 96), (1, 128), (1, 4224), (2, 4256), (2, 8352)):
        more = f"--set=simulate.realisations={total}"
        seconds.append(timed(f"to {total} skies on {count}", *words, more, ranks=count))
    print(f"two ranks give {(seconds[2] - seconds[1]) / (seconds[4] - seconds[3]):.2f}× one")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, tools, large, ranks, maps)}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or list(parts)[:-1]:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
