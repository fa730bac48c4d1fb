"""Heat maps over images, and sheets of images that belong together."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from PIL import Image

from pyvil.analysis.drift import Drift
from pyvil.analysis.weak_spots import WeakSpot
from pyvil.data.examples import ImageFile
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError
from pyvil.explaining.explain import Explanation
from pyvil.plots.style import ACCENT, axes, plain

_SIDE, _COLUMNS = 448, 8
_FOR, _AGAINST, _VARIES = map(to_rgb, ["#D7191C", "#2166AC", "#762A83"])


def heat_map(explanation: Explanation, index: int = 0, ax: Axes | None = None) -> Axes:
    """One image in grey. Red places speak for its class, and blue ones against it."""
    ax = _showing(overlay(explanation, index), ax)
    probability = explanation.prediction.probs[index]
    target = explanation.targets[index]
    chance = probability[explanation.prediction.classes.index(target)]
    ax.set_title(f"For {plain(target)} ({chance:.0%})", fontsize=10)
    return ax


def heat_spread(explanation: Explanation, index: int = 0, ax: Axes | None = None) -> Axes:
    """How much that map varies over the posterior, in purple and on the map's own scale."""
    ax = _showing(overlay(explanation, index, spread=True), ax)
    ax.set_title("How much the map varies", fontsize=10)
    return ax


def similar_images(explanation: Explanation, index: int = 0, ax: Axes | None = None) -> Axes:
    """One image, beside the labelled images that are most like it."""
    rows = explanation.neighbours[explanation.neighbours["image"] == index]
    cells = [(explanation.data.examples[index].content(), "this image", False)]
    cells += [
        (row.example.content(), f"{plain(row.label, 14)}\n{plain(row.domain, 14)}", False)
        for row in rows.itertuples()
    ]
    return _sheet([("", cells)], len(cells), ax)


def weak_spots(spots: Sequence[WeakSpot], data: Data | None = None, ax: Axes | None = None) -> Axes:
    """Typical images of each hidden subgroup, above some of the rest. Errors have an orange frame.

    :param spots: the ``weak_spots`` of a verdict.
    :param data: for the pictures; by default they come from the predicted paths.
    """
    if not spots:
        raise PyvilError("no hidden subgroup was found, so there is none to show")
    examples = dict(zip(data.table["path"], data.examples)) if data is not None else {}
    parts = [(f"Subgroup {number}", spot.images) for number, spot in enumerate(spots, 1)]
    rows = []
    for title, part in [*parts, ("The rest", spots[0].rest)]:
        # Spread over the more typical half, so that the row shows more than one extreme.
        shown = part.select(np.arange(len(part))[:: max(1, len(part) // (2 * _COLUMNS))][:_COLUMNS])
        cells = [
            (
                (examples.get(path) or ImageFile(path)).content(),
                plain(label, 13) + ("" if called == label else f"\nas {plain(called, 11)}"),
                called != label,
            )
            for path, label, called in zip(
                *shown.images[["path", "label"]].T.values, shown.answer_names
            )
        ]
        rows.append(
            (f"{title}: {len(part):,} images, {part.correct.float().mean():.0%} right", cells)
        )
    return _sheet(rows, _COLUMNS, ax)


def suspects(drift: Drift, ax: Axes | None = None) -> Axes:
    """For the latest batches with a new class or frozen frames, the images that show it."""
    rows = []
    for batch in [batch for batch in drift.batches if batch.suspects][-3:]:
        paths = [path for path in batch.suspects if Path(path).is_file()][: 2 * _COLUMNS]
        cells = [(ImageFile(p).content(), plain(Path(p).name, 14), False) for p in paths]
        titles = [f"{plain(batch.name, 60)}: {batch.change}", ""]
        rows += [
            (t, cells[n : n + _COLUMNS]) for t, n in zip(titles, range(0, len(cells), _COLUMNS))
        ]
    if not rows:
        raise PyvilError("no batch has image files of a new class or of frozen frames to show")
    return _sheet(rows, _COLUMNS, ax)


def overlay(explanation: Explanation, index: int, spread: bool = False) -> Image.Image:
    """The picture that :func:`heat_map` or :func:`heat_spread` shows."""
    if not 0 <= index < len(explanation):
        raise PyvilError(f"index is {index}, and the explanation has {len(explanation)} images")
    picture = explanation.data.examples[index].content()
    width, height = (max(1, round(side * _SIDE / max(picture.size))) for side in picture.size)
    size = width, height
    grey = np.asarray(picture.convert("L").resize(size, Image.Resampling.BICUBIC))[..., None] / 255
    values = (explanation.spread if spread else explanation.maps)[index]
    values = values / (explanation.maps[index].abs().max() + 1e-12)
    heat = np.asarray(Image.fromarray(values.numpy()).resize(size, Image.Resampling.BICUBIC))
    colours = np.where(heat[..., None] > 0, _VARIES if spread else _FOR, _AGAINST)
    opacity = 0.85 * np.abs(heat).clip(max=1)[..., None]
    blended = (1 - opacity) * (0.25 + 0.75 * grey) + opacity * colours
    return Image.fromarray((255 * blended).clip(0, 255).astype(np.uint8))


def _showing(picture: Image.Image, ax: Axes | None) -> Axes:
    ax = axes(ax, size=(3.2, 3.4))
    ax.imshow(picture)
    ax.set_axis_off()
    return ax


def _sheet(
    rows: list[tuple[str, list[tuple[Any, str, bool]]]], columns: int, ax: Axes | None
) -> Axes:
    """Each row has a title and cells. A cell has a picture, a caption, and whether to mark it."""
    ax = axes(ax, size=(1.15 * columns, 1.8 * len(rows)))
    ax.set_axis_off()
    for row, (title, cells) in enumerate(rows):
        ax.text(0.005, 1 - (row + 0.1) / len(rows), title, fontsize=10, transform=ax.transAxes)
        for column, (picture, caption, is_marked) in enumerate(cells):
            if not isinstance(picture, Image.Image):
                raise PyvilError("a sheet needs images, and these are feature vectors")
            corner = (column + 0.04) / columns, 1 - (row + 0.78) / len(rows)
            cell = ax.inset_axes((*corner, 0.92 / columns, 0.64 / len(rows)))
            picture.thumbnail((256, 256))
            cell.imshow(picture)
            cell.set(xticks=[], yticks=[])
            cell.spines[:].set(
                color=ACCENT if is_marked else "#CCCCCC", linewidth=3 if is_marked else 1
            )
            cell.set_xlabel(caption, fontsize=8, labelpad=2)
    return ax
