"""Logistic regression and last-layer Laplace, on the splits and features of a sweep's ERM runs.

python experiments/results/baselines.py SWEEP > baselines.csv      (pip install laplace-torch)
"""

import sys
import warnings

import numpy as np
import pandas as pd
import torch
from laplace import Laplace
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch.utils.data import DataLoader, TensorDataset

import pyvil
from pyvil.analysis import classification_metrics, fit_temperature
from pyvil.runs.partition import Partition
from pyvil.training.feed import Feed

STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


def logistic(x, y, domains, strength):
    """Classes and domains weigh alike, as they do in pyvil's batches."""
    weights = balance(domains * (y.max() + 1) + y)
    return LogisticRegression(C=strength, max_iter=200).fit(x, y, weights / weights.mean())


def balance(groups):
    return 1 / np.bincount(groups)[groups]


def scored(logits, labels, temperature=1.0):
    metrics = classification_metrics(
        (torch.as_tensor(logits).double() / temperature).softmax(-1), labels
    )
    return {name: metrics[name] for name in ("accuracy", "nll", "ece")}


@torch.no_grad()
def tensors(run, part):
    features = Feed(run.predictor.learner, part, run.predictor.settings, "features")[
        np.arange(len(part))
    ]
    return (
        run.model.standardize(features).cpu().numpy(),
        part.codes("label", run.classes),
        part.codes("domain", part.domains),
    )


def baselines(run, data):
    parts = Partition.of(data, run.holdout, run.record.request.config)
    train, validation, (x_test, y_test, _) = (
        tensors(run, p) for p in (parts.train, parts.validation, parts.held_out)
    )
    x_val, y_val, val_domains = validation

    def validation_nll(model):
        return log_loss(y_val, model.predict_proba(x_val), sample_weight=balance(val_domains))

    model = min((logistic(*train, strength) for strength in STRENGTHS), key=validation_nll)
    logits = model.decision_function(x_test)
    temperature = fit_temperature(model.decision_function(x_val), y_val, balance(val_domains))
    yield "logistic, validation temperature", scored(logits, y_test, temperature)

    x, y, domains = (np.concatenate(pair) for pair in zip(train, validation))
    left_out = np.zeros((len(y), len(run.classes)))
    for domain in np.unique(domains):
        others = logistic(*(values[train[2] != domain] for values in train), model.C)
        left_out[domains == domain] = others.decision_function(x[domains == domain])
    yield (
        "logistic, held-out-source temperature",
        scored(logits, y_test, fit_temperature(left_out, y, balance(domains))),
    )

    # The posterior is over ERM's classifier, so the layers before it need only run once.
    z_train, z_val, z_test = (run.embed(p) for p in (parts.train, parts.validation, parts.held_out))
    last_layer = torch.nn.Linear(z_train.shape[1], len(run.classes))
    last_layer.load_state_dict(run.model.classifier.state_dict())
    laplace = Laplace(
        torch.nn.Sequential(torch.nn.Identity(), last_layer), "classification", "last_layer", "kron"
    )
    laplace.fit(DataLoader(TensorDataset(z_train, torch.tensor(train[1])), 512))
    laplace.optimize_prior_precision(pred_type="glm", method="marglik")
    on_val, on_test = (
        torch.cat([laplace(chunk) for chunk in z.split(256)]).log() for z in (z_val, z_test)
    )
    yield "laplace", scored(on_test, y_test)
    yield (
        "laplace, validation temperature",
        scored(on_test, y_test, fit_temperature(on_val, y_val, balance(val_domains))),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    sweep, rows, data = pyvil.load_sweep(sys.argv[1]), [], None
    for job in [job for job in sweep.jobs if job.variant == "erm"]:
        run = pyvil.load(sweep.runs[job.run])
        data = data or run.provenance.reload()
        cell = {"seed": job.seed, "domain": job.holdout[0]}
        rows += [{"variant": name} | cell | scores for name, scores in baselines(run, data)]
    pd.DataFrame(rows).to_csv(sys.stdout, index=False, float_format="%.5g")
