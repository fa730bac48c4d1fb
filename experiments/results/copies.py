"""How many altered copies of the suite's pictures are known, and how many others are merged.

python experiments/results/copies.py SUITE [--sheet merged.png]
"""

import argparse
import io
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import pyvil
from pyvil.data.copies import find_copies, look_of

COPIED = 60


def as_jpeg(image, quality):
    image.save(content := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(content).convert("RGB")


def resized(image, rng):
    """To between half and all of its size, but not below 32 px, and saved as JPEG."""
    factor = max(rng.uniform(0.5, 1), 32 / min(image.size))
    return as_jpeg(image.resize([round(side * factor) for side in image.size]), 85)


def compressed(image, rng):
    return as_jpeg(image, int(rng.integers(60, 91)))


def trimmed(image, rng):
    """By up to 4 px at each edge, or by up to 3% if that is less."""
    left, top, right, bottom = rng.integers(0, 1 + min(4, int(0.03 * min(image.size))), 4)
    return image.crop((left, top, image.width - right, image.height - bottom))


def measure(data, pairs):
    originals, rng = data.originals(), np.random.default_rng(0)
    is_merged = data.pictures[originals] != data.pictures
    pairs += [(data.content(r), data.content(originals[r])) for r in np.flatnonzero(is_merged)]
    row = {"pictures": len(set(data.pictures)), "merged": is_merged.sum()}
    images = [example.content() for example in data.sample(COPIED).examples]
    for alter in (resized, compressed, trimmed):
        copies = [alter(image, rng) for image in images]
        found = find_copies(list(map(look_of, copies)), data.looks, copies.__getitem__)
        row[alter.__name__] = (found >= 0).sum()
    return row | {"copies of each kind": len(images)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--sheet", help="draw each merged picture above its original")
    given, pairs = parser.parse_args(), []
    with pyvil.quiet():
        rows = {f.name: measure(pyvil.load_data(f), pairs) for f in sorted(given.suite.iterdir())}
    table = pd.DataFrame(rows).T.rename_axis("set")
    table.loc["all"] = table.sum()
    print(table.to_csv(), end="")
    if given.sheet and pairs:
        columns = [np.vstack([image.resize((96, 96)) for image in pair]) for pair in pairs]
        Image.fromarray(np.hstack(columns)).save(given.sheet)
