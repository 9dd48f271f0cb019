"""The job scripts on a real Slurm: one node, on loopback."""

import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import BIN, ROOT, finish, missing, start
from tiny_runs import contents, tiny_ilc, tiny_leakage, write_config

from hpcleak.config.load import load_config
from hpcleak.stages.jobs import progress_of

pytestmark = pytest.mark.hpc


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, status=0, cwd=None):
        return finish(start(command, cwd=cwd, env=self.env), status)

    def wait(self, until=None, within_s=300):
        """Until the queue is empty, or `until()`."""
        deadline = time.monotonic() + within_s
        while not (until() if until else not self("squeue", "-h").stdout):
            assert time.monotonic() < deadline, self("squeue").stdout
            time.sleep(0.2)

    def endings(self):
        """The name and state of each job that has ended, in order."""
        return re.findall(r"Name=hpcleak-(\S+) JobState=(\w+)", self.record.read_text())

    def diary(self):
        """What the daemons have to say of a job that left no log."""
        names = ("jobcomp.txt", "slurmctld.log", "slurmd.log")
        return "".join((self.folder / name).read_text()[-2500:] for name in names)

    @property
    def record(self):
        return self.folder / "jobcomp.txt"


@pytest.fixture(scope="module")
def daemons():
    scripts = ROOT.parent / "shared/slurm"
    if os.geteuid() or not shutil.which("slurmctld") or not scripts.is_dir():
        missing("root, Slurm's daemons and ../shared/slurm")
    with tempfile.TemporaryDirectory() as folder:  # munge needs a path that everyone can enter
        try:
            finish(start(["bash", "-c", 'bash "$0/start.sh" "$1" &> "$1/out"', scripts, folder]))
            slurm = Slurm(Path(folder))
            # As on a cluster, no job has an earlier one's number. MPICH 5 names its memory by it.
            with Path(slurm.env["SLURM_CONF"]).open("a") as conf:
                conf.write(f"FirstJobId={int(time.time()) % 60_000_000}\n")
            slurm("scontrol", "reconfigure")
            yield slurm
        finally:
            finish(start(["bash", scripts / "stop.sh", folder]))


@pytest.fixture
def slurm(daemons):
    daemons.record.write_text("")
    yield daemons
    daemons("scancel", "--me")
    daemons.wait()


def logs(run):
    return "\n".join(f"{path.name}\n{path.read_text()}" for path in run.glob("jobs/*.log"))


def holds_a_sky(path):
    """Its values are written at once, and its flag only seconds later."""
    if not path.exists():
        return False
    with h5py.File(path, locking=False) as file:
        return file["std"][0].any()


def test_the_leakage_chain_with_an_array(slurm, hpcleak, tmp_path):
    name = 'it\'s a "run"; 5%j'
    cluster = {"ranks": 2, "partition": "debug"}
    config = write_config(tmp_path, tiny_leakage(members=2), cluster=cluster, output=name)
    run = load_config(config).output
    hpcleak("submit", config, env=slurm.env)
    assert "Left: simulate, train, evaluate, report" in hpcleak("status", run).stdout
    config.write_text("edited while the jobs wait")
    slurm.wait()
    stages = ["simulate", "train-array", "train-array", "evaluate", "report"]
    assert slurm.endings() == [(stage, "COMPLETED") for stage in stages], logs(run)
    assert "Nothing is left" in hpcleak("status", run).stdout
    assert "Nothing is left" in hpcleak("submit", run / "resolved.yaml", env=slurm.env).stdout


