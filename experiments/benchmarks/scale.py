"""How indexing time and memory grow with the number of images.

python experiments/benchmarks/scale.py [--counts 10000 100000]

Each count gets a fresh process, a cold cache and its own tree of small, distinct PNG files.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import pyvil
from pyvil.fitting.partition import Partition
from pyvil.training.config import Config
from pyvil.training.feed import Feed
from pyvil.training.networks import new_learner

SIZE = 96


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KB.


def measure(count):
    with tempfile.TemporaryDirectory() as scratch, pyvil.quiet():
        os.environ["PYVIL_CACHE"], root = f"{scratch}/cache", Path(scratch, "data")
        rng = np.random.default_rng(0)
        for index in range(count):
            folder = root / f"site{index % 4}" / f"class{index // 4 % 10}"
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
                folder / f"{index}.png"
            )
        config = Config.resolve({"backbone": "small-cnn", "image_size": SIZE})
        learner = new_learner(config, None, pyvil.load_data(root / "site0").sample(100))

        at_start, started = peak_megabytes(), time.perf_counter()
        data = pyvil.load_data(root)
        listed = time.perf_counter()
        Partition.of(data, [], config)
        checked, indexed = time.perf_counter(), peak_megabytes()
        pixels = sum(
            batch.numel() for batch in Feed(learner, data, config.settings, "pixels").batches()
        )
        times = f"{listed - started:.1f} | {checked - listed:.1f}"
        megabytes = [indexed - at_start, pixels / 1e6, peak_megabytes() - indexed]
        return f"| {count:,} | {times} | {' | '.join(f'{size:,.0f}' for size in megabytes)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    print(
        "| Images | Listing (s) | Hashing, checking, splitting (s) | "
        "Index (MB) | Pixels read (MB) | Added by reading them (MB) |"
    )
    print("|--:" * 6 + "|")
    for count in parser.parse_args().counts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, count).result(), flush=True)
