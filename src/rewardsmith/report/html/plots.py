"""Matplotlib plots as inline SVG: draw on `new_axes(...)`, then put `svg(...)` in a page."""

import io
import warnings
from typing import cast

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, RED, GREY = "#2563a8", "#d9822b", "#2e7d4f", "#c0392b", "#7b8494"
_INK, _GRID = "#3c4452", "#e6e9ee"
_NAMESPACE = ' xmlns="http://www.w3.org/2000/svg"'


def new_axes(x_label: str, y_label: str = "", *, height: float = 2.9) -> Axes:
    """Axes that fill one column of a page's `.grid`. They need no display and no pyplot."""
    axes = Figure(figsize=(5.2, height), layout="constrained").add_subplot()
    axes.set_prop_cycle(color=[BLUE, ORANGE, GREEN, RED, GREY])
    axes.set_xlabel(x_label, color=_INK, parse_math=False)
    axes.set_ylabel(y_label, color=_INK, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(colors=_INK, labelsize=9)
    axes.grid(color=_GRID)
    axes.set_axisbelow(True)
    return axes


def svg(axes: Axes, description: str) -> Markup:
    """The plot, with a legend if anything in it has a label. Screen readers get `description`."""
    if axes.get_legend_handles_labels()[0] and not axes.get_legend():
        axes.legend(edgecolor=GREY, fontsize=9)
    figure, buffer = cast(Figure, axes.figure), io.StringIO()
    # Text stays text, which the browser draws in any script; the salt makes ids repeatable.
    settings = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": description})
    with settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(buffer, format="svg", metadata=no_metadata)
    drawing = buffer.getvalue()
    # Inline SVG needs none of the prologue and namespaces that come before its viewBox.
    rest = Markup(drawing[drawing.index("viewBox=") :].replace(_NAMESPACE, "", 1))
    return Markup('<svg role="img" aria-label="{}" {}').format(description, rest)
