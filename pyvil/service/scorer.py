"""Scoring uploads one batch at a time, so that memory is bounded and busy clients share a pass."""

import json
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from threading import Lock
from typing import Any

import pandas as pd

from pyvil.data.decoding.pillow_files import UnreadableImage
from pyvil.data.examples import ImageBytes
from pyvil.data.indexing.index import Data, Row
from pyvil.runs.trained import Trained

_BATCH = 8
Answer = dict[str, Any]


class Scorer:
    """Whichever thread gets the lock scores what is waiting, its own images or not."""

    def __init__(self, run: Trained) -> None:
        self.run, self.reader = run, run.members[0].predictor
        self._waiting: deque[tuple[str, bytes, Future[Answer]]] = deque()
        self._lock = Lock()

    def score(self, uploads: Sequence[tuple[str, bytes]]) -> list[Answer]:
        """The row of ``predict`` for each name and content, or else its ``path`` and ``error``."""
        jobs = [(name, content, Future[Answer]()) for name, content in uploads]
        self._waiting.extend(jobs)
        for _, _, future in jobs:
            with self._lock:
                while not future.done():
                    count = min(len(self._waiting), _BATCH)
                    self._work([self._waiting.popleft() for _ in range(count)])
        return [future.result() for _, _, future in jobs]

    def _work(self, jobs: list[tuple[str, bytes, Future[Answer]]]) -> None:
        try:
            readable = []
            for name, content, future in jobs:
                image = ImageBytes(content).under(self.reader.reading)
                try:
                    image.picture  # noqa: B018 (decoding it finds any fault)
                    readable.append((Row(image, name), future))
                except UnreadableImage as error:
                    future.set_result({"path": name, "error": f"unreadable: {error.reason}"})
            if readable:
                rows, futures = zip(*readable)
                data = Data(pd.DataFrame(rows, columns=Row._fields, dtype=object))
                for future, answer in zip(futures, self._answers(data)):
                    future.set_result(answer)
        except Exception as error:  # No thread may be left waiting.
            for _, _, future in jobs:
                if not future.done():
                    future.set_exception(error)

    def _answers(self, data: Data) -> list[Answer]:
        prediction = self.run.prediction_of(data, self.run.infer(data, cache=False))
        answers = prediction.to_frame().to_dict("records")
        for answer in answers:
            if "prediction_set" in answer:
                answer["prediction_set"] = json.loads(answer["prediction_set"])
        return answers
