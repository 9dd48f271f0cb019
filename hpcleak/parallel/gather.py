"""Share a few large pieces of work among the ranks, and bring their results together."""

from collections.abc import Callable

from hpcleak.errors import HpcleakError
from hpcleak.parallel.work import stop_if_asked, stop_requested
from hpcleak.parallel.world import World


def gathered[T](world: World, count: int, work: Callable[[int], T]) -> list[T]:
    """Collective: every rank gets all the results, or the refusal of the first piece with one."""
    own: dict[int, T | HpcleakError] = {}
    for index in range(world.rank, count, world.size):
        if stop_requested.is_set():
            break
        try:
            own[index] = work(index)
        except HpcleakError as error:
            own[index] = error
            break
    stop_if_asked(world)
    results = []
    for index in range(count):
        result = own.pop(index, None)
        if world.comm is not None:
            result = world.comm.bcast(result, root=index % world.size)
        if isinstance(result, HpcleakError):
            raise result
        results.append(result)
    return results  # type: ignore[return-value]
