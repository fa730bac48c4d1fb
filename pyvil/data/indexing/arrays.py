"""Inputs and labels held in arrays, DataFrames, Datasets, ``.npz`` and Parquet files."""

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyvil.data.examples import DatasetEntry, Example, ImageBytes, ImageFile, InMemory
from pyvil.data.indexing.columns import UNNAMED, Columns, folded, is_named_as
from pyvil.data.indexing.index import Row, how_drawn
from pyvil.errors import PyvilError, listing, require, warn

MAX_TABLE_BYTES = 4 * 2**30

_NAMES = ("label", "domain", "group", "split", "drawn")
_NPZ_KEYS = {
    "inputs": ("features", "x", "embeddings", "images", "inputs"),
    "label": ("labels", "label", "y"),
    **{name: (f"{name}s", name) for name in _NAMES[1:]},
}


def array_rows(
    inputs: Any, columns: Mapping[str, Any], required: Sequence[str] = (), named: Columns = UNNAMED
) -> list[Row]:
    """A row for each input. ``columns`` may give its label, domain, group and split."""
    columns = {name: values for name, values in columns.items() if values is not None}
    _check_aligned({"input": inputs, **columns})
    texts = {name: _texts(values, name) for name, values in columns.items()}
    cells = ((f"row {index}", text) for index, text in enumerate(texts.get("split", [])))
    splits = named.splits(cells, "the table", bool(required))
    rows, names = [], _feature_names(inputs)
    for index, value in enumerate(_values(inputs)):
        cell = dict.fromkeys(_NAMES, "") | {name: texts[name][index] for name in texts}
        if empty := [name for name in required if not cell[name]]:
            raise PyvilError(f"row {index} has no {empty[0]}")
        cell["split"] = splits.get(cell["split"], "")
        cell["drawn"] = how_drawn(cell["drawn"])
        place = f"{cell['domain']}[{index}]" if cell["domain"] else index
        rows.append(row_of(value, place, cell, names))
    return rows


def row_of(
    value: Any,
    place: object,
    cell: Mapping[str, Any] | None = None,
    columns: tuple[str, ...] | None = None,
) -> Row:
    """The row of one image file or its bytes, PIL image, image array or feature vector."""
    example: Example
    if isinstance(value, str | os.PathLike):
        if not Path(value).exists():
            raise PyvilError(f"{value} does not exist")
        example, place = ImageFile(os.fspath(value)), os.fspath(value)
    elif isinstance(value, bytes | bytearray) or hasattr(value, "read"):
        example = ImageBytes(value.read() if hasattr(value, "read") else value)
    elif (example := InMemory(value, columns)).is_features:
        try:
            example.content()
        except PyvilError as error:
            raise PyvilError(f"row {place}: {error}") from error
    return Row(example, str(place), **(cell or {}))


def dataset_rows(dataset: Any, domain: object) -> Iterator[Row]:
    """The rows of a torch ``Dataset`` of ``(input, label)``."""
    # A torchvision dataset numbers its own classes, so the numbers differ between domains.
    owner = dataset
    while not hasattr(owner, "classes") and hasattr(owner, "dataset"):
        owner = owner.dataset
    names = getattr(owner, "classes", None)
    for index in range(len(dataset)):
        value, given, *_ = dataset[index]
        try:
            label, example = _text(given, "label"), DatasetEntry(dataset, index, value)
        except PyvilError as error:
            raise PyvilError(f"row {domain}[{index}]: {error}") from error
        label = _text(names[int(float(label))]) if names and not isinstance(given, str) else label
        yield Row(example, f"{domain}[{index}]", label, _text(domain))


def lists_files(frame: pd.DataFrame, path_column: str | None = None) -> bool:
    """Whether a table is a manifest of image files, rather than features."""
    names = [str(name).strip().casefold() for name in frame.columns]
    return bool(path_column) or ("path" in names and not _vector_columns(frame))


def frame_rows(frame: pd.DataFrame, required: Sequence[str], named: Columns) -> list[Row]:
    """The features are a column of vectors, or else some of the numeric columns."""
    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise PyvilError(f"the table has two columns called '{repeated[0]}'")
    frame = _renamed(frame, named)
    known = {folded(name): name for name in frame.columns}
    if missing := [name for name in required if name not in known]:
        raise PyvilError(
            f"the table has no column {listing(missing)}. It needs label, domain, and either path "
            f"or features, and has: {listing(list(frame.columns), 10)}."
        )
    columns = {name: frame[known[name]] for name in _NAMES if name in known}
    rest = frame.drop(columns=[known[name] for name in columns])
    if "group" not in columns and (ids := [name for name in rest if is_named_as("group", name)]):
        warn(f"the column '{ids[0]}' is ignored. Did you mean 'group'? Name it with group_column.")
    if len(vectors := _vector_columns(rest)) > 1:
        raise PyvilError(f"the table has several columns of vectors: {listing(vectors)}. Keep one.")
    if vectors:
        return _with_others(array_rows(rest[vectors[0]], columns, required, named), rest, vectors)
    features = named.features(list(rest.infer_objects().select_dtypes(["number", "bool"])))
    if not features:
        raise PyvilError(
            f"the table has no column path and no numeric columns: {listing(list(known), 10)}"
        )
    if not named.feature_columns and (
        ignored := [n for n in rest.columns.drop(features) if n not in named.findings]
    ):
        warn(
            "these columns hold text, ids or metadata, and are not taken as features: "
            f"{listing(ignored)}. feature_columns names those that are."
        )
    return _with_others(array_rows(rest[features], columns, required, named), rest, features)


