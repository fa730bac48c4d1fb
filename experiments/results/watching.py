"""How often `monitor` and the search for hidden subgroups raise an alarm, rightly and wrongly.

python experiments/results/watching.py SUITE [--trials N]

The largest site of each set is held out. In each trial the run is adapted to a random half of it,
without labels, and batches of 50 are drawn from the other half: 50 unchanged ones, or 10 unchanged
and then 3 that are blurred and tinted, or 10 and then 10 in which one class has 90%.
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter

import pyvil
from pyvil.analysis import Drift, find_weak_spots
from pyvil.analysis.drift import Seen
from pyvil.new_site.monitor import kept_site

SETS = ["cells", "glaucoma", "land_use", "waste", "cracks"]
BATCH, SPOILT = 50, 120


def spoilt(example):
    picture = example.content().resize((224, 224), Image.Resampling.BICUBIC)
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(2))) * [1.1, 1.0, 0.85]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def trial(run, site, plain, blurred, rng):
    order, labels = rng.permutation(len(site)), site.table["label"].to_numpy()
    local = pyvil.adapt(run, site.select(order[: len(site) // 2]).with_labels(""))
    later = order[len(site) // 2 :]

    def batches(count, embeddings, rows, weights=None):
        for _ in range(count):
            drawn = rng.choice(rows, BATCH, p=weights)
            probs = local.predictor.read_out(embeddings[drawn]).log_probs.exp().numpy()
            names = np.array([f"{len(embeddings)} {row}" for row in drawn], dtype=object)
            yield "", Seen(embeddings[drawn].numpy(), probs, names)

    def changes(given):
        return [batch.change for batch in Drift.of(kept_site(local), given, run.classes).batches]

    unchanged = list(batches(50, plain, later))
    is_major = labels[later] == rng.choice(site.classes)
    weights = np.where(is_major, 0.9 / is_major.sum(), 0.1 / (~is_major).sum())
    blur = changes([*unchanged[:10], *batches(3, blurred, later[later < SPOILT])])[10:]
    mix = changes([*unchanged[:10], *batches(10, plain, later, weights)])[10:]

    prediction = run.predict(site)
    guesses = np.array(prediction.answer_names, dtype=object)
    # Each image keeps its label, and is given the luck of another.
    is_right = rng.permutation(guesses == labels)
    called = (prediction.labels.numpy() + ~is_right) % len(run.classes)
    shuffled = pyvil.Prediction.from_probabilities(np.eye(len(run.classes))[called])
    shuffled = replace(shuffled, classes=run.classes, images=prediction.images)
    return {
        "false alarm in 50 batches": set(changes(unchanged)) != {"none"},
        "blur caught in 3": set(blur) != {"none"},
        "blur called images": "images" in blur,
        "mix caught in 10": set(mix) != {"none"},
        "mix called images": "images" in mix,
        "subgroup in shuffled errors": bool(find_weak_spots(shuffled, plain)),
    }


def measure(folder, trials, **settings):
    data, rng = pyvil.load_data(folder), np.random.default_rng(0)
    name = data.table["domain"].mode()[0]
    run, site = pyvil.train(data, holdout=name, **settings), data[name].in_content_order()
    blurred = run.predictor.read(list(map(spoilt, site.examples[:SPOILT])))
    embeddings = run.infer(site).embedding, run.infer(blurred).embedding
    return pd.DataFrame([trial(run, site, *embeddings, rng) for _ in range(trials)]).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--precision", default="auto", help="bf16 adapts and predicts in it too")
    given = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    with pyvil.quiet():
        found = {
            name: measure(given.suite / name, given.trials, precision=given.precision)
            for name in given.sets.split(",")
        }
    print((100 * pd.DataFrame(found)).round(1).to_csv(index_label="per cent of trials"), end="")
