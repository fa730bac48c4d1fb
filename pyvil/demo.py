"""The whole job in about a minute, on data that ships with scikit-learn."""

from pathlib import Path

import matplotlib.pyplot as plt

from pyvil import plots
from pyvil.data.loading import load_data
from pyvil.data.rotated import HELD_OUT_ANGLES, rotated_digits
from pyvil.files import to_csv, write_bytes
from pyvil.reports import report
from pyvil.runs.run import Run
from pyvil.runs.starting import train


def run_demo(out: str | Path = "pyvil-demo", overwrite: bool = False) -> dict[str, Run]:
    """Train ERM and VIL on digits rotated by 15 to 75 degrees, and score 0 and 90 degrees.

    ``out`` gets the images (``digits/manifest.csv``), the runs ``erm`` and ``vil``, VIL's report
    and ``reliability.png``.
    """
    out = Path(out)
    data = load_data(_write_digits(out / "digits"))
    holdout = [str(angle) for angle in HELD_OUT_ANGLES]
    runs = {
        method: train(
            data,
            method,
            holdout,
            out=out / method,
            overwrite=overwrite,
            backbone="small-cnn",
            image_size=16,
        )
        for method in ("erm", "vil")
    }
    held_out = {
        method.upper(): run.predictions.select(run.predictions.images["role"] == "held-out")
        for method, run in runs.items()
    }
    figure, ax = plt.subplots(figsize=(5.2, 4.8), layout="constrained")
    plots.reliability(held_out, ax).set_title("Digits at 0° and 90°, unseen in training")
    figure.savefig(out / "reliability.png", dpi=150)
    plt.close(figure)
    report(runs["vil"], data=data)
    return runs


def _write_digits(folder: Path) -> Path:
    """As files, so that the other commands have something to try."""
    manifest = folder / "manifest.csv"
    if not manifest.exists():
        table = rotated_digits().table
        for row in table.itertuples():
            (folder / row.path).parent.mkdir(parents=True, exist_ok=True)
            row.example.content().save(folder / row.path)
        write_bytes(manifest, to_csv(table[["path", "label", "domain", "group"]]).encode())
    return manifest
