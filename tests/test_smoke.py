"""The jobs from end to end. CI runs this under Open MPI too."""

import pkgutil
from importlib import import_module

import h5py
import healpy as hp
import numpy as np
import pytest
import sacc
from tiny_runs import tiny_ilc, tiny_leakage, write_config

import hpcleak as package
from hpcleak.io.tables import read_csv


def test_every_module_imports_and_every_command_has_its_help(hpcleak):
    from typer.main import get_command
    from typer.testing import CliRunner

    from hpcleak.cli.app import app

    for module in pkgutil.walk_packages(package.__path__, "hpcleak."):
        needs_cupy = module.name.startswith("hpcleak.backend.gpu.")  # test_gpu.py has a stand-in
        if not (needs_cupy or module.name.endswith("__main__")):
            import_module(module.name)
    listed = hpcleak("--help").stdout
    for name in get_command(app).commands:
        assert name in listed
        assert "Usage:" in CliRunner().invoke(app, [name, "--help"], catch_exceptions=False).output


def test_the_leakage_job_on_two_ranks_then_a_prediction(hpcleak, tmp_path):
    # One cosmology and few multipoles spare CAMB, which has no cache for a version of its own.
    prior = {"tau": [0.05431] * 2, "scalar_index": [0.966] * 2}
    sky = {"nside": 8, "band_limit": 23}
    config = write_config(tmp_path, tiny_leakage(members=1), prior=prior, sky=sky)
    hpcleak("run", config, "--set=train.ranks_per_member=2", ranks=2)
    assert "<img" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    with h5py.File(tmp_path / "run/analysis.h5") as file:
        hp.write_map(tmp_path / "sky.fits", file["example_observed"][...], column_units="uK")
    hpcleak("predict", tmp_path / "run", tmp_path / "sky.fits", "--out", tmp_path / "out")
    found = read_csv(tmp_path / "out/sky.csv")
    assert np.all((found["ee_lo"] > 0) & (found["ee_lo"] < found["ee_hi"]))
    assert np.isfinite(sacc.Sacc.load_fits(str(tmp_path / "out/sky.sacc")).mean).all()


def test_the_ilc_finds_its_simulated_cmb(hpcleak, tmp_path):
    hpcleak("ilc", write_config(tmp_path, tiny_ilc()), ranks=2)
    found, truth = (hp.ma(hp.read_map(tmp_path / f"run/cmb_{n}.fits")) for n in ("mean", "input"))
    assert (found - truth).std() < 0.5 * truth.std()
    assert (tmp_path / "run/chains.nc").exists()


def test_the_spectra_of_white_noise(hpcleak, tmp_path):
    maps = np.random.default_rng(1).normal(size=(3, 3072))
    hp.write_map(tmp_path / "a.fits", maps, column_units="uK")
    hp.write_map(tmp_path / "mask.fits", np.arange(3072) < 2400, dtype=np.uint8)
    hpcleak("spectra", "a.fits", "--mask=mask.fits", "--fwhm-arcmin=0", "--out=out", cwd=tmp_path)
    found = read_csv(tmp_path / "out/spectra.csv")
    assert np.isfinite(found["dl"]).all()
    assert (found["dl_error"] > 0).all()


def test_the_run_to_r(hpcleak, tmp_path):
    values = {
        "stokes": "QU",
        "channels": [f"litebird/{ghz}" for ghz in (40, 68, 100, 140, 195, 280, 402)],
        "ilc": {"nside": 8},
        "simulate": {"realisations": 240},
        "forecast": {"skies": 2},
    }
    hpcleak("run", write_config(tmp_path, values), ranks=2)
    assert read_csv(tmp_path / "run/r.csv")["probability"].sum() == pytest.approx(1, abs=1e-3)
