"""Share resumable work among ranks, and stop between items when Slurm warns of its limit."""

import signal
import threading
from collections.abc import Callable, Sequence

from hpcleak.errors import StoppedError
from hpcleak.parallel.progress import with_progress
from hpcleak.parallel.world import World

stop_requested = threading.Event()
time_limit_near = threading.Event()


def listen_for_stop() -> None:
    """Make SIGUSR1 and SIGTERM end the job at its next saved point."""
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, _note_signal)


def _note_signal(number: int, _frame: object) -> None:
    if number == signal.SIGUSR1:
        time_limit_near.set()
    stop_requested.set()


def stop_if_asked(world: World) -> None:
    """Collective: raise on every rank if any rank has had the signal."""
    if world.sum(int(stop_requested.is_set())):
        raise StoppedError("Stopped on a signal. Finished work is saved; run again to go on.")


def share_work[T](world: World, items: Sequence[T], do: Callable[[T], None], label: str) -> None:
    """Collective: call `do` once for each item, on some rank."""
    for item in with_progress(items[world.rank :: world.size], label, shown=world.is_root):
        if stop_requested.is_set():
            break
        do(item)
    stop_if_asked(world)
