"""Reading ``<domain>/<class>/<image>`` trees, as archives and operating systems leave them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pyvil.data.examples import ImageFile
from pyvil.data.indexing.index import SPLIT_NAMES, Data, Problem, Row
from pyvil.data.indexing.labels import near_class
from pyvil.data.indexing.walking import Listing, walk
from pyvil.errors import PyvilError, listing, warn

_LAYOUT = "The expected layout is DATA/<domain>/<class>/<image>; a CSV manifest takes any other."
_STRUCTURAL = {"images", "image", "imgs", "img", "full", *SPLIT_NAMES}
#: CVAT's exports have ``no_label``, and Roboflow's ``Unlabeled``.
_UNLABELLED = re.compile(r"_?(unlabell?ed|no[ _-]?labels?)", re.IGNORECASE)

_Path = tuple[str, ...]


@dataclass
class _Found:
    path: str
    folders: tuple[str, ...]
    split: str = ""


def read_folder(root: Path) -> Data:
    """The images of ``<domain>/<class>/<image>``, with an account of all other files."""
    files = walk(root)
    found = [_Found(path, folders) for path, folders in files.images]
    if not found:
        only = f", only {files.summary()}" if files.others else ""
        raise PyvilError(f"there are no images in {root}{only}. {_LAYOUT}")
    _drop_structural_levels(found)
    while _is_wrapped(found):
        for image in found:
            image.folders = image.folders[1:]
    if max(len(image.folders) for image in found) == 1:  # the classes of a single domain
        for image in found:
            image.folders = (root.resolve().name, *image.folders)
    else:
        _refuse_splits({image.folders[0] for image in found if image.folders}, 1, root)

    placed = [image for image in found if len(image.folders) >= 2]
    loose = [
        Problem(i.path, "left out: not in a class folder") for i in found if len(i.folders) < 2
    ]
    if len(loose) > len(placed):
        raise PyvilError(f"most images, such as {loose[0].path}, have no class folder. {_LAYOUT}")
    untagged = [image for image in placed if _UNLABELLED.fullmatch(image.folders[1])]
    loose += [Problem(image.path, "left out: it has no label") for image in untagged]
    if not (placed := [image for image in placed if not _UNLABELLED.fullmatch(image.folders[1])]):
        raise PyvilError(f"no image in {root} has a label. {_LAYOUT}")
    _check_classes(placed)
    _refuse_splits({image.folders[1] for image in placed}, 2, root)
    rows = (
        Row(ImageFile(i.path), i.path, label=i.folders[1], domain=i.folders[0], split=i.split)
        for i in placed
    )
    data = Data.from_rows(rows, loose)
    data.passed_over = files.counts()
    homes = {raw: i.folders for (_, raw), i in zip(files.images, found) if len(i.folders) >= 2}
    data.barren = list(_barren_folders(files, homes))
    return data


def unlabelled_rows(root: Path) -> list[Row]:
    """Every image below ``root``."""
    return [Row(ImageFile(image.path), image.path) for image in _find_or_warn(root)]


def site_rows(root: Path, classes: Sequence[str] | None) -> list[Row]:
    """Every image below ``root``, labelled if it lies in a class folder."""
    found = _find_or_warn(root)
    _drop_structural_levels(found, keep=classes or ())
    paths = {image.folders for image in found}
    if classes is None:
        labels = {p: p[0] for p in paths if p and not _UNLABELLED.fullmatch(p[0])}
    else:
        labels = _class_folders(paths, classes, root)
    return [Row(ImageFile(i.path), i.path, labels.get(i.folders, "")) for i in found]


def _find_or_warn(root: Path) -> list[_Found]:
    files = walk(root)
    if unread := files.summary(documents=False):
        warn(f"{root} holds files that are not images, and are passed over: {unread}")
    return [_Found(path, folders) for path, folders in files.images]


def _refuse_splits(names: set[str], least: int, root: Path) -> None:
    """Refuse split folders as domains or classes. One class alone may be called ``train``."""
    splits = sorted(name for name in names if _level_name(name) in SPLIT_NAMES)
    if len(splits) >= least:
        fault = f"in {root}, the split folders ({listing(splits)}) are not domains or classes"
        if others := listing(sorted(names - set(splits))):
            fault += f", but they stand beside: {others}. Move those away, or rename the folders"
        raise PyvilError(f"{fault}. {_LAYOUT}")


def _barren_folders(files: Listing, homes: dict[_Path, _Path]) -> Iterator[Problem]:
    """Folders without images that stand where a domain or class does, and look like one.

    :param homes: for each folder that holds images, its domain, class and deeper levels.
    """
    classes = {home[1] for home in homes.values()}
    fruitful = {raw[:depth] for _, raw in files.images for depth in range(len(raw) + 1)}
    above_classes = {
        raw[:depth]
        for raw, home in homes.items()
        for depth in range(len(raw) - raw[::-1].index(home[1]))
    }
    inside = defaultdict(list)
    for folder in files.folders:
        depth = next((d for d in range(len(folder) + 1) if folder[:d] not in fruitful), 0)
        if depth and folder[: depth - 1] in above_classes:
            inside[folder[:depth]].append(folder)
    for top, folders in inside.items():
        held = files.summary(folders)
        has_classes = any(folder[-1] in classes for folder in folders if folder != top)
        if has_classes or (held and top[-1] in classes) or files.summary(folders, documents=False):
            reason = f"no image: it holds {f'only {held}' if held else 'no files'}"
            yield Problem(str(files.root.joinpath(*top)), reason)


def _class_folders(paths: set[_Path], classes: Sequence[str], root: Path) -> dict[_Path, str]:
    """The class of each path that has one. A folder beside a class is a class too."""
    labels, parents, known = {}, set(), set(classes)
    for path in paths:
        names = [unicodedata.normalize("NFC", name) for name in path]
        if depths := [depth for depth, name in enumerate(names) if name in known]:
            labels[path] = names[depths[0]]
            parents.add(path[: depths[0]])
    holders = {parent[:depth] for parent in parents for depth in range(len(parent) + 1)}
    others = {path[: depth + 1] for path in paths - set(labels) for depth in range(len(path))}
    for folder in sorted(others - holders):
        name = folder[-1]
        if near := near_class(name, classes):
            raise PyvilError(
                f"{root.joinpath(*folder)}: unknown class '{name}'. Did you mean '{near}'? "
                "Images without a label go in a folder called 'unlabelled'."
            )
        if folder[:-1] in parents and not _UNLABELLED.fullmatch(name):
            labels |= {path: name for path in paths if path[: len(folder)] == folder}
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
