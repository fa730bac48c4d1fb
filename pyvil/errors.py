"""What pyvil raises and warns when the cause lies in its input."""

import difflib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class PyvilError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""


class PyvilWarning(UserWarning):
    """Something that does not stop the job but may spoil its result."""


def warn(message: str) -> None:
    warnings.warn(message, PyvilWarning, stacklevel=3)


def unknown(kind: str, name: str, known: Iterable[str]) -> PyvilError:
    """An error that offers the nearest name."""
    names = {option.casefold(): option for option in known}
    message = f"unknown {kind} '{name}'."
    if nearest := difflib.get_close_matches(name.casefold(), names, n=1):
        message += f" Did you mean '{names[nearest[0]]}'?"
    return PyvilError(f"{message} Choose from: {listing(list(names.values()), 12)}.")


def require(extra: str, purpose: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise PyvilError(
            f"{purpose} needs {' and '.join(modules)}: install pyvil's [{extra}] extra, "
            f"as in pip install '.[{extra}]'"
        )


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("allocate memory", "out of memory", "bad_alloc", "create a primitive", "new thread")
    is_runtime = isinstance(error, RuntimeError | OSError)
    return isinstance(error, MemoryError) or (is_runtime and any(s in str(error) for s in signs))


@contextmanager
def within_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise PyvilError(f"out of memory. {advice}") from error
        raise


def explain(error: "ValidationError") -> PyvilError:
    """An error that names each bad setting, its value and its range."""
    faults = [
        (f"{fault['loc'][0]} is {fault['input']!r}: " if fault["loc"] else "")
        + fault["msg"].removeprefix("Value error, ").replace("Input", "it")
        for fault in error.errors()
    ]
    return PyvilError(listing(faults, separator="; "))


def listing(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    shown = [str(item) for item in items[:most]]
    if len(items) > most:
        shown.append(f"and {len(items) - most} more")
    return separator.join(shown)


def counted(number: int, one: str, many: str = "") -> str:
    """The number with the words that suit it, as in ``1 image is`` and ``1,200 images are``."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"
