"""The on-disk cache of decoded pixels and backbone outputs, shared by all runs."""

import math
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import platformdirs

from pyvil.files import locked

_KINDS = ("features", "last_stage", "pixels", "readable")
_KEY_BYTES = 32


def cache_folder() -> Path:
    """``$PYVIL_CACHE``, or the platform's cache folder."""
    return Path(os.environ.get("PYVIL_CACHE") or platformdirs.user_cache_dir("pyvil")).expanduser()


def cache_sizes() -> dict[str, int]:
    """Bytes held, by kind of content."""
    return {
        kind: sum(file.stat().st_size for file in (cache_folder() / kind).glob("*/*"))
        for kind in _KINDS
    }


def clear_cache() -> None:
    """Delete everything cached. A part that is being written is refused."""
    for kind in _KINDS:
        for store in (cache_folder() / kind).glob("*"):
            with locked(store):
                shutil.rmtree(store)


class RowStore:
    """Arrays of one shape, each under the digest of the image that it came from.

    Both files only grow, and a row is on disk before its key is. So a crash at any moment leaves
    a valid store, with at most a tail that the next writer overwrites.
    """

    def __init__(self, kind: str, name: str, shape: Sequence[int], dtype: type) -> None:
        self.folder = cache_folder() / kind / name
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self.dtype.itemsize

    def fill(
        self, keys: Sequence[str], compute: Callable[[list[int]], Iterable[np.ndarray]]
    ) -> np.ndarray:
        """The row of each key. ``compute`` yields batches for the positions that are missing."""
        with locked(self.folder, wait=True):
            rows = self.index()
            missing: dict[str, int] = {}
            for position, key in enumerate(keys):
                if key not in rows:
                    missing.setdefault(key, position)
            pending = iter(missing)
            for batch in compute(list(missing.values())) if missing else ():
                fresh = [next(pending) for _ in batch]
                content = np.ascontiguousarray(batch, self.dtype).tobytes()
                self._write("rows", len(rows) * self._row_bytes, content)
                self._write("keys", len(rows) * _KEY_BYTES, "".join(fresh).encode())
                rows |= {key: len(rows) + offset for offset, key in enumerate(fresh)}
            # Held open, so that clearing the cache cannot take the rows from a running job.
            self._file = (self.folder / "rows").open("rb", buffering=0)
            weakref.finalize(self, self._file.close)
        return np.array([rows[key] for key in keys], dtype=np.int64)

    def read(self, rows: np.ndarray) -> np.ndarray:
        # Plain reads: mapped pages would count towards the process's memory.
        out = np.empty((len(rows), *self.shape), self.dtype)
        for row, target in zip(rows, out):
            self._file.seek(int(row) * self._row_bytes)
            if self._file.readinto(target) != self._row_bytes:
                raise OSError(f"the cache in {self.folder} was cut short while in use")
        return out

    def index(self) -> dict[str, int]:
        keys, rows = self.folder / "keys", self.folder / "rows"
        if not (keys.exists() and rows.exists()):
            return {}
        text = keys.read_bytes().decode("latin-1")
        count = min(len(text) // _KEY_BYTES, rows.stat().st_size // self._row_bytes)
        return {text[row * _KEY_BYTES : (row + 1) * _KEY_BYTES]: row for row in range(count)}

    def _write(self, name: str, offset: int, content: bytes) -> None:
        with (self.folder / name).open("ab") as file:
            file.truncate(offset)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
