"""The on-disk cache of decoded pixels and backbone outputs, shared by all runs."""

import fcntl
import math
import os
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import platformdirs

from pyvil.errors import PyvilError
from pyvil.files import FINGERPRINT, LOCK, fingerprint, locked, remove, write_from
from pyvil.progress import progress

_KINDS = ("features", "last_stage", "pixels", "readable")
_FILES, _CLAIMS = ("keys", "rows"), ".claims"
#: What ``keys`` holds for each row: the image's key, and a CRC of that key and the row.
_ENTRY = np.dtype([("key", "S32"), ("checksum", "<u4")])


def cache_folder() -> Path:
    """``$PYVIL_CACHE``, or the platform's cache folder."""
    return Path(os.environ.get("PYVIL_CACHE") or platformdirs.user_cache_dir("pyvil")).expanduser()


def cache_sizes() -> dict[str, int]:
    """Bytes held, by kind of content."""
    return {
        kind: sum((store / name).stat().st_size for store in _stores(kind) for name in _FILES)
        for kind in _KINDS
    }


def clear_cache() -> None:
    """Delete everything that pyvil has cached. A part that is being written is refused."""
    for kind in _KINDS:
        for store in _stores(kind):
            with locked(store), _claims(store) as claims:
                try:
                    fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    raise PyvilError(f"{store} is in use by another pyvil process") from None
                remove(store.parent, [f"{store.name}/{name}" for name in (*_FILES, _CLAIMS, LOCK)])


def _stores(kind: str) -> list[Path]:
    folders = (cache_folder() / kind).glob(FINGERPRINT)
    return [folder for folder in folders if all((folder / name).is_file() for name in _FILES)]


