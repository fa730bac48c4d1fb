"""The VIL paper's t-SNE views of the features (Figures 1, 4 and 5)."""

import numpy as np
from matplotlib.axes import Axes

from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError, unknown
from pyvil.plots.style import COLOURS, GREY, MARKERS, axes, legend, named_lines, plain
from pyvil.runs.run import Run


def tsne(
    run: Run,
    data: Data,
    *,
    domain: str | None = None,
    label: str | None = None,
    per_domain: int = 150,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The classifier's inputs in two dimensions, with a colour per domain and a marker per class.

    ``domain`` shows that domain alone, coloured by class; ``label`` shows that class alone. With
    more classes than markers, each class's name is written at its centre instead of in the legend.
    """
    from sklearn.manifold import TSNE

    if domain is not None:
        data, per_domain = data[domain], 4 * per_domain
    if label is not None:
        if label not in data.classes:
            raise unknown("class", label, data.classes)
        data = data.select(data.table["label"] == label)
    data = data.sample(per_domain, seed)
    if len(data) < 4:
        raise PyvilError(f"t-SNE needs at least four images, and there are {len(data)}")
    method = TSNE(
        perplexity=min(30, (len(data) - 1) / 3), init="random", max_iter=500, random_state=seed
    )
    points = method.fit_transform(run.embed(data).numpy())

    ax = axes(ax, size=(5.8, 4.0))
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    styles, held_out = {}, [name for name in data.domains if name not in run.sources]
    for name, style, entry in named_lines(data.domains, held_out):
        styles[name] = style
        if domain is None:
            ax.scatter([], [], s=30, c=styles[name]["color"], marker="s", label=entry)
    for index, name in enumerate(data.classes):
        rows = data.table["label"].to_numpy() == name
        marker, own = MARKERS[index % len(MARKERS)], COLOURS[index % len(COLOURS)]
        colours = [own if domain else styles[each]["color"] for each in data.table["domain"][rows]]
        ax.scatter(
            points[rows, 0],
            points[rows, 1],
            s=16,
            c=colours,
            marker=marker,
            alpha=0.75,
            linewidths=0,
        )
        if len(data.classes) <= len(MARKERS):
            ax.scatter([], [], s=22, c=own if domain else GREY, marker=marker, label=plain(name))
        elif len(data.classes) <= 100:
            ax.annotate(
                plain(name, 14), tuple(np.median(points[rows], axis=0)), fontsize=6, ha="center"
            )
    if ax.get_legend_handles_labels()[0]:
        legend(ax, outside=True)
    return ax
