"""SigLIP on very few labels: with class names, with meaningless names, and with no prior.

python experiments/backbones/few_labels.py DATA --out FILE.csv [--seeds N] [--images N]
"""

import argparse
import itertools
import warnings

import pandas as pd

import pyvil
from pyvil.training.class_names import TRUST, class_texts

SIGLIP = {"backbone": "google/siglip-base-patch16-224", "temperature": "none"}


def priors(classes):
    numbers = class_texts([str(index) for index in range(len(classes))])
    return {
        "none": {"class_prior": "none"},
        "class names": {},
        "0, 1, 2, ...": {"descriptions": dict(zip(classes, numbers))},
    }


def scores(run):
    metrics = run.predictions[run.holdout[0]].metrics()
    trust = float(run.predictor.learner.helpers.get(TRUST, "nan"))
    return {name: metrics[name] for name in ("accuracy", "nll", "ece")} | {"trust": trust}


def summary(table):
    """The mean over held-out domains, then the mean and deviation of that over seeds."""
    seeds = table.drop(columns="domain").groupby(["prior", "seed"], sort=False).mean()
    return seeds.groupby("prior", sort=False).agg(["mean", "std"]).round(4).to_string()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", required=True, help="a CSV with a row per run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--images", type=int, default=2, help="per class, over all the sources")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    data, rows = pyvil.load_data(arguments.data), []
    for seed, domain in itertools.product(range(arguments.seeds), data.domains):
        is_held_out = data.table["domain"] == domain
        labelled = (
            data.table[~is_held_out].groupby("label").sample(arguments.images, random_state=seed)
        )
        few = data.select(is_held_out | data.table.index.isin(labelled.index))
        for name, options in priors(data.classes).items():
            run = pyvil.train(few, holdout=domain, seed=seed, **SIGLIP, **options)
            rows.append({"prior": name, "seed": seed, "domain": domain} | scores(run))
        pd.DataFrame(rows).to_csv(arguments.out, index=False, float_format="%.5g")
    print(summary(pd.DataFrame(rows)))
