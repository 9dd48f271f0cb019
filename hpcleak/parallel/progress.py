"""Progress and time left: a bar on a terminal, plain lines in a batch log."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import track

_LINE_INTERVAL_S = 20.0
log = logging.getLogger(__name__)


def with_progress[T](items: Sequence[T], label: str, *, shown: bool = True) -> Iterator[T]:
    if not shown or not items:
        yield from items
    elif sys.stderr.isatty():
        yield from track(items, label, console=Console(stderr=True))
    else:
        start = last_line = time.monotonic()
        for finished, item in enumerate(items, 1):
            yield item
            now = time.monotonic()
            if now - last_line >= _LINE_INTERVAL_S or finished == len(items):
                left = timedelta(seconds=round((now - start) * (len(items) / finished - 1)))
                log.info("%s: %d%%, %s left", label, 100 * finished // len(items), left)
                last_line = now
