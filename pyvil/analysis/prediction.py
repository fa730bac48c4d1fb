"""A model's predictions for a set of images, and what can be computed from them."""

import html
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.analysis.calibration import Calibration, prediction_sets, referrals, temper
from pyvil.analysis.class_shares import corrected_shares, counted_shares, error_counts
from pyvil.analysis.guarantees import share_interval
from pyvil.analysis.metrics import (
    bootstrap_intervals,
    check_probabilities,
    group_codes,
    mean_recall,
    rank_scores,
)
from pyvil.analysis.screening import AREAS, SHARES, OperatingPoint, screening_metrics
from pyvil.analysis.subgroups import column_of, other_columns, subgroups
from pyvil.analysis.target import Target
from pyvil.data.indexing.index import Problem, natural_order
from pyvil.errors import PyvilError, listing, unknown

COLUMNS = ["path", "label", "domain", "role"]
BAGS = "bags"


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """``probs``, ``entropy`` and ``mutual_information`` are CPU tensors with a row per image.

    ``prediction["sketch"]`` is one domain, ``prediction[0]`` a row of :meth:`to_frame`, and
    ``prediction[:10]`` the first ten images.
    """

    #: Averaged over weight draws, before the temperature; so is ``raw_information``.
    raw_log_probs: Tensor
    raw_information: Tensor
    classes: list[str]
    #: Each image's ``path``, ``label``, ``domain`` and ``role``; empty where unknown.
    images: pd.DataFrame
    calibration: Calibration = field(default_factory=Calibration)
    #: Files that could not be read, and so have no row.
    skipped: Sequence[Problem] = ()
    #: ``[draws, images, classes]``: each draw's probabilities before the temperature, if kept.
    draws: Tensor | None = None
    #: From 0 to 1: the share of familiar images that are less unusual. ``None`` if none are known.
    novelty: Tensor | None = None
    #: What a row is: ``images``, ``bags``, or after :meth:`by_group` ``patients or groups``.
    unit: str = "images"
    #: What was asked of the images, if not simply one of the ``classes``.
    asked: Target | None = None
    #: If it names a class and a threshold, that decides whether an image is answered with it.
    rule: OperatingPoint = field(default_factory=OperatingPoint)

    @classmethod
    def from_probabilities(
        cls, probs: Any, labels: Any = None, classes: Sequence[str] | None = None
    ) -> "Prediction":
        """From any model's ``[images, classes]`` or ``[draws, images, classes]``, and labels.

        >>> Prediction.from_probabilities([[0.9, 0.1], [0.6, 0.4]], [0, 1]).metrics()["accuracy"]
        0.5
        """
        given = np.zeros(np.shape(probs)[-2:-1], int) if labels is None else labels
        stack = probs if np.ndim(probs) == 3 else [probs]
        checked = [check_probabilities(each, given) for each in stack]
        draws = torch.from_numpy(np.stack([each for each, _ in checked]))
        mean, entropy = draws.mean(0), torch.special.entr(draws).sum(-1).mean(0)
        names = [str(name) for name in (range(mean.shape[1]) if classes is None else classes)]
        if len(names) != mean.shape[1]:
            raise PyvilError(f"{len(names)} classes are named, for {mean.shape[1]} columns")
        named = "" if labels is None else [[*names, "unknown"][index] for index in checked[0][1]]
        images = pd.DataFrame(
            {"path": map(str, range(len(mean))), "label": named, "domain": "", "role": ""}
        )
        information = (torch.special.entr(mean).sum(-1) - entropy).clamp(min=0)
        return cls(mean.clamp(min=1e-300).log(), information, names, images, draws=draws.float())

    @property
    def target(self) -> Target:
        """What was asked of the images."""
        return self.asked or Target(self.classes)

    @cached_property
    def answers(self) -> np.ndarray:
        """Each image's predicted class, as a position in ``classes``."""
        return self.rule.answers(self.exact_probs, self.target.decide, self.classes)

    @property
    def set_scores(self) -> Tensor:
        """``[images, classes]``: what the thresholds of the prediction sets apply to."""
        return self.target.set_scores(self._exact[0])

    @cached_property
    def _exact(self) -> tuple[Tensor, Tensor, Tensor]:
        log_probs, information = self.raw_log_probs.double(), self.raw_information.double()
        return temper(log_probs, information, self.calibration)

    @property
    def probs(self) -> Tensor:
        """``[images, classes]``, averaged over draws and tempered."""
        return self._exact[0].float()

    @property
    def exact_probs(self) -> np.ndarray:
        """The same in double precision, in which metrics are computed."""
        return self._exact[0].numpy()

    @cached_property
    def rank_scores(self) -> np.ndarray:
        """``[images, classes]``: in the order of the probabilities, even where they round to 1."""
        logits = self.raw_log_probs.double().numpy() / self.calibration.temperature
        return rank_scores(self.exact_probs, logits)

    @property
    def confidence(self) -> Tensor:
        """The probability of the predicted class."""
        return self.probs[np.arange(len(self)), self.answers]

    @property
    def entropy(self) -> Tensor:
        """Total uncertainty, in nats."""
        return self._exact[1].float()

    @property
    def mutual_information(self) -> Tensor:
        """Its epistemic part: how much the weight draws disagree. Zero for a point model."""
        return self._exact[2].float()

    @property
    def aleatoric(self) -> Tensor:
        """The rest of the entropy: what each draw is unsure of."""
        return self.entropy - self.mutual_information

    @property
    def predicted(self) -> list[Any]:
        """Each image's predicted class, as its labels were given: a name, or an integer."""
        return self.target.decode(self.answers)

    @property
    def answer_names(self) -> list[str]:
        """``predicted`` as text, as in ``classes`` and in the images' ``label`` column."""
        return [str(answer) for answer in self.predicted]

    @property
    def labels(self) -> Tensor:
        """Positions in ``classes``, or -1 for a class that the model does not know."""
        if not len(self):
            raise PyvilError("there are no predictions to score: the set is empty")
        if (self.images["label"] == "").any():
            raise PyvilError("these images have no labels. Predict data from pyvil.load_data.")
        return torch.from_numpy(self.target.encode(self.images["label"]))

    @property
    def correct(self) -> Tensor:
        """Whether each image's label is the predicted class."""
        return self.labels == torch.from_numpy(self.answers)

    @property
    def domains(self) -> list[str]:
        """The domains of these images."""
        return natural_order(set(self.images["domain"]))

    @property
    def sets(self) -> Tensor:
        """``[images, classes]``: whether a class is in the image's conformal prediction set."""
        return self.target.completed(prediction_sets(self.set_scores, self._with("set_threshold")))

    @property
    def referred(self) -> Tensor:
        """Whether an image should go to a person."""
        return referrals(self._exact[0], self.novelty, self._with("referral_threshold"))

    @property
    def flagged(self) -> Tensor:
        """For screening: whether the positive class reaches the threshold of its sensitivity."""
        positive, least = self.calibration.positive, self.calibration.flag_threshold
        if positive is None or least is None:
            raise PyvilError("this run flags no class: calibrate it with `positive`")
        return self._exact[0][:, self.target.screened(positive)[1]].sum(1) >= least

    def screening(self, positive: str) -> "Prediction":
        """Itself; or if ``positive`` covers several classes, with those as one and the rest too."""
        name, covered = self.target.screened(positive)
        if len(covered) == 1:
            return self
        is_covered = torch.from_numpy(np.isin(range(len(self.classes)), covered))
        probs = torch.stack([self._exact[0][:, side].sum(1) for side in (~is_covered, is_covered)])
        classes, labels = [f"not {name}", name], self.images["label"]
        sides = np.take(classes, np.isin(self.target.encode(labels), covered).astype(int))
        images = self.images.assign(label=labels.where(labels == "", sides))
        log_probs = probs.T.clamp(min=1e-300).log()
        return Prediction(log_probs, self.raw_information, classes, images, unit=self.unit)

    @property
    def groups(self) -> np.ndarray:
        """Each image's group, such as its patient, or ``""``."""
        return self.images.get("group", pd.Series("", self.images.index)).fillna("").to_numpy()

    def accuracy_interval(self, level: float = 0.95) -> tuple[float, float]:
        """The interval of :func:`share_interval`, which allows for groups."""
        return share_interval(self.correct.numpy(), self.groups, level)

    def metrics(
        self,
        intervals: bool = False,
        *,
        positive: str | None = None,
        threshold: float | None = None,
    ) -> dict[str, Any]:
        """Over all these images; with ``intervals``, also 95% intervals that allow for groups.

        ``classes`` has each class against the rest. An image is called its top class, or from a
        probability of ``threshold``. That concerns ``positive`` alone, if it is named. If the run
        flags a class, its own threshold is the default. All figures are fractions or nats:

        - ``accuracy``, and ``balanced_accuracy``, its mean over the classes;
        - ``nll``, and ``brier``, the squared error summed over classes, from 0 to 2;
        - ``ece`` and ``ece_equal_mass``, over 15 bins of equal width or equal count;
        - ``aurc``, the area under the error rate against the share of images that are answered;
        - ``error_auroc``, how well low confidence detects errors;
        - ``entropy`` and its parts, ``aleatoric`` and ``epistemic``, the mutual information
          between the label and what the run does not know: its weights and its site;
        - ``auroc`` and ``auprc``, the means over the classes;
        - with safeguards, ``set_coverage``, ``set_size``, ``referred`` and ``error_when_kept``;
        - with a flag, its ``sensitivity`` and ``specificity``.
        """
        return self.select(self.content_order())._metrics(intervals, positive, threshold)

    def content_order(self) -> np.ndarray:
        """Whatever is drawn at random goes by this order of the rows, and not by their table's."""
        if "digest" not in self.images:
            return np.arange(len(self))
        return np.lexsort([self.images[name].to_numpy(str) for name in ("label", "digest")])

    def _metrics(
        self, intervals: bool, positive: str | None, threshold: float | None
    ) -> dict[str, Any]:
        labels, correct = self.labels, self.correct
        metrics = self.target.metrics(self.exact_probs, labels.numpy())
        if self.rule.decides:
            metrics["accuracy"] = correct.double().mean().item()
        # By name, so that each unknown class counts.
        metrics["balanced_accuracy"] = mean_recall(correct.numpy(), self.images["label"].to_numpy())
        metrics["aleatoric"] = self.aleatoric.mean().item()
        metrics["epistemic"] = self.mutual_information.mean().item()
        if self.calibration.set_threshold is not None:
            is_held = self.sets[torch.arange(len(self)), labels] & (labels >= 0)
            # The promise concerns the answers that `predict` gives, whatever the rule.
            kept = self.decided_by(OperatingPoint()).correct[~self.referred]
            metrics["set_coverage"] = is_held.double().mean().item()
            metrics["set_size"] = self.sets.sum(-1).double().mean().item()
            metrics["referred"] = 1 - len(kept) / len(self)
            metrics["error_when_kept"] = (~kept).double().mean().item() if len(kept) else None
        if self.calibration.positive is not None:
            covered = self.target.screened(self.calibration.positive)[1]
            is_positive = torch.isin(labels, torch.tensor(covered))
            for name, rows in [("sensitivity", is_positive), ("specificity", ~is_positive)]:
                hits = (self.flagged == is_positive)[rows]
                metrics[name] = hits.double().mean().item() if len(hits) else None
        point = OperatingPoint(positive, threshold).settled(self.target, self.calibration)
        probs, groups = self.exact_probs, self.groups if intervals else None
        calls = point.calls(probs, self.answers, self.classes)
        metrics |= screening_metrics(self.rank_scores, labels.numpy(), calls, self.classes, groups)
        metrics |= vars(point)
        if (cut := point.positive) is not None and cut not in self.classes:
            both = self.screening(cut)._metrics(intervals, cut, point.threshold)
            metrics["classes"][cut] = both["classes"][cut]
        if intervals:
            metrics["intervals"] |= self.target.intervals(probs, labels.numpy(), groups)
            metrics["intervals"] |= bootstrap_intervals(
                probs, labels, groups=groups, answers=self.answers
            )
            # Resampling a few groups, or images that are all right, gives one far too narrow.
            metrics["intervals"]["accuracy"] = list(self.accuracy_interval())
        return metrics

    def metrics_by_class(
        self, *, positive: str | None = None, threshold: float | None = None
    ) -> pd.DataFrame:
        """A row per class, with the ends of each interval as ``_low`` and ``_high``."""
        rows = self.metrics(True, positive=positive, threshold=threshold)["classes"]
        for row in rows.values():
            for name, ends in row.pop("intervals").items():
                row[f"{name}_low"], row[f"{name}_high"] = ends or (None, None)
        columns = [name + end for name in (*AREAS, *SHARES) for end in ("", "_low", "_high")]
        return _table(rows, "class")[["n", *columns]].astype(dict.fromkeys(columns, float))

    def metrics_by_domain(self) -> pd.DataFrame:
        """A row per domain."""
        return _table(self.evaluate(intervals=False)["domains"], "domain")

    def metrics_by_group(self) -> pd.DataFrame:
        """A row per domain and group, such as a patient; images with no group share one."""
        parts = self.images.groupby([self.images["domain"], self._required_groups()]).indices
        rows = {key: self.select(part).metrics() for key, part in parts.items()}
        return _table(rows, ["domain", "group"])

    def metrics_by(self, column: str) -> pd.DataFrame:
        """A row per value of any column of the input's table, such as a scanner."""
        return _table({name: part.metrics() for name, part in self.split(column).items()}, column)

    def split(self, column: str) -> dict[str, "Prediction"]:
        """The images of each value of a column. A range of numbers is cut at its quartiles."""
        return {name: self.select(rows) for name, rows in subgroups(self.images, column).items()}

    def subgroup_metrics(self, by: str | Sequence[str], **point: Any) -> dict[str, Any]:
        """For each of these columns and each of its values, :meth:`metrics` with intervals."""
        return {
            column: {name: part.metrics(True, **point) for name, part in self.split(column).items()}
            for column in ([by] if isinstance(by, str) else by)
        }

    def evaluate(
        self, intervals: bool = True, *, by: str | Sequence[str] = (), **point: Any
    ) -> dict[str, Any]:
        """Each domain's role and metrics, and the name of the least accurate domain.

        :param by: columns, which give each domain its ``subgroups``.
        :param point: ``positive`` and ``threshold``, as for :meth:`metrics`.
        """
        domains = {}
        for name, part in ({name: self[name] for name in self.domains} or {"": self}).items():
            domains[name] = {"role": part.role} | part.metrics(intervals, **point)
            domains[name] |= {"subgroups": part.subgroup_metrics(by, **point)} if by else {}
        worst = min(domains, key=lambda name: domains[name]["accuracy"])
        return {"domains": domains, "worst_domain": worst}

    def grouped_by(self, column: str) -> "Prediction":
        """With another column as the groups; ``folder`` is the one that each file lies in."""
        return replace(self, images=self.images.assign(group=column_of(self.images, column)))

    def by_group(self) -> "Prediction":
        """A row per patient or other group, with the mean of its images' probabilities.

        Each group must have one label. An image with no group is its own. Thresholds that were
        calibrated on images do not carry over.
        """
        pooled, codes = self._pooled()
        if (is_mixed := self._is_mixed(codes)).any():
            raise PyvilError(
                "a result by patient needs one label for each, and there are several for "
                f"{listing(list(pooled.groups[is_mixed]))}"
            )
        return pooled

    def error_counts(self) -> np.ndarray:
        """``[true, predicted]``, which count for less where the images of a group err together."""
        return error_counts(self.answers, self.labels.numpy(), self.groups, len(self.classes))

    def to_group_frame(self, errors: Any = None) -> pd.DataFrame:
        """The table that ``pyvil predict --by-group`` writes.

        :param errors: the :meth:`error_counts` of other, labelled images of the same site. By
            default they are those that the run was calibrated or adapted with.
        """
        (pooled, codes), classes = self._pooled(), self.classes
        counted = np.zeros((len(pooled), len(classes)), dtype=int)
        np.add.at(counted, (codes, self.answers), 1)
        errors = self.calibration.errors if errors is None else errors
        if errors is None:
            shares = counted_shares(counted, self.exact_probs)
        else:
            shares = corrected_shares(counted, np.asarray(errors))
        columns: dict[str, Any] = {"group": pooled.images["path"], "images": counted.sum(1)}
        # A patient with two labels has no one call.
        calls = pooled.to_frame()[["prediction", "confidence", *(f"p_{n}" for n in classes)]]
        columns |= dict(calls.mask(pd.Series(self._is_mixed(codes)), axis=0).items())
        for index, ends in enumerate(shares.transpose(2, 0, 1)):
            columns[f"count_{classes[index]}"] = counted[:, index]
            columns |= {
                f"share_{classes[index]}{e}": x for e, x in zip(["", "_low", "_high"], ends)
            }
        return pd.DataFrame(columns | pooled._input_columns(columns, ["label", "domain"]))

    @property
    def role(self) -> str:
        """``source`` or ``held-out``, if all these images have the same."""
        roles = set(self.images["role"])
        return roles.pop() if len(roles) == 1 else ""

    def to_frame(self) -> pd.DataFrame:
        """The table that ``pyvil predict`` writes."""
        columns = {
            # Not every file name is Unicode.
            "bag" if self.unit == BAGS else "path": self.images["path"].astype(object),
            "prediction": self.predicted,
            "confidence": self.confidence.numpy(),
            "entropy": self.entropy.numpy(),
            "mutual_information": self.mutual_information.numpy(),
            **self.target.columns(self.probs),
        }
        if "evidence" in self.images:
            columns["evidence"] = self.images["evidence"].astype(object)
        if self.novelty is not None:
            columns["novelty"] = self.novelty.numpy()
        if self.calibration.set_threshold is not None:
            columns["prediction_set"] = self.target.listed(self.sets)
            columns["refer"] = self.referred.numpy()
        if self.calibration.positive is not None:
            columns["flag"] = self.flagged.numpy()
        return pd.DataFrame(columns | self._input_columns(columns, [*COLUMNS[1:], "group"]))

    def select(self, rows: Any) -> "Prediction":
        """The images picked by a boolean mask or by positions."""
        rows = np.arange(len(self))[np.asarray(rows, None if len(rows) else int)]
        return replace(
            self,
            raw_log_probs=self.raw_log_probs[rows],
            raw_information=self.raw_information[rows],
            images=self.images.iloc[rows].reset_index(drop=True),
            draws=None if self.draws is None else self.draws[:, rows],
            novelty=None if self.novelty is None else self.novelty[rows],
        )

    def decided_by(self, rule: OperatingPoint) -> "Prediction":
        """The same predictions, whose answers and accuracy follow this threshold for its class."""
        return replace(self, rule=rule if rule.positive in self.classes else OperatingPoint())

    def with_calibration(self, calibration: Calibration) -> "Prediction":
        """The same predictions under another temperature and thresholds."""
        return replace(self, calibration=calibration)

    @staticmethod
    def concatenate(parts: Sequence["Prediction"]) -> "Prediction":
        """The images of all parts, under the first one's calibration."""
        draws = [part.draws for part in parts if part.draws is not None]
        novelty = [part.novelty for part in parts if part.novelty is not None]
        return replace(
            parts[0],
            raw_log_probs=torch.cat([part.raw_log_probs for part in parts]),
            raw_information=torch.cat([part.raw_information for part in parts]),
            images=pd.concat([part.images for part in parts], ignore_index=True),
            draws=torch.cat(draws, 1) if len(draws) == len(parts) else None,
            novelty=torch.cat(novelty) if len(novelty) == len(parts) else None,
        )

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            return self.select([range(len(self))[key]]).to_frame().iloc[0].rename(key)
        if not isinstance(key, str):
            return self.select(np.arange(len(self))[key])
        if key not in self.domains:
            raise unknown("domain", key, self.domains)
        return self.select(self.images["domain"] == key)

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"Prediction of {len(self):,} {self.unit} in {len(self.classes)} classes"

    def _repr_html_(self) -> str:
        table = self.to_frame().to_html(max_rows=8, max_cols=14, float_format="{:.3f}".format)
        return f"<p>{html.escape(repr(self))}</p>{table}"

    def _input_columns(self, taken: Collection[str], own: list[str]) -> dict[str, Any]:
        """Any that has the name of an output gets ``input_`` before it."""
        columns = {n: self.images[n] for n in own if n in self.images and self.images[n].any()}
        for name, cells in other_columns(self.images).items():
            while name in taken or name in columns:
                name = f"input_{name}"
            columns[name] = cells
        return {name: cells.to_numpy() for name, cells in columns.items()}

    def _required_groups(self) -> np.ndarray:
        if not self.groups.any():
            raise PyvilError("these images have no groups: list them in a CSV with a column group")
        return self.groups

    def _is_mixed(self, codes: np.ndarray) -> np.ndarray:
        labels = self.images["label"]
        return labels.mask(labels == "").groupby(codes).nunique().to_numpy() > 1

    def _pooled(self) -> tuple["Prediction", np.ndarray]:
        """A row per group, with the cells on which its images agree; and each image's row."""
        groups, domains = self._required_groups(), self.images["domain"]
        codes = pd.factorize(pd.MultiIndex.from_arrays([domains, group_codes(groups)]))[0]
        means = pd.DataFrame(self.exact_probs).groupby(codes).mean().to_numpy(copy=True)
        information = pd.Series(self.mutual_information.numpy()).groupby(codes).mean()

        def agreed(table: pd.DataFrame) -> pd.DataFrame:
            cells = table.mask(table == "").groupby(codes)
            return cells.first().where(cells.nunique() == 1, "").astype(object)

        images = agreed(self.images[COLUMNS].assign(group=groups))
        if "digest" in self.images:
            images["digest"] = self.images["digest"].groupby(codes).min()
        images["path"] = images["group"].where(images["group"] != "", images["path"])
        if len((others := other_columns(self.images)).columns):
            images["others"] = [tuple(row.items()) for row in agreed(others).to_dict("records")]
        log_probs, unit = torch.from_numpy(means).clamp(min=1e-300).log(), "patients or groups"
        pooled = Prediction(log_probs, torch.tensor(information.tolist()), self.classes, images)
        return replace(pooled, unit=unit, asked=self.asked), codes

    def _with(self, threshold: str) -> Calibration:
        if getattr(self.calibration, threshold) is None:
            raise PyvilError("this run has no prediction sets or referral threshold: calibrate it")
        return self.calibration


def _table(rows: dict[Any, dict[str, Any]], index: str | list[str]) -> pd.DataFrame:
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(index)
    return table.drop(columns=["classes", "positive", "threshold"], errors="ignore")
