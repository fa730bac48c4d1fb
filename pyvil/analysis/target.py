"""What is asked of an image."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.analysis.metrics import classification_metrics
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError
from pyvil.models.likelihoods import Likelihood, Softmax

TARGETS: dict[str, type["Target"]] = {}


@dataclass(frozen=True)
class Target:
    """One class an image. ``class Mine(Target, name="mine")`` registers another kind of answer.

    A subclass overrides only what differs, and ``train(data, target="mine")`` then asks for it.

    | It owns | Hook |
    |---|---|
    | The labels | :meth:`of`, :meth:`encode`, :meth:`decode` |
    | The Pyro likelihood | :meth:`likelihood` |
    | The decision | :meth:`decide` |
    | Prediction sets | :meth:`set_scores` |
    | Metrics | :meth:`metrics` |
    | The columns of ``predict`` | :meth:`columns` |
    """

    name: ClassVar[str] = "classes"
    #: For a target that takes an argument, the help of its flag ``--<name>``.
    flag: ClassVar[str | None] = None

    #: In the order of the probabilities' columns.
    classes: list[str]
    #: What follows the colon in the setting ``target``, or was given to its flag.
    argument: str = ""
    #: Whether the labels were given as integers, and so come back as such.
    is_numbered: bool = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = name
            TARGETS[name] = cls

    @classmethod
    def of(cls, sources: Data, argument: str = "") -> Self:
        """For these training data. It refuses labels that it cannot take."""
        return cls(sources.classes, argument, sources.is_numbered)

    def encode(self, labels: Sequence[str] | pd.Series) -> np.ndarray:
        """What the likelihood observes: positions in ``classes``, or -1 for any other label."""
        return pd.Index(self.classes, dtype=object).get_indexer(labels).astype(np.int64)

    def decode(self, codes: np.ndarray) -> list[Any]:
        """The labels, as they were given."""
        names = [self.classes[code] for code in codes]
        return list(map(int, names)) if self.is_numbered else list(names)

    def likelihood(self) -> Likelihood:
        """A new module, for a new network."""
        return Softmax()

    def decide(self, probs: np.ndarray) -> np.ndarray:
        """The answer for each row of ``probs [images, classes]``, encoded."""
        return probs.argmax(1)

    def set_scores(self, probs: Tensor) -> Tensor:
        """A class is in an image's prediction set if its score, from 0 to 1, is high enough.

        The class with the highest always is. The export runs this, so it is plain torch.
        """
        return probs

    def metrics(self, probs: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """Of these predictions, against encoded labels."""
        return classification_metrics(probs, labels, self.decide(probs))

    def columns(self, probs: Tensor) -> dict[str, Any]:
        """Those that follow the answer and its uncertainty in the table of ``predict``."""
        return {f"p_{name}": column for name, column in zip(self.classes, probs.T.numpy())}

    def listed(self, sets: Tensor) -> list[str]:
        """Each image's prediction set as a cell, which is a JSON list."""
        members = (self.decode(torch.nonzero(row)[:, 0].numpy()) for row in sets)
        return [json.dumps(each, ensure_ascii=False) for each in members]


TARGETS[Target.name] = Target


def target_named(setting: str) -> tuple[type[Target], str]:
    """The class and the argument of a setting such as ``grades:mild,severe``."""
    name, _, argument = setting.partition(":")
    if name not in TARGETS:
        raise PyvilError(
            f"unknown target '{name}'. Choose from {', '.join(TARGETS)}, or first import the file "
            "that defines it, as --plugin does."
        )
    return TARGETS[name], argument


def target_for(setting: str, sources: Data) -> Target:
    kind, argument = target_named(setting)
    return kind.of(sources, argument)
