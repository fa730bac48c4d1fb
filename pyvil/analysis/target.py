"""What is asked of an image."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.analysis.metrics import classification_metrics
from pyvil.data.audit import Audit
from pyvil.data.indexing.index import Data, check_spelling
from pyvil.errors import PyvilError, unknown
from pyvil.models.likelihoods import Likelihood, Softmax

TARGETS: dict[str, type["Target"]] = {}


@dataclass(frozen=True)
class Target:
    """One class an image. ``class Mine(Target, name="mine")`` registers another kind of answer.

    A subclass overrides only what differs, and ``train(data, target="mine")`` then asks for it.

    | It owns | Hook |
    |---|---|
    | Reading tables | :meth:`keywords`, :meth:`read`, :meth:`audited` |
    | Several at once | :meth:`questions` |
    | The labels | :meth:`classes_for`, :meth:`check`, :meth:`encode`, :meth:`decode` |
    | The Pyro likelihood | :meth:`likelihood`, and any ``site_priors`` that agree with it |
    | The decision | :meth:`decide`, :meth:`screened` |
    | Prediction sets | :meth:`set_scores`, :meth:`completed` |
    | Metrics | :meth:`metrics`, :meth:`intervals`, ``figures``, ``required`` |
    | The columns of ``predict`` | :meth:`columns` |
    """

    name: ClassVar[str] = "classes"
    #: For a target that takes an argument, the help of its flag ``--<name>``.
    flag: ClassVar[str | None] = None
    #: The titles of its own metrics, which then lead what is printed, the card and a sweep's table.
    figures: ClassVar[Mapping[str, str]] = {}
    #: What :func:`pyvil.check` asks of it by default.
    required: ClassVar[Mapping[str, Any]] = {"min_accuracy": 0.9}
    #: Whether a crop of an image still has its label, so that views can show how sites differ.
    has_views: ClassVar[bool] = True
    #: Its own defaults for :class:`pyvil.models.SitePriors`.
    site_priors: ClassVar[Mapping[str, float]] = {}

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
        target = cls(cls.classes_for(sources.classes, argument), argument, sources.is_numbered)
        target.check(sources)
        return target

    @classmethod
    def classes_for(cls, labels: list[str], argument: str) -> list[str]:
        """Its classes in their order, where the data has these labels."""
        return labels

    @classmethod
    def keywords(cls, argument: str) -> dict[str, Any]:
        """Those with which :func:`pyvil.load_data` reads its training data."""
        return {}

    def read(self, source: Any) -> Any:
        """A site's files, or what is to be read in their place if its labels need that."""
        return source

    def questions(self) -> Mapping[str, str]:
        """If it asks several at once, the setting ``target`` of each. Each then gets a run."""
        return {}

    def audited(self, audit: Audit) -> Audit:
        """What ``pyvil data`` shows."""
        return replace(audit, counts=audit.counts.reindex(columns=self.classes, fill_value=0))

    def check(self, data: Data) -> None:
        """Refuse labels that cannot be scored. Another class just counts as an error."""

    def with_classes(self, names: Sequence[str]) -> Self:
        """With further classes, after its own."""
        if names and type(self) is not Target:
            raise PyvilError(f"a run of {self.name} cannot be taught a new class: train it again")
        is_numbered = self.is_numbered and all(name.isdecimal() for name in names)
        return replace(self, classes=[*self.classes, *names], is_numbered=is_numbered)

    def without(self, names: Sequence[str]) -> Self:
        """Less these classes."""
        return replace(self, classes=[name for name in self.classes if name not in names])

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

    def screened(self, positive: str) -> tuple[str, list[int]]:
        """What it is to screen for ``positive``: its name in results, and the classes it covers."""
        if positive not in self.classes:
            raise unknown("class", positive, self.classes)
        return positive, [self.classes.index(positive)]

    def set_scores(self, probs: Tensor) -> Tensor:
        """A class is in an image's prediction set if its score, from 0 to 1, is high enough.

        The class with the highest always is. The export runs this, so it is plain torch.
        """
        return probs

    def completed(self, sets: Tensor) -> Tensor:
        """The sets, with any further classes that they must hold. It is plain torch too."""
        return sets

    def metrics(self, probs: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """Of these predictions, against encoded labels."""
        return classification_metrics(probs, labels, self.decide(probs))

    def intervals(self, probs: np.ndarray, labels: np.ndarray, groups: Any) -> dict[str, Any]:
        """The 95% interval of each of its ``figures``, allowing for groups; or ``None``."""
        return dict.fromkeys(self.figures)

    def columns(self, probs: Tensor) -> dict[str, Any]:
        """Those that follow the answer and its uncertainty in the table of ``predict``."""
        return {f"p_{name}": column for name, column in zip(self.classes, probs.T.numpy())}

    def listed(self, sets: Tensor) -> list[str]:
        """Each image's prediction set as a cell, which is a JSON list."""
        members = (self.decode(torch.nonzero(row)[:, 0].numpy()) for row in sets)
        return [json.dumps(each, ensure_ascii=False) for each in members]


TARGETS[Target.name] = Target


def all_figures() -> dict[str, str]:
    """The titles of the metrics that only some targets have."""
    return {name: title for kind in TARGETS.values() for name, title in kind.figures.items()}


def target_named(setting: str) -> tuple[type[Target], str]:
    """The class and the argument of a setting such as ``grades:mild,severe``."""
    name, _, argument = setting.partition(":")
    if name not in TARGETS:
        raise PyvilError(
            f"unknown target '{name}'. Choose from {', '.join(TARGETS)}, or first import the file "
            "that defines it, as --plugin does."
        )
    return TARGETS[name], argument


def only_target(asked: Sequence[str]) -> str:
    """The setting that these flags give, of which there may be one."""
    if len(asked) > 1:
        names = " and ".join(setting.partition(":")[0] for setting in asked)
        raise PyvilError(f"{names} are different questions: ask one of them")
    return asked[0] if asked else Target.name


def keywords_for(setting: str) -> dict[str, Any]:
    """See :meth:`Target.keywords`."""
    kind, argument = target_named(setting)
    return kind.keywords(argument)


def questions_of(setting: str) -> Mapping[str, str]:
    """See :meth:`Target.questions`."""
    kind, argument = target_named(setting)
    return kind(kind.classes_for([], argument), argument).questions()


def target_for(setting: str, sources: Data) -> Target:
    kind, argument = target_named(setting)
    return kind.of(sources, argument)


def listed_names(argument: str, kind: str, least: int) -> list[str]:
    """The names in a flag such as ``--grades none,mild,severe``."""
    names = [unicodedata.normalize("NFC", name.strip()) for name in argument.split(",")]
    if len(names) < least or "" in names or len(set(names)) < len(names):
        raise PyvilError(
            f"{kind} is '{argument}'; it takes {least} or more different names, with commas between"
        )
    check_spelling(set(names), kind)
    return names
