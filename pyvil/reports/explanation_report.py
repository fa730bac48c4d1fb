"""The page that explains some images."""

from typing import Any

from pyvil.analysis.novelty import NOVEL
from pyvil.data.thumbnails import data_uri
from pyvil.explaining.explain import Explanation
from pyvil.plots.explanations import overlay
from pyvil.reports.page import render

_SIDE, _SMALL_SIDE = 448, 224


def explanation_page(explanation: Explanation) -> str:
    rows = explanation.prediction.to_frame().to_dict("records")
    return render(
        "explanation.html",
        images=[row | _shown(explanation, index, row) for index, row in enumerate(rows)],
        skipped=explanation.prediction.skipped,
        has_spread=explanation.draws.shape[1] > 1,
    )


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
