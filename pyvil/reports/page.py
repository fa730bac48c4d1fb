"""Turning plots and tables into a page."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import jinja2
import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from pyvil.analysis.screening import describe
from pyvil.data.indexing.merging import UNNAMED_SITE
from pyvil.version import __version__


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    uri: str
    is_wide: bool


def figure(
    title: str, caption: str, plot: Callable[..., Axes], *args: Any, **kwargs: Any
) -> Figure:
    image = io.BytesIO()
    with plt.ioff():
        drawn: Any = plot(*args, **kwargs).figure
    # As SVG text, a name is drawn by the browser, whose fonts cover scripts that matplotlib's lack.
    with plt.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(record=True) as missing:
        warnings.filterwarnings("always", "Glyph .* missing")
        drawn.savefig(image, format="png", dpi=150, metadata={"Software": None})
        if lacks_glyphs := any("Glyph" in str(warning.message) for warning in missing):
            drawn.savefig(image := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
    plt.close(drawn)
    kind = "svg+xml" if lacks_glyphs else "png"
    uri = f"data:image/{kind};base64,{base64.b64encode(image.getvalue()).decode()}"
    return Figure(title, caption, uri, is_wide=drawn.get_figwidth() > 7)


def place(domain: str) -> str:
    """A domain's name within a sentence."""
    return "the site" if domain == UNNAMED_SITE else domain


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pyvil.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = lambda value: "–" if value is None else f"{value:.1%}"
    environment.filters["number"] = lambda value: "–" if value is None else f"{value:.3f}"
    environment.filters |= {
        "described": describe,
        "place": place,
        "file_name": lambda path: PurePath(path).name,
    }
    return environment.get_template(template).render(version=__version__, **values)
