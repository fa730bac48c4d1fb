"""What pyvil raises and warns when the cause lies in its input."""

import difflib
import warnings
from collections.abc import Iterable, Sequence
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
    return separator.join(shown + [f"and {len(items) - most} more"] * (len(items) > most))