def test_the_ilc_chain_meets_its_time_limit_and_is_requeued(slurm, hpcleak, tmp_path):
    config = write_config(tmp_path, tiny_ilc(skies=1200), cluster={"ranks": 2})
    run = tmp_path / "run"
    job = re.search(r"validate as job (\d+)", hpcleak("submit", config, env=slurm.env).stdout)[1]
    slurm.wait(until=lambda: holds_a_sky(run / "validation_skies.h5"))
    # Slurm looks at time limits twice a minute. Paused ranks outlast that, and it wakes them.
    slurm("scancel", "--signal=STOP", job)
    slurm("scontrol", "update", f"job={job}", "TimeLimit=4")
    slurm.wait(until=lambda: slurm("squeue", "-hj", job, "-o%T").stdout.strip() == "PENDING")
    stopped = progress_of(load_config(config))[1]
    assert 0 < stopped.done < 1200, logs(run)
    # Slurm holds a requeued job back for two minutes, lest the node take it for the one that it
    # has just ended. A few seconds must do here.
    slurm("scontrol", "update", f"job={job}", "TimeLimit=30", "StartTime=now+5seconds")
    slurm.wait()
    assert [ending for ending in slurm.endings() if ending[1] == "COMPLETED"] == [
        (stage, "COMPLETED") for stage in ("ilc", "validate", "report")
    ], logs(run) + slurm.diary()
    assert logs(run).count("Stopped on a signal") == logs(run).count("Requeueing") == 1
    hpcleak("validate", config, f"--set=output={tmp_path}/clean")
    clean, resumed = contents(tmp_path / "clean"), contents(run)
    np.testing.assert_equal({name: resumed[name] for name in clean}, clean)


def test_a_script_by_hand_trains_in_a_group(slurm, hpcleak, tmp_path):
    config = write_config(tmp_path, tiny_leakage(members=1))
    hpcleak("simulate", config)
    line = (
        f'source {ROOT}/jobs/site.sh && sed /gpus-per-task/d {ROOT}/jobs/train.sbatch > j && "$@"'
    )
    sbatch = ("env", "SLURM_MPI_TYPE=pmi2", "sbatch", "-n2", "--mem-per-cpu=2G")
    job = (*sbatch, "j", config, "--set=train.ranks_per_member=2")
    slurm("bash", "-c", line, "-", *job, cwd=tmp_path)
    slurm.wait()
    log = next(tmp_path.glob("hpcleak-train-*.log")).read_text()
    assert slurm.endings() == [("train", "COMPLETED")], log
    assert "2 ranks share a member" in log
    assert (tmp_path / "run/model.h5").exists()


def test_srun_without_pmi_is_refused_once(slurm, tmp_path):
    config = write_config(tmp_path, tiny_leakage())
    refused = slurm("srun", "-n2", BIN / "hpcleak", "simulate", config, status=2)
    assert refused.stderr.count("--mpi=pmi2") == 1
    assert not (tmp_path / "run").exists()


def test_a_refused_job_takes_its_chain_with_it(slurm, hpcleak, tmp_path):
    config = write_config(tmp_path, tiny_leakage(), cluster={"gpus": 1, "gpu_partition": "none"})
    assert "sbatch failed" in hpcleak("submit", config, env=slurm.env, status=1).stderr
    slurm.wait()
    assert slurm.endings() == [("simulate", "CANCELLED")]


def test_slurm_takes_the_users_options_as_they_are_typed(slurm, hpcleak, tmp_path):
    comment = 'it\'s "run #2", a\\b $HOME'
    options = ["--mem=1G", "--cpus-per-task=2", "--hold", f"--comment={comment}"]
    config = write_config(tmp_path, tiny_ilc(), cluster={"partition": "debug", "options": options})
    said = hpcleak("submit", config, env=slurm.env | {"SBATCH_PARTITION": "none"}).stdout
    assert "no default for srun --mpi, so the jobs use pmi2" in said
    slurm("sbatch", tmp_path / "run/jobs/ilc.sbatch", cwd=tmp_path)
    assert (
        slurm("squeue", "-h", "-o%P %m %c %k").stdout.splitlines() == [f"debug 1G 2 {comment}"] * 3
    )


def test_each_rank_gets_the_jobs_cpus_per_task(slurm, tmp_path):
    script = (ROOT / "jobs/simulate.sbatch").read_text()
    step = "sh -c 'scontrol show step $SLURM_JOB_ID.0'"
    (tmp_path / "j").write_text(script.replace('hpcleak simulate "$@"', step))
    slurm("sbatch", "-n1", "-c3", "--mem-per-cpu=1G", "j", cwd=tmp_path)
    slurm.wait()
    assert " CPUs=3 " in next(tmp_path.glob("*.log")).read_text()


def test_doctor_in_an_allocation(slurm, tmp_path):
    found = slurm("salloc", "-n2", BIN / "hpcleak", "doctor", cwd=tmp_path).stdout
    assert "Under srun --mpi=pmi2" in found
    assert re.search(r"ok +MPI +2 ranks", found)
    assert re.search(r"ok +parallel HDF5", found)
