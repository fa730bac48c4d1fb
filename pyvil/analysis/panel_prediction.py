"""The predictions, metrics and verdicts of several findings, side by side."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.analysis.drift import ALARMS, SAME, TOO_FEW, Drift
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.verdict import VERDICTS, Verdict
from pyvil.data.indexing.index import Problem, natural_order
from pyvil.data.indexing.yes_no_labels import NO, YES
from pyvil.errors import PyvilError, unknown

#: The options that concern the positive class, which for a finding is always ``yes``.
_SCREENING = ("threshold", "sensitivity", "min_sensitivity", "min_specificity")
#: Columns that each finding also keeps, with its name after them.
_OWN_COLUMNS = ("prediction_set", "refer", "flag", "evidence", "label")


@dataclass(frozen=True, eq=False, repr=False)
class PanelPrediction:
    """What a :class:`pyvil.Panel` predicts. ``each`` has a :class:`Prediction` for each finding.

    Where they were scored, each has only the images whose labels are a fair test of it.
    """

    each: dict[str, Prediction]

    @property
    def classes(self) -> list[str]:
        """The findings."""
        return list(self.each)

    @property
    def domains(self) -> list[str]:
        """The domains of these images."""
        return natural_order({name for part in self.each.values() for name in part.domains})

    @property
    def skipped(self) -> Sequence[Problem]:
        """Files that could not be read, and so have no row."""
        return next(iter(self.each.values())).skipped

    @property
    def probs(self) -> Tensor:
        """``[images, findings]``: that each is there. NaN where one was not scored."""
        return self._tensor([f"p_{name}" for name in self.each])

    @property
    def entropy(self) -> Tensor:
        """Total uncertainty, summed over the findings."""
        return self._tensor("entropy")

    @property
    def mutual_information(self) -> Tensor:
        """Its epistemic part."""
        return self._tensor("mutual_information")

    @property
    def novelty(self) -> Tensor:
        """The highest that any finding's run gives."""
        return self._tensor("novelty")

    @property
    def sets(self) -> Tensor:
        """``[images, findings]``: whether each is not ruled out."""
        cells = map(json.loads, self.to_frame()["prediction_set"])
        return torch.tensor([[name in cell for name in self.each] for cell in cells])

    @property
    def referred(self) -> Tensor:
        """Whether any finding sends an image to a person."""
        return self._tensor("refer") > 0

    @property
    def predicted(self) -> list[list[str]]:
        """For each image, the findings that are more likely there than not."""
        return list(map(json.loads, self.to_frame()["prediction"]))

    def to_frame(self) -> pd.DataFrame:
        """The table that ``pyvil predict`` writes."""
        frames = {}
        for name, part in self.each.items():
            keys = part.images[["domain", "digest"]]
            index = pd.MultiIndex.from_frame(keys.assign(copy=keys.groupby(list(keys)).cumcount()))
            frames[name] = part.to_frame().set_axis(index)
        return joined_frames(frames).reset_index(drop=True)

    def metrics(self, intervals: bool = False, **point: Any) -> dict[str, Any]:
        """``classes`` and ``findings`` have each one's figures, and the rest are their means."""
        own, labelled = options_by_finding(self.classes, point), self._labelled()
        found = {name: part.metrics(intervals, **own[name]) for name, part in labelled.each.items()}
        return _joined_metrics(found) | {"n": len(labelled)}

    def evaluate(
        self, intervals: bool = True, *, by: str | Sequence[str] = (), **point: Any
    ) -> dict[str, Any]:
        """As :meth:`Prediction.evaluate`."""
        domains, own = {}, options_by_finding(self.classes, point)
        for name in self.domains:
            labelled = self[name]._labelled().each
            found = {n: part.metrics(intervals, **own[n]) for n, part in labelled.items()}
            domains[name] = {"role": next(iter(labelled.values())).role} | _joined_metrics(found)
            domains[name]["n"] = len(PanelPrediction(labelled))
            if by:
                each = {n: part.subgroup_metrics(by, **own[n]) for n, part in labelled.items()}
                domains[name]["subgroups"] = _joined_subgroups(each)
        worst = min(domains, key=lambda name: domains[name]["accuracy"])
        return {"domains": domains, "worst_domain": worst}

    def grouped_by(self, column: str) -> "PanelPrediction":
        """With another column as the groups."""
        return PanelPrediction({name: part.grouped_by(column) for name, part in self.each.items()})

    def by_group(self) -> "PanelPrediction":
        """As :meth:`Prediction.by_group`, for each finding."""
        return PanelPrediction({name: part.by_group() for name, part in self.each.items()})

    def metrics_by_group(self) -> pd.DataFrame:
        """A row per domain and group, with the means over the findings."""
        tables = pd.concat(part.metrics_by_group() for part in self._labelled().each.values())
        groups = tables.groupby(["domain", "group"])
        return groups.mean(numeric_only=True).assign(n=groups["n"].max())

    def to_group_frame(self) -> pd.DataFrame:
        """The table of ``predict --by-group``. It counts the images that have each finding."""
        frames = {name: part.to_group_frame() for name, part in self.each.items()}
        first = next(iter(frames.values()))
        own = [c for c in first if re.fullmatch(f"(p|count|share)_{YES}(_low|_high)?", c)]
        calls = pd.DataFrame({name: frame["prediction"] for name, frame in frames.items()})
        lists = pd.Series(_listed(calls == YES)).mask(calls.isna().any(axis=1))
        columns = dict(first.filter(["group", "images"]).items()) | {"prediction": lists}
        for name, frame in frames.items():
            columns |= {column.replace(YES, name): frame[column] for column in own}
        return pd.DataFrame(columns | dict(first.filter(["domain"]).items()))

    def _labelled(self) -> "PanelPrediction":
        parts = {name: part.select(part.images["label"] != "") for name, part in self.each.items()}
        if not (parts := {name: part for name, part in parts.items() if len(part)}):
            raise PyvilError("these images have no labels of any finding")
        return PanelPrediction(parts)

    def _tensor(self, columns: str | list[str]) -> Tensor:
        return torch.tensor(self.to_frame()[columns].to_numpy(np.float32))

    def __getitem__(self, domain: str) -> "PanelPrediction":
        if domain not in self.domains:
            raise unknown("domain", domain, self.domains)
        return PanelPrediction({n: p[domain] for n, p in self.each.items() if domain in p.domains})

    def __len__(self) -> int:
        return len(self.to_frame())

    def __repr__(self) -> str:
        return f"Prediction of {len(self):,} images in {len(self.each)} findings"


