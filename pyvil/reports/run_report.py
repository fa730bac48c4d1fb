"""The report of one run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from pyvil import plots
from pyvil.analysis.metrics import risk_coverage
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.verdict import Requirements
from pyvil.analysis.weak_spots import MOST_CLUSTERED, WeakSpot, find_weak_spots
from pyvil.data.audit import find_unreadable
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, unknown
from pyvil.new_site.check import judge
from pyvil.plots.adaptation import forecast_range
from pyvil.reports.card import Card, newest
from pyvil.reports.page import Figure, figure, render
from pyvil.runs.anonymity import names_in
from pyvil.runs.record import NO_DIGEST
from pyvil.runs.run import Run
from pyvil.runs.scoring import score_site


def run_page(
    run: Run,
    data: Any = None,
    *,
    site: Any = None,
    intended_use: str | None = None,
    by: str | Sequence[str] = (),
    by_group: bool = False,
    new_patients: bool = False,
    skip_unreadable: bool = False,
    **requirements: Any,
) -> str:
    if strange := sorted(requirements.keys() - vars(Requirements()).keys()):
        raise unknown("setting", strange[0], vars(Requirements()))
    run = run.current()
    wanted = Requirements(**requirements).settled(run.target, run.calibration, by_group)
    if (data := _readable(run, data)) is not None:
        # A stored run names no file, so the page takes the names from the data.
        run = replace(run, record=replace(run.record, names=names_in(data) | run.record.names))
    pictures, images, verdicts = data, None, {}
    if site is not None:
        pictures = run.predictor.read(run.read_labelled(site))
        opened = run.site_of(pictures, skip_unreadable)
        found, pictures = score_site([run], opened, run.sources)[0], opened.data
        if found.is_fair.any() or not found.site.data.labelled.any():
            images = found.insist("score").sample
        verdicts = {
            name: judge(run, found.of_domain(name), wanted, (), by_group, new_patients)
            for name in found.site.data.domains
            if name not in run.sources
        }
    elif run.record.scored is not None:  # A run that was adapted without labels has none.
        images = run.predictions
    images = images and images.select(images.content_order())
    scored = images.by_group() if images and by_group else images
    scored = scored and scored.decided_by(wanted.point)
    spots = _weak_spots(run, images, pictures)
    card = Card(run, scored, wanted, [by] if isinstance(by, str) else by, intended_use, verdicts)

    sections = {}
    if images is not None:
        sections["Can its confidence be trusted?"] = list(_confidence_figures(images, run))
        sections["Where does it fail?"] = list(_failure_figures(newest(images), pictures))
    sections["How do the sites differ?"] = list(_site_figures(run, data))
    sections["What has it learnt?"] = list(_model_figures(run, data))
    return render(
        "run.html",
        run=run,
        card=card,
        **_scores(card),
        curves=list(card.figures()),
        weak_spots=[
            figure(site, " ".join(map(str, found)), plots.weak_spots, found, pictures)
            for site, found in spots.items()
        ],
        sections=sections,
        doubts=run.doubtful_labels.to_dict("records"),
        has_data=data is not None,
        posterior=run.posterior().summary() if _has_weight_posterior(run) else None,
    )


def _readable(run: Run, data: Any) -> Data | None:
    if data is None:
        try:
            data = run.provenance.reload()
        except PyvilError:  # The data has moved; the page says what it lacks.
            return None
    return find_unreadable(run.predictor.reading.apply(load_data(data)))[0]


def _has_weight_posterior(run: Run) -> bool:
    return bool(run.guide.gaussian().scale and run.posterior().sites)


def _scores(card: Card) -> dict[str, Any]:
    if card.scored is None:
        return {"focus": None}
    focus, point = newest(card.scored), vars(card.wanted.point)
    _, risk = risk_coverage(focus.rank_scores.max(1), focus.correct.numpy())
    domains = card.scored.evaluate(**point)["domains"]
    own, *others = focus.domains
    return {
        "focus": focus,
        "overall": focus.metrics(intervals=True, **point) if others else domains[own],
        "domains": domains,
        "subgroups": focus.subgroup_metrics(card.by, **point),
        "accuracy_when_sure": 1 - risk[max(0, int(0.8 * len(risk)) - 1)],
    }


def _weak_spots(
    run: Run, scored: Prediction | None, data: Data | None
) -> dict[str, list[WeakSpot]]:
    """Those of each new site that has any, if its images are at hand."""
    if scored is None or data is None or data.is_features:
        return {}
    located, found = _located(scored.select(scored.images["role"] != "source"), data), {}
    places = {path: place for place, path in enumerate(data.table["path"])}
    for site in located.domains:
        own = located[site]  # A sample spares a large site another pass through the backbone.
        own = own.select(own.content_order()[:: -(-len(own) // MOST_CLUSTERED)])
        images = data.select([places[path] for path in own.images["path"]])
        found[site] = find_weak_spots(own, run.infer(images).embedding)
    return {site: spots for site, spots in found.items() if spots}


def _site_figures(run: Run, data: Data | None) -> Iterator[Figure]:
    if run.forecast and not run.adaptation and run.record.scored:
        metrics = run.predictions.evaluate(intervals=False)["domains"]
        held_out = {name: m["accuracy"] for name, m in metrics.items() if m["role"] == "held-out"}
        caption = "Each source, scored without training on it. The band is the forecast."
        yield figure("Forecast", caption, forecast_range, run.forecast, held_out)
    if run.guide.gaussian().scale and run.predictor.sources and len(run.sources) > 1:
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


def _confidence_figures(prediction: Prediction, run: Run) -> Iterator[Figure]:
    caption = (
        "On the diagonal, confidence equals accuracy; below it, the model is too sure. "
        "Hollow points rest on under ten images."
    )
    yield figure("Reliability", caption, plots.reliability, prediction)
    caption = "The errors that remain when the least confident images are handed to a person."
    yield figure("Risk and coverage", caption, plots.risk_coverage, prediction)
    if len(prediction.domains) < 2:
        return
    caption = "A model that notices a shift is less sure in the held-out domain."
    yield figure("Total uncertainty", caption, plots.entropy, prediction)
    if run.guide.sites:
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
    if len(run.history) > 1:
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
        if posterior.domain_moments and len(posterior.sites) > 2:  # A layer has two sites.
            caption = "Layers to the right depend most on the domain."
            yield figure("Domain specificity", caption, plots.domain_specificity, posterior)


def _located(prediction: Prediction, data: Data) -> Prediction:
    """The images that ``data`` still has, under the paths that they have there."""
    table, images = data.table.assign(digest=data.digests), prediction.images

    by_name = images["digest"].str.startswith(NO_DIGEST).any()

    def identity(row: Any) -> Any:
        return (row.domain, row.label, PurePath(row.path).name) if by_name else row.digest

    paths = {identity(row): row.path for row in table.itertuples()}
    now = [paths.get(identity(row)) for row in images.itertuples()]
    moved = replace(prediction, images=prediction.images.assign(path=now))
    return moved.select([path is not None for path in now])
