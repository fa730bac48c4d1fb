"""Yes or no for each of several findings. Each is a question of its own, with a run of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import pandas as pd

from pyvil.analysis.target import Target, listed_names
from pyvil.data.audit import Audit
from pyvil.data.indexing.index import Data, Problem
from pyvil.data.indexing.yes_no_labels import ANSWERS, NO, YES, known, of_finding
from pyvil.data.loading import load_findings
from pyvil.errors import PyvilError


class Findings(Target, name="findings"):
    """``findings="road,water"``. Training gives a :class:`pyvil.Panel`, with a run for each."""

    flag = "ask yes or no for each of these: columns of 1, 0 or blank, or labels such as a|b"

    @classmethod
    def classes_for(cls, labels: list[str], argument: str) -> list[str]:
        """The findings."""
        return listed_names(argument, "findings", least=1)

    @classmethod
    def keywords(cls, argument: str) -> dict[str, Any]:
        """The findings, whose columns or names are then read."""
        return {"findings": cls.classes_for([], argument)}

    def questions(self) -> Mapping[str, str]:
        """Each names the others too, to know a table that has their columns and lacks its own."""
        orders = {n: [n, *(other for other in self.classes if other != n)] for n in self.classes}
        return {name: f"{Finding.name}:{','.join(order)}" for name, order in orders.items()}

    def check(self, data: Data) -> None:
        """Refuse a finding that is never present, or never absent."""
        for name in self.classes:
            answers = of_finding(data, name).classes
            for state in (
                state for a, state in [(YES, "present"), (NO, "absent")] if a not in answers
            ):
                raise PyvilError(
                    f"no image to train on has '{name}' marked as {state}, so it cannot be learnt. "
                    "Check its spelling and its column, or leave it out of `findings`."
                )

    def audited(self, audit: Audit) -> Audit:
        """It counts the images that have each finding. A gap is a site that never marks one."""
        marks = pd.DataFrame(map(known, audit.counts), audit.counts.columns, self.classes, float)
        present, marked = (audit.counts @ each for each in (marks.fillna(0), marks.notna() * 1))
        gaps = [
            Problem(f"{site}/{name}", f"gap: '{name}' is unknown in every image of '{site}'")
            for (site, name), count in marked.stack().items()
            if not count
        ]
        others = [problem for problem in audit.problems if not problem.reason.startswith("gap:")]
        return replace(audit, counts=present.astype(int), problems=[*others, *gaps])


class Finding(Target, name="finding"):
    """``target="finding:road"``: is that one there? The softmax of two classes is its Bernoulli.

    An image in which it is unknown is unlabelled, and so never counts as ``no``.
    """

    has_views = False
    # A finding is a small part of what an image shows. So the rest may move further at a new site,
    # and a site's images cluster by other things than it. Sites differ in which findings they have,
    # so to ignore how they differ is to ignore some of the finding.
    site_priors: ClassVar[Mapping[str, float]] = {
        "between_weight": 0.0,
        "ridge_per_feature": 3.0,
        "most_ridge": 10.0,
        "source_trust": 0.4,
        "site_trust": 1.5,
        "inferred_labels": 3.0,
        "firmness": 1.0,
    }

    @classmethod
    def classes_for(cls, labels: list[str], argument: str) -> list[str]:
        """``no`` and ``yes``."""
        return list(ANSWERS)

    @classmethod
    def keywords(cls, argument: str) -> dict[str, Any]:
        """Only the images in which it is known are loaded."""
        names = listed_names(argument, "finding", least=1)
        return {"findings": names, "finding": names[0]}

    def read(self, source: Any) -> Any:
        """Any table's findings, as this one's ``no``, ``yes`` or blank."""
        if isinstance(source, list):
            return list(map(self.read, source))
        names = self.keywords(self.argument)["findings"]
        found = load_findings(source, names)
        return of_finding(found, names[0]) if isinstance(found, Data) else found
