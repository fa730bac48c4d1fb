"""Differential counts of patients who are simulated from a held-out laboratory's cells.

python experiments/results/shares.py CELLS [--patients N] [--splits N]

A run is adapted to the laboratory without labels. Its cells are then split at random: 100, or at
most half, give the labels that show the run's errors, and patients of 100 cells each are drawn from
the rest, with shares around those of a usual count.
"""

import argparse
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

import pyvil

USUAL = {"eosinophil": 0.05, "lymphocyte": 0.3, "monocyte": 0.08, "neutrophil": 0.57}
CELLS, LABELS, CONCENTRATION = 100, 100, 10


def draw_patients(pool, patients, rng):
    """The patients' cells, and each patient's true shares."""
    labels = pool.labels.numpy()
    usual = [USUAL[name] * (index in labels) + 1e-9 for index, name in enumerate(pool.classes)]
    shares = rng.dirichlet(CONCENTRATION * np.array(usual), patients)
    classes = np.concatenate([rng.choice(len(usual), CELLS, p=each) for each in shares])
    cells = pool.select([rng.choice(np.flatnonzero(labels == each)) for each in classes])
    groups = np.arange(patients).repeat(CELLS).astype(str)
    return replace(cells, images=cells.images.assign(group=groups, label="")), shares


def measure(prediction, patients, rng):
    order, labels = rng.permutation(len(prediction)), min(LABELS, len(prediction) // 2)
    cells, truth = draw_patients(prediction.select(order[labels:]), patients, rng)
    errors = {"no labels": None, "labels": prediction.select(order[:labels]).error_counts()}
    for given, counts in errors.items():
        table = cells.to_group_frame(counts)
        counted, share, low, high = (
            table[[form.format(name) for name in cells.classes]].to_numpy()
            for form in ("count_{}", "share_{}", "share_{}_low", "share_{}_high")
        )
        yield {
            "given": given,
            "error counted": np.abs(counted / CELLS - truth).mean(),
            "error corrected": np.abs(share - truth).mean(),
            "held": ((low <= truth) & (truth <= high)).mean(),
            "width": (high - low).mean(),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells")
    parser.add_argument("--patients", type=int, default=20)
    parser.add_argument("--splits", type=int, default=20)
    given = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    data, rng, rows = pyvil.load_data(given.cells), np.random.default_rng(0), []
    for lab in data.domains:
        run = pyvil.train(data, holdout=lab, backbone="facebook/dinov2-small")
        prediction = pyvil.adapt(run, data[lab].with_labels("")).predictions
        for _ in range(given.splits):
            rows += [{"lab": lab} | row for row in measure(prediction, given.patients, rng)]
    print((100 * pd.DataFrame(rows).groupby(["given", "lab"]).mean()).round(1).to_csv(), end="")
