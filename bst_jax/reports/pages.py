"""This module renders HTML pages that hold their own figures, so that a page is one file."""

from __future__ import annotations

import base64
import io
from typing import TYPE_CHECKING, Any

import jinja2

from bst_jax.core.imports import LazyModule

if TYPE_CHECKING:
    from matplotlib.axes import Axes

matplotlib = LazyModule("matplotlib")
figures = LazyModule("matplotlib.figure")

BLUE = "#0b62a4"
ORANGE = "#d9730d"
GREEN = "#1a8754"
RED = "#b42318"
GREY = "#8a8f98"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bst_jax.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def render(template: str, **values: Any) -> str:
    """Fills a template of `templates/` with these values, which are escaped as HTML."""
    return _TEMPLATES.get_template(template).render(**values)


def new_axes(xlabel: str, ylabel: str, size: tuple[float, float] = (4.8, 3.3)) -> Axes:
    """Returns the axes of a new figure in the reports' style. The size is in inches."""
    figure = figures.Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def as_svg(axes: Axes) -> str:
    """Draws a figure as SVG. The same figure always gives the same text."""
    text = io.StringIO()
    figure = axes.figure.figure
    for label in figure.findobj(matplotlib.text.Text):  # Users' names may hold dollar signs.
        label.set_parse_math(False)
    # Left to itself, `savefig` would draw the whole figure once more, only to lay it out.
    if layout := figure.get_layout_engine():
        layout.execute(figure)
        figure.set_layout_engine(None)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bst_jax"}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def as_image_source(svg: str) -> str:
    """Returns a data URL of the SVG, for the `src` of an image."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
