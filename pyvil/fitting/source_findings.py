"""Fitting the model of sites to a run's embeddings, and what it finds in the sources."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.analysis.calibration import Calibration, fit_temperature
from pyvil.analysis.forecast import MOST_LEFT_OUT, Forecast
from pyvil.analysis.novelty import Reference
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.patients import units
from pyvil.methods.shifts import site_priors
from pyvil.models.bag_search import rescaled
from pyvil.models.sites import SiteModel, Summary
from pyvil.runs.anonymity import without_paths
from pyvil.runs.predictor import Predictor
from pyvil.runs.simulation import simulated_sources
from pyvil.runs.sources import Sources, head_logits
from pyvil.training.config import Config
from pyvil.training.summarising import site_summaries

_MOST_IMAGES = 20_000
_FOLDS, _MOST_LISTED = 5, 200
#: A label is doubtful if another class is this many times as likely.
_ODDS = 10.0


def summarise(
    predictor: Predictor, config: Config, train: Data, validation: Data
) -> tuple[Predictor, dict[str, Any]]:
    """The predictor with its sources and, if its recipe says so, ready for an unseen site."""
    # A backbone that was trained on an image embeds it as it would no new one.
    is_biased = config.tuning.rewrites and validation.classes == train.classes
    parts = [validation] if is_biased else [part for part in (train, validation) if len(part)]
    parts, learner = list(map(_sample, parts)), predictor.learner
    embeddings, labels, each = _measured(predictor, parts)
    # Adapters draw the sources together as they will no new site. So the backbone without them
    # says how far sites differ, and what to expect at one.
    unfitted, _, each_unfitted = (
        _measured(replace(predictor, learner=learner.without_adapters()), parts)
        if config.tuning.part == "adapters"
        else (embeddings, labels, each)
    )
    if learner.closed_form:
        predictor = with_closed_form(predictor)
    else:
        priors, members = site_priors(predictor.settings), learner.backbone.members
        model = SiteModel.fit(Summary.total(each_unfitted), priors, members)
        model = replace(model, summary=Summary.total(each))
        predictor = _with_sources(predictor, config, model, embeddings[-1], labels[-1])
    if learner.model.pooling is not None and predictor.settings.site_model:
        predictor = _in_the_poolings_units(predictor, config, torch.cat(embeddings))
    assert predictor.sources is not None
    model = predictor.sources.model
    data = Data(pd.concat([part.table for part in parts]))
    x, y = torch.cat(embeddings), torch.cat(labels)
    table = without_paths(data.table.assign(digest=data.digests, picture=data.pictures))
    predictor = replace(predictor, reference=Reference.fit(x, table, y))
    table["unit"] = units(data, namesakes=True)
    forecast = _forecast(model, each_unfitted, torch.cat(unfitted), y, table)
    if forecast and config.tuning.rewrites:
        forecast = Forecast(forecast.accuracies, "fine-tuned")
    elif forecast and learner.model.pooling and learner.model.pooling.attends:
        forecast = Forecast(forecast.accuracies, "pooled")
    doubts = _doubts(model, x, y, table, predictor.classes)
    return predictor, {"forecast": forecast and asdict(forecast), "doubts": doubts}


def _measured(
    predictor: Predictor, parts: list[Data]
) -> tuple[list[Tensor], list[Tensor], list[Summary]]:
    """Each part's embeddings and labels, and the summaries of all. Only the first has views."""
    classes, plain = predictor.classes, predictor.settings.model_copy(update={"views": 0})
    embeddings = [predictor.infer(part, draws=0).embedding.float() for part in parts]
    labels = [torch.from_numpy(part.codes("label", classes)) for part in parts]
    settings = [predictor.settings, plain]
    found = map(partial(site_summaries, predictor.learner, classes=classes), parts, settings)
    return embeddings, labels, _in_batches(chain.from_iterable(found), parts[0].domains)


def with_closed_form(predictor: Predictor) -> Predictor:
    """A predictor whose head is the discriminant, ready for an unseen site. It takes no image."""
    assert predictor.learner.closed_form is not None
    sources = simulated_sources(predictor.learner.closed_form, predictor.settings.val_fraction)
    learner = sources.at_unseen_site(predictor.learner, is_bayesian=True)
    return replace(
        predictor, learner=learner, sources=sources, calibration=Calibration(fitted_on="model")
    )


def _in_batches(summaries: Iterator[Summary], sites: list[str]) -> list[Summary]:
    """The total of each batch of sites that is left out together. Each site's would fill memory."""
    batches = np.array_split(np.array(sites, dtype=object), min(len(sites), MOST_LEFT_OUT))
    place = {site: index for index, batch in enumerate(batches) for site in batch}
    totals: dict[int, Summary] = {}
    for each in summaries:
        index = place.get(each.sites[0], len(batches) - 1)
        totals[index] = totals[index] + each if index in totals else each
    return list(totals.values())


