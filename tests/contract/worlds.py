"""Every kind of run, each with made-up sites that it can be taken to."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from helpers import ROOT, TINY, picture
from release import store_v1, store_v2

import pyvil

STORED = ROOT / "tests" / "stored"
QUICK = {"steps": 12, "validations": 1}
ADAPTERS = {"backbone": "small-cnn", "image_size": 16, "finetune": "adapters", "steps": 4}


@dataclass
class World:
    run: object
    #: What it was trained on.
    data: pyvil.Data
    is_images: bool = False
    #: How many rows a bag has, if an example is one.
    size: int = 1

    def site(self, rng, patients):
        """Two new examples of each of these patients, as a table."""
        labels = np.arange(len(patients)).repeat(2 * self.size) % len(self.data.classes)
        names = np.array(self.data.classes)[labels]
        if self.is_images:
            inputs = [np.asarray(picture(label, 3, rng)) for label in labels]
        else:
            known = np.stack([example.content() for example in self.data.examples])
            means = pd.DataFrame(known).groupby(self.data.table["label"]).mean()
            inputs = (
                means.loc[names].to_numpy() + 0.4 + rng.normal(size=(len(labels), len(known[0])))
            )
        table = pd.DataFrame({"x": list(inputs), "label": names})
        table["group"] = np.repeat(patients, 2 * self.size)
        scans = rng.integers(10**9, size=2 * len(patients)).repeat(self.size).astype(str)
        return table.assign(scan=scans) if self.size > 1 else table


def _in_bags(data):
    """Each example is now a bag of two, with a noisy copy of itself."""
    x = np.stack([example.content() for example in data.examples])
    cells = data.table[["label", "domain", "group"]].assign(scan=[f"s{n}" for n in range(len(x))])
    noisy = x + np.random.default_rng(0).normal(size=x.shape)
    return pyvil.load_data(pd.concat([cells.assign(x=list(each)) for each in (x, noisy)]))


def _pictures():
    rng, cells = np.random.default_rng(0), list(np.ndindex(3, 3, 8))
    images = [picture(label, domain, rng) for domain, label, _ in cells]
    domains, labels, _ = zip(*cells)
    return pyvil.load_data(images, labels=[f"c{label}" for label in labels], domains=domains)


def _own_svi(data):
    torch.manual_seed(0)
    model = pyvil.models.Classifier(None, in_features=64, num_classes=3, feature_dim=6)
    guide = pyvil.guides.MeanFieldGuide.from_model(model, torch.zeros(1, 64))
    split = np.where(np.arange(len(data)) // 2 % 5, "train", "val")
    marked = pyvil.Data(data.table.assign(split=split).astype(object))
    return pyvil.from_pyro(model, guide, classes=data.classes, data=marked, holdout="d")


def _train(data, method=None, **settings):
    return pyvil.train(data, method, "d", **QUICK | settings)


KINDS = {
    "default": _train,
    "erm": lambda data: _train(data, "erm", feature_dim=6, temperature="validation"),
    "own prior": lambda data: _train(data, prior=pyvil.models.NormalPrior(torch.tensor(0.05))),
    "refined": lambda data: pyvil.refine(_train(data), data, steps=2),
    "discriminant": lambda data: pyvil.train(data, "discriminant", "d"),
    "combined": lambda data: pyvil.combine(*(pyvil.summarize(data[name]) for name in "abc")),
    "from_pyro": _own_svi,
    "ensemble": lambda data: pyvil.ensemble([_train(data, seed=seed) for seed in range(2)]),
    "format 1": lambda data: pyvil.load(STORED / "v1" / "vil"),
    "format 2": lambda data: pyvil.load(STORED / "v2" / "default"),
    "format 3": lambda data: pyvil.load(STORED / "v3" / "default"),
    "images": lambda data: pyvil.train(data, "vil", **TINY | QUICK),
    "Bayesian backbone": lambda data: pyvil.train(data, "ptg", **TINY | QUICK, refine_steps=1),
    "grades": lambda data: _train(data, grades=data.classes),
    "findings": lambda data: _train(data, findings="road,water"),
    "bags": lambda data: _train(data, bags="scan"),
    "adapters": lambda data: pyvil.train(data, **ADAPTERS),
}


@functools.cache
def world(kind):
    is_images = kind in ("images", "Bayesian backbone", "adapters")
    data = _pictures() if is_images else (store_v1 if kind == "format 1" else store_v2).data()
    if kind == "findings":
        lists = dict(zip(data.classes, ["none", "road", "road|water"]))
        data = data.with_labels(data.table["label"].map(lists).to_numpy())
    data = _in_bags(data) if kind == "bags" else data
    with pyvil.quiet():
        return World(KINDS[kind](data), data, is_images, 2 if kind == "bags" else 1)
