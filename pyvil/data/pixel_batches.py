"""Decoding many images, on threads and in bounded memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from pyvil.data.decoding.pillow_files import to_pixels
from pyvil.data.examples import Example

_Result = TypeVar("_Result")
_MOST_THREADS = 8


def usable_cores() -> int:
    """Those that this process may run on, which under Slurm or taskset are not all there are."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_batches(
    function: Callable[[Any], _Result], items: Sequence[Any], size: int
) -> Iterator[list[_Result]]:
    """``function`` of each item, in batches, working one batch ahead of the consumer."""
    # Threads suffice since Pillow releases the GIL, and they cannot outlive a killed process.
    with ThreadPoolExecutor(min(_MOST_THREADS, usable_cores())) as pool:
        ahead = pool.map(function, items[:size])
        for start in range(size, len(items) + size, size):
            ready, ahead = ahead, pool.map(function, items[start : start + size])
            yield list(ready)


def decode(examples: Sequence[Example], image_size: int, batch_size: int) -> Iterator[np.ndarray]:
    """Batches of ``uint8 [images, 3, size, size]``."""

    def pixels(example: Example) -> np.ndarray:
        return to_pixels(example.content(), image_size)

    return (np.stack(batch) for batch in map_batches(pixels, examples, batch_size))
