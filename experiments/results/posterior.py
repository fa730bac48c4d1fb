"""Is the posterior learned? Scales from two starting values, and each guide beside NUTS.

python experiments/results/posterior.py PACS > posterior.csv

The model is a plain Bayesian linear head, without invariance terms or the model of sites, on the
default backbone's features. Three domains give 60 or 2,400 training images, and the fourth is
predicted.
"""

import argparse
import sys
import warnings

import numpy as np
import pandas as pd
import pyro
import torch
from pyro.infer import MCMC, NUTS

import pyvil
from pyvil.analysis import Prediction

GUIDES = {
    "mean-field, from 0.002": {"init_scale": 0.002},
    "mean-field, from 0.2": {"init_scale": 0.2},
    "low-rank": {"guide": "low-rank"},
}
# Without these, the target of the guide is the posterior that NUTS samples.
PLAIN = {"psi_share": 0, "phi_share": 0, "balance_classes": False, "temperature": "none"}
PLAIN |= {"site_model": False, "kl_features": 1, "prior_sigma1": 0.05, "lr": 2e-3, "steps": 300}


def features_of(source):
    data = pyvil.load_data(source)
    untrained = {"feature_dim": 0, "standardize": False, "steps": 1, "temperature": "none"}
    return pyvil.train(data.sample(100), "erm", **untrained).embed(data).numpy(), data.table


def subset(features, table, holdout, size, seed):
    """``size`` training images and 90 to validate, equally from each source; 500 held out."""
    rank = table.sample(frac=1, random_state=seed).groupby("domain").cumcount().sort_index()
    is_held_out = table["domain"] == holdout
    rows = (rank < np.where(is_held_out, 500, size // 3 + 30)).to_numpy()
    data = pyvil.load_data(
        features[rows], labels=table["label"][rows], domains=table["domain"][rows]
    )
    data.table["split"] = np.where(rank[rows] < size // 3, "train", "val")
    return data


def tensors(data, classes):
    inputs = np.stack([example.content() for example in data.examples])
    return torch.from_numpy(inputs), torch.from_numpy(data.codes("label", classes))


def nuts(run, data, samples):
    """Draws of φ's weights, and the held-out prediction, from the run's own Pyro model."""
    train = data.select(run.record.ledger.uses(data) == "training")
    inputs, labels = tensors(data[run.holdout], run.classes)
    start = pyro.infer.autoguide.init_to_value(values=run.guide.median())
    kernel = NUTS(run.model, init_strategy=start, max_tree_depth=6, target_accept_prob=0.7)
    chain = MCMC(kernel, samples, samples, disable_progbar=True)
    chain.run(*tensors(train, run.classes))
    draws = chain.get_samples()
    each = [run.model.at({n: w[i] for n, w in draws.items()})(inputs) for i in range(samples)]
    return draws["features.weight"], Prediction.from_probabilities(
        torch.stack(each).softmax(-1), labels
    )


def row(scale, prediction):
    metrics = prediction.metrics()
    figures = {name: metrics[name] for name in ("accuracy", "nll")}
    return {"scale": float(scale), "mutual_information": metrics["epistemic"]} | figures


def compare(data, holdout, seed, samples):
    for name, settings in GUIDES.items():
        run = pyvil.train(data, "vil", holdout, seed=seed, **PLAIN | settings)
        scale = run.posterior().summary().loc["features.weight", "scale"]
        yield name, row(scale, run.predict(data[holdout], draws=2 * samples))
    pyro.set_rng_seed(seed)
    weights, prediction = nuts(run, data, samples)
    yield "NUTS", row(weights.std(0).mean(), prediction)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--holdout", default="cartoon")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--samples", type=int, default=100, help="of NUTS, after as many to warm up"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    with pyvil.quiet():
        features, table = features_of(arguments.data)
        rows = [
            {"variant": f"{size}: {name}", "seed": seed} | figures
            for seed in range(arguments.seeds)
            for size in (60, 2400)
            for name, figures in compare(
                subset(features, table, arguments.holdout, size, seed),
                arguments.holdout,
                seed,
                arguments.samples,
            )
        ]
    pd.DataFrame(rows).to_csv(sys.stdout, index=False, float_format="%.5g")
