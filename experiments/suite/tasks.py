"""Data made from real images, in which one thing is known to be hard."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import pyvil
from pyvil.data.spurious import tinted

SMALL = {"backbone": "resnet18.a1_in1k", "image_size": 32}


def digits():
    """scikit-learn's, as one domain."""
    found = load_digits()
    images = [Image.fromarray(np.uint8(d * 255 / 16)).resize((32, 32)) for d in found.images]
    return pyvil.load_data(images, labels=found.target, domains=["all"] * len(images))


def tinted_digits(seed, follows_class=True):
    """Under 5 or not, with a tint that gives that away in the sources alone."""
    data = digits()
    halves = data.with_labels((data.codes("label", data.classes) // 5).astype(str))
    return tinted(halves, seed, follows_class), SMALL


def rare_class(cells, rate, seed):
    """Eights among digits, or monocytes among ``cells``, dealt at random to four like sites."""
    data, positive = (digits(), "8") if cells is None else (cells, "monocyte")
    rng, is_positive = np.random.default_rng(seed), (data.table["label"] == positive).to_numpy()
    others = rng.permutation(np.flatnonzero(~is_positive))
    some = rng.permutation(np.flatnonzero(is_positive))[: round(len(others) * rate / (1 - rate))]
    rows = np.r_[some, others]
    table = data.table.iloc[rows].assign(
        label=np.where(is_positive[rows], "1", "0"),
        domain=np.resize(["test", "a", "b", "c"], len(rows)),
    )
    return pyvil.Data(table.astype(object)), SMALL if cells is None else {}
