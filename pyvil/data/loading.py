"""The entry points for every kind of data that users bring."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from pyvil.data.benchmarks.catalogue import BENCHMARKS, load_benchmark
from pyvil.data.decoding.file_types import is_image
from pyvil.data.indexing.arrays import (
    array_rows,
    dataset_rows,
    frame_rows,
    lists_files,
    npz_rows,
    read_parquet,
    row_of,
)
from pyvil.data.indexing.columns import UNNAMED, Columns, folded
from pyvil.data.indexing.exports import EXPORTS, is_export
from pyvil.data.indexing.folders import read_folder, site_rows, unlabelled_rows
from pyvil.data.indexing.index import Data, Row
from pyvil.data.indexing.label_files import ElsewhereImage, with_images, with_patients
from pyvil.data.indexing.manifests import listed_rows, manifest_rows, read_split_lists
from pyvil.data.indexing.merging import merge_site
from pyvil.data.indexing.patients import with_settled_groups
from pyvil.data.indexing.yes_no_labels import of_finding, with_findings
from pyvil.errors import PyvilError, listing
from pyvil.files import WORKBOOKS

_LABELLED = ("label", "domain")
_PARQUET = (".parquet", ".pq")
_TABLES = (".csv", ".tsv", ".txt", ".npz", *_PARQUET, *WORKBOOKS, *EXPORTS)

_Classes = Sequence[str] | None


def load_data(
    source: Any,
    *,
    labels: Sequence[Any] | None = None,
    domains: Sequence[Any] | None = None,
    groups: Sequence[Any] | None = None,
    splits: str | os.PathLike[str] | None = None,
    findings: Sequence[str] = (),
    finding: str | None = None,
    **columns: Any,
) -> Data:
    """Index labelled data from several domains. No image is decoded yet.

    ``source`` is one of:

    - a folder ``<domain>/<class>/<image>``, with PACS-style lists in the folder ``splits`` or not;
    - a CSV, Excel or Parquet file or DataFrame with columns ``path``, ``label``, ``domain`` and
      optionally ``group`` and ``split``; the last two kinds may hold features in place of ``path``;
    - Label Studio's JSON or CSV export, or CVAT's ``annotations.xml``;
    - an ``.npz`` file with the arrays ``features``, ``labels`` and ``domains``;
    - ``"NAME:DIR"``, a benchmark in a data folder, such as ``"rotated-mnist:data"``;
    - a dict from each domain to a torch ``Dataset`` of ``(input, label)``, to a tuple
      ``(inputs, labels)``, or to a folder ``<class>/<image>``;
    - images, paths or feature vectors, with ``labels``, ``domains`` and optionally ``groups``.

    Leave normalisation and random transforms out of a ``Dataset``: pyvil does both itself, and
    knows an image by its content. Its ``classes``, if it has them, name the labels. Labels may also
    be one-hot. In a folder, a mask is a file such as ``x_mask.png``, ``gt_x.png`` or ``x.npy``
    beside ``x.png``, or a folder such as ``masks`` beside ``images``.

    :param findings: each has a column of 1, 0 or blank, or is named in labels such as ``a|b``.
    :param finding: keep the images in which this one of them is known, labelled no or yes.
    :param columns: a table's own names, as ``path_column``, ``label_column`` (a list, if each class
        has a column), ``domain_column``, ``group_column`` and ``split_column`` (``"none"``
        ignores it); ``split_values``, such as ``"0=train,1=val"``; and ``image_folder``, below
        which its paths or ids are looked up.
    """
    if findings:
        cells: Any = {"labels": labels, "domains": domains, "groups": groups, "splits": splits}
        return _with_findings(source, findings, finding, cells, columns)
    named = Columns.of(columns)
    if named and not is_table(source):
        raise PyvilError(f"{listing(list(named.to_json()))} is for a table, and the data is none")
    if not (labels is domains is groups is None):
        if isinstance(source, Data | str | os.PathLike | Mapping):
            raise PyvilError(
                "labels, domains and groups go with an array of inputs, and nothing else"
            )
    elif isinstance(source, Data):
        return source
    elif isinstance(source, str | os.PathLike):
        return with_settled_groups(_from_disk(os.fspath(source), splits, named))
    elif isinstance(source, pd.DataFrame):
        column = named.label_column if isinstance(named.label_column, str) else "label"
        given = [cells for name, cells in source.items() if folded(name) == folded(column)]
        return _from_memory(_table_rows(source, _LABELLED, named), given)
    elif isinstance(source, Mapping):
        rows = [row for item in source.items() for row in _domain_rows(*item)]
        return _from_memory(rows, list(map(_given_labels, source.values())))
    if labels is None or domains is None:
        raise PyvilError(
            f"cannot load a {type(source).__name__} alone: give labels= and domains= too, "
            "or pass a folder, a CSV file, a DataFrame or a dict of datasets"
        )
    arrays = {"label": labels, "domain": domains, "group": groups}
    return _from_memory(array_rows(source, arrays, _LABELLED), [labels])


def load_findings(source: Any, findings: Sequence[str], **columns: Any) -> Any:
    """A table, ``(inputs, labels)`` or :class:`Data`, with these findings read. Or else itself."""
    names = findings.split(",") if isinstance(findings, str) else list(findings)
    named = replace(Columns.of(columns), findings=names)
    if is_table(source) or _is_labelled_pair(source):
        if isinstance(source, str | os.PathLike) and not Path(source).expanduser().exists():
            raise PyvilError(f"{source} does not exist")
        data = Data.from_rows(_input_rows(source, True, named))
        if isinstance(source, str | os.PathLike):
            data.origin = {"source": str(Path(source).expanduser().absolute()), **named.to_json()}
    elif not isinstance(data := source, Data):
        return source
    return with_findings(data, names, str(named.label_column or "label"))


def _with_findings(
    source: Any, names: Sequence[str], finding: str | None, cells: Any, columns: dict[str, Any]
) -> Data:
    if is_table(source) and all(each is None for each in cells.values()):
        data = load_findings(source, names, **columns)
        data.refuse(not domain and "has no domain" for domain in data.table["domain"])
    else:
        data = load_findings(load_data(source, **cells, **columns), names)
    asked = {"findings": names} | ({"finding": finding} if finding else {})
    origin = data.origin and data.origin | asked
    if finding:
        data = of_finding(data, finding)
        if not len(data := data.select(data.labelled)):
            raise PyvilError(f"the data does not say of any image whether it has '{finding}'")
    data.origin = origin
    return with_settled_groups(data)


def are_integers(labels: Any) -> bool:
    """Whether these are plain integers, and not text, booleans or rows of one-hot values."""
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    return isinstance(values, Sequence) and pd.api.types.infer_dtype(values) == "integer"


def load_inputs(source: Any, *, vectors: bool = True, **columns: Any) -> Data:
    """Whatever names images or feature vectors, labelled or not, in the order given.

    That is a file, a folder, a table with a column ``path``, a table or ``.npz`` file of features,
    a PIL image, an array, :class:`Data`, or a list of any of these; or a torch ``Dataset`` or a
    tuple ``(inputs, labels)``. An array is a batch, unless it is one vector, or has three axes of
    which the first has length 3, or the last 1, 3 or 4.

    :param vectors: whether an array with two axes holds feature vectors, or is one grey image.
    :param columns: as for :func:`load_data`.
    """
    if isinstance(source, Data):
        return source
    if not (rows := _input_rows(source, vectors, Columns.of(columns))):
        raise PyvilError("there are no images to predict")
    # A label file alone is left as it is, since its images may come with another source.
    has_images = not all(isinstance(row.example, ElsewhereImage) for row in rows)
    return Data.from_rows(with_images(rows) if has_images else rows)


def load_site(
    *sources: Any,
    classes: Sequence[str] | None = None,
    vectors: bool = True,
    bags: str | None = None,
    **columns: Any,
) -> Data:
    """The images of one place, as one domain in the order of their digests.

    A source is a folder of images, a folder ``<class>/<image>``, a tuple ``(inputs, labels)``, or
    anything that :func:`load_inputs` takes. An unlabelled image has the label ``""``. An image
    given twice counts once and keeps its label.

    :param classes: the model's classes. A near spelling of one is refused, and a folder with no
        class folder in it is unlabelled. Without them, every sub-folder is a class.
    :param bags: the column that names each image's bag. Two bags may then hold one image.
    :param columns: for the tables among the sources, as for :func:`load_data`.
    """
    named = Columns.of(columns)
    rows = _rows_of_all(sources, classes, vectors, named)
    if not rows:
        names = [str(source) for source in sources if isinstance(source, str | os.PathLike)]
        raise PyvilError(f"there are no images in {', '.join(names) or 'the site'}")
    return _as_site(rows, classes, bags)


def load_labelled(
    source: Any, classes: Sequence[str], vectors: bool = True, bags: str | None = None
) -> Data:
    """Data of several domains as :func:`load_data` reads it, or else one site's files."""
    files = source if isinstance(source, list) else [source]
    try:
        data = load_data(files[0] if len(files) == 1 else source)
    except PyvilError:
        rows = _rows_of_all(files, classes, vectors, UNNAMED)
        is_label_file = any(row.label or row.drawn for row in rows)
        if len({row.domain for row in rows} - {""}) > 1 or not is_label_file:
            raise
        return _as_site(rows, classes, bags)
    # Read as domains, a site's folder 'unlabelled', or its patients' folders, are unknown classes.
    known = data.table["label"].isin(classes)
    if "" in data.domains:
        return load_site(*files, classes=classes, vectors=vectors, bags=bags)
    if (known.all() and not data.left_out) or (len(data.domains) > 1 and known.any()):
        return data
    site = load_site(*files, classes=classes, vectors=vectors, bags=bags)
    if not site.labelled.any():
        return data
    return Data(site.table.assign(domain=data.domains[0])) if len(data.domains) == 1 else site


