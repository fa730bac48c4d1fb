"""The page that explains some images."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pyvil.analysis.novelty import NOVEL
from pyvil.data.thumbnails import data_uri
from pyvil.explaining.explain import Explanation
from pyvil.plots.explanations import overlay
from pyvil.reports.page import render

_SIDE, _SMALL_SIDE = 448, 224


def explanation_page(explanation: Explanation) -> str:
    rows = explanation.prediction.to_frame().to_dict("records")
    skipped = explanation.prediction.skipped
    return render(
        "explanation.html",
        images=[row | _shown(explanation, index, row) for index, row in enumerate(rows)],
        skipped=skipped,
        names=_short_names([*(row["path"] for row in rows), *(each.path for each in skipped)]),
        positive=explanation.prediction.calibration.positive,
        has_spread=explanation.draws.shape[1] > 1,
    )


def _short_names(paths: Iterable[str]) -> dict[str, str]:
    """Each file's name; or if any two have one name, its path below the folder that they share."""
    full = {path: Path(path).absolute() for path in paths}
    if len({file.name for file in full.values()}) == len(set(full.values())):
        return {path: file.name for path, file in full.items()}
    root = os.path.commonpath(list(full.values()))
    return {path: str(file.relative_to(root)) for path, file in full.items()}


def _shown(explanation: Explanation, index: int, row: dict[str, Any]) -> dict[str, Any]:
    neighbours, classes = explanation.neighbours, explanation.prediction.classes
    heat, spread = explanation.maps[index], explanation.spread[index]
    return {
        "target": explanation.targets[index],
        "chances": sorted(((row[f"p_{name}"], name) for name in classes), reverse=True)[:3],
        "is_novel": row.get("novelty", 0) > NOVEL,
        "picture": data_uri(explanation.data.examples[index].content(), _SIDE),
        "heat": data_uri(overlay(explanation, index), _SIDE),
        "spread": data_uri(overlay(explanation, index, spread=True), _SIDE),
        "relative_spread": (spread.norm() / (heat.norm() + 1e-12)).item(),
        "similar": [
            each | {"picture": data_uri(each["example"].content(), _SMALL_SIDE)}
            for each in neighbours[neighbours["image"] == index].to_dict("records")
        ],
    }
