"""The package, installed from a wheel and from a git URL, runs far from the checkout."""

import ast
import re
import shutil
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain

import pytest
from conftest import ROOT, finish, start
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from tiny_runs import tiny_ilc, write_config

PIP = (sys.executable, "-m", "pip", "-q")
ALONE = ("--no-deps", "--no-build-isolation", "--no-index")
SOURCES = ("hpcleak", "configs", "jobs", "pyproject.toml", "setup.py", "LICENSE", ".gitignore")


def names(requirements):
    return {re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", each)[0]).lower() for each in requirements}


def test_every_lower_bound_is_the_release_that_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [project["optional-dependencies"][e] for e in ("mpich", "cpu", "cosmology", "pysm")]
    pins = (line.split("==") for line in (ROOT / "locks/pip.txt").read_text().split())
    locked = {canonicalize_name(name): Version(version) for name, version in pins}
    for each in map(Requirement, chain(project["dependencies"], *extras)):
        if each.marker is None or each.marker.evaluate({"platform_machine": "x86_64"}):
            (lowest,) = (bound.version for bound in each.specifier if bound.operator == ">=")
            assert locked[canonicalize_name(each.name)].release[:2] == Version(lowest).release, each


def test_every_import_is_declared_and_every_dependency_is_locked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    required = names(project["dependencies"])
    optional = names(each for extra in ("cpu", "cosmology", "pysm") for each in extras[extra])
    imported = {
        name.partition(".")[0]
        for path in ROOT.glob("hpcleak/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in ([node.module] if hasattr(node, "module") else [a.name for a in node.names])
    } - {*sys.stdlib_module_names, "hpcleak", "horovod"}  # a script builds Horovod
    assert all("cupy" in extras[extra][0] for extra in ("cuda12", "cuda13"))
    imported -= {"cupy", "cupyx"}  # no lock holds it: the tests have a stand-in
    providers = packages_distributions()
    assert not [m for m in imported if not names(providers.get(m, [m])) & (required | optional)]
    assert required <= names((ROOT / "locks/pip.txt").read_text().split())


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the files as they are now, so that no build touches the checkout."""
    folder = tmp_path_factory.mktemp("sources")
    finish(start(["cp", "-a", *(ROOT / name for name in SOURCES), *ROOT.glob("*.md"), folder]))
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.org")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        finish(start([*git, *command], cwd=folder))
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = f"git+file://{sources}"
    if request.param == "wheel":
        finish(start([*PIP, "wheel", *ALONE, "-w", folder, sources]))
        source = next(folder.glob("*.whl"))
    finish(start([*PIP, "install", *ALONE, "--no-compile", "--target", folder / "site", source]))
    return folder / "site"


def test_it_holds_every_file_and_writes_examples_and_scripts(installed, sources, python, tmp_path):
    def files(folder):
        found = finish(start(["find", "-L", "hpcleak", "-type", "f"], cwd=folder)).stdout.split()
        return {name for name in found if "__pycache__" not in name}

    assert files(installed) == files(sources)
    away = {"cwd": tmp_path, "env": {"PYTHONPATH": str(installed)}}
    where = python("-c", "import hpcleak; print(hpcleak.__file__)", **away).stdout
    assert where.startswith(str(installed))
    python(installed / "bin/hpcleak", "init", "mine.yaml", **away)
    scripts = python(installed / "bin/hpcleak", "submit", "mine.yaml", "--dry-run", **away).stdout
    assert 'hpcleak simulate "$@"' in scripts


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_it_runs_with_nowhere_to_write_but_its_output(installed, python, faults, tmp_path):
    # Permissions do not stop root. A file in a folder's place stops anyone.
    site = shutil.copytree(installed, tmp_path / "site", ignore=lambda *_: ["__pycache__"])
    for package in site.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    unset = dict.fromkeys(
        ("HPCLEAK_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR", "NUMBA_CACHE_DIR"),
        "",
    )
    env = unset | {"HOME": str(home), "PYTHONPATH": str(site)} | faults(no_network=1)
    python(site / "bin/hpcleak", "run", write_config(tmp_path, tiny_ilc()), cwd=tmp_path, env=env)
    assert (tmp_path / "run/cmb_mean.fits").exists()
    assert (tmp_path / "run/report.html").exists()