def is_table(source: Any) -> bool:
    """Whether this is a DataFrame, or names a file that holds one."""
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in _TABLES and not Path(source).is_dir()
    return isinstance(source, pd.DataFrame)


def _from_memory(rows: Sequence[Row], labels: Sequence[Any]) -> Data:
    data = with_settled_groups(Data.from_rows(rows))
    if labels and all(map(are_integers, labels)):
        data.table["is_numbered"] = True
    return data


def _given_labels(content: Any) -> Any:
    """Of one domain's entry in a dict, as far as they show their type."""
    if isinstance(content, tuple):
        return content[-1]
    return [content[0][1]] if _is_labelled_dataset(content) else None


def _as_site(rows: Sequence[Row], classes: _Classes, bags: str | None) -> Data:
    return with_patients(with_settled_groups(merge_site(rows, classes, bags), for_scoring=True))


def _from_disk(source: str, splits: str | os.PathLike[str] | None, named: Columns) -> Data:
    path, prefix = Path(source).expanduser(), ""
    name, colon, folder = source.partition(":")
    if not path.exists() and colon and name in BENCHMARKS:
        path, prefix = Path(folder).expanduser(), f"{name}:"
    if not path.exists():
        raise PyvilError(
            f"{path} does not exist. DATA is a folder <domain>/<class>/<image>, a CSV manifest, "
            f"features as .npz or Parquet, or NAME:DIR for one of {', '.join(BENCHMARKS)}."
        )
    if splits is not None:
        root = path / BENCHMARKS[name].folder if prefix else path
        data = read_split_lists(root, Path(splits))
    elif prefix:
        data = load_benchmark(name, path)
    else:
        data = (
            read_folder(path)
            if path.is_dir()
            else Data.from_rows(_file_rows(path, _LABELLED, named))
        )
    data.origin = {
        "source": f"{prefix}{path.absolute()}",
        "splits": splits and str(Path(splits).absolute()),
        **named.to_json(),
    }
    return data


