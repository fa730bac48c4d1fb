"""A contact sheet of the pictures that a network is given."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from PIL import Image, ImageDraw

from pyvil.data.decoding.pillow_files import UnreadableImage, to_pixels
from pyvil.data.decoding.rendering import UNFITTED
from pyvil.data.examples import Example
from pyvil.data.fitted_reading import Reading
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError
from pyvil.plots.style import ACCENT, GREY, axes, plain

_MOST_DOMAINS, _MOST_COLUMNS, _MOST_IN_A_CELL = 32, 14, 5
_TILE, _BORDER, _GAP = 96, 2, 14
_PAPER = (226, 232, 238)  # Tinted, so that a blank white picture shows.


def contact_sheet(data: Any, image_size: int = 224, ax: Axes | None = None) -> Axes:
    """A few images of each domain and class, as they are read and resized for the network.

    At most 32 domains and 14 classes are shown. Data that is bound to no
    :class:`~pyvil.data.Reading` is shown under one fitted to it.
    """
    data = load_data(data)
    if not len(data) or data.is_features:
        raise PyvilError("a contact sheet needs images, and the data holds none")
    if data.examples[0].rendering is UNFITTED:
        data = Reading.fit(data).apply(data)
    all_domains, all_classes = (
        data.domains,
        data.classes if data.labelled.all() else [*data.classes, ""],
    )
    domains, classes = all_domains[:_MOST_DOMAINS], all_classes[:_MOST_COLUMNS]
    count = min(_MOST_COLUMNS // len(classes), _MOST_IN_A_CELL)
    step = _TILE + _BORDER
    width, height = count * step + _GAP, step + _GAP
    sheet = Image.new("RGB", (len(classes) * width, len(domains) * height), _PAPER)
    for (row, column), examples in _cells(data, domains, classes, count).items():
        for place, example in enumerate(examples):
            corner = (column * width + place * step + _GAP // 2, row * height + _GAP // 2)
            sheet.paste(_tile(example, image_size), corner)

    ax = axes(ax, size=(sheet.width / 150 + 1.3, sheet.height / 150 + 0.9))
    for top in range(0, sheet.height, height):  # Drawn whole, a tall sheet takes 400 MB.
        strip = sheet.crop((0, top, sheet.width, top + height))
        ax.imshow(strip, extent=(0, sheet.width, top + height + 1, top))
    ax.set_ylim(sheet.height, 0)
    ax.grid(False)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, labeltop=True, labelbottom=False, labelsize=8)
    names = [plain(name or "unlabelled", min(28, 10 * count)) for name in classes]
    ax.set_xticks((np.arange(len(classes)) + 0.5) * width, names)
    ax.set_yticks((np.arange(len(domains)) + 0.5) * height, [plain(d, 18) for d in domains])
    notes = [f"Resized to {image_size} px"] + [
        f"the first {len(shown)} of {len(every):,} {kind}"
        for shown, every, kind in [
            (domains, all_domains, "domains"),
            (classes, all_classes, "classes"),
        ]
        if len(shown) < len(every)
    ]
    ax.set_xlabel("; ".join(notes), fontsize=8, color=GREY)
    return ax


def _cells(
    data: Data, domains: list[str], classes: list[str], count: int
) -> dict[tuple[int, int], list[Example]]:
    """Examples spread evenly over each cell, since neighbouring files tend to look alike."""
    cells: dict[tuple[int, int], list[Example]] = {}
    places = zip(data.codes("domain", domains), data.codes("label", classes))
    for place, example in zip(places, data.examples):
        if min(place) >= 0:
            cells.setdefault(place, []).append(example)
    return {place: cell[:: max(1, len(cell) // count)][:count] for place, cell in cells.items()}


def _tile(example: Example, image_size: int) -> Image.Image:
    try:
        seen = Image.fromarray(to_pixels(example.content(), image_size).transpose(1, 2, 0))
    except UnreadableImage:
        tile = Image.new("RGB", (_TILE, _TILE), ACCENT)
        ImageDraw.Draw(tile).text((8, _TILE // 2 - 8), "unreadable", "white", font_size=15)
        return tile
    shrinks = image_size > _TILE
    return seen.resize((_TILE, _TILE), Image.Resampling["BICUBIC" if shrinks else "NEAREST"])
