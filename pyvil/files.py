"""The one owner of what pyvil writes and deletes.

A crash never leaves half a file. Only files that pyvil names are deleted, never a whole folder,
and no output lands on an input or on a run's own files.
"""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from pyvil.errors import PyvilError

if TYPE_CHECKING:
    import pandas as pd

#: A glob that matches any :func:`fingerprint`.
FINGERPRINT = "[0-9a-f]" * 16
LOCK = ".lock"


def write_bytes(path: Path, content: bytes) -> None:
    """The content replaces ``path`` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        write_from(scratch, 0, content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_from(path: Path, offset: int, content: bytes) -> None:
    """Replace whatever lies from ``offset`` on."""
    try:
        with path.open("ab") as file:
            file.truncate(offset)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # A full disk names no file by itself.
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise PyvilError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def remove(root: Path, patterns: Iterable[str]) -> None:
    """Delete the files that match, their half-written copies, and folders that this empties."""
    for pattern in map(Path, patterns):
        partial = pattern.with_name(f".{pattern.name}.[0-9]*.partial")
        for file in [*root.glob(str(pattern)), *root.glob(str(partial))]:
            if not file.is_dir():
                file.unlink(missing_ok=True)
                with suppress(OSError):  # It holds something else.
                    for folder in file.relative_to(root).parents[:-1]:
                        (root / folder).rmdir()


def share(file: Path, pool: Path) -> None:
    """Make ``file`` and its copy in ``pool`` one file on disk, where hard links allow."""
    shared, link = pool / file_sha256(file), file.with_name(f".{file.name}.0.partial")
    pool.mkdir(exist_ok=True)
    with suppress(OSError):
        if shared.exists() and file_sha256(shared) == shared.name:
            link.hardlink_to(shared)
            link.replace(file)
        else:
            shared.unlink(missing_ok=True)
            shared.hardlink_to(file)


def is_manifest(path: Path) -> bool:
    """Whether this ``run.json`` or ``sweep.json`` is pyvil's, even if it has been cut short."""
    return path.is_file() and b'"format_version"' in path.read_bytes()


def check_output(path: str | os.PathLike[str], inputs: Iterable[Any] = ()) -> Path:
    """Refuse a file to write that is an input, binary data, a table of labels or part of a run."""
    from PIL import Image

    path = Path(path)
    if path.is_dir():
        raise PyvilError(f"{path} is a folder, but the output is a file")
    if not path.is_file():
        return path
    real = path.resolve()
    with path.open("rb") as file:
        start = file.read(2**16)
    manifest = real.with_name("run.json")
    if real.name in ("run.json", "sweep.json") or (
        is_manifest(manifest) and f'"{real.name}"'.encode() in manifest.read_bytes()
    ):
        kind = "part of a run or sweep"
    elif any(os.path.exists(each) and path.samefile(each) for each in inputs):  # noqa: PTH110
        kind = "one of the inputs"
    elif _holds_labels(path, start):
        kind = "a table of labels"
    elif path.suffix.lower() in Image.registered_extensions():
        kind = "an image"
    elif b"\0" in start and path.suffix.lower() != ".onnx":  # pyvil's other outputs are text.
        kind = "an image or other binary data"
    else:
        return path
    raise PyvilError(f"{path} is {kind}, which the output would replace. Write to another file.")


def _holds_labels(path: Path, start: bytes) -> bool:
    """A manifest, even below a title; but not predictions, nor picks that are still blank."""
    if start.startswith(b"path,label\n"):
        return any(not line.endswith(b",") for line in path.read_bytes().splitlines()[1:])
    lines = start.removeprefix(codecs.BOM_UTF8).lower().splitlines()[:30]
    headers = ({cell.strip(b' "') for cell in re.split(rb"[,;\t|]", line)} for line in lines)
    return any({b"path", b"label"} <= cells and b"prediction" not in cells for cells in headers)


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Keep other processes out of a folder. The lock dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, timeout=-1 if wait else 0)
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