def _file_rows(
    path: Path, required: Sequence[str], named: Columns, classes: _Classes = None
) -> list[Row]:
    if is_image(str(path)):
        raise PyvilError(
            f"{path} is one image or array, with no labels. DATA is a folder "
            "<domain>/<class>/<image>, a CSV manifest, or features as .npz or Parquet."
        )
    if path.suffix.lower() == ".npz":
        return npz_rows(path, required, named)
    if path.suffix.lower() not in _PARQUET:
        return manifest_rows(path, required, named, classes)
    frame = read_parquet(path)
    try:
        return _table_rows(frame, required, named, classes, path.parent)
    except PyvilError as error:
        raise PyvilError(f"cannot read {path}: {error}") from error


def _table_rows(
    frame: pd.DataFrame,
    required: Sequence[str],
    named: Columns,
    classes: _Classes = None,
    base: Path = Path(),
) -> list[Row]:
    if lists_files(frame, named.path_column):
        return listed_rows(frame, required, base, named, classes)
    return frame_rows(frame, required, named)


def _domain_rows(domain: Any, content: Any) -> Iterable[Row]:
    if isinstance(content, tuple) and len(content) == 2:
        columns = {"label": content[1], "domain": [domain] * len(content[0])}
        return array_rows(content[0], columns, _LABELLED)
    if not isinstance(content, str | os.PathLike | pd.DataFrame | Data):
        return dataset_rows(content, domain)
    if not (rows := _site_rows(content, None, True)):
        raise PyvilError(f"the domain '{domain}' has no images")
    if unlabelled := [row.path for row in rows if not row.label]:
        raise PyvilError(f"{unlabelled[0]}, of the domain '{domain}', has no label")
    return [row._replace(domain=str(domain)) for row in rows]


