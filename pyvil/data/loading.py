"""One entry point for every kind of data that users bring."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from pyvil.data.benchmarks import BENCHMARKS, load_benchmark
from pyvil.data.examples import DatasetEntry, ImageFile, InMemory
from pyvil.data.folders import find_images, read_folder
from pyvil.data.index import Data, Row
from pyvil.data.manifests import read_frame, read_manifest, read_split_lists
from pyvil.errors import PyvilError


def load_data(
    source: Any,
    *,
    labels: Sequence[Any] | None = None,
    domains: Sequence[Any] | None = None,
    groups: Sequence[Any] | None = None,
    splits: str | os.PathLike[str] | None = None,
) -> Data:
    """Index labelled data from several domains. No image file is opened yet.

    ``source`` is one of:

    - a folder ``<domain>/<class>/<image>``, with PACS-style lists in the folder ``splits`` or not;
    - a CSV file or DataFrame with columns ``path``, ``label``, ``domain`` and optionally
      ``group`` and ``split``;
    - ``"NAME:DIR"``, a benchmark in a data folder, such as ``"rotated-mnist:data"``;
    - a dict from each domain to a torch ``Dataset`` of ``(input, label)``, or to a tuple
      ``(inputs, labels)``;
    - an array of images or feature vectors, with ``labels``, ``domains`` and optionally ``groups``.
    """
    is_indexed = isinstance(source, Data | str | os.PathLike | pd.DataFrame | Mapping)
    if is_indexed and not (labels is domains is groups is None):
        raise PyvilError("labels, domains and groups go with an array of inputs, and nothing else")
    if isinstance(source, Data):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_disk(os.fspath(source), splits)
    if isinstance(source, pd.DataFrame):
        return read_frame(source)
    if isinstance(source, Mapping):
        return Data.from_rows(row for item in source.items() for row in _domain_rows(*item))
    if labels is None or domains is None:
        raise PyvilError(
            f"cannot load a {type(source).__name__} alone: give labels= and domains= too, "
            "or pass a folder, a CSV file, a DataFrame or a dict of datasets"
        )
    return Data.from_rows(_array_rows(source, labels, domains, groups))


def load_inputs(source: Any) -> Data:
    """Unlabelled inputs to predict: files, folders, PIL images, or a batch as an array.

    An array with three axes, of which the first or last has length 3, is one colour image.
    """
    shape: tuple[int, ...] = getattr(source, "shape", ())
    is_one_image = len(shape) == 3 and 3 in (shape[0], shape[2])
    if is_one_image or isinstance(source, str | os.PathLike | Image.Image):
        source = [source]
    rows = []
    for index, item in enumerate(source):
        if not isinstance(item, str | os.PathLike):
            rows.append(Row(InMemory(item), str(index)))
        elif Path(item).is_dir():
            rows += [Row(ImageFile(path), path) for path, _ in find_images(Path(item))]
        elif Path(item).exists():
            rows.append(Row(ImageFile(os.fspath(item)), os.fspath(item)))
        else:
            raise PyvilError(f"{item} does not exist")
    if not rows:
        raise PyvilError("there are no images to predict")
    return Data.from_rows(rows)


def _from_disk(source: str, splits: str | os.PathLike[str] | None) -> Data:
    path, prefix = Path(source).expanduser(), ""
    name, colon, folder = source.partition(":")
    if not path.exists() and colon and name in BENCHMARKS:
        path, prefix = Path(folder).expanduser(), f"{name}:"
    if not path.exists():
        raise PyvilError(
            f"{path} does not exist. DATA is a folder <domain>/<class>/<image>, a CSV manifest, "
            f"or NAME:DIR for one of {', '.join(BENCHMARKS)}."
        )
    if splits is not None:
        root = path / BENCHMARKS[name].folder if prefix else path
        data = read_split_lists(root, Path(splits))
    elif prefix:
        data = load_benchmark(name, path)
    else:
        data = read_folder(path) if path.is_dir() else read_manifest(path)
    data.origin = {
        "source": f"{prefix}{path.absolute()}",
        "splits": splits and str(Path(splits).absolute()),
    }
    return data


def _domain_rows(domain: Any, content: Any) -> Iterator[Row]:
    if isinstance(content, tuple) and len(content) == 2:
        yield from _array_rows(*content, [domain] * len(content[0]), None)
        return
    # A torchvision dataset numbers its own classes, so the numbers differ between domains.
    owner = content
    while not hasattr(owner, "classes") and hasattr(owner, "dataset"):
        owner = owner.dataset
    names = getattr(owner, "classes", None)
    for index in range(len(content)):
        value, label, *_ = content[index]
        label = names[int(label)] if names and not isinstance(label, str) else label
        example = DatasetEntry(content, index, value)
        yield Row(example, f"{domain}[{index}]", _text(label), _text(domain))


def _array_rows(inputs: Any, labels: Any, domains: Any, groups: Any) -> Iterator[Row]:
    groups = [""] * len(inputs) if groups is None else groups
    if len(lengths := {len(inputs), len(labels), len(domains), len(groups)}) > 1:
        raise PyvilError(f"inputs, labels, domains and groups differ in length: {sorted(lengths)}")
    for index, (value, *names) in enumerate(zip(inputs, labels, domains, groups)):
        label, domain, group = map(_text, names)
        if not label or not domain:
            raise PyvilError(f"example {index} has no {'domain' if label else 'label'}")
        yield Row(InMemory(value), f"{domain}[{index}]", label, domain, group)


def _text(value: Any) -> str:
    value = value.item() if hasattr(value, "item") else value
    return "" if pd.isna(value) else str(value)
