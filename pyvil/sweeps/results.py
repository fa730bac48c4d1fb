"""A sweep's results, read from the predictions that its runs saved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.screening import AREAS, SHARES, OperatingPoint
from pyvil.analysis.target import all_figures
from pyvil.data.indexing.yes_no_labels import YES
from pyvil.errors import PyvilError, listing, unknown, warn
from pyvil.files import read_json, to_csv
from pyvil.runs.formats import check_version
from pyvil.runs.run_format import read_files, saved_predictions
from pyvil.sweeps import tables
from pyvil.sweeps.layout import Layout
from pyvil.sweeps.plan import Job
from pyvil.sweeps.selection import LABELS, select

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Selected:
    """The statistics of some metrics, with what a reader must know of them."""

    statistics: pd.DataFrame
    selection: str
    flags: list[str]
    #: The class that the screening metrics are of; without one, they average all.
    point: OperatingPoint = field(default_factory=OperatingPoint)

    @property
    def notes(self) -> list[str]:
        method = f"Mean ± standard error over n seeds. Model selection: {LABELS[self.selection]}."
        if self.statistics["metric"].isin([*AREAS, *SHARES]).any():
            name = self.point.positive
            of = "average each class" if name is None else f"are those of '{name}'"
            method += f" Screening figures {of} against the rest. {self.point}"
        return [method, *(f"Warning: {flag}." for flag in self.flags)]

    @property
    def tables(self) -> list[tuple[str, list[list[str]]]]:
        suffix = ", oracle selection" if self.selection == "oracle" else ""
        groups = self.statistics.groupby("metric", sort=False)
        return [(tables.metrics()[name][0] + suffix, tables.cells(rows)) for name, rows in groups]


@dataclass(frozen=True, repr=False)
class Sweep:
    """What :func:`pyvil.sweep` and :func:`pyvil.load_sweep` return."""

    path: Path
    jobs: list[Job]
    selection: str
    #: A fingerprint of each domain, and of each ``finding/domain``.
    data: dict[str, str]

    @property
    def runs(self) -> dict[str, Path]:
        """The folder of each run, for :func:`pyvil.load`."""
        return {job.run: Layout(self.path).run(job.run) for job in self.jobs}

    @property
    def failures(self) -> dict[str, str]:
        """Why each failed run failed."""
        files = {name: Layout(self.path).failure(name) for name in self.runs}
        return {name: file.read_text() for name, file in files.items() if file.exists()}

    def scores(self) -> pd.DataFrame:
        """A row per finished job and held-out domain, with its swept settings and metrics."""
        return self._read(OperatingPoint())[0]

    def summary(
        self,
        metrics: Sequence[str] | None = None,
        *,
        selection: str | None = None,
        baseline: str | None = None,
        by: str | None = None,
        positive: str | None = None,
        threshold: float | None = None,
    ) -> Selected:
        """See :meth:`table`."""
        if by is not None and by not in self.swept:
            raise unknown("swept setting", by, self.swept or ["(this sweep varies none)"])
        scores, flags, point = self._read(OperatingPoint(positive, threshold))
        leading = () if point.positive is None else tables.SCREENING_METRICS
        known = [name for name in tables.metrics() if name in scores]
        for metric in set(metrics or ()) - set(known):
            raise unknown("metric", metric, known)
        own = [name for name in all_figures() if name in known]
        metrics = metrics or (*leading, *own, *tables.DEFAULT_METRICS)
        names = {(job.variant, job.trial): _row_name(job, by) for job in self.jobs}
        scores["variant"] = [names[key] for key in zip(scores["variant"], scores["trial"])]
        variants = list(dict.fromkeys(names.values()))
        if baseline is None and "erm" in variants and len(variants) > 1:
            baseline = "erm"
        if baseline is not None and baseline not in variants:
            raise unknown("baseline", baseline, variants)
        selection = selection or self.selection
        chosen = select(scores, selection)
        shown = [job for job in self.jobs if positive in (None, job.question) or not job.question]
        domains = list({domain for job in shown for domain in job.holdout})
        parts = [tables.summarize(chosen, variants, domains, name, baseline) for name in metrics]
        return Selected(pd.concat(parts, ignore_index=True), selection, flags, point)

    def table(
        self,
        format: str = "md",
        metrics: Sequence[str] | None = None,
        *,
        selection: str | None = None,
        baseline: str | None = None,
        by: str | None = None,
        positive: str | None = None,
        threshold: float | None = None,
    ) -> str:
        """The results as ``md``, ``latex`` or ``csv`` (fractions, a row per cell).

        :param selection: ``validation``, ``leave-one-domain-out``, ``worst-left-out`` or
            ``oracle``.
        :param baseline: the row that the others are compared with, seed by seed; ``erm`` if any.
        :param by: a swept setting; each of its values gets a row of its own.
        :param metrics: by default accuracy, NLL and ECE. With two classes or ``positive``, AUROC,
            sensitivity and specificity come first.
        :param positive: the class whose screening metrics are shown. Without it, more than two
            classes are averaged. So are findings, unless it names one.
        :param threshold: the probability from which an image is called that class.
        """
        if format not in ("md", "latex", "csv"):
            raise unknown("format", format, ["md", "latex", "csv"])
        point: dict[str, Any] = {"positive": positive, "threshold": threshold}
        summary = self.summary(metrics, selection=selection, baseline=baseline, by=by, **point)
        for flag in summary.flags:
            warn(flag)
        if format == "csv":
            return to_csv(summary.statistics.assign(selection=summary.selection))
        return (tables.markdown if format == "md" else tables.latex)(summary.tables, summary.notes)

    @property
    def swept(self) -> list[str]:
        """The settings that vary between trials."""
        return list(dict.fromkeys(name for job in self.jobs for name in job.swept))

    def _read(self, asked: OperatingPoint) -> tuple[pd.DataFrame, list[str], OperatingPoint]:
        metrics, missing, foreign = {}, {}, []
        failures, jobs = self.failures, self.jobs
        if findings := list(dict.fromkeys(job.question for job in jobs if job.question)):
            if asked.positive not in (None, *findings):
                raise unknown("finding", str(asked.positive), findings)
            jobs = [job for job in jobs if asked.positive in (None, job.question)]
        for name, question in {job.run: job.question for job in jobs}.items():
            try:
                stored = read_files(Layout(self.path).run(name), weights=False)
            except PyvilError as error:
                missing[name] = failures.get(name, error)
                continue
            predictions = saved_predictions(stored)
            assert predictions is not None
            positive = YES if question else asked.leading_class(predictions.classes)
            point = OperatingPoint(positive, asked.threshold)
            point = point.settled(predictions.target, Calibration())
            metrics[name] = _by_domain(predictions, point)
            prefix = question and f"{question}/"
            own = {n.removeprefix(prefix): x for n, x in self.data.items() if n.startswith(prefix)}
            if stored.manifest["data"]["fingerprints"] != own:
                foreign.append(name)
        if not metrics:
            causes = listing(list(missing.values()), 3, "; ")
            raise PyvilError(f"{self.path} has no whole, finished run: {causes}")
        # A mean that lacks one finding would be easier or harder than the others.
        lacking = {_cell(job) for job in jobs if job.run not in metrics}
        rows = [
            r for job in jobs if _cell(job) not in lacking for r in _rows(job, metrics[job.run])
        ]
        if not rows:
            raise PyvilError(f"{self.path} has no finished runs of all its findings")
        faults = [
            (list(missing), "are missing, failed or damaged"),
            (foreign, "were made from other data"),
        ]
        total = len(self.runs)
        flags = [
            f"{len(runs)} of {total} runs {what}: {listing(runs, 3)}"
            for runs, what in faults
            if runs
        ]
        if findings:
            point = replace(point, positive=asked.positive or "each finding")
        return _over_findings(pd.DataFrame(rows)) if findings else pd.DataFrame(rows), flags, point

    def __repr__(self) -> str:
        finished = sum(map(Layout(self.path).is_finished, self.runs))
        return f"Sweep of {len(self.runs)} runs, {finished} finished, in {self.path}"


def load_sweep(path: str | Path) -> Sweep:
    """Open a sweep's folder, finished or not."""
    layout = Layout(Path(path))
    if not layout.manifest.is_file():
        raise PyvilError(f"{path} is not a sweep folder: it has no sweep.json")
    manifest = read_json(layout.manifest)
    check_version(manifest, FORMAT_VERSION, layout.manifest)
    try:
        jobs = [Job(**job) for job in manifest["jobs"]]
        return Sweep(layout.root, jobs, manifest["selection"], manifest["data"])
    except (KeyError, TypeError) as error:
        raise PyvilError(f"{layout.manifest} is damaged: {error!r}") from error


