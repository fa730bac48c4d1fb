"""The CPU time of a report on many feature vectors: reporting.py [IMAGES] [CLASSES]"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import pyvil


def table(centres: np.ndarray, count: int, domain: str, rng: np.random.Generator) -> pd.DataFrame:
    labels = np.arange(count) % len(centres)
    vectors = centres[labels] + rng.normal(size=(count, centres.shape[1]))
    groups = [f"{domain}-{index // 4}x" for index in range(count)]
    columns = {"label": labels, "domain": domain, "group": groups}
    return pd.DataFrame({"features": list(vectors.astype("f4")), **columns})


if __name__ == "__main__":
    images, classes = [*map(int, sys.argv[1:]), *(100_000, 10)[len(sys.argv) - 1 :]]
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.15, (classes, 384))
    sources = pd.concat([table(centres, 500, name, rng) for name in "abc"])
    run, site = pyvil.train(sources), table(centres, images, "new", rng)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        pyvil.report(run, Path(folder, "report.html"), site=site)
        print(f"{images:,} images of {classes} classes: {time.process_time() - start:.1f} s")
