"""Reading ``<domain>/<class>/<image>`` trees, as archives and operating systems leave them."""

import difflib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pyvil.data.examples import ImageFile
from pyvil.data.images import SUFFIXES
from pyvil.data.index import SPLIT_NAMES, Data, Problem, Row
from pyvil.errors import PyvilError, unknown

_LAYOUT = "The expected layout is DATA/<domain>/<class>/<image>; a CSV manifest takes any other."
_JUNK_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__"}
_STRUCTURAL = {"images", "image", "imgs", "img", "full", *SPLIT_NAMES}
_UNLABELLED = {"unlabeled", "unlabelled"}

_Path = tuple[str, ...]


@dataclass
class _Found:
    path: str
    folders: tuple[str, ...]
    split: str = ""


def find_images(root: Path) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each image file below ``root`` in a fixed order, with the folders that lead to it."""

    def walk(folder: str, names: tuple[str, ...], above: frozenset[str]) -> Iterator:
        real = os.path.realpath(folder)
        if real in above:  # a link to a parent
            return
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
                continue
            if entry.is_dir():
                yield from walk(entry.path, (*names, entry.name), above | {real})
            elif Path(entry.name).suffix.lower() in SUFFIXES:
                yield entry.path, names

    return walk(str(root), (), frozenset())


def read_folder(root: Path) -> Data:
    found = [_Found(path, folders) for path, folders in find_images(root)]
    if not found:
        raise PyvilError(f"there are no images in {root}. {_LAYOUT}")
    _drop_structural_levels(found)
    while _is_wrapped(found):
        for image in found:
            image.folders = image.folders[1:]
    if max(len(image.folders) for image in found) == 1:  # the classes of a single domain
        for image in found:
            image.folders = (root.resolve().name, *image.folders)

    placed = [image for image in found if len(image.folders) >= 2]
    loose = [
        Problem(i.path, "left out: not in a class folder") for i in found if len(i.folders) < 2
    ]
    if len(loose) > len(placed):
        raise PyvilError(f"most images, such as {loose[0].path}, have no class folder. {_LAYOUT}")
    _check_classes(placed)
    rows = (
        Row(ImageFile(i.path), i.path, label=i.folders[1], domain=i.folders[0], split=i.split)
        for i in placed
    )
    return Data.from_rows(rows, loose)


def unlabelled_rows(root: Path) -> list[Row]:
    """Every image below ``root``."""
    return [Row(ImageFile(path), path) for path, _ in find_images(root)]


def site_rows(root: Path, classes: Sequence[str] | None) -> list[Row]:
    """Every image below ``root``, labelled if it lies in a class folder."""
    found = [_Found(path, folders) for path, folders in find_images(root)]
    _drop_structural_levels(found, keep=classes or ())
    paths = {image.folders for image in found}
    if classes is None:
        labels = {p: p[0] for p in paths if p and p[0].casefold() not in _UNLABELLED}
    else:
        labels = _class_folders(paths, classes, root)
    return [Row(ImageFile(i.path), i.path, labels.get(i.folders, "")) for i in found]


def _class_folders(paths: set[_Path], classes: Sequence[str], root: Path) -> dict[_Path, str]:
    """The class of each path that has one. A folder beside a class, or nearly one, is refused."""
    labels, parents, known = {}, set(), set(classes)
    for path in paths:
        names = [unicodedata.normalize("NFC", name) for name in path]
        if depths := [depth for depth, name in enumerate(names) if name in known]:
            labels[path] = names[depths[0]]
            parents.add(path[: depths[0]])
    holders = {parent[:depth] for parent in parents for depth in range(len(parent) + 1)}
    others = {path[: depth + 1] for path in paths - set(labels) for depth in range(len(path))}
    folded = [name.casefold() for name in classes]
    for folder in sorted(others - holders):
        name = folder[-1].casefold()
        is_suspect = folder[:-1] in parents or difflib.get_close_matches(name, folded, 1, 0.8)
        if is_suspect and name not in _UNLABELLED:
            raise PyvilError(
                f"{root.joinpath(*folder)}: {unknown('class', folder[-1], classes)} "
                "Images without a label go in a folder called 'unlabelled'."
            )
    return labels


def _drop_structural_levels(found: list[_Found], keep: Sequence[str] = ()) -> None:
    """Remove levels such as ``images`` or ``{train,val}``. Beside ``car``, ``train`` is a class."""
    children = defaultdict(set)
    for folders in {image.folders for image in found}:
        for depth, name in enumerate(folders):
            children[folders[:depth]].add(_level_name(name))
    levels = _STRUCTURAL - set(keep)
    structural = {parent for parent, names in children.items() if names <= levels}
    for image in found:
        kept = []
        for depth, name in enumerate(image.folders):
            if image.folders[:depth] in structural:
                image.split = SPLIT_NAMES.get(_level_name(name), image.split)
            else:
                kept.append(name)
        image.folders = tuple(kept)


def _level_name(name: str) -> str:
    """``Train_Set`` is ``train``."""
    return re.sub(r"(?<=.)[ _-]?(set|data|split|images)$", "", name.casefold())


def _is_wrapped(found: list[_Found]) -> bool:
    """Whether a lone top folder holds domains, rather than being one."""
    paths = {image.folders for image in found if len(image.folders) > 1}
    if len({folders[0] for folders in paths}) != 1:
        return False
    cells = {folders[1:3] for folders in paths if len(folders) > 2}
    domains, classes = {cell[0] for cell in cells}, {cell[1].casefold() for cell in cells}
    has_direct_images = {folders[1] for folders in paths if len(folders) == 2}
    mostly_nested = len(domains) > len(has_direct_images)
    return mostly_nested and (len(domains) == 1 or len(classes) < len(cells))


def _check_classes(found: list[_Found]) -> None:
    """Refuse a 'class' that is really one more level above the classes."""
    below: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
    classes = defaultdict(set)
    for folders in {image.folders for image in found}:
        below[folders[:2]].add(folders[2:3])
        classes[folders[0]].add(folders[1])
    for (domain, label), inside in sorted(below.items()):
        # Such as the classes under jpegs/, or the same classes under both 2019/ and 2020/.
        siblings = classes[domain]
        repeated = len(inside) > len(siblings) and all(below[domain, s] == inside for s in siblings)
        if () not in inside and (repeated or _level_name(label) in _STRUCTURAL):
            raise PyvilError(f"'{domain}/{label}' holds folders and looks like no class. {_LAYOUT}")
