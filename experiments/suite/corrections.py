"""What each correction and constant of the model of sites is worth, by taking it away.

python experiments/suite/corrections.py SUITE RESULTS

For each, the table gives the largest loss of accuracy and the largest rise of the NLL that its
absence causes, over the suite's sets and the hard cases. The default method is trained once for
each site, over DINOv2-small alone.
"""

import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from measure import LABELS, SAMPLED, SETS
from tasks import rare_class

import pyvil
from pyvil.models.sites import infer_site
from pyvil.runs.sources import Sources

#: The values at which each has no effect. These act on the unadapted run too.
AT_UNSEEN_SITE = {
    "nothing": {},
    "the logits' scale": {"logit_scale_spread": 1e-3},
    "rare classes' offsets": {"few_images": 1e-3},
    "contrast": {"contrast": 1.0},
    "levelling": {"levelling": 0.0},
    "the unseen site's offsets": {"unseen_factor": 1e-6},
    "their floor": {"unseen_floor": 0.0},
    "doubt about distant images": {"distance_doubt": 0.0},
    "holding back at a like site": {"alike": 1e-6},
}
WHEN_ADAPTING = {
    "holding back with few images": {"shift_images": 1e-3},
    "effect_images": {"effect_images": 1.0},
    "source_trust": {"source_trust": 1.0},
    "site_trust": {"site_trust": 1.0},
    "inferred_labels": {"inferred_labels": 0.0},
    "firmness": {"firmness": 1.0},
    "site_ridge": {"site_ridge": 1.0},
    "smoothing": {"smoothing": 1e-3},
    "leftover_doubt": {"leftover_doubt": 0.0},
}


def cases(y):
    """The name of each, its rows, and those whose labels are given. The rest of them are scored."""
    rng, everything = np.random.default_rng(0), np.arange(len(y))
    yield "adapted", everything, []
    yield "with labels", everything, rng.permutation(len(y))[:LABELS]
    yield "few images", rng.permutation(len(y))[:SAMPLED], []
    for label in y.unique():
        major, minor = (rng.permutation(np.flatnonzero(r)) for r in (y == label, y != label))
        if len(major := major[:180]) >= 27:
            yield "one class", np.r_[major, minor[: round(len(major) / 9)]], []


def scores(logits, y):
    nll = torch.nn.functional.cross_entropy(logits, y).item()
    return {"accuracy": 100 * (logits.argmax(1) == y).float().mean().item(), "nll": nll}


@torch.no_grad()
def measure(data, site, **options):
    with torch.enable_grad():
        run = pyvil.train(data, holdout=site, backbone="facebook/dinov2-small", **options)
    bare, model = run.predictor.learner.at_site(None), run.predictor.sources.model
    validation = data.select(run.record.ledger.uses(data) == "validation")
    (seen, labels), (x, y) = (
        (run.infer(part).embedding, torch.from_numpy(part.codes("label", run.classes)))
        for part in (validation, data[site].select(data[site].table["label"].isin(run.classes)))
    )
    for name, values in (AT_UNSEEN_SITE | WHEN_ADAPTING).items():
        own = replace(model, priors=replace(model.priors, **values))
        sources = Sources.fit(own, bare, seen, labels, torch.ones(len(run.classes)))
        unseen = replace(run.predictor, learner=sources.at_unseen_site(bare, True)).read_out(x)
        yield {"without": name, "case": "unseen"} | scores(unseen.log_probs, y)
        classify = sources.classifier(bare)
        for case, rows, given in cases(y):
            is_given = torch.from_numpy(np.isin(rows, given))
            votes, known = unseen.log_probs[rows].exp(), y[rows].where(is_given, -1)
            found = infer_site(own, classify, x[rows], votes, known)
            logits = found.effect(classify(x[rows] - found.effect.shift), x[rows]) / found.doubt
            yield {"without": name, "case": case} | scores(logits[~is_given], y[rows][~is_given])
        found = infer_site(own, classify, x[::2], unseen.log_probs[::2].exp())
        logits = found.effect(classify(x[1::2] - found.effect.shift), x[1::2]) / found.doubt
        yield {"without": name, "case": "later images"} | scores(logits, y[1::2])


def jobs(suite):
    for name in SETS:
        data = pyvil.load_data(suite / name)
        yield from ((name, data, site, {}) for site in data.domains)
    data, options = rare_class(pyvil.load_data(suite / "cells"), 0.05, 0)
    yield "rare monocytes", data, "test", options


if __name__ == "__main__":
    suite, results = map(Path, sys.argv[1:3])
    results.mkdir(exist_ok=True)
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    for name, data, site, options in jobs(suite):
        if not (file := results / f"{name}_{site}.csv").exists():
            with pyvil.quiet():
                pd.DataFrame(measure(data, site, **options)).assign(set=name, site=site).to_csv(
                    file
                )
    rows = pd.concat(map(pd.read_csv, results.glob("*.csv")))
    by_site = rows.groupby(["without", "set", "case", "site"])[["accuracy", "nll"]].mean()
    means = by_site.groupby(["without", "set", "case"]).mean()
    change = (means - means.loc["nothing"]).groupby("without")
    table = {
        "most accuracy lost": -change["accuracy"].min(),
        "most NLL added": change["nll"].max(),
        "mean accuracy lost": -change["accuracy"].mean(),
        "mean NLL added": change["nll"].mean(),
    }
    print(pd.DataFrame(table).drop("nothing").round(3).to_csv(), end="")
