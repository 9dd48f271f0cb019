"""The ranks of a job. A process that no launcher started is a world of one, without MPI."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NoReturn

from hpcleak.errors import HpcleakError, InputError
from hpcleak.parallel.heartbeat import signs_of_life
from hpcleak.parallel.mpi_library import flavour_for

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_FAILURE_WAIT_S = 2.0
_LAST_ACT_WAIT_S = 60.0


@dataclass(frozen=True)
class World:
    """An mpi4py communicator, or none."""

    comm: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.comm is None else int(self.comm.rank)

    @property
    def size(self) -> int:
        return 1 if self.comm is None else int(self.comm.size)

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        """Wait for every rank, asleep: MPI's own barrier spins on a core that others need."""
        if self.comm is not None:
            _completes(self.comm.Ibarrier(), float("inf"))

    def broadcast[T](self, value: T) -> T:
        self.barrier()
        return value if self.comm is None else self.comm.bcast(value)

    def sum[T](self, value: T) -> T:
        self.barrier()
        return value if self.comm is None else self.comm.allreduce(value)

    def first(self, text: str) -> str:
        """The text of the lowest rank that has one, or "" if none has."""
        if self.comm is None:
            return text
        self.barrier()
        return str(self.comm.allreduce(text, op=lambda lower, higher: lower or higher))

    def split(self, colour: int) -> "World":
        return self if self.comm is None else World(self.comm.Split(colour, self.rank))

    @cached_property
    def node(self) -> "World":
        """Collective at first use: the ranks that share this rank's memory."""
        if self.comm is None:
            return self
        from mpi4py import MPI

        self.barrier()
        return World(self.comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank))

    def on_root[T](self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone. Every rank gets its result, or its refusal."""
        outcome: T | HpcleakError | None = None
        if self.is_root:
            try:
                with signs_of_life():
                    outcome = work()
            except HpcleakError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, HpcleakError):
            raise outcome
        return outcome  # type: ignore[return-value]


ALONE = World()


def _completes(request: Any, within_s: float) -> bool:
    start = time.monotonic()
    while not request.Test():
        waited_s = time.monotonic() - start
        if waited_s > within_s:
            return False
        time.sleep(min(waited_s / 10, 0.02))
    return True


_failure_comm: Any = None
_abandoned: list[object] = []


def abandon(shared_file: object) -> None:
    """Keep a file open until the job is aborted: closing it would wait for every other rank."""
    _abandoned.append(shared_file)


def _launched(variables: tuple[str, ...], default: int) -> int:
    """The first of the launchers' `variables` that is set."""
    if "SLURM_PTY_PORT" in os.environ:  # an interactive shell is one task, whatever srun asked for
        variables = tuple(name for name in variables if not name.startswith("SLURM"))
    return next((int(os.environ[name]) for name in variables if name in os.environ), default)


def launched_rank() -> int:
    """This process's rank by the launcher's word, which needs no MPI."""
    return _launched((*_RANK_VARIABLES, "SLURM_PROCID"), 0)


@cache
def launched_world() -> World:
    """The world that `mpiexec` or `srun` started this process in."""
    global _failure_comm
    tasks = _launched(_SIZE_VARIABLES, 1)
    if tasks == 1 and _launched(_RANK_VARIABLES, -1) < 0:
        return ALONE
    comm = start_mpi().COMM_WORLD
    if tasks > 1 and comm.size == 1:
        if launched_rank():
            time.sleep(_FAILURE_WAIT_S)  # the first task speaks, before a failed exit ends it
            sys.exit(InputError.exit_status)
        raise _each_alone(tasks, start_mpi().Get_library_version())
    _failure_comm = comm.Dup()
    return World(comm)


def _each_alone(tasks: int, library: str) -> InputError:
    flavour = flavour_for(library) or "FLAVOUR"
    return InputError(
        f"The launcher started {tasks} tasks, but each is alone in its MPI world. "
        f"mpi4py loads {' '.join(library.splitlines()[0].partition(',')[0].split())}. "
        f"Run srun with --mpi={flavour} (srun --mpi=list shows what the site has), set cluster.mpi "
        "or SLURM_MPI_TYPE to that, or use the mpiexec of that MPI."
    )


def start_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise HpcleakError(
            f"mpi4py found no MPI ({str(error).splitlines()[0]}). "
            "Load your site's MPI module (on a Cray, cray-mpich-abi), or `pip install mpich`."
        ) from error
    return MPI


def end_all_ranks(
    message: str, exit_status: int, last_act: Callable[[], None] = lambda: None
) -> NoReturn:
    """Print `message` and do `last_act` once, and end the job, whether one rank failed or all."""
    comm = _failure_comm
    # The wait grows with the rank, so that the lowest failed rank speaks and ends the rest.
    together = comm is None or _completes(
        comm.Ibarrier(), _FAILURE_WAIT_S * (1 + 2 * comm.rank / comm.size)
    )
    speaks = not together or World(comm).is_root
    if speaks:
        print(message, file=sys.stderr, flush=True)
        last_act()
    if speaks and comm is not None and (_abandoned or not together):
        time.sleep(0.2)  # let the launcher forward the message
        start_mpi().COMM_WORLD.Abort(exit_status)  # on a copy of it, MPICH ends this rank alone
        os._exit(exit_status)  # Abort may return, and a clean exit would wait for the others
    # srun kills the rest when the first rank leaves, so none leaves before the message is out.
    if comm is not None:
        _completes(comm.Ibarrier(), _LAST_ACT_WAIT_S)
    sys.exit(exit_status)
