"""One HTML file on which someone labels a site's images, offline."""

import math
import string
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from pyvil.data.audit import find_unreadable
from pyvil.data.bags import evidence_of
from pyvil.data.examples import Example
from pyvil.data.indexing.index import Data, natural_order
from pyvil.data.indexing.label_files import (
    CANNOT_TELL,
    IMAGE_COLUMN,
    NOTE_COLUMN,
    PATIENT_COLUMN,
    RUN_COLUMN,
    as_cell,
)
from pyvil.data.thumbnails import data_uri
from pyvil.errors import PyvilError, listing, warn
from pyvil.files import fingerprint, spreadsheet_text
from pyvil.runs.keys import Pseudonyms
from pyvil.runs.ledger import own_ids
from pyvil.runs.run import Run

MOST_IMAGES = 1000
#: The images shrink to the areas of these squares in turn, until the page fits in a mail.
_SIDES, _MAIL_BYTES = (4000, 2500, 1600, 1100, 800, 560), 15_000_000
_EXAMPLES, _EXAMPLE_SIDE = 4, 320
_CANDIDATES, _CANDIDATES_IN_ALL = 12, 240
#: U undoes, S saves and Z zooms.
_KEYS = "123456789abcdefghijklmnopqrtvwxy"


def labelling_page(runs: Mapping[str, Run], chosen: Data, site: Data, data: Any = None) -> str:
    """It holds no prediction, no folder's name and no patient's id, and shows no file's name.

    Each image is asked the question of each run in turn, and a bag is shown as one sheet.
    """
    run, table = next(iter(runs.values())), chosen.table
    # Each kind is spread evenly, so that whoever stops early has labelled some of both.
    kinds = table.groupby("drawn")["drawn"]
    shown = chosen.select(((kinds.cumcount() + 0.5) / kinds.transform("size")).argsort())
    salt = run.provenance.salt
    patients = [name and as_cell(Pseudonyms.new(salt).of(name)) for name in own_ids(shown.table)]
    # The saved file names a bag by an image that no other has, such as a blank one may.
    homes = Counter(part.digest for example in site.examples for part in example.parts)
    digests = [
        min((part.digest for part in e.parts), key=homes.__getitem__) for e in shown.examples
    ]
    names = _names(shown, [name for name in runs if name] or run.classes)
    rows = [
        {"cells": [spreadsheet_text(name), drawn, as_cell(digest), patient]}
        for name, drawn, digest, patient in zip(names, shown.table["drawn"], digests, patients)
    ]
    own = ["drawn", NOTE_COLUMN, IMAGE_COLUMN, PATIENT_COLUMN, RUN_COLUMN]
    content = {
        "id": fingerprint(rows, run.classes, *filter(None, runs))[:10],
        "header": ["path", *(spreadsheet_text(name or "label") for name in runs), *own],
        "questions": list(runs),
        "cannot_tell": CANNOT_TELL,
        "run": " ".join(as_cell(each.record.family) for each in runs.values()),
        "labels": list(map(spreadsheet_text, run.classes)),
        "images": [row | {"uri": uri} for row, uri in zip(rows, _pictures(shown))],
    }
    keys, unsure = _keys(run.classes)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return environment.get_template("labelling.html").render(
        content=content,
        classes=list(zip(run.classes, keys)),
        examples=[_examples(each, data) for each in runs.values()],
        unsure_key=unsure,
    )


def _keys(classes: list[str]) -> tuple[list[str], str]:
    """The key of each class, and that of "can't tell". A digit never gives another digit."""
    digits = set(string.digits)
    if digits.isdisjoint(classes):
        return [*_KEYS, *[""] * len(classes)], "0"
    letters = (key for key in _KEYS if key not in digits | {"x"})
    return [name if name in digits else next(letters, "") for name in classes], "x"


def _names(data: Data, classes: list[str]) -> list[str]:
    """For the saved file: the images' names, unless any of them gives away a class or a patient."""
    names = [PurePath(path).name.encode(errors="replace").decode() for path in data.table["path"]]
    # A DICOM file's group may be followed by its issuer.
    ids = (group.rpartition("/")[2].partition(" (")[0] for group in data.table["group"])
    telling = {word.casefold() for word in (*classes, *ids) if len(word) > 2}
    if any(word in name.casefold() for name in names for word in telling):
        return [f"image-{example.digest[:8]}" for example in data.examples]
    return names


def _pictures(data: Data) -> list[str]:
    for side in _SIDES:
        uris, size = [], 0
        for example in data.examples:
            uris.append(_picture(example, side))
            if (size := size + len(uris[-1])) > _MAIL_BYTES and side != _SIDES[-1]:
                break
        else:
            break
    return uris


def _picture(example: Example, side: int) -> str:
    """A bag's images lie side by side, in the order of their names."""
    if len(example.parts) == 1:
        return data_uri(example.content(), side)
    parts = dict(zip(example.part_names, example.parts))
    across = math.ceil(len(parts) ** 0.5)
    cell = min(side, _SIDES[0] * 2 // across, max(example.content().size))
    sheet = Image.new("RGB", (across * cell, math.ceil(len(parts) / across) * cell), "grey")
    for place, name in enumerate(natural_order(parts)):
        tile = ImageOps.pad(parts[name].content(), (cell - 2, cell - 2))
        sheet.paste(tile, (place % across * cell + 1, place // across * cell + 1))
    return data_uri(sheet, max(sheet.size))


def _examples(run: Run, data: Any) -> dict[str, list[str]]:
    """For each class, source images that clearly show it, from the sources in turn."""
    try:
        data = run.predictor.reading.apply(run.own_data(data))
    except PyvilError:
        if data is not None:
            raise
        warn("the run's data is not at hand, so the page shows no examples. Pass `data` for them.")
        return {}
    is_source = data.table["domain"].isin(run.sources or data.domains)
    table = data.table[is_source & data.table["label"].isin(run.classes)]
    most = int(np.clip(_CANDIDATES_IN_ALL // len(run.classes), 1, _CANDIDATES))
    candidates = _in_turn(table.sample(frac=1, random_state=0), most)
    readable = find_unreadable(Data(candidates))[0]
    if lacking := [name for name in run.classes if name not in readable.classes]:
        warn(f"the data has no source image of {listing(lacking)} to show as an example")
    if not len(readable):
        return {}
    said = run.prediction_of(readable, run.infer(readable))
    own = said.raw_log_probs[np.arange(len(readable)), said.labels].numpy()
    readable = evidence_of(readable, said.images.get("evidence_digest"))
    clearest = _in_turn(readable.table.iloc[np.argsort(-own, kind="stable")], _EXAMPLES)
    return {
        name: [data_uri(example.content(), _EXAMPLE_SIDE) for example in rows["example"]]
        for name in run.classes
        if len(rows := clearest[clearest["label"] == name])
    }


def _in_turn(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """The first rows of each class, taking one from each domain before a second from any."""
    turns = table.groupby(["label", "domain"]).cumcount().to_numpy()
    return table.iloc[turns.argsort(kind="stable")].groupby("label").head(count)
