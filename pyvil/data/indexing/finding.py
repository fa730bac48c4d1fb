"""Finding the file that a table's cell names."""

import functools
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote

from pyvil.data.decoding.file_types import SUFFIXES, suffix_of
from pyvil.errors import PyvilError

#: Label Studio puts eight random digits before the name of an upload.
_UPLOAD = re.compile(r"(?:.*/)?upload/(?:[0-9]+/)?(?P<stored>(?:[0-9a-f]{8}-)?(?P<name>[^/]+))")
_ADDRESS = re.compile(r".*/local-files/?\?d=(.*)|[a-z0-9-]+://[^/]*/([^?#]*).*")


class Finder:
    """By its path, or by an id without an extension.

    Below a ``folder`` that was named, the end of a path is enough, so a table may come from
    another machine or from a labelling tool.
    """

    def __init__(self, base: Path, folder: str | os.PathLike[str] | None) -> None:
        self.base, self.is_deep = Path(folder).expanduser() if folder else base, bool(folder)
        if not self.base.is_dir():
            raise PyvilError(f"image_folder is {self.base}, which is no folder")
        self._by_name = functools.cache(self._index)

    def find(self, cell: str) -> list[str]:
        """All that it could be."""
        for name in _spellings(cell):
            if os.path.isfile(path := self.base / name):  # noqa: PTH113 (Path raises on long names)
                return [str(path)]
            is_bare = self.is_deep and path.parent == self.base
            if not is_bare and (found := self._by_name(path.parent, False).get(_key(path.name))):
                return found
            if self.is_deep and (found := self._by_ending(name)):
                return found
        return []

    def fault(self, cell: str, paths: list[str]) -> str:
        """What to say of a cell that names no file, or several."""
        if paths:
            return f"names '{cell}', which could be {' or '.join(paths[:3])}"
        name = _spellings(cell)[-1]
        if self.is_deep:
            return f"names a missing file, {name}, below {self.base} (see image_folder)"
        is_astray = (path := self.base / name).parent == self.base or not os.path.isdir(path.parent)  # noqa: PTH112
        return f"names a missing file, {path}" + (" (see image_folder)" if is_astray else "")

    def _by_ending(self, name: str) -> list[str]:
        """The files whose folders agree with the name's, as far as both go; the furthest win."""
        *folders, last = map(_key, name.split("/"))
        fits = defaultdict(list)
        for path in self._by_name(self.base, True).get(last, []):
            below = map(_key, reversed(Path(path).relative_to(self.base).parts[:-1]))
            if all(agree := [ours == theirs for ours, theirs in zip(below, reversed(folders))]):
                fits[len(agree)].append(path)
        return fits[max(fits)] if fits else []

    @staticmethod
    def _index(folder: Path, is_deep: bool) -> dict[str, list[str]]:
        exact, uploaded = defaultdict(list), defaultdict(list)
        for place, _, names in itertools.islice(os.walk(folder), None if is_deep else 1):
            for name in sorted(names):
                if (suffix := suffix_of(name)) in SUFFIXES:
                    path = str(Path(place, name))
                    for key in (name, name[: -len(suffix)]):
                        exact[_key(key)].append(path)
                    # As Django, and so Label Studio, rewrites the name of an upload.
                    uploaded[re.sub(r"[^-\w.]", "", _key(name).replace(" ", "_"))].append(path)
        return uploaded | exact if is_deep else exact


def _spellings(cell: str) -> list[str]:
    """The paths that a cell may stand for."""
    path = cell.replace("\\", "/")
    if address := _ADDRESS.fullmatch(path):
        path = unquote(address[1] or address[2] or path)
    upload = _UPLOAD.fullmatch(path)
    return [path, unquote(upload["stored"]), unquote(upload["name"])] if upload else [path]


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS writes accents decomposed.
