"""Writing files so that a crash never leaves half of one, and a spreadsheet never runs one."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from pyvil.errors import PyvilError

if TYPE_CHECKING:
    import pandas as pd


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path that replaces ``path`` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise PyvilError(f"{path} is damaged ({error}). Restore it from a copy.") from error


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Keep other processes out of a folder. The lock dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except Timeout:
        raise PyvilError(
            f"{folder} is in use by another pyvil process. Wait for it, or use another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def fingerprint(*parts: Any) -> str:
    """A short digest of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def to_csv(frame: "pd.DataFrame", float_format: str = "%.6g") -> str:
    """CSV in which text that a spreadsheet would take for a formula starts with an apostrophe."""

    import pandas as pd

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and re.match(r"(?![+-][\d.]+$)[=+\-@\t\r]", cell)
        return f"'{cell}" if is_formula else cell

    frame = frame.rename(columns=as_text)
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = pd.Series(list(map(as_text, frame[column])), frame.index, object)
    return frame.to_csv(index=False, float_format=float_format, lineterminator="\n")
