"""The on-disk cache of decoded pixels and backbone outputs, shared by all runs."""

import math
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import platformdirs

from pyvil.files import FINGERPRINT, LOCK, fingerprint, locked, remove, write_from

_KINDS = ("features", "last_stage", "pixels", "readable")
_FILES = ("keys", "rows")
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
            with locked(store):
                remove(store.parent, [f"{store.name}/{name}" for name in (*_FILES, LOCK)])


def _stores(kind: str) -> list[Path]:
    patterns = [FINGERPRINT, "1"] if kind == "readable" else [FINGERPRINT]  # as release 0.1 had it
    folders = [folder for name in patterns for folder in (cache_folder() / kind).glob(name)]
    return [folder for folder in folders if all((folder / name).is_file() for name in _FILES)]


class RowStore:
    """Arrays of one shape, each under the digest of the image that it came from.

    Both files only grow, and a row is on disk before its key is. So a crash at any moment leaves
    a valid store. A row that fails its checksum is computed again, and the later one counts.
    """

    def __init__(self, kind: str, name: str, shape: Sequence[int], dtype: type) -> None:
        self.folder = cache_folder() / kind / fingerprint(name, str(_ENTRY))
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self.dtype.itemsize

    def fill(
        self, keys: Sequence[str], compute: Callable[[list[int]], Iterable[np.ndarray]]
    ) -> np.ndarray:
        """The row of each key. ``compute`` yields batches for the positions that are missing."""
        with locked(self.folder, wait=True):
            entries, rows = self._entries(), self.index()
            count = len(entries)
            # Held open, so that clearing the cache cannot take the rows from a running job.
            self._file = (self.folder / "rows").open("a+b", buffering=0)
            weakref.finalize(self, self._file.close)
            missing = {
                key: position
                for key, position in {key: i for i, key in enumerate(keys)}.items()
                if key not in rows
                or _entry(key, self.read(np.array([rows[key]]))) != entries[rows[key]].item()
            }
            pending = iter(missing)
            for batch in compute(list(missing.values())) if missing else ():
                fresh = dict(zip([next(pending) for _ in batch], batch.astype(self.dtype)))
                checks = np.array([_entry(*item) for item in fresh.items()], _ENTRY)
                content = batch.astype(self.dtype).tobytes()
                write_from(self.folder / "rows", count * self._row_bytes, content)
                write_from(self.folder / "keys", count * _ENTRY.itemsize, checks.tobytes())
                rows |= {key: count + offset for offset, key in enumerate(fresh)}
                count += len(fresh)
        return np.array([rows[key] for key in keys], dtype=np.int64)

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
        if not len(entries := self._entries()):
            return {}
        rows = np.fromfile(self.folder / "rows", self.dtype, len(entries) * math.prod(self.shape))
        stored = zip(entries.tolist(), rows.reshape(-1, *self.shape))
        return {
            key.decode("latin-1"): row
            for (key, checksum), row in stored
            if _checksum(key, row) == checksum
        }

    def index(self) -> dict[str, int]:
        return {key.decode("latin-1"): row for row, key in enumerate(self._entries()["key"])}

    def _entries(self) -> np.ndarray:
        keys, rows = (self.folder / name for name in _FILES)
        if not (keys.exists() and rows.exists()):
            return np.empty(0, _ENTRY)
        return np.fromfile(keys, _ENTRY)[: rows.stat().st_size // self._row_bytes]


def _entry(key: str, row: np.ndarray) -> tuple[bytes, int]:
    return key.encode(), _checksum(key.encode(), row)


def _checksum(key: bytes, row: np.ndarray) -> int:
    return zlib.crc32(row.tobytes(), zlib.crc32(key))
