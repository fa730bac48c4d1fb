"""Backbones and presets, each domain held out in turn, beside zero-shot and logistic regression.

python experiments/backbones/compare.py DATA --out FILE.csv [--seeds N] [--only A,B]
"""

import argparse
import itertools
import time
import warnings

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyvil
from pyvil.analysis import classification_metrics
from pyvil.models.backbones.acceleration import for_inference
from pyvil.models.backbones.zero_shot import zero_shot_weights
from pyvil.training.class_names import TRUST, class_texts, text_tower
from pyvil.training.feed import Feed
from pyvil.training.networks import set_precision

CANDIDATES = {
    "best": {"preset": "best"},
    "dinov2-small": {},
    "fast": {"preset": "fast"},
    "dinov2-small-4-depths": {"depths": 4},
    "resnet18": {"backbone": "resnet18.a1_in1k"},
    "resnet50": {"backbone": "resnet50.a1_in1k"},
    "vit-base": {"backbone": "google/vit-base-patch16-224"},
}
#: One pass over the images and one training per cell, as preset best has anyway.
CHEAP = {"views": 0, "temperature": "validation"}
METRICS = ["accuracy", "nll", "ece"]


@torch.no_grad()
def images_per_second(run):
    """Of one core, without decoding."""
    size = run.config["image_size"]
    pixels = torch.rand(8, 3, size, size)
    backbone = for_inference(run.model.backbone.cpu(), pixels[:1])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    backbone(pixels[:1])
    start = time.process_time()
    backbone(pixels)
    seconds = time.process_time() - start
    torch.set_num_threads(threads)
    return len(pixels) / seconds


def baselines(run, data):
    """Held-out probabilities, from the run's own features and split."""
    learner, settings = run.predictor.learner, run.predictor.settings
    set_precision(learner, settings.precision, "extract")
    x = Feed(learner, data, settings, "features")[np.arange(len(data))].cpu()
    y, train = data.codes("label", run.classes), np.asarray(run.provenance.was_fitted(data))
    test = data.table["domain"].isin(run.holdout).to_numpy()
    validation = ~train & ~test

    def logistic(strength):
        model = LogisticRegression(C=strength, class_weight="balanced", max_iter=200)
        return make_pipeline(StandardScaler(), model).fit(x[train].numpy(), y[train])

    def validation_nll(model):
        probs = model.predict_proba(x[validation].numpy())
        return log_loss(y[validation], probs, labels=model.classes_)

    model = min(map(logistic, (0.01, 0.1, 1.0)), key=validation_nll)
    yield "logistic", classification_metrics(model.predict_proba(x[test].numpy()), y[test])
    if repository := text_tower(learner.backbone, settings, run.classes):
        logits = x[test] @ zero_shot_weights(repository, class_texts(run.classes), x[train]).T
        yield "zero-shot", classification_metrics(logits.softmax(1), y[test])


def scores(run):
    metrics = run.predictions[run.holdout[0]].metrics()
    trust = run.predictor.learner.helpers.get(TRUST, np.nan)
    return {name: metrics[name] for name in METRICS} | {"trust": float(trust)}


def summary(table, by):
    """The mean over held-out domains, then the mean and deviation of that over seeds."""
    seeds = table.drop(columns="domain").groupby([*by, "seed"], sort=False).mean()
    return seeds.groupby(by, sort=False).agg(["mean", "std"]).round(4).to_string()


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data")
    parser.add_argument("--out", required=True, help="a CSV with a row per run")
    parser.add_argument("--seeds", type=int, default=3)
    return parser


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--only", default=",".join(CANDIDATES), help="default: %(default)s")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    data, rows = pyvil.load_data(arguments.data), []
    for name in arguments.only.split(","):
        options = CANDIDATES[name] | ({} if name == "best" else CHEAP)
        for seed, domain in itertools.product(range(arguments.seeds), data.domains):
            run = pyvil.train(data, holdout=domain, seed=seed, **options)
            cell = {"backbone": name, "seed": seed, "domain": domain}
            rows.append(cell | {"head": "pyvil"} | scores(run))
            for head, metrics in baselines(run, data):
                rows.append(cell | {"head": head} | {each: metrics[each] for each in METRICS})
        rows[-1]["images/s"] = images_per_second(run)
        pd.DataFrame(rows).to_csv(arguments.out, index=False, float_format="%.5g")
    print(summary(pd.DataFrame(rows), ["backbone", "head"]))
