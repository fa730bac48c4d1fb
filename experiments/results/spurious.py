"""Features that track the class in the sources and flip in the held-out domain.

python experiments/results/spurious.py SCRATCH > spurious-features.csv

VIL's weight is chosen by the worst source when each is left out in turn. The rest are defaults.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pyvil
from pyvil.data.spurious import spurious_features

SHARES = [0.3, 3.0]


def held_out(data, method, seed):
    run = pyvil.train(data, method, "test", seed=seed, temperature="none")
    return run.predictions["test"].metrics()["accuracy"]


def chosen_vil(data, folder):
    """Its seed is always 0: the experiment's seed has drawn the data."""
    options = {"selection": "worst-left-out", "grid": {"psi_share": SHARES}, "temperature": "none"}
    sweep = pyvil.sweep(
        data, folder, methods="vil", holdouts=["test"], seeds=1, workers=1, **options
    )
    return sweep.summary(["accuracy"]).statistics["mean"].iloc[0]


def features(scratch, seed):
    test = spurious_features(seed=seed)["test"]
    inputs = np.stack([example.content() for example in test.examples])
    rule = np.mean((inputs[:, :10].sum(1) > 0) == test.codes("label", test.classes))
    for task, options in {
        "plain": {},
        "rotated": {"rotated": True},
        "none": {"spurious": 0},
    }.items():
        data = spurious_features(seed=seed, **options)
        for method in ("erm", "ptg-shrink"):
            yield f"{task}: {method}", held_out(data, method, seed)
        if task != "none":
            yield f"{task}: vil", held_out(data, "vil", seed)
            yield f"{task}: vil, chosen", chosen_vil(data, scratch / f"{task}{seed}")
            yield f"{task}: stable features only", rule


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder for the sweeps")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    with pyvil.quiet():
        rows = [
            {"variant": name, "seed": seed, "accuracy": accuracy}
            for seed in range(arguments.seeds)
            for name, accuracy in features(arguments.scratch, seed)
        ]
    pd.DataFrame(rows).to_csv(sys.stdout, index=False, float_format="%.5g")
