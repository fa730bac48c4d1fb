"""Writes the runs and summaries of tests/stored/v3. It ran once, in a checkout of 1293308.

cd tests/stored/v3 && PYTHONPATH=../.. python ../../release/store_v3.py
"""

import json
from pathlib import Path

import numpy as np
import pyro.distributions as dist
from release.store_v2 import SMALL, VIEWED, data, images, interrupted

import pyvil

SWEEP = SMALL | {"methods": "vil", "seeds": 1, "holdouts": ["d"], "workers": 1}


def commands(folder):
    """Each run's name, and the call that makes it in that folder."""
    at, site = Path(folder).joinpath, {"domain": "d", "data": data()}
    summaries = [at(f"{name}.safetensors") for name in "abc"]
    return {
        "default": lambda out: pyvil.train(data(), holdout="d", out=out, **SMALL),
        "adapted": lambda out: pyvil.adapt(at("default"), labels=12, out=out, **site),
        "calibrated": lambda out: pyvil.calibrate(at("default"), images=12, out=out, **site),
        "shipped": lambda out: pyvil.calibrate(at("adapted"), images=20, out=out, **site),
        "readapted": lambda out: pyvil.adapt(at("calibrated"), out=out, **site),
        "refined": lambda out: pyvil.refine(at("default"), data(), steps=3, out=out),
        "combined": lambda out: pyvil.combine(*summaries, out=out),
        "prior": lambda out: pyvil.train(
            data(), holdout="d", out=out, prior=dist.Laplace(0.0, 0.05), **SMALL
        ),
        "viewed": lambda out: pyvil.train(images(), "erm", "d", out=out, **VIEWED),
    }


if __name__ == "__main__":
    import shutil

    for name in "abc":
        pyvil.summarize(data()[name], f"{name}.safetensors")
    runs = {name: make(name) for name, make in commands(".").items()}
    pair = pyvil.ensemble([runs["default"], runs["refined"]])
    runs["ensemble"] = pyvil.calibrate(pair, data(), domain="d", images=20, out="ensemble")
    predicted = {n: run.predict(images() if n == "viewed" else data()) for n, run in runs.items()}
    np.savez("probabilities.npz", **{n: each.probs for n, each in predicted.items()})
    np.savez("information.npz", **{n: each.mutual_information for n, each in predicted.items()})
    scores = {n: run.evaluate(data(), "d") for n, run in runs.items() if n == "combined"}
    scores |= {n: run.evaluate() for n, run in runs.items() if n != "combined"}
    Path("metrics.json").write_text(json.dumps(scores))
    interrupted("unfinished", **SMALL)
    Path("sweep.md").write_text(pyvil.sweep(data(), "sweep", **SWEEP).table())
    for scratch in ("logs", ".backbones"):
        shutil.rmtree(Path("sweep", scratch))