def _sample(data: Data) -> Data:
    """Chosen by content, as the images with views are."""
    ordered = data.table.iloc[data.digests.argsort(kind="stable")]
    kept = ordered.groupby("domain").head(_MOST_IMAGES // len(data.domains) + 1)
    return data.select(np.sort(kept.index))


def _with_sources(
    predictor: Predictor, config: Config, model: SiteModel, embeddings: Tensor, labels: Tensor
) -> Predictor:
    counts, settings, learner = model.summary.counts, predictor.settings, predictor.learner
    shares = (counts / counts.sum(1, keepdim=True)).mean(0).clamp(min=1e-6)
    trained_mix = torch.ones_like(shares) if settings.balance_classes else shares
    sources = Sources.fit(model, learner.at_site(None), embeddings, labels, trained_mix)
    if settings.site_model:
        learner = sources.at_unseen_site(learner, config.to_dict().get("guide") != "point")
    elif settings.balance_classes:
        learner = sources.with_class_rates(learner)
    return replace(predictor, learner=learner, sources=sources)


def _in_the_poolings_units(predictor: Predictor, config: Config, embeddings: Tensor) -> Predictor:
    """Labels calibrate a head for bags of their own size, and the pooling's ratios for any."""
    sources, learner = predictor.sources, predictor.learner.at_site(None)
    pooling, standardize = learner.model.pooling, learner.model.standardize
    assert sources is not None and pooling is not None
    vectors = embeddings.to(learner.device) * standardize.std + standardize.mean
    model = sources.model
    wanted = (pooling.log_likelihoods(vectors).cpu() + model.mix.log()).softmax(1)
    _, scale, offsets = rescaled(head_logits(learner, embeddings), wanted)
    if pooling.worth:  # A bag then lies far out for being large, which is no cause for doubt.
        model = replace(model, priors=replace(model.priors, distance_doubt=0.0))
    sources = Sources(model, scale, offsets, sources.logit_noise)
    learner = sources.at_unseen_site(learner, config.to_dict().get("guide") != "point")
    return replace(predictor, learner=learner, sources=sources)


def _forecast(
    model: SiteModel, each: list[Summary], x: Tensor, y: Tensor, table: pd.DataFrame
) -> Forecast | None:
    """Each source is scored by a fit without it. Many sources are left out in batches."""
    names, domains = np.array(model.summary.sites, dtype=object), table["domain"].to_numpy()
    if len(each) < 2:
        return None
    is_right = np.full(len(y), np.nan)
    for batch in each:
        others = Summary.total([summary for summary in each if summary is not batch])
        for summary, rows in _without_their_patients(others, x, y, table):
            if (is_known := summary.counts.sum(0) > 0).sum() > 1:
                weight, bias = replace(model, summary=summary).discriminant()
                # A class that only this source has says nothing about shift.
                rows = rows & is_known[y].numpy()
                is_right[rows] = ((x[rows] @ weight.T + bias).argmax(1) == y[rows]).numpy()
    scores = {name: is_right[(domains == name) & ~np.isnan(is_right)] for name in names}
    counts = {name: (int(hits.sum()), len(hits)) for name, hits in scores.items() if len(hits)}
    return Forecast.of(counts) if counts else None


def _without_their_patients(
    others: Summary, x: Tensor, y: Tensor, table: pd.DataFrame
) -> Iterator[tuple[Summary, np.ndarray]]:
    """Summaries of the other sources, each with the left-out rows whose patients it has not met.

    Patients who were seen at both are left out in folds, so that some remain to fit to.
    """
    domains, unit = table["domain"].to_numpy(), table["unit"].to_numpy()
    is_out = ~table["domain"].isin(others.sites).to_numpy()
    shared = np.random.default_rng(0).permutation(np.intersect1d(unit[is_out], unit[~is_out]))
    yield others, is_out & ~np.isin(unit, shared)
    for fold in np.array_split(shared, min(_FOLDS, len(shared))) if len(shared) else ():
        is_held = np.isin(unit, fold)
        kept = {name: (domains == name) & ~is_held for name in others.sites}
        classes = others.counts.shape[1]
        total = Summary.total(Summary.of(n, x[rows], y[rows], classes) for n, rows in kept.items())
        yield replace(total, view_scatter=others.view_scatter, views=others.views), is_out & is_held


def _doubts(
    model: SiteModel, x: Tensor, y: Tensor, table: pd.DataFrame, classes: list[str]
) -> list[dict[str, Any]]:
    """Images that the model, fitted without them, firmly puts in another class."""
    codes = table["unit"].to_numpy()
    folds = np.random.default_rng(0).permutation(codes.max() + 1)[codes] % _FOLDS
    if not folds.any():
        return []
    # With each site's shift removed, all the sources are as one.
    sites = pd.Index(model.summary.sites, dtype=object).get_indexer(table["domain"])
    x, logits = x - model.parts.shift[sites, 0], torch.zeros(len(y), len(classes))
    each = {k: Summary.of("", x[folds == k], y[folds == k], len(classes)) for k in set(folds)}
    for fold in each:
        others = replace(model, summary=Summary.total([s for k, s in each.items() if k != fold]))
        (weight, bias), rows = others.discriminant(), folds == fold
        # An image whose class the others lack is no evidence against its label.
        is_known = (others.summary.counts.sum(0) > 0)[y[rows], None]
        logits[rows] = (x[rows] @ weight.T + bias).where(is_known, 0)
    log_probs = (logits / fit_temperature(logits, y)).log_softmax(1)
    best, likely = log_probs.max(1)
    log_odds = best - log_probs[torch.arange(len(y)), y]
    order = log_odds.argsort(descending=True)[:_MOST_LISTED]
    return [
        table.loc[row, ["path", "domain", "label", "digest"]].to_dict()
        | {"likely": classes[likely[row]], "probability": best[row].exp().item()}
        for row in order[log_odds[order] > np.log(_ODDS)].tolist()
    ]