def _input_rows(source: Any, vectors: bool, named: Columns, classes: _Classes = None) -> list[Row]:
    if _is_labelled_pair(source):
        return array_rows(source[0], {"label": source[1]})
    if _is_labelled_dataset(source):
        return list(dataset_rows(source, ""))
    single = Data | pd.DataFrame | str | os.PathLike | Image.Image | bytes | bytearray
    if isinstance(source, single) or hasattr(source, "read"):
        source = [source]
    elif isinstance(source, Mapping):
        source = [load_data(source)]
    elif isinstance(source, pd.Series) and pd.api.types.is_number(next(iter(source), None)):
        source = [source.to_frame().T]  # One row of a table.
    elif not isinstance(source, pd.Series) and (shape := getattr(source, "shape", None)):
        is_colour = len(shape) == 3 and (shape[0] == 3 or shape[2] in (1, 3, 4))
        if is_colour or len(shape) == (int(_is_numeric(source)) if vectors else 2):
            source = [source]
    elif not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise PyvilError(f"a {type(source).__name__} names no images. Pass paths, images or Data.")
    return [
        row for index, item in enumerate(source) for row in _item_rows(item, index, named, classes)
    ]


def _item_rows(item: Any, index: int, named: Columns, classes: _Classes) -> list[Row]:
    if isinstance(item, Data):
        return item.rows
    if isinstance(item, pd.DataFrame):
        return _table_rows(item, (), named, classes)
    if isinstance(item, str | os.PathLike):
        if (path := Path(item).expanduser()).is_dir():
            return unlabelled_rows(path)
        if path.suffix.lower() in _TABLES and path.exists():
            return _file_rows(path, (), named, classes)
    return [row_of(item, index)]


def _rows_of_all(
    sources: Sequence[Any], classes: _Classes, vectors: bool, named: Columns
) -> list[Row]:
    """A labelling tool's export is about the images of the folders that are given with it."""
    folders = [Path(each).expanduser().absolute() for each in sources if _is_folder(each)]
    folder = named.image_folder or (os.path.commonpath(folders) if folders else None)
    beside = replace(named, image_folder=folder)
    return [
        row
        for source in sources
        for row in _site_rows(source, classes, vectors, beside if is_export(source) else named)
    ]


def _is_folder(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir()


def _site_rows(
    source: Any, classes: _Classes, vectors: bool, named: Columns = UNNAMED
) -> list[Row]:
    if _is_folder(source):
        return site_rows(Path(source).expanduser(), classes)
    if isinstance(source, list | tuple) and all(isinstance(s, str | os.PathLike) for s in source):
        return _rows_of_all(source, classes, vectors, named)
    return _input_rows(source, vectors, named, classes)


def _is_labelled_pair(source: Any) -> bool:
    """Whether this is ``(inputs, labels)``, rather than two images or two vectors."""
    if not isinstance(source, tuple) or len(source) != 2:
        return False
    first, second = (len(getattr(part, "shape", ())) for part in source)
    return isinstance(source[0], list | pd.Series | pd.DataFrame) or first > max(second, 1)


def _is_labelled_dataset(source: Any) -> bool:
    """Whether this is a torch ``Dataset`` of ``(input, label)``, known without importing torch."""
    is_dataset = any(kind.__name__ == "Dataset" for kind in type(source).__mro__)
    return is_dataset and hasattr(source, "__len__") and isinstance(next(iter(source), None), tuple)


def _is_numeric(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.kind in "biuf"
