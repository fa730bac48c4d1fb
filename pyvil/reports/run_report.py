"""The report of one run."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from pyvil import plots
from pyvil.analysis.metrics import risk_coverage
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import describe_calibration
from pyvil.data.audit import find_unreadable
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError
from pyvil.plots.adaptation import forecast_range
from pyvil.reports.page import Figure, figure, render
from pyvil.runs.anonymity import names_in
from pyvil.runs.record import NO_DIGEST
from pyvil.runs.run import Run


def run_page(run: Run, data: Any = None) -> str:
    if data is None:
        with suppress(PyvilError):  # The data has moved; the page says what it lacks.
            data = run.provenance.reload()
    data = (
        None if data is None else find_unreadable(run.predictor.reading.apply(load_data(data)))[0]
    )
    if data is not None:  # A stored run names no file, so the page takes the names from the data.
        run = replace(run, record=replace(run.record, names=names_in(data) | run.record.names))
    has_posterior = _has_weight_posterior(run)
    # A site that gave no labels leaves an adapted run with nothing to be scored on.
    scores = None if run.record.scored is None else _scores(run, data)
    sections = scores.pop("sections") if scores else {}
    sections["What has it learnt?"] = list(_model_figures(run, data))
    return render(
        "run.html",
        run=run,
        scores=scores,
        sections=sections,
        site_figures=list(_site_figures(run, data)),
        safeguards=describe_calibration(run.calibration),
        doubts=run.doubtful_labels.to_dict("records"),
        has_data=data is not None,
        posterior=run.posterior().summary() if has_posterior else None,
    )


def _has_weight_posterior(run: Run) -> bool:
    return bool(run.guide.sites and run.posterior().sites)


def _scores(run: Run, data: Data | None) -> dict[str, Any]:
    everything = run.predictions
    is_new = everything.images["role"] != "source"
    focus = everything.select(is_new) if is_new.any() else everything
    sources = everything.select(~is_new)
    _, risk = risk_coverage(focus.confidence.numpy(), focus.correct.numpy())
    figures = _confidence_figures(everything, bool(run.guide.sites))
    return {
        "held_out": focus.domains if is_new.any() else [],
        "role": focus.role,
        "focus": focus.metrics(intervals=True),
        "confidence": focus.confidence.mean().item(),
        "source_accuracy": sources.metrics()["accuracy"] if len(sources) else None,
        "accuracy_when_sure": 1 - risk[max(0, int(0.8 * len(risk)) - 1)],
        "evaluation": everything.evaluate(),
        "sections": {
            "Can its confidence be trusted?": list(figures),
            "Where does it fail?": list(_failure_figures(focus, data)),
        },
    }


def _site_figures(run: Run, data: Data | None) -> Iterator[Figure]:
    if run.forecast and not run.adaptation and run.record.scored:
        metrics = run.predictions.evaluate(intervals=False)["domains"]
        held_out = {name: m["accuracy"] for name, m in metrics.items() if m["role"] == "held-out"}
        caption = "Each source, scored without training on it. The band is the forecast."
        yield figure("Forecast", caption, forecast_range, run.forecast, held_out)
    if run.guide.sites and run.predictor.sources:
        caption = (
            "Each class's overall mean, and its mean at each source. Long lines are big shifts."
        )
        yield figure("Site effects", caption, plots.site_effects, run)
        caption = "What makes the features of two images differ."
        yield figure("Sources of variation", caption, plots.variation, run)
    if data is not None and len(data) and not data.is_features:
        caption = "Images of each domain and class, as the model is shown them."
        shown = run.predictor.reading.apply(data)
        yield figure("The data", caption, plots.contact_sheet, shown, run.config["image_size"])


def _confidence_figures(prediction: Prediction, has_posterior: bool) -> Iterator[Figure]:
    caption = (
        "On the diagonal, confidence equals accuracy; below it, the model is too sure. "
        "Hollow points rest on under ten images."
    )
    yield figure("Reliability", caption, plots.reliability, prediction)
    caption = "The errors that remain when the least confident images are handed to a person."
    yield figure("Risk and coverage", caption, plots.risk_coverage, prediction)
    caption = "A model that notices a shift is less sure in the held-out domain."
    yield figure("Total uncertainty", caption, plots.entropy, prediction)
    if has_posterior:
        caption = "The part that comes from disagreement between weight draws."
        yield figure("Epistemic uncertainty", caption, plots.entropy, prediction, epistemic=True)


def _failure_figures(focus: Prediction, data: Data | None) -> Iterator[Figure]:
    caption = f"On {', '.join(focus.domains)}; colour is the share of the true class."
    yield figure("Confusion", caption, plots.confusion, focus)
    if data is not None and not data.is_features and len(found := _located(focus, data)):
        caption = "Look here first for wrong labels."
        yield figure("Most confidently wrong", caption, plots.gallery, found, data, "wrong")
        yield figure("Least certain", "By predictive entropy.", plots.gallery, found, data)


def _model_figures(run: Run, data: Data | None) -> Iterator[Figure]:
    if not run.history.empty:
        yield figure("Loss terms", "As weighted in the loss, and smoothed.", plots.losses, run)
    if data is not None and len(data.sample(4)) >= 4:
        caption = (
            "t-SNE of the classifier's inputs. Invariant features group by marker, not by colour."
        )
        yield figure(
            "Features", caption, plots.tsne, run, data, per_domain=400 // len(data.domains) + 4
        )
    if _has_weight_posterior(run):
        posterior = run.posterior()
        caption = "The weights of the last Bayesian layer, pooled."
        yield figure("Prior and posterior", caption, plots.prior_posterior, posterior)
        if posterior.domain_moments:
            caption = "Where the domains disagree on a weight, the aggregate is wide."
            yield figure("Posteriors by domain", caption, plots.domain_posteriors, posterior)
            caption = "Layers to the right depend most on the domain."
            yield figure("Domain specificity", caption, plots.domain_specificity, posterior)


def _located(prediction: Prediction, data: Data) -> Prediction:
    """The images that ``data`` still has, under the paths that they have there."""
    table, images = data.table.assign(digest=[e.digest for e in data.examples]), prediction.images

    by_name = images["digest"].str.startswith(NO_DIGEST).any()

    def identity(row: Any) -> Any:
        return (row.domain, row.label, PurePath(row.path).name) if by_name else row.digest

    paths = {identity(row): row.path for row in table.itertuples()}
    now = [paths.get(identity(row)) for row in images.itertuples()]
    moved = replace(prediction, images=prediction.images.assign(path=now))
    return moved.select([path is not None for path in now])
