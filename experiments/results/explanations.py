"""Whether the heat maps show what the default run looks at.

python experiments/results/explanations.py SUITE [--images N]

Removal: the last site of each set is held out. In some of its images, the hottest fifth of the
places, or as many at random, are painted in the image's mean colour.
Stamp: half of the cells get a mark at a random place, and having it is the class.
Random weights: the maps of the cells are made again with the head's weights, and then the
backbone's too, drawn at random.
"""

import argparse
import copy
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw

import pyvil

SETS = ["cells", "glaucoma", "land_use", "waste", "cracks"]
SIZE, STAMP, REMOVED = 224, 28, 0.2


def resized(data):
    return [e.content().resize((SIZE, SIZE), Image.Resampling.BICUBIC) for e in data.examples]


def painted_over(picture, scores):
    pixels, side = np.array(picture), SIZE // len(scores)
    is_hot = scores >= np.quantile(scores, 1 - REMOVED)
    pixels[is_hot.repeat(side, 0).repeat(side, 1)] = pixels.mean((0, 1))
    return Image.fromarray(pixels)


def removal(run, pictures, explanation, rng):
    targets = explanation.prediction.probs.argmax(1, keepdim=True)
    maps = explanation.maps.numpy()
    yield "probability", explanation.prediction.confidence.mean().item()
    for name, scores in {"hottest": maps, "random": rng.random(maps.shape)}.items():
        probs = run.predict(list(map(painted_over, pictures, scores))).probs
        yield f"probability without the {name} places", probs.gather(1, targets).mean().item()


def random_weights(run, pictures, explanation):
    torch.manual_seed(0)
    run = copy.deepcopy(run)
    backbone = [weight for weight in run.model.backbone.parameters() if weight.dim() > 1]
    for name, weights in [("head", run.guide.gaussian().loc.values()), ("network", backbone)]:
        for weight in weights:
            weight.detach().normal_(0, weight.std().item())
        other = pyvil.explain(run, pictures, similar=0)
        pairs = zip(explanation.maps.flatten(1), other.maps.flatten(1))
        yield f"correlation with a random {name}", np.mean([np.corrcoef(*p)[0, 1] for p in pairs])


def stamp(cells, images, rng):
    cells = cells.sample(images)
    pictures, labels = resized(cells), rng.integers(2, size=len(cells))
    corners = rng.integers(0, SIZE - STAMP, (len(cells), 2))
    for index in np.flatnonzero(labels):
        draw, corner = ImageDraw.Draw(pictures[index]), corners[index]
        draw.rectangle([*corner, *corner + STAMP], "white", "black", 2)
        draw.text(corner + STAMP / 2, "R", "black", anchor="mm", font_size=STAMP - 4)
    data = pyvil.load_data(pictures, labels=labels, domains=cells.table["domain"])
    run = pyvil.train(data, holdout=(site := data.domains[-1]), backbone="facebook/dinov2-small")
    is_shown = (data.table["domain"] == site).to_numpy() & (labels == 1)
    maps = pyvil.explain(run, data.select(is_shown), target="1", similar=0).maps.numpy()
    step = SIZE // maps.shape[1]
    hottest = step * np.array([np.unravel_index(each.argmax(), each.shape) for each in maps])
    apart = hottest[:, ::-1] - corners[is_shown]
    yield "accuracy", run.predictions[site].metrics()["accuracy"]
    yield "hottest place on the stamp", ((-step < apart) & (apart <= STAMP)).all(1).mean()


def measure(suite, images):
    rng = np.random.default_rng(0)
    for name in SETS:
        data = pyvil.load_data(suite / name)
        run = pyvil.train(
            data, holdout=(site := data.domains[-1]), backbone="facebook/dinov2-small"
        )
        pictures = resized(data[site].sample(images))
        explanation = pyvil.explain(run, pictures, similar=0)
        yield from ((name, *row) for row in removal(run, pictures, explanation, rng))
        if name == "cells":
            yield from ((name, *row) for row in random_weights(run, pictures, explanation))
            yield from (("stamp", *row) for row in stamp(data, 3 * images, rng))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--images", type=int, default=20)
    given = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    table = pd.DataFrame(measure(given.suite, given.images), columns=["set", "measure", "value"])
    print(table.round(3).to_csv(index=False), end="")
