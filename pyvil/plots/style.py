"""One look for every plot, set on its axes and never on matplotlib's global style."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

#: Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#332288", "#999933")
#: Kept for the held-out domain.
ACCENT = "#D55E00"
GREY = "#777777"
MARKERS = "os^DvP*X<>ph"
_DASHES = ("-", "--", ":", "-.")


def axes(
    ax: Axes | None, xlabel: str = "", ylabel: str = "", size: tuple[float, float] = (5.2, 3.8)
) -> Axes:
    if ax is None:
        _, ax = plt.subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#E8E8E8", linewidth=0.7)
    ax.set_axisbelow(True)
    ax.tick_params(labelsize=9)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def line_styles(names: Iterable[str], held_out: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
    """A colour and dash for each name; held-out domains stand out."""
    others = [name for name in names if name not in held_out]
    # Orange is too near the accent to stand beside it early.
    colours = (COLOURS[0], *COLOURS[2:], COLOURS[1]) if held_out else COLOURS
    styles = {
        name: {
            "color": colours[i % len(COLOURS)],
            "linestyle": _DASHES[i // len(COLOURS) % 4],
            "linewidth": 1.3,
        }
        for i, name in enumerate(others)
    }
    for i, name in enumerate(held_out):
        colour = (ACCENT, "black")[i % 2]
        styles[name] = {
            "color": colour,
            "linestyle": _DASHES[i // 2 % 4],
            "linewidth": 2.2,
            "zorder": 3,
        }
    return styles


def named_lines(
    names: Iterable[str], held_out: Sequence[str]
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each name's style and legend entry, held-out ones first. Too many others share one."""
    styles = line_styles(names, held_out)
    others = [name for name in styles if name not in held_out]
    for name in held_out:
        yield name, styles[name], f"{plain(name)} (held out)"
    for index, name in enumerate(others):
        if held_out and len(others) > len(COLOURS):
            label = "" if index else f"{len(others)} source domains"
            yield name, {"color": COLOURS[0], "linewidth": 0.8, "alpha": 0.35}, label
        else:
            yield name, styles[name], plain(name or "all")


def plain(text: object, most: int = 28) -> str:
    """A user's text as matplotlib will show it unchanged, shortened in the middle if need be."""
    text = " ".join(str(text).split())
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-(most - most // 2 - 1) :]}"
    # Dollars would start maths, and a leading underscore would hide a legend entry.
    return "\u200b" * text.startswith("_") + text.replace("$", r"\$")


def legend(ax: Axes, outside: bool = False, **options: Any) -> None:
    entries = len(ax.get_legend_handles_labels()[0])
    columns = -(-entries // 20)
    if outside or entries > 8:
        options |= {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": columns}
        if entries > 14 and isinstance(ax.figure, Figure) and len(ax.figure.axes) == 1:
            ax.figure.set_figwidth(ax.figure.get_figwidth() + 1.6 * columns)
    ax.legend(**{"edgecolor": "none", "framealpha": 0.9, "fontsize": 8.5} | options)
