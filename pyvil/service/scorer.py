"""Scoring uploads one batch at a time, so that memory is bounded and busy clients share a pass."""

import json
import logging
import re
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image

from pyvil.analysis.panel_prediction import joined_frames
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import describe_calibration
from pyvil.data.audit import find_unreadable
from pyvil.data.decoding.pillow_files import UnreadableImage
from pyvil.data.examples import ImageBytes, InMemory
from pyvil.data.indexing.index import Data, Row
from pyvil.runs.image_log import ImageLog
from pyvil.runs.panel import Panel
from pyvil.runs.trained import Trained

_BATCH = 8
Answer = dict[str, Any]


class _Scored(NamedTuple):
    answer: Answer
    #: The rest is ``None`` for an image that cannot be read.
    embedding: torch.Tensor | None = None
    predicted: Any = None
    row: Row | None = None


class Scorer:
    """One thread decodes and scores the images of all requests, in the order of their coming."""

    def __init__(self, run: Trained, log: Path | None = None) -> None:
        self.run, self.reader = run, run.reader
        self.log = None if log is None else ImageLog(log, self.reader)
        self._waiting: deque[tuple[str, IO[bytes], Future[_Scored]]] = deque()
        self._worker = ThreadPoolExecutor(1, "pyvil-scorer")

    def score(self, uploads: Sequence[tuple[str, IO[bytes]]], group: str = "") -> list[Answer]:
        """The row of ``predict`` for each name and file, or else its ``path`` and ``error``."""
        if self.reader.reading.bags:
            found = [self._worker.submit(self._as_one_bag, uploads).result()]
        else:
            jobs = [(name, file, Future[_Scored]()) for name, file in uploads]
            self._waiting.extend(jobs)
            for _ in jobs[::_BATCH]:
                self._worker.submit(self._work)
            found = [future.result() for _, _, future in jobs]
        readable = [each for each in found if each.embedding is not None]
        if readable and (warnings := self._warnings(readable)):
            for each in readable:
                each.answer["warnings"] = warnings
        if readable and self.log:
            _record(self.log, readable, group)
        return [each.answer for each in found]

    def example(self) -> Answer:
        """A row with the fields of every other. Its values mean nothing."""
        embedding = torch.ones(1, len(self.reader.learner.model.standardize.mean))
        data = _data([Row(InMemory(Image.new("RGB", (1, 1))), "")])
        return _answers(self.run.prediction_of(data, self.reader.read_out(embedding)))[0]

    def _as_one_bag(self, uploads: Sequence[tuple[str, IO[bytes]]]) -> _Scored:
        """One row for the whole request, which shares its pass with no other."""
        rows = [Row(ImageBytes(file.read()), name) for name, file in uploads]
        data, faults = find_unreadable(self.reader.reading.apply(_data(rows)), use_cache=False)
        if faults:
            reason = faults[0].reason.removeprefix("unreadable: ")
            return _Scored({"path": faults[0].path, "error": _for_a_client(reason)})
        return self._scored(data)[0]

    def _scored(self, data: Data) -> list[_Scored]:
        outputs = self.run.infer(data, cache=False)
        prediction = self.run.prediction_of(data, outputs)
        each = zip(_answers(prediction), outputs.embedding, prediction.answers, data.rows)
        return [_Scored(*parts) for parts in each]

    def _work(self) -> None:
        jobs = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]
        try:
            readable = []
            for name, file, future in jobs:
                image = ImageBytes(file.read()).under(self.reader.reading)
                try:
                    image.picture  # noqa: B018 (decoding it finds any fault)
                    readable.append((Row(image, name), future))
                except UnreadableImage as error:
                    future.set_result(_Scored({"path": name, "error": _for_a_client(error.reason)}))
            if readable:
                rows, futures = zip(*readable)
                for future, scored in zip(futures, self._scored(_data(rows))):
                    future.set_result(scored)
        except Exception as error:  # No thread may be left waiting.
            for _, _, future in jobs:
                if not future.done():
                    future.set_exception(error)

    def _warnings(self, scored: list[_Scored]) -> list[str]:
        """Those of ``predict``, for one request. Python's own would mix the requests of threads."""
        _, embeddings, predicted, rows = zip(*scored)
        calibration, reference = self.run.calibration, self.reader.reference
        found = describe_calibration(calibration)[:1] if calibration.refers_everything else []
        if self.reader.reading.intensity or not all(row.example.is_plain for row in rows):
            survey = self._worker.submit(self.reader.reading.outliers, _data(rows))  # It decodes.
            found += [f"{problem.path}: {problem.reason}" for problem in survey.result()]
        if reference and (alarm := reference.alarm(torch.stack(embeddings), np.array(predicted))):
            found.append(alarm)
        return found


class PanelScorer:
    """The same for several findings, whose runs score each request in turn."""

    def __init__(self, panel: Panel, log: Path | None = None) -> None:
        self.each = {name: Scorer(run, log) for name, run in panel.questions.items()}

    def score(self, uploads: Sequence[tuple[str, IO[bytes]]], group: str = "") -> list[Answer]:
        found = []
        for scorer in self.each.values():
            for _, file in uploads:
                file.seek(0)
            found.append(scorer.score(uploads, group))
        return [self._joined(rows) for rows in zip(*found)]

    def example(self) -> Answer:
        return self._joined([scorer.example() for scorer in self.each.values()])

    def _joined(self, rows: Sequence[Answer]) -> Answer:
        if "error" in rows[0]:
            return rows[0]
        warnings = list(dict.fromkeys(text for row in rows for text in row.pop("warnings", ())))
        frames = {name: pd.DataFrame([row]) for name, row in zip(self.each, rows)}
        answer: Any = joined_frames(frames).to_dict("records")[0]
        answer |= {
            n: json.loads(answer[n]) for n in ("prediction", "prediction_set") if n in answer
        }
        return answer | ({"warnings": warnings} if warnings else {})


def _record(log: ImageLog, scored: list[_Scored], group: str) -> None:
    _, embeddings, _, rows = zip(*scored)
    units = [group or "".join(row.example.patient()) or row.example.picture for row in rows]
    try:
        log.add(embeddings, units)
    except OSError as error:  # A full disk must not cost the client its answer.
        logging.getLogger(__package__).error("%d images are not in the log: %s", len(rows), error)


def _data(rows: Sequence[Row]) -> Data:
    return Data(pd.DataFrame(rows, columns=Row._fields, dtype=object))


def _answers(prediction: Prediction) -> list[Answer]:
    answers = prediction.to_frame().to_dict("records")
    for answer in answers:
        if "prediction_set" in answer:
            answer["prediction_set"] = json.loads(answer["prediction_set"])
    return answers


def _for_a_client(reason: str) -> str:
    """Without the advice to give a flag, which a client cannot."""
    cause, *advice = re.split(r"(?:[.;] |, and )(?=[^.;]*--[a-z])", reason, maxsplit=1)
    return f"unreadable: {cause}" + ("; send one grey or colour picture" if advice else "")
