"""A sweep of one seed, with paired 95% intervals over its held-out images.

python experiments/papers/paired.py SWEEP [ROW=CONTROL ...]

Each row is set against the first, and against its control if one is named. An interval covers the
choice of images, and not that of the seed. Each run's figures go to SWEEP.csv.
"""

import argparse

import numpy as np
from scipy.stats import norm

import pyvil


def difference(sweep, runs, row, control):
    """The mean over the domains of ``row`` minus ``control``, and the interval's half width."""
    each = [
        pyvil.compare(sweep.runs[runs[control, domain]], sweep.runs[run], domain=domain).accuracy
        for domain, run in runs[row].items()
    ]
    error = np.linalg.norm([one["standard_error"] for one in each]) / len(each)
    return np.mean([one["difference"] for one in each]), norm.ppf(0.975) * error


def table(sweep, controls):
    scores = sweep.scores().set_index(["variant", "domain"]).sort_index()
    if not scores.index.is_unique:
        raise SystemExit("this takes one seed and one trial; `pyvil table` takes more")
    rows, domains = list(dict.fromkeys(job.variant for job in sweep.jobs)), scores.index.levels[1]

    def against(row, control):
        if control in (row, None):
            return ""
        mean, half_width = difference(sweep, scores["run"], row, control)
        return f"{100 * mean:+.1f} ± {100 * half_width:.1f}"

    head = [*domains, "Mean", "NLL", f"Against `{rows[0]}`", "Against its control"]
    lines = [f"| | {' | '.join(head)} |", f"|---|{'--:|' * len(head)}"]
    for row in rows:
        accuracy, nll = scores.loc[row, "accuracy"], scores.loc[row, "nll"].mean()
        cells = [f"{100 * value:.1f}" for value in (*accuracy[domains], accuracy.mean())]
        cells += [f"{nll:.3f}", against(row, rows[0]), against(row, controls.get(row))]
        lines.append(f"| `{row}` | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep")
    parser.add_argument("controls", nargs="*", metavar="ROW=CONTROL")
    given = parser.parse_args()
    sweep = pyvil.load_sweep(given.sweep)
    sweep.scores().drop(columns="run").to_csv(f"{sweep.path}.csv", index=False, float_format="%.4g")
    print(table(sweep, dict(pair.split("=") for pair in given.controls)))