def _by_domain(predictions: Prediction, point: OperatingPoint) -> pd.DataFrame:
    rows = predictions.evaluate(intervals=False, **vars(point))["domains"]
    for row in rows.values():
        classes = pd.DataFrame(row["classes"], dtype=float).loc[[*AREAS, *SHARES]]
        row |= dict(classes.mean(axis=1) if point.positive is None else classes[point.positive])
    return pd.DataFrame.from_dict(rows, orient="index")


def _cell(job: Job) -> tuple[Any, ...]:
    return job.variant, job.trial, job.seed, *job.holdout, job.validates_on


def _over_findings(scores: pd.DataFrame) -> pd.DataFrame:
    """The metrics are their means, and ``run`` names the first's."""
    keys = ["variant", "trial", "seed", "holdout", "validates_on", "domain"]
    measured = {*tables.metrics(), "val_accuracy", "val_nll"}
    how = {name: "mean" if name in measured else "first" for name in scores if name not in keys}
    return scores.groupby(keys, sort=False, as_index=False).agg(how)


def _row_name(job: Job, by: str | None) -> str:
    return f"{job.variant}, {by}={job.swept[by]}" if by and by in job.swept else job.variant


def _rows(job: Job, metrics: pd.DataFrame) -> Iterator[dict[str, Any]]:
    validation = metrics[metrics["role"] == "source"]
    for domain in metrics.index.intersection(
        [job.validates_on] if job.validates_on else job.holdout
    ):
        yield {
            "variant": job.variant,
            "trial": job.trial,
            "seed": job.seed,
            "holdout": "+".join(job.holdout),
            "validates_on": job.validates_on or "",
            "domain": domain,
            **{name: metrics.loc[domain, name] for name in tables.metrics() if name in metrics},
            "val_accuracy": validation["accuracy"].mean(),
            "val_nll": validation["nll"].mean(),
            **job.swept,
            "run": job.run,
        }
