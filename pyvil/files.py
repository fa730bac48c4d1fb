"""The one owner of what pyvil writes and deletes.

A crash never leaves half a file. Only files that pyvil names are deleted, never a whole folder,
and an output replaces only an earlier one that nobody has changed.
"""

import codecs
import hashlib
import json
import os
import re
import tempfile
import zlib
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
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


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


def append_lines(path: Path, lines: Iterable[str]) -> None:
    """In one write, so that processes may share the file. A torn last line is ended first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if content := "".join(f"{line}\n" for line in lines).encode():
        with path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            file.write(content if file.read(1) in b"\n" else b"\n" + content)


def create_secret(path: Path, content: bytes) -> None:
    """A file that only its owner can read. Of several processes that make it, the first wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as scratch, suppress(FileExistsError):
        write_from(Path(scratch.name), 0, content)
        path.hardlink_to(scratch.name)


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


def write_output(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file for the user, sealed so that :func:`check_output` can tell if it was changed.

    A page carries its seal. For a format with no place for one, it is the fraction of a second in
    the file's time of modification, which any editor resets.
    """
    path = check_output(path)
    if path.suffix.lower() == ".html":
        content += b"<!-- %06d -->\n" % _seal(content)
    elif path.suffix.lower() == ".csv" and not content.isascii():
        # Excel reads UTF-8 only after this mark. ASCII needs none, and suits more programs without.
        content = codecs.BOM_UTF8 + content.removeprefix(codecs.BOM_UTF8)
    write_bytes(path, content)
    if path.is_file():
        seconds = path.stat().st_mtime_ns // 10**9
        os.utime(path, ns=(seconds * 10**9, seconds * 10**9 + 1000 * _seal(content)))


def check_output(path: str | os.PathLike[str], inputs: Iterable[Any] = ()) -> Path:
    """Refuse to write over an input, or over any file that is not just as pyvil wrote it."""
    path = Path(path)
    if path.is_dir():
        raise PyvilError(f"{path} is a folder, but the output is a file")
    if path.suffix.lower() in WORKBOOKS:
        raise PyvilError(f"{path} would be no workbook. Name it .csv, which Excel opens.")
    if not path.is_file() or not path.stat().st_size:
        return path
    if any(os.path.exists(each) and path.samefile(each) for each in inputs):  # noqa: PTH110
        raise PyvilError(
            f"{path} is one of the inputs, which the output would replace. Write to another file."
        )
    if not is_untouched_output(path):
        raise PyvilError(
            f"{path} is not as pyvil wrote it and may hold your work, which the output would "
            "replace. Write to another file, or delete this one."
        )
    return path


def is_untouched_output(path: Path) -> bool:
    """Whether the file is just as :func:`write_output` left it."""
    content = path.read_bytes()
    if path.suffix.lower() != ".html":
        return path.stat().st_mtime_ns % 10**9 == 1000 * _seal(content)
    sealed = re.search(rb"<!-- ([0-9]{6}) -->\s*\Z", content)
    return sealed is not None and int(sealed[1]) == _seal(content[: sealed.start()])


def _seal(content: bytes) -> int:
    # Never 0, which every file has on a file system that keeps whole seconds.
    return 1 + zlib.crc32(content) % 999_999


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


def spreadsheet_text(cell: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    is_formula = isinstance(cell, str) and re.match(r"(?![+-][\d.]+$)[=+\-@\t\r]", cell)
    return f"'{cell}" if is_formula else cell


def to_csv(frame: "pd.DataFrame", float_format: str = "%.6g") -> str:
    """CSV whose text stays text in a spreadsheet."""
    import pandas as pd

    frame = frame.rename(columns=spreadsheet_text)
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = pd.Series(list(map(spreadsheet_text, frame[column])), frame.index, object)
    return frame.to_csv(index=False, float_format=float_format, lineterminator="\n")