def options_by_finding(names: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Screening concerns every finding, unless ``positive`` names one."""
    if (positive := options.get("positive")) not in (None, *names):
        raise unknown("finding", str(positive), names)
    if positive is None and all(options.get(name) is None for name in _SCREENING):
        return dict.fromkeys(names, options)
    rest = {name: value for name, value in options.items() if name not in (*_SCREENING, "positive")}
    return {n: {**options, "positive": YES} if positive in (None, n) else rest for n in names}


def joined_frames(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """One table from each finding's, whose index says which rows show the same image."""
    stacked = pd.concat(frames.values())
    shared = stacked[~stacked.index.duplicated()]

    def across(column: str) -> pd.DataFrame:
        found = {name: frame[column] for name, frame in frames.items() if column in frame}
        return pd.DataFrame(found).reindex(shared.index)

    columns = {
        shared.columns[0]: shared.iloc[:, 0],
        "prediction": _listed(across("prediction") == YES),
        "confidence": across("confidence").prod(axis=1),
        **{name: across(name).sum(axis=1) for name in ("entropy", "mutual_information")},
        **dict(across(f"p_{YES}").add_prefix("p_").items()),
    }
    if "novelty" in stacked:
        columns["novelty"] = across("novelty").max(axis=1)
    if "refer" in stacked:  # A finding that makes no promise is never ruled out.
        sets = across("prediction_set").reindex(columns=list(frames))
        columns["prediction_set"] = _listed(
            sets.map(lambda cell: YES in str(cell) or pd.isna(cell))
        )
        columns["refer"] = across("refer").eq(True).any(axis=1)
    for column in _OWN_COLUMNS:
        columns |= dict(across(column).add_prefix(f"{column}_").items())
    spent = {*columns, *_OWN_COLUMNS, f"p_{NO}", f"p_{YES}"}
    return pd.DataFrame(columns | {n: cells for n, cells in shared.items() if n not in spent})


def joined_verdict(verdicts: Mapping[str, Verdict]) -> Verdict:
    """That of the finding which fares worst, with the reasons and the figures of them all."""
    order = sorted(
        verdicts,
        key=lambda n: (VERDICTS.index(verdicts[n].verdict), verdicts[n].accuracy["low"] or 0),
    )
    reasons = [f"The verdict and the accuracy are those of '{order[0]}', which fares worst."]
    for name in order:
        reasons.append(f"'{name}' is {verdicts[name].verdict}. {' '.join(verdicts[name].reasons)}")
    rows = {name: each.classes[YES] for name, each in verdicts.items() if each.classes}
    return replace(
        verdicts[order[0]],
        reasons=reasons,
        classes=rows or None,
        recall={name: (each.recall or {}).get(YES) for name, each in verdicts.items()},
        subgroups=_joined_subgroups({name: each.subgroups for name, each in verdicts.items()}),
        weak_spots=[spot for name in order for spot in verdicts[name].weak_spots],
        auroc=_mean([row["auroc"] for row in rows.values()]),
        auprc=_mean([row["auprc"] for row in rows.values()]),
    )


def joined_drift(drifts: Mapping[str, Drift]) -> Drift:
    """Each batch as the finding that it troubles most sees it. Its mix is each finding's rate."""
    order, batches = [*ALARMS, SAME, TOO_FEW], []
    for each in zip(*(drift.batches for drift in drifts.values())):
        worst = min(each, key=lambda batch: order.index(batch.change))
        batches.append(replace(worst, mix={n: own.mix[YES] for n, own in zip(drifts, each)}))
    rates = {name: drift.baseline_mix[YES] for name, drift in drifts.items()}
    return Drift(batches, rates, min(drift.baseline_images for drift in drifts.values()))


def _listed(marks: pd.DataFrame) -> list[str]:
    return [json.dumps(list(marks.columns[r]), ensure_ascii=False) for r in marks.to_numpy(bool)]


def _joined_subgroups(found: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    cells: dict[str, dict[str, Any]] = {}
    for name, columns in found.items():
        for column, values in columns.items():
            for value, metrics in values.items():
                cells.setdefault(column, {}).setdefault(value, {})[name] = metrics
    return {c: {v: _joined_metrics(each) for v, each in own.items()} for c, own in cells.items()}


def _joined_metrics(found: dict[str, dict[str, Any]]) -> dict[str, Any]:
    # The mean of `yes` and `no` would flatter a rare finding's AUPRC.
    rows = {name: metrics["classes"][YES] for name, metrics in found.items()}
    each = [metrics | {"auprc": rows[name]["auprc"]} for name, metrics in found.items()]
    shared = [n for n in each[0] if all(isinstance(m.get(n, ""), float | None) for m in each)]
    joined: dict[str, Any] = {name: _mean([metrics[name] for metrics in each]) for name in shared}
    if "intervals" in each[0]:  # As wide as if the findings always erred together.
        ends = {
            n: [m["intervals"][n] for m in each if m["intervals"][n]] for n in ("accuracy", "auroc")
        }
        joined["intervals"] = {n: np.mean(e, 0).tolist() if e else None for n, e in ends.items()}
    joined["n"] = max(metrics["n"] for metrics in each)
    return joined | {"positive": None, "threshold": None, "classes": rows, "findings": found}


def _mean(values: list[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None
