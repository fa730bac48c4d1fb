"""Spreading batches over the cores, one thread to a batch.

Threads that share one matrix product meet after it, and OpenMP has the early ones spin while they
wait. On a busy machine they spin for as long as the last is off its core, which doubles the CPU
time of an image. Threads with a batch each never meet.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_WORKERS = 16


def map_on_single_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    """In order, on as many cores as torch would have used."""
    if (threads := torch.get_num_threads()) == 1:
        yield from map(function, items)
        return
    # Each worker holds a batch's activations, so beyond this many they share cores again.
    workers = min(threads, _MOST_WORKERS)
    running: deque[Future[_Result]] = deque()
    try:
        with ThreadPoolExecutor(
            workers, initializer=_use_threads, initargs=(threads // workers,)
        ) as pool:
            for item in items:
                running.append(pool.submit(function, item))
                if len(running) > workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
    finally:
        torch.set_num_threads(threads)  # Threads that start later would inherit a worker's number.


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first call of torch would otherwise undo the next line.
    torch.set_num_threads(count)
