"""What a service keeps of the images that it has scored, so that ``monitor`` can read it.

A line of JSON has one image's embedding, and a pseudonym of its patient or else of its pixels.
"""

import base64
import json
import os
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyvil.errors import PyvilError, warn
from pyvil.files import append_lines
from pyvil.runs.keys import Pseudonyms
from pyvil.runs.predictor import Predictor

_SUFFIX = ".jsonl"


class ImageLog:
    """A folder with a file for each day, in UTC. The findings of a panel share it."""

    _lock = Lock()

    def __init__(self, folder: str | os.PathLike[str], predictor: Predictor) -> None:
        self.folder, self._weights = Path(folder).absolute(), predictor.learner.digest()
        self._pseudonyms, self._target = Pseudonyms.new(self._weights), predictor.settings.target
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise PyvilError(
                f"cannot keep a log in the folder {folder}: {error.strerror}"
            ) from error

    def add(self, embeddings: Sequence[Tensor], units: Sequence[str]) -> None:
        """Images of one unit, such as a patient, are not independent."""
        now = datetime.now(UTC)
        entries = (
            {
                "time": now.isoformat(timespec="seconds"),
                "weights": self._weights,
                "target": self._target,
                "unit": self._pseudonyms.of(unit),
                "embedding": base64.b64encode(embedding.numpy().astype("<f4").tobytes()).decode(),
            }
            for embedding, unit in zip(embeddings, units)
        )
        with self._lock:
            append_lines(self.folder / f"{now.date()}{_SUFFIX}", map(json.dumps, entries))


def is_log(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix == _SUFFIX


def read_log(
    path: str | os.PathLike[str], predictor: Predictor
) -> tuple[Tensor, list[str], list[str]]:
    """Each image's embedding, its unit, and words by which to find its request."""
    found, weights, damaged = [], predictor.learner.digest(), 0
    width, others = len(predictor.learner.model.standardize.mean), 0
    target = predictor.settings.target
    for number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
        try:
            entry = json.loads(line)
            if entry["weights"] != weights:
                others += entry.get("target", target) == target
                continue
            embedding = np.frombuffer(base64.b64decode(entry["embedding"]), "<f4").reshape(width)
            found.append((embedding, entry["unit"], f"{path} line {number}, at {entry['time']}"))
        except (KeyError, TypeError, ValueError):
            damaged += 1
    if not found:
        cause = (
            "was written by the service of another run"
            if others
            else "holds no images of `serve --log`"
        )
        raise PyvilError(f"{path} {cause}")
    if damaged or others:
        warn(f"{path}: {others} lines of another run and {damaged} damaged ones are left out")
    embeddings, units, places = zip(*found)
    return torch.from_numpy(np.stack(embeddings)), list(units), list(places)
