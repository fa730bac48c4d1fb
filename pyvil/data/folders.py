"""Reading ``<domain>/<class>/<image>`` trees, as archives and operating systems leave them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pyvil.data.examples import ImageFile
from pyvil.data.images import SUFFIXES
from pyvil.data.index import SPLIT_NAMES, Data, Problem, Row
from pyvil.errors import PyvilError

_LAYOUT = "The expected layout is DATA/<domain>/<class>/<image>; a CSV manifest takes any other."
_JUNK_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__"}
_STRUCTURAL = {"images", "image", "imgs", "img", "full", *SPLIT_NAMES}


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


def _drop_structural_levels(found: list[_Found]) -> None:
    """Remove levels such as ``images`` or ``{train,val}``. Beside ``car``, ``train`` is a class."""
    children = defaultdict(set)
    for folders in {image.folders for image in found}:
        for depth, name in enumerate(folders):
            children[folders[:depth]].add(_level_name(name))
    structural = {parent for parent, names in children.items() if names <= _STRUCTURAL}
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
