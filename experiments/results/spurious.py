"""Features, and a tint, that track the class in the sources and flip in the held-out domain.

python experiments/results/spurious.py features SCRATCH > spurious-features.csv
python experiments/results/spurious.py tint SCRATCH > spurious-tint.csv

VIL's weight is chosen by the worst source when each is left out in turn. The rest are defaults.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

import pyvil
from pyvil.data.spurious import spurious_features, tinted

SHARES = [0.3, 3.0]


def held_out(data, method, seed, **settings):
    run = pyvil.train(data, method, "test", seed=seed, temperature="none", **settings)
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


def tint(scratch, seed):
    """scikit-learn's digits, under 5 or not, through a frozen ResNet-18 at 32 px."""
    digits = load_digits()
    images = [Image.fromarray(np.uint8(d * 255 / 16)).resize((32, 32)) for d in digits.images]
    clean = pyvil.load_data(images, labels=digits.target // 5, domains=["all"] * len(images))
    frozen = {"backbone": "resnet18.a1_in1k", "image_size": 32}
    yield "erm, tint at random", held_out(tinted(clean, seed, False), "erm", seed, **frozen)
    for method in ("erm", "vil", "ptg-shrink"):
        yield method, held_out(tinted(clean, seed), method, seed, **frozen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["features", "tint"])
    parser.add_argument("scratch", type=Path, help="a folder for the sweeps")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    task = {"features": features, "tint": tint}[arguments.task]
    with pyvil.quiet():
        rows = [
            {"variant": name, "seed": seed, "accuracy": accuracy}
            for seed in range(arguments.seeds)
            for name, accuracy in task(arguments.scratch, seed)
        ]
    pd.DataFrame(rows).to_csv(sys.stdout, index=False, float_format="%.5g")
