"""The time and memory of training from cached features, up to the size of Camelyon17.

OMP_NUM_THREADS=1 python experiments/benchmarks/cached_training.py SCRATCH [--counts 45000 450000]

Five sites of tiny images go through a backbone that gives 768 features. One process fills the
cache, and a fresh one then times the default run, from loading the data to saving the result.
"""

import argparse
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

import pyvil
from pyvil.training.config import Config
from pyvil.training.feed import Feed
from pyvil.training.networks import new_learner


def backbone():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 768), nn.Tanh())


def images(count):
    rng, labels, sites = np.random.default_rng(0), np.arange(count) % 2, np.arange(count) % 5
    pixels = rng.integers(200, size=(count, 8, 8, 3), dtype=np.uint8)
    pixels[:, :2, :, 0] += (50 * labels[:, None, None]).astype(np.uint8)
    pixels[..., 2] += (10 * sites[:, None, None]).astype(np.uint8)
    return pyvil.load_data(pixels, labels=labels, domains=sites)


def fill(count):
    data, config = images(count), Config.resolve({"image_size": 8, "backbone": "Sequential"})
    Feed(new_learner(config, backbone(), data), data, config.settings, "features")


def measure(count, out):
    started = time.process_time()
    options = {"backbone": backbone(), "image_size": 8, "out": out, "overwrite": True}
    run = pyvil.train(images(count), holdout="4", **options)
    seconds, peak = (
        time.process_time() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    return f"{count},{seconds:.0f},{peak / 2**20:.1f},{run.predictions.metrics()['accuracy']:.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[45_000, 450_000])
    given = parser.parse_args()
    os.environ["PYVIL_CACHE"] = str(given.scratch / "cache")
    print("images,CPU time (s),peak memory (GB),accuracy")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for count in given.counts:
            pool.submit(fill, count).result()
            print(pool.submit(measure, count, given.scratch / "run").result(), flush=True)
