"""Writes the runs and sweeps of tests/stored/v1. It ran once, in a checkout of d92d086.

cd tests/stored/v1 && python ../../release/store_v1.py
"""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

import pyvil
from pyvil.training.checkpoints import Checkpoint

SMALL = {"steps": 12, "feature_dim": 4, "validations": 2}
SWEEP = SMALL | {"methods": "vil", "seeds": 1, "trials": 2, "holdouts": ["d"], "workers": 1}


def data():
    rng, labels = np.random.default_rng(0), np.arange(30) % 3
    centres = rng.normal(0, 2, (3, 5))
    inputs = {domain: centres[labels] + rng.normal(0, 1, (30, 5)) for domain in "abcd"}
    return pyvil.load_data({domain: (x.round(3), labels) for domain, x in inputs.items()})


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


if __name__ == "__main__":
    runs = {name: pyvil.train(data(), name, "d", out=name, **SMALL) for name in ("erm", "vil")}
    runs["refined"] = pyvil.refine(runs["erm"], data(), "ptg", steps=3, out="refined")
    runs["calibrated"] = pyvil.calibrate(
        runs["vil"], data(), domain="d", images=12, out="calibrated"
    )
    np.savez("probabilities.npz", **{n: run.predict(data()).probs for n, run in runs.items()})
    interrupted("unfinished", **SMALL)
    Path("trials.md").write_text(pyvil.sweep(data(), "trials", **SWEEP).table(by="lr"))
    for scratch in ("logs", ".backbones"):
        shutil.rmtree(Path("trials", scratch))
