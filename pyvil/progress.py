"""Progress on stderr: a bar with time left on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 15
_quiet = ContextVar("quiet", default=False)


@contextmanager
def quiet(enabled: bool = True) -> Iterator[None]:
    """Show no progress within this context. Warnings still appear."""
    token = _quiet.set(enabled or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


def say(message: str) -> None:
    if not _quiet.get():
        print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done."""
    console = Console(stderr=True)
    if console.is_terminal and not console.is_jupyter and not _quiet.get():
        columns = [TextColumn("{task.description}", markup=False), BarColumn()]
        with Progress(
            *columns, MofNCompleteColumn(), TimeRemainingColumn(), console=console, transient=True
        ) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
        return

    started = logged = time.monotonic()
    fresh = 0

    def advance(amount: int) -> None:
        nonlocal fresh, logged
        fresh += amount
        if amount and (now := time.monotonic()) - logged > _LOG_SECONDS:
            left = timedelta(seconds=round((now - started) * (total - done - fresh) / fresh))
            say(f"{title}: {done + fresh}/{total}, {left} left")
            logged = now

    yield advance
