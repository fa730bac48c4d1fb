"""Listing a folder tree, so that every file is an image or is accounted for."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pyvil.data.decoding.file_types import is_image, suffix_of
from pyvil.data.indexing.index import FileCount
from pyvil.data.indexing.masks import is_mask, is_mask_folder
from pyvil.errors import listing

_JUNK_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__"}
_JUNK_FILES = {"thumbs.db", "desktop.ini", "dicomdir", "license", "licence", "readme", "makefile"}
_SYSTEM = "hidden or system"
_SIDECAR = ".npy beside its image"
_MASK = "masks"
# What lies around a data set without being one of its sites.
DOCUMENTS = {
    _SYSTEM,
    _SIDECAR,
    *(".bib", ".docx", ".html", ".log", ".md", ".pdf", ".rst", ".txt"),
    *(".csv", ".json", ".toml", ".tsv", ".xls", ".xlsx", ".ods", ".xml", ".yaml", ".yml"),
    *(".ipynb", ".onnx", ".pt", ".pth", ".py", ".safetensors", ".sh"),
}

_Path = tuple[str, ...]


@dataclass
class Listing:
    """What lies below ``root``. A folder is given by the names that lead to it."""

    root: Path
    #: Each image's path and folder, in a fixed order.
    images: list[tuple[str, _Path]] = field(default_factory=list)
    folders: list[_Path] = field(default_factory=list)
    #: For each folder, its other files by kind. A hidden folder counts as one.
    others: dict[_Path, Counter[str]] = field(default_factory=dict)

    def counts(self) -> list[FileCount]:
        """The files that are not images, by folder and kind."""
        return [
            FileCount(str(self.root.joinpath(*folder)), kind, count)
            for folder, kinds in sorted(self.others.items())
            for kind, count in sorted(kinds.items())
        ]

    def summary(self, folders: Iterable[_Path] | None = None, documents: bool = True) -> str:
        """Such as ``40 .nii, 1 .txt``: the files that are not images, less hidden ones."""
        total: Counter[str] = Counter()
        for folder in self.others if folders is None else folders:
            total.update(self.others.get(folder, {}))
        ignored = {_SYSTEM} if documents else DOCUMENTS
        return listing([f"{n:,} {kind}" for kind, n in total.most_common() if kind not in ignored])


def kind_of(path: str) -> str:
    """A file's extension, in words if it has none."""
    return suffix_of(path) or "without extension"


def walk(root: Path) -> Listing:
    """Links are followed, but not in circles."""
    found = Listing(root)

    def visit(folder: str, names: _Path, above: frozenset[str]) -> None:
        if (real := os.path.realpath(folder)) in above:
            return
        found.folders.append(names)
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        pictured = {
            entry.name.rpartition(".")[0]
            for entry in entries
            if suffix_of(entry.name) not in ("", ".npy") and is_image(entry.path)
        }
        folders = [entry.name for entry in entries if entry.is_dir()]
        for entry in entries:
            name, kind = entry.name, ""
            if name.startswith(".") or name in _JUNK_FOLDERS:
                kind = _SYSTEM
            elif entry.is_dir() and is_mask_folder(name, folders):
                if masks := sum(len(files) for _, _, files in os.walk(entry.path)):
                    found.others.setdefault(names, Counter())[_MASK] += masks
            elif entry.is_dir():
                visit(entry.path, (*names, name), above | {real})
            elif name.casefold() in _JUNK_FILES:
                kind = _SYSTEM
            elif suffix_of(name) == ".npy" and name[:-4] in pictured:  # its mask or its features
                kind = _SIDECAR
            elif is_mask(name.rpartition(".")[0], pictured) and is_image(entry.path):
                kind = _MASK
            elif is_image(entry.path):
                found.images.append((entry.path, names))
            else:
                kind = kind_of(name)
            if kind:
                found.others.setdefault(names, Counter())[kind] += 1

    visit(str(root), (), frozenset())
    return found
