"""Draw on a rank's threads what a GPU cannot: NumPy's own distributions, which release the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from hpcleak.threads import thread_count


def threaded[Item, Drawn](draw: Callable[[Item], Drawn], items: Sequence[Item]) -> Iterator[Drawn]:
    """In order, and with no more results held than there are threads."""
    threads = thread_count()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), threads):
            yield from pool.map(draw, items[start : start + threads])