class RowStore:
    """Arrays of one shape, each under the digest of the image that it came from.

    Both files only grow, and a row is on disk before its key is. So a crash at any moment leaves
    a valid store, and reading needs no lock. A row that fails its checksum is computed again, and
    the later one counts.
    """

    def __init__(self, kind: str, name: str, shape: Sequence[int], dtype: type) -> None:
        self.folder = cache_folder() / kind / fingerprint(name, str(_ENTRY))
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self.dtype.itemsize
        self._file: Any = None
        #: The latest row and checksum of each key, among the first ``_count`` entries.
        self._known: dict[bytes, tuple[int, int]] = {}
        self._count = 0

    def find(self, keys: Sequence[str]) -> np.ndarray:
        """The row of each key, or -1 where there is no sound one."""
        self._refresh()
        rows = np.full(len(keys), -1, dtype=np.int64)
        for position, key in enumerate(map(str.encode, keys)):
            row, checksum = self._known.get(key, (-1, 0))
            if row >= 0 and _checksum(key, self.read(np.array([row]))) == checksum:
                rows[position] = row
        return rows

    def fill(
        self,
        keys: Sequence[str],
        compute: Callable[[list[int]], Iterable[np.ndarray]],
        title: str = "Caching",
        chunk: int = 256,
    ) -> np.ndarray:
        """The row of each key. ``compute`` yields batches for some positions that are missing.

        Processes claim a ``chunk`` of keys at a time, so they share the work on the same images,
        and wait only when all that is left is claimed.
        """
        if ((rows := self.find(keys)) >= 0).all():
            return rows
        positions: list[int] = np.flatnonzero(rows < 0).tolist()
        pending = deque({keys[position]: position for position in positions}.items())
        with _claims(self.folder) as claims, progress(title, len(pending)) as advance:
            self._forget()  # The cache may have been cleared before the claims were opened.
            while pending:
                claimed = _claim(claims, pending, chunk)
                found = self.find(list(claimed))
                missing = [key for key, row in zip(claimed, found) if row < 0]
                advance(len(claimed) - len(missing))
                remaining = iter(missing)
                for batch in compute([claimed[key] for key in missing]) if missing else ():
                    self._append(list(islice(remaining, len(batch))), batch.astype(self.dtype))
                    advance(len(batch))
                fcntl.lockf(claims, fcntl.LOCK_UN, 0, 1)
            if ((rows := self.find(keys)) < 0).any():
                raise OSError(f"the cache in {self.folder} changed while in use")
        return rows

    def room(self, most_bytes: float) -> int:
        """How many more rows it takes to reach this size."""
        return max(int(most_bytes // self._row_bytes) - self._length(), 0)

    def _append(self, keys: list[str], batch: np.ndarray) -> None:
        checks = [(key.encode(), _checksum(key.encode(), row)) for key, row in zip(keys, batch)]
        with locked(self.folder, wait=True):
            count = self._length()
            write_from(self.folder / "rows", count * self._row_bytes, batch.tobytes())
            write_from(
                self.folder / "keys", count * _ENTRY.itemsize, np.array(checks, _ENTRY).tobytes()
            )

    def _length(self) -> int:
        try:
            keys, rows = ((self.folder / name).stat().st_size for name in _FILES)
        except FileNotFoundError:
            return 0
        return min(keys // _ENTRY.itemsize, rows // self._row_bytes)

    def _refresh(self) -> None:
        """Learn of the rows that any process has added."""
        if (count := self._length()) > self._count:
            if self._file is None:
                # Held open, so that clearing the cache cannot take the rows from a running job.
                self._file = (self.folder / "rows").open("rb", buffering=0)
                weakref.finalize(self, self._file.close)
            offset = self._count * _ENTRY.itemsize
            entries = np.fromfile(self.folder / "keys", _ENTRY, count - self._count, offset=offset)
            for row, (key, checksum) in enumerate(entries.tolist(), self._count):
                self._known[key] = row, checksum
            self._count = count

    def _forget(self) -> None:
        self._file, self._known, self._count = None, {}, 0

    def read(self, rows: np.ndarray) -> np.ndarray:
        # Plain reads: mapped pages would count towards the process's memory.
        out = np.empty((len(rows), *self.shape), self.dtype)
        for row, target in zip(rows, out):
            self._file.seek(int(row) * self._row_bytes)
            if self._file.readinto(target) != self._row_bytes:
                raise OSError(f"the cache in {self.folder} was cut short while in use")
        return out

    def read_all(self) -> dict[str, np.ndarray]:
        """Every sound row, by key, of a store that is small enough to hold in memory."""
        if not (count := self._length()):
            return {}
        entries = np.fromfile(self.folder / "keys", _ENTRY, count)
        rows = np.fromfile(self.folder / "rows", self.dtype, len(entries) * math.prod(self.shape))
        stored = zip(entries.tolist(), rows.reshape(-1, *self.shape))
        return {
            key.decode("latin-1"): row
            for (key, checksum), row in stored
            if _checksum(key, row) == checksum
        }


@contextmanager
def _claims(folder: Path) -> Iterator[BinaryIO]:
    """An empty file, each byte of which stands for a key. Its locks die with their process.

    Whoever is filling the store shares the first byte, and clearing it takes all of them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _CLAIMS).open("a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_SH, 1, 0)
        yield file


def _claim(claims: BinaryIO, pending: deque[tuple[str, int]], most: int) -> dict[str, int]:
    """Take some of the pending keys that no other process is computing, or else wait for one."""

    def lock(key: str, flags: int) -> None:
        fcntl.lockf(claims, fcntl.LOCK_EX | flags, 1, 1 + int(key[:15], 16))

    claimed: dict[str, int] = {}
    for _ in range(len(pending)):
        key, position = pending.popleft()
        try:
            lock(key, fcntl.LOCK_NB)
            claimed[key] = position
        except (BlockingIOError, PermissionError):
            pending.append((key, position))
        if len(claimed) == most:
            break
    if not claimed:
        lock(pending[0][0], 0)
        claimed.update([pending.popleft()])
    return claimed


def _checksum(key: bytes, row: np.ndarray) -> int:
    return zlib.crc32(row.tobytes(), zlib.crc32(key))
