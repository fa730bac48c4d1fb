"""How the time and memory of `pyvil data --sheet` grow with images, classes and domains.

python experiments/benchmarks/auditing.py

Each row gets a fresh process, a cold cache and its own tree of distinct 16-bit PNG files. Times are
CPU seconds and leave out the imports.
"""

import contextlib
import io
import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from pyvil.cli import main

# Domains, classes, and images in each class of each domain.
SHAPES = [(4, 10, 50), (4, 10, 500), (4, 100, 50), (40, 10, 50)]


def write_tree(root, domains, classes, images):
    rng = np.random.default_rng(0)
    for domain, label in itertools.product(range(domains), range(classes)):
        folder = root / f"site{domain}" / f"class{label}"
        folder.mkdir(parents=True)
        for index in range(images):
            frame = rng.integers(7800, 8300, (32, 32), dtype=np.uint16)
            Image.fromarray(frame).save(folder / f"{index}.png", compress_level=0)
    return root


def audit(root):
    """CPU seconds, and the process's peak memory in MB, which Linux counts in KB."""
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert main(["data", str(root), "--sheet", f"{root}.png"]) == 0
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(domains, classes, images):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PYVIL_CACHE"] = f"{scratch}/cache"
        _, at_start = audit(write_tree(Path(scratch, "first"), 1, 1, 1))
        seconds, peak = audit(write_tree(Path(scratch, "data"), domains, classes, images))
    total = domains * classes * images
    return f"| {total:,} | {domains} | {classes} | {seconds:.1f} | {peak - at_start:.0f} |"


if __name__ == "__main__":
    print("| Images | Domains | Classes | CPU time (s) | Memory added (MB) |")
    print("|--:" * 5 + "|")
    for shape in SHAPES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, *shape).result(), flush=True)
