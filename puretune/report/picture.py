"""curves.svg: a run's curves, with a panel for each kind of metric. matplotlib is imported only to draw them."""

import io
import math
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ckpt import kind_of
from puretune.folder import CURVES_OPENING, begins_as_ours
from puretune.report.curves import Curve, Point, one_line
from safeio import warn, write_text

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # Okabe and Ito's, for colour blindness
_MOST_PANELS = 8
_MOST_POINTS = 300  # a longer curve is drawn as the means of this many parts
_MOST_DOTS = 40  # a shorter curve has its points marked
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # users name the metrics, and a $ in a name is no formula
    "svg.fonttype": "none",  # text stays text, in the viewer's fonts
    "svg.hashsalt": "puretune",  # so that the same curves give the same file
    "path.simplify": False,
}


def _thinned(points: list[Point]) -> np.ndarray:
    parts = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
    return np.array([part.mean(axis=0) for part in parts])


def _short(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"


def _draw_panel(axes: Any, kind: str, curves: list[Curve], last_step: int) -> None:
    # Training is drawn first, to lie under validation. Where the colours run out, single sets are left out.
    shown = sorted(curves, key=lambda curve: (curve.name.count("/"), curve.name))[: len(_COLOURS)]
    lines = {}
    for curve, colour in zip(shown, _COLOURS, strict=False):
        for stretch in curve.stretches:
            marker = "." if len(stretch) <= _MOST_DOTS else None
            [lines[curve.name]] = axes.plot(*_thinned(stretch).T, color=colour, marker=marker)
    count = f" ({len(shown)} of {len(curves)} curves)" if len(shown) < len(curves) else ""
    axes.set_title(_short(kind) + count, loc="left", fontweight="bold", y=1)
    axes.set(xlabel="step", xlim=(-0.02 * last_step, 1.02 * last_step))
    axes.locator_params(nbins=5)
    axes.locator_params(axis="x", integer=True)
    axes.yaxis.set_major_formatter("{x:g}")  # with no common factor, which would lie over the title
    axes.grid(axis="y", color="#e2e2e2")
    names = [_short(name) for name in lines]
    axes.legend(
        lines.values(), names, loc="upper left", bbox_to_anchor=(-0.1, -0.2), ncols=2, frameon=False, fontsize=8
    )


def draw(curves: list[Curve]) -> str:
    """The picture, as SVG."""
    from matplotlib import figure, style

    last_step = max(1, *(curve.points[-1][0] for curve in curves))
    kinds = list(dict.fromkeys(kind_of(curve.name) for curve in curves))[:_MOST_PANELS]
    rows, columns, svg = math.ceil(len(kinds) / 2), min(len(kinds), 2), io.StringIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):  # as of a font's missing letters
        picture = figure.Figure(figsize=(5 * columns, 3.4 * rows))
        for i, kind in enumerate(kinds):
            row, column = divmod(i, columns)
            # Placed by hand, with room below for the legend. An automatic layout would draw everything twice.
            place = ((column + 0.14) / columns, 1 - (row + 0.68) / rows, 0.8 / columns, 0.58 / rows)
            _draw_panel(picture.add_axes(place), kind, [one for one in curves if kind_of(one.name) == kind], last_step)
        picture.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    # A later launch knows the file for ours by its opening.
    attributes, _, body = svg.getvalue().partition("<svg")[2].partition(">")
    return CURVES_OPENING + re.sub(r' xmlns="[^"]*"', "", attributes) + ">" + body


def write(path: Path, curves: list[Curve]) -> bool:
    """False, after a warning, if the picture is not written. The run has done its work by now, and must not fail."""
    if path.exists() and not begins_as_ours(path):
        warn(f"{path} is not as puretune writes it, so it stays, and the curves are not drawn")
        return False
    try:
        write_text(path, draw(curves))
    except Exception as error:
        warn(f"the curves are not drawn: {type(error).__name__}: {error}")
        return False
    return True
