"""How often following the advice of `check`, round after round, ends in a false `ready`.

python experiments/results/more_labels.py [--trials N]

The run is exactly as accurate as is asked for, which is the worst case, or 5 points better. Labels
come one to a patient, or four to a patient whose images tend to be right or wrong together.
"""

import argparse

import numpy as np
import pandas as pd

from pyvil.analysis.guarantees import share_interval
from pyvil.analysis.verdict import FIRST_LABELS, Reason, more_labels


def follow(rng, accuracy, least, per_patient, first=FIRST_LABELS):
    """The last verdict on the accuracy, and how many labels it took."""
    right, more = np.zeros((0, per_patient)), first
    while more:
        skill = rng.beta(2 * accuracy, 2 * (1 - accuracy), (-(-more // per_patient), 1))
        right = np.r_[right, rng.random((len(skill), per_patient)) < skill]
        ends = share_interval(right.ravel(), np.arange(len(right)).repeat(per_patient))
        if not ends[0] < least <= ends[1]:
            return "ready" if ends[0] >= least else "not-ready", right.size
        more = more_labels([Reason.doubt("", right.mean(), ends, least)], right.size)
    return "unproven", right.size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials, rng, rows = parser.parse_args().trials, np.random.default_rng(0), []
    for least, margin, per_patient in pd.MultiIndex.from_product([(0.7, 0.9), (0, 0.05), (1, 4)]):
        verdicts, labels = zip(
            *(follow(rng, least + margin, least, per_patient) for _ in range(trials))
        )
        ready = 100 * verdicts.count("ready") / trials
        rows.append((least, round(least + margin, 2), per_patient, ready, np.median(labels)))
    columns = ["asked", "true", "per patient", "ready %", "median labels"]
    print(pd.DataFrame(rows, columns=columns).to_csv(index=False), end="")
