"""Each way to calibrate, applied to a sweep's VIL runs and scored on their held-out domains.

python experiments/results/calibration.py SWEEP > calibration.csv
"""

import sys
import warnings

import pandas as pd

import pyvil
from pyvil.analysis import Calibration

METRICS = ("accuracy", "nll", "ece", "set_coverage", "set_size", "referred", "error_when_kept")


def options(run, data, seed):
    yield "none", run.predictions.with_calibration(Calibration())
    for source in ("validation", "domains"):
        yield source, pyvil.calibrate(run, on=source).predictions
    for images in (30, 100):  # These are scored on the rest of the held-out domain.
        calibrated = pyvil.calibrate(run, data, domain=run.holdout[0], images=images, seed=seed)
        yield f"site, {images} images", calibrated.predictions


if __name__ == "__main__":
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    sweep, rows, data = pyvil.load_sweep(sys.argv[1]), [], None
    with pyvil.quiet():
        for job in [job for job in sweep.jobs if job.variant == "vil"]:
            run, (domain,) = pyvil.load(sweep.runs[job.run]), job.holdout
            data = data or run.provenance.reload()
            for name, predictions in options(run, data, job.seed):
                metrics = predictions[domain].metrics()
                row = {
                    "variant": name,
                    "seed": job.seed,
                    "domain": domain,
                    "temperature": predictions.calibration.temperature,
                }
                rows.append(row | {metric: metrics.get(metric) for metric in METRICS})
    pd.DataFrame(rows).to_csv(sys.stdout, index=False, float_format="%.5g")
