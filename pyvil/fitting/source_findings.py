"""Fitting the model of sites to a run's embeddings, and what it finds in the sources."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.analysis.calibration import fit_temperature
from pyvil.analysis.findings import Findings
from pyvil.analysis.forecast import Forecast
from pyvil.analysis.metrics import group_codes
from pyvil.analysis.novelty import Reference
from pyvil.data.indexing.index import Data
from pyvil.models.sites import SiteModel, Summary
from pyvil.runs.anonymity import without_paths
from pyvil.runs.predictor import Predictor
from pyvil.runs.sources import Sources
from pyvil.training.config import Config
from pyvil.training.feed import Feed
from pyvil.training.summarising import first_by_content, summaries, view_shifts

_MOST_IMAGES, _MOST_LEFT_OUT = 20_000, 8
_FOLDS, _MOST_LISTED = 5, 200
#: A label is doubtful if another class is this many times as likely.
_ODDS = 10.0


def summarise(
    predictor: Predictor, config: Config, train: Data, validation: Data
) -> tuple[Predictor, Findings]:
    """The predictor with its sources and, if its recipe says so, ready for an unseen site."""
    # A backbone that was trained on an image embeds it as it would no new one.
    is_biased = config.trains_backbone and validation.classes == train.classes
    parts = [validation] if is_biased else [part for part in (train, validation) if len(part)]
    parts = list(map(_sample, parts))
    settings, classes = predictor.settings, len(predictor.classes)
    embeddings = [predictor.infer(part, draws=0).embedding.float() for part in parts]
    labels = [torch.from_numpy(part.codes("label", predictor.classes)) for part in parts]
    viewed: list[Any] = [None, None]
    if settings.views and not config.trains_backbone:
        viewed[0] = view_shifts(Feed(predictor.learner, parts[0], settings, "features"), parts[0])
    each = [
        summary
        for part, x, y, shifts in zip(parts, embeddings, labels, viewed)
        for summary in summaries(part, x.__getitem__, y, classes, shifts)
    ]
    if predictor.sources:  # The closed form brings its own.
        model = predictor.sources.model
    else:
        model = SiteModel.fit(Summary.total(each))
        predictor = _with_sources(predictor, config, model, embeddings[-1], labels[-1])
    data = Data(pd.concat([part.table for part in parts]))
    x, y = torch.cat(embeddings), torch.cat(labels)
    table = without_paths(data.table.assign(digest=[example.digest for example in data.examples]))
    predictor = replace(predictor, reference=Reference.fit(x, table, y))
    forecast = _forecast(model, each, x, y, table["domain"].to_numpy())
    if forecast and config.trains_backbone:
        forecast = Forecast(forecast.accuracies, "fine-tuned")
    return predictor, Findings(forecast, _doubts(model, x, y, table, predictor.classes))


def _sample(data: Data) -> Data:
    """Chosen by content, as the images with views are."""
    ordered = data.table.iloc[first_by_content(data, len(data))]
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
    return replace(predictor, learner=learner, sources=sources)


def _forecast(
    model: SiteModel, each: list[Summary], x: Tensor, y: Tensor, domains: np.ndarray
) -> Forecast | None:
    """Leaving a source out is dropping its summaries. Many sources are left out in batches."""
    names, scores = np.array(model.summary.sites, dtype=object), dict[str, tuple[int, int]]()
    if len(names) < 2:
        return None
    for batch in np.array_split(names, min(len(names), _MOST_LEFT_OUT)):
        others = replace(model, summary=Summary.total([s for s in each if s.sites[0] not in batch]))
        weight, bias = others.discriminant()
        right = (x @ weight.T + bias).argmax(1) == y
        # A class that only this source has says nothing about shift.
        is_known = (others.summary.counts.sum(0) > 0)[y].numpy()
        if (others.summary.counts.sum(0) > 0).sum() > 1:
            rows = {name: right[is_known & (domains == name)] for name in batch}
            scores |= {name: (int(r.sum()), len(r)) for name, r in rows.items() if len(r)}
    return Forecast.of(scores) if scores else None


def _doubts(
    model: SiteModel, x: Tensor, y: Tensor, table: pd.DataFrame, classes: list[str]
) -> list[dict[str, Any]]:
    """Images that the model, fitted without them, firmly puts in another class."""
    codes = group_codes(table["group"])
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
        logits[rows] = (x[rows] @ weight.T + bias) * is_known
    log_probs = (logits / fit_temperature(logits, y)).log_softmax(1)
    best, likely = log_probs.max(1)
    log_odds = best - log_probs[torch.arange(len(y)), y]
    order = log_odds.argsort(descending=True)[:_MOST_LISTED]
    return [
        table.loc[row, ["path", "domain", "label", "digest"]].to_dict()
        | {"likely": classes[likely[row]], "probability": best[row].exp().item()}
        for row in order[log_odds[order] > np.log(_ODDS)].tolist()
    ]
