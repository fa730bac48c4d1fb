"""Writes the runs and the sweep of tests/stored/v2. It ran once, in a checkout of 757ba93.

cd tests/stored/v2 && python ../../release/store_v2.py
"""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image

import pyvil
from pyvil.training.checkpoints import Checkpoint

SMALL = {"steps": 12, "validations": 2}
VIEWED = SMALL | {"backbone": "small-cnn", "finetune": "none", "image_size": 16}
VIEWED |= {"head": "linear", "views": 1, "standardize": True, "batch_size": 18}
SWEEP = SMALL | {"methods": "erm,vil", "seeds": 1, "holdouts": ["d"], "workers": 1}
SWEEP |= {"feature_dim": 4}


def data():
    """Wide enough for the default head, with patients, one wrong label and a spurious feature."""
    rng, labels, tables = np.random.default_rng(0), np.arange(60) % 3, []
    centres = rng.normal(0, 0.6, (3, 64))
    for strength, domain in zip([3, 0, -3, 0], "abcd"):
        x = centres[labels] + rng.normal(0, 0.3, 64) + rng.normal(0, 1, (60, 64))
        x[:, 0] += strength * (labels - 1)
        groups = [f"patient {domain}{index // 2}" for index in range(60)]
        tables.append(pd.DataFrame(x.round(3)).assign(label=labels, domain=domain, group=groups))
    table = pd.concat(tables, ignore_index=True)
    table.loc[0, "label"] = 1
    return pyvil.load_data(table)


def images():
    rng, labels = np.random.default_rng(0), np.arange(18) % 2
    stripes = np.indices((16, 16))[..., None] // 2 % 2

    def picture(label, tint):
        pixels = 40 + 120 * stripes[label] + np.roll([50, 20, 0], tint)
        return Image.fromarray(np.uint8(pixels + rng.integers(40, size=(16, 16, 3))))

    pictures = {d: [picture(label, tint) for label in labels] for tint, d in enumerate("abcd")}
    return pyvil.load_data({domain: (each, labels) for domain, each in pictures.items()})


def interrupted(out, **settings):
    save = Checkpoint.save

    def save_then_stop(checkpoint, state):
        save(checkpoint, state)
        if len(state.history) == 7:
            raise KeyboardInterrupt

    with (
        mock.patch.multiple(Checkpoint, save=save_then_stop, is_due=True),
        contextlib.suppress(KeyboardInterrupt),
    ):
        pyvil.train(data(), "vil", "d", out=out, **settings)


def commands(folder):
    """Each run's name, and the call that makes it in that folder."""
    at, site = Path(folder).joinpath, {"domain": "d", "data": data()}
    return {
        "default": lambda out: pyvil.train(data(), holdout="d", out=out, **SMALL),
        "adapted": lambda out: pyvil.adapt(at("default"), labels=12, out=out, **site),
        "unlabelled": lambda out: pyvil.adapt(at("default"), out=out, **site),
        "calibrated": lambda out: pyvil.calibrate(at("default"), images=12, out=out, **site),
        "shrunk": lambda out: pyvil.train(
            data(), "ptg-shrink", "d", out=out, feature_dim=4, refine_steps=3, **SMALL
        ),
        "low-rank": lambda out: pyvil.train(
            data(), "vil", "d", out=out, guide="low-rank", guide_rank=2, **SMALL
        ),
        "viewed": lambda out: pyvil.train(images(), "vil", "d", out=out, **VIEWED),
    }


if __name__ == "__main__":
    runs = {name: make(name) for name, make in commands(".").items()}
    pair = pyvil.ensemble([runs["default"], runs["low-rank"]])
    runs["ensemble"] = pyvil.ensemble(pair.save("ensemble"))
    predicted = {n: run.predict(images() if n == "viewed" else data()) for n, run in runs.items()}
    np.savez("probabilities.npz", **{n: each.probs for n, each in predicted.items()})
    np.savez("information.npz", **{n: each.mutual_information for n, each in predicted.items()})
    Path("metrics.json").write_text(json.dumps({n: run.evaluate() for n, run in runs.items()}))
    interrupted("unfinished", **SMALL)
    Path("sweep.md").write_text(pyvil.sweep(data(), "sweep", **SWEEP).table())
    for scratch in ("logs", ".backbones"):
        shutil.rmtree(Path("sweep", scratch))
