"""VIL Table 5: a sweep on a rotated set, scored in and out of distribution.

python experiments/papers/rotated.py rotated-mnist:DIR SWEEP CONFIG [--budget cpu] [--test-images N]

The in-distribution column is the test images at the source angles, which a sweep does not score.
Each run's figures go to SWEEP.csv.
"""

import argparse

import pandas as pd

import pyvil
from pyvil.data.benchmarks.rotated import HELD_OUT_ANGLES, at_source_angles

HELD_OUT = [str(angle) for angle in HELD_OUT_ANGLES]


def with_test_images(data, count):
    """Every source image, and the first ``count`` test images."""
    held_out, group = data.table["domain"].isin(HELD_OUT), data.table["group"]
    return data.select(~held_out | group.isin(group[held_out].unique()[:count]))


def accuracies(sweep, data):
    """A row per variant and seed, for the trial that is best on source validation data."""
    familiar, rows = at_source_angles(data), []
    scores = sweep.scores().sort_values("val_accuracy", ascending=False)
    for (variant, seed), trials in scores.groupby(["variant", "seed"]):
        name = trials["run"].iloc[0]
        angles = trials[trials["run"] == name].set_index("domain")["accuracy"]
        inside = pyvil.load(sweep.runs[name]).predict(familiar).metrics()["accuracy"]
        row = {"variant": variant, "seed": seed, "in-distribution": inside}
        rows.append(
            row | {f"{a}°": angles[a] for a in HELD_OUT} | {"out-of-distribution": angles.mean()}
        )
    order = [job.variant for job in sweep.jobs]
    return pd.DataFrame(sorted(rows, key=lambda row: order.index(row["variant"])))


def table(rows):
    """Means and standard errors over seeds. The gain is over the first row, seed by seed."""
    first = rows[rows["variant"] == rows["variant"].iloc[0]].set_index("seed")
    baseline = rows["seed"].map(first["out-of-distribution"])
    rows = rows.assign(gain=rows["out-of-distribution"] - baseline)
    columns = rows.columns[2:]
    lines = [f"| | {' | '.join(columns)} |", f"|---|{'--:|' * len(columns)}"]
    for variant, seeds in rows.groupby("variant", sort=False):
        cells = (f"{100 * seeds[c].mean():.1f} ± {100 * seeds[c].sem():.1f}" for c in columns)
        lines.append(f"| {variant} | {' | '.join(cells)} |".replace(" ± nan", ""))
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "sweep", "config", "--budget"):
        parser.add_argument(name)
    for name in ("--test-images", "--seeds", "--workers"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    data = with_test_images(pyvil.load_data(given.data), given.test_images)
    options = {name: vars(given)[name] for name in ("seeds", "workers") if vars(given)[name]}
    sweep = pyvil.sweep(
        data, given.sweep, config=given.config, budget=given.budget, holdouts=[HELD_OUT], **options
    )
    rows = accuracies(sweep, data)
    rows.to_csv(f"{sweep.path}.csv", index=False, float_format="%.4f")
    print(table(rows))