def _with_others(rows: list[Row], frame: pd.DataFrame, features: list[Any]) -> list[Row]:
    others = frame.drop(columns=features)
    names = [str(name).strip() for name in others]
    cells = others.astype(object).where(others.notna(), "").map(str).to_numpy()
    return [row._replace(others=tuple(zip(names, texts))) for row, texts in zip(rows, cells)]


def npz_rows(path: Path, required: Sequence[str], named: Columns) -> list[Row]:
    """The rows of the arrays ``features``, ``labels``, ``domains``, ``groups`` and ``splits``."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as stored:
            keys = {key.casefold(): key for key in stored.files}
            arrays = {
                name: stored[keys[found[0]]]
                for name, spellings in _NPZ_KEYS.items()
                if (found := [key for key in spellings if key in keys])
            }
        if missing := [_NPZ_KEYS[name][0] for name in ("inputs", *required) if name not in arrays]:
            raise PyvilError(f"it has no array {listing(missing)}, only: {listing(list(keys), 10)}")
        return array_rows(arrays.pop("inputs"), arrays, required, named)
    except Exception as error:  # A damaged archive may raise anything.
        pickled = "it holds Python objects; save text with np.asarray(names, dtype=str)"
        reason = pickled if "allow_pickle" in str(error) else error
        raise PyvilError(f"cannot read {path}: {reason}") from error


def read_parquet(path: Path) -> pd.DataFrame:
    """A Parquet file, once its header shows that it is within the limit."""
    require("tables", f"reading {path}", "pyarrow")
    from pyarrow import parquet

    try:
        header = parquet.read_metadata(path)
        groups = map(header.row_group, range(header.num_row_groups))
        _check_size(4 * sum(g.column(i).num_values for g in groups for i in range(g.num_columns)))
        return pd.read_parquet(path)
    except Exception as error:  # A damaged file may raise anything.
        raise PyvilError(f"cannot read {path}: {error}") from error


def _renamed(frame: pd.DataFrame, named: Columns) -> pd.DataFrame:
    """With pyvil's names for the columns that are named otherwise."""
    if not named:
        return frame
    header = list(map(str, frame.columns))
    places = named.positions(header, [], "the table")
    taken = {index for found in places.values() for index in found}
    roles = {
        role: frame.iloc[:, found[0]] if len(found) == 1 else _texts(frame.iloc[:, found], role)
        for role, found in places.items()
    }
    kept = [i for i, name in enumerate(header) if i not in taken and folded(name) not in roles]
    return frame.iloc[:, kept].assign(**roles)


def _check_size(size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise PyvilError("unpacked, it is over the limit of 4 GiB. Split or sample it.")


def _vector_columns(frame: pd.DataFrame) -> list[Any]:
    first = frame.head(1).select_dtypes(exclude=["number", "bool"])
    return [
        name
        for name, cells in first.items()
        if len(cells) and np.ndim(cells.iloc[0]) and str(name).casefold() not in _NAMES
    ]


def _check_aligned(columns: Mapping[str, Any]) -> None:
    for name, values in columns.items():
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise PyvilError(f"the {name}s must be a sequence with an entry for each row")
    if len({len(values) for values in columns.values()}) > 1:
        lengths = [f"{len(values)} {name}s" for name, values in columns.items()]
        raise PyvilError(f"the arrays differ in length: {listing(lengths)}")
    indexes = [v.index for v in columns.values() if isinstance(v, pd.Series | pd.DataFrame)]
    if any(not i.equals(indexes[0]) and set(i) == set(indexes[0]) for i in indexes[1:]):
        raise PyvilError(
            "the inputs and labels have the same pandas index in different orders. Sort both by "
            "index, or pass plain arrays to pair them by position."
        )


def _feature_names(inputs: Any) -> tuple[str, ...] | None:
    if (
        isinstance(inputs, pd.DataFrame)
        and inputs.columns.is_unique
        and not _vector_columns(inputs)
    ):
        return tuple(str(name).strip() for name in inputs.columns)
    return None


def _values(inputs: Any) -> Any:
    if not isinstance(inputs, pd.DataFrame):
        return inputs
    if lists_files(inputs) or _vector_columns(inputs):
        if inputs.shape[1] > 1:
            raise PyvilError("pass the one column that holds the paths or the vectors")
        return inputs.iloc[:, 0]
    if len(text := inputs.infer_objects().select_dtypes(exclude=["number", "bool"]).columns):
        raise PyvilError(f"features must be numbers, and these columns are not: {listing(text)}")
    return inputs.to_numpy(np.float64, na_value=np.nan)


def _texts(values: Any, kind: str) -> list[str]:
    names = list(values.columns) if isinstance(values, pd.DataFrame) else None
    texts = []
    for index, value in enumerate(values.to_numpy() if names else values):
        try:
            texts.append(_text(value, kind, names))
        except PyvilError as error:
            raise PyvilError(f"row {index}: {error}") from error
    return texts


def _text(value: Any, kind: str = "name", names: Sequence[Any] | None = None) -> str:
    """A name given bare, alone in a row, or one-hot over ``names``."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        if len(value) == 1:
            return _text(value[0], kind)
        if kind != "label" and kind != "domain":
            return str(value)
        if value.count(1) != 1 or value.count(0) != len(value) - 1:
            raise PyvilError(f"the {kind} [{listing(value, 8)}] is neither one value nor one-hot")
        value = names[value.index(1)] if names else value.index(1)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if pd.isna(value) else str(value)
