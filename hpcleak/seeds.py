"""Random streams, keyed by what they are for and never by rank or batch."""

import zlib
from collections.abc import Sequence

import numpy as np

Streams = Sequence[np.random.Generator]


def stream(seed: int, purpose: str, *index: int) -> np.random.Generator:
    """The generator of one item, such as `stream(seed, "chain", 3)`."""
    key = (zlib.crc32(purpose.encode()), *index)
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=key)))
