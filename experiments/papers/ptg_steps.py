"""Do larger or more lasting steps bring out PTG's gain? Refines the runs of a finished sweep.

python experiments/papers/ptg_steps.py DATA SWEEP [--holdout sketch]

SWEEP is of ptg-whole-network.toml. The rows take the largest α and the smallest β that the paper
searches, and the reading of Algorithm 1 in which each domain restarts from the aggregate. Each is
set against its control, with a paired 95% interval over the held-out images.
"""

import argparse
from pathlib import Path

import pyvil

ALPHA = 0.5
#: Each starting point, and the settings with which it is refined. The first is the control.
ROWS = {
    "erm": [{"method": "continue"}, {"method": "ptg-lite", "beta": 0.05}],
    "erm-bayesian": [
        {"method": "continue"},
        {"method": "ptg"},
        {"method": "ptg", "copy_back": True},
    ],
}


def lines(sweep, data, holdout):
    yield "| Start | Refined with | Accuracy (%) | Against its control |\n|---|---|--:|--:|"
    folders = {job.variant: sweep.runs[job.run] for job in sweep.jobs if holdout in job.holdout}
    for start, rows in ROWS.items():
        control = None
        for settings in rows:
            name = "-".join(map(str, [holdout, start, *settings.values()]))
            out = Path(f"{sweep.path}-steps", name)
            run = pyvil.refine(folders[start], data, out=out, alpha=ALPHA, **settings)
            gain = ""
            if control:
                found = pyvil.compare(control, run).accuracy
                half_width = (found["high"] - found["low"]) / 2
                gain = f"{100 * found['difference']:+.1f} ± {100 * half_width:.1f}"
            control = control or run
            accuracy = run.predictions[holdout].metrics()["accuracy"]
            yield f"| `{start}` | {settings} | {100 * accuracy:.1f} | {gain} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("sweep")
    parser.add_argument("--holdout", default="sketch")
    given = parser.parse_args()
    for line in lines(pyvil.load_sweep(given.sweep), pyvil.load_data(given.data), given.holdout):
        print(line, flush=True)
