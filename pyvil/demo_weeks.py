"""The files for the tutorial on the second month, in which known labels stand in for the staff."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from pyvil.files import to_csv, write_output
from pyvil.new_site.adapt import adapt
from pyvil.new_site.calibrate import calibrate
from pyvil.runs.run import Run

INK, PAPER = "#c8c8c8", "#686868"
_CROSSES, _AUDITED, _EXAMPLES = 60, 150, 10


def write_weeks(run: Run, digits: pd.DataFrame, out: Path) -> None:
    """Deal the site's digits out over three weeks. In the last, some people write a cross."""
    rng = np.random.default_rng(0)
    labelled = [
        (Image.open(path).copy(), label) for path, label in rng.permutation(digits.to_numpy())
    ]
    crosses = [(_cross(rng), "cross") for _ in range(_CROSSES)]
    weeks = labelled[:260], labelled[260:420], labelled[420:] + crosses
    first, second, third = (
        _write_week(images, out / f"week-{number}", rng) for number, images in enumerate(weeks, 1)
    )
    live = calibrate(adapt(run, first[:100]), first[100:], max_error=0.1)
    rest = third[_AUDITED:]
    for name, table in {
        "first": first[:100],
        "sample": first[100:],
        "corrections": second[live.predict(list(second["path"])).referred.numpy()],
        "audit": third[:_AUDITED],
        "crosses": rest[rest["label"] == "cross"][:_EXAMPLES],
    }.items():
        paths = [Path(path).relative_to(out).as_posix() for path in table["path"]]
        write_output(out / f"{name}.csv", to_csv(table.assign(path=paths)).encode())


def _write_week(
    images: list[tuple[Image.Image, str]], folder: Path, rng: np.random.Generator
) -> pd.DataFrame:
    """In a random order, so that any part of the table is a random sample."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, index in enumerate(rng.permutation(len(images))):
        picture, label = images[index]
        if not (path := folder / f"{number}.png").exists():
            picture.save(path)
        rows.append({"path": str(path), "label": label})
    return pd.DataFrame(rows)


def _cross(rng: np.random.Generator) -> Image.Image:
    picture = Image.new("RGB", (64, 64), PAPER)
    for stroke in [(8, 32, 56, 32), (32, 8, 32, 56)]:
        ends = (stroke + rng.integers(-6, 7, 4)).tolist()
        ImageDraw.Draw(picture).line(ends, INK, int(rng.integers(7, 12)))
    return picture.resize((16, 16), Image.Resampling.BILINEAR)
