"""Turning plots and tables into a page."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2
import matplotlib.pyplot as plt
from matplotlib.axes import Axes

import pyvil


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    uri: str
    is_wide: bool


def figure(
    title: str, caption: str, plot: Callable[..., Axes], *args: Any, **kwargs: Any
) -> Figure:
    with plt.ioff():
        drawn: Any = plot(*args, **kwargs).figure
    image = io.BytesIO()
    drawn.savefig(image, format="png", dpi=150, metadata={"Software": None})
    plt.close(drawn)
    uri = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    return Figure(title, caption, uri, is_wide=drawn.get_figwidth() > 7)


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pyvil.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = lambda value: "–" if value is None else f"{value:.1%}"
    environment.filters["number"] = lambda value: "–" if value is None else f"{value:.3f}"
    return environment.get_template(template).render(version=pyvil.__version__, **values)
