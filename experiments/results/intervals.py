"""How often the screening intervals hold, and how often `compare` errs, in simulation.

python experiments/results/intervals.py [--trials N]

Two equally good models score each image. With groups, a patient has one label, 1 to 9 images, and
half of the noise in common. The truth comes from 300,000 images.
"""

import argparse
import itertools

import numpy as np
import pandas as pd
import scipy

from pyvil.analysis import Comparison, Prediction

FIGURES = ["auroc", "auprc", "sensitivity", "specificity", "ppv", "npv"]


def simulate(rng, units, rate, grouped, gaps=(2.0, 2.0)):
    """A prediction for each of ``gaps``, the distance between the classes in units of noise."""
    sizes = rng.integers(1, 10, units) if grouped else np.ones(units, int)
    groups = np.repeat(np.arange(units), sizes)
    labels = (rng.random(units) < rate).astype(int)[groups]

    def noise():
        return (rng.normal(size=units)[groups] + rng.normal(size=len(groups))) / np.sqrt(2)

    shared, found = noise(), []
    for gap in gaps:
        score = gap * labels + (shared + noise()) / np.sqrt(2)
        p = scipy.special.expit(gap * (score - gap / 2) + scipy.special.logit(max(rate, 0.2)))
        found.append(Prediction.from_probabilities(np.column_stack([1 - p, p]), labels))
        found[-1].images["group"] = groups.astype(str) if grouped else ""
    return found


def measure(units, rate, grouped, trials, population=300_000):
    rng, gaps = np.random.default_rng(0), (2.0, 2.0, 2.5)
    first, _, better = (p.metrics() for p in simulate(rng, population, rate, False, gaps))
    rows = []
    for _ in range(trials):
        one, equal, other = simulate(rng, units, rate, grouped, gaps)
        metrics = one.metrics(intervals=True)
        intervals = metrics["classes"]["1"]["intervals"]
        truths = {name: first["classes"]["1"][name] for name in FIGURES}
        for name in ("accuracy", "nll", "brier"):
            intervals[name], truths[name] = metrics["intervals"][name], first[name]
        found = Comparison.of(one, other).to_dict()
        for name in ("accuracy", "nll", "auroc"):
            ends = found[name]["low"], found[name]["high"]
            intervals[f"Δ {name}"] = None if ends[0] is None else ends
            truths[f"Δ {name}"] = better[name] - first[name]
        held = {n: ends[0] <= truths[n] <= ends[1] for n, ends in intervals.items() if ends}
        false = "cannot tell" not in Comparison.of(one, equal).sentence
        rows.append(held | {"false finding": false, "true finding": found["better"] == "second"})
    return 100 * pd.DataFrame(rows).astype(float).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=600)
    trials = parser.parse_args().trials
    settings = itertools.chain(
        [(units, 0.3, grouped) for units, grouped in [(100, False), (20, True), (100, True)]],
        [(units, 0.02, grouped) for units, grouped in [(500, False), (2000, False), (500, True)]],
    )
    table = pd.DataFrame({each: measure(*each, trials) for each in settings}).T
    print(table.rename_axis(["units", "prevalence", "grouped"]).round(1).to_csv(), end="")
