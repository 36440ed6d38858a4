"""The curves as an SVG picture, with a panel for each kind of metric."""

import math
from collections.abc import Callable
from html import escape
from pathlib import Path

import numpy as np

from puretune.folder import CURVES_OPENING, is_curves
from puretune.report.curves import Curve, Point, one_line
from puretune.scores import kind_of
from safeio import warn, write_text

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # Okabe and Ito's, for any eyes
_COLUMNS, _MOST_PANELS = 2, 8
_MOST_POINTS = 300  # a longer curve is drawn as the means of this many parts
_MOST_DOTS = 40  # a shorter curve has its points marked
# Pixels, within a panel.
_WIDTH, _HEIGHT = 400, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 380, 32, 190

Scale = Callable[[float], float]


def _thinned(points: list[Point]) -> np.ndarray:
    parts = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
    return np.array([part.mean(axis=0) for part in parts])


def _ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    """About five round numbers that span the range."""
    if high - low <= 1e-4 * abs(high) + 1e-12:  # flat
        room = abs(high) / 10 + 0.1
        low, high = low - room, high + room
    wanted = max((high - low) / 5, least_gap)
    power = 10.0 ** math.floor(math.log10(wanted))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= wanted)
    return [i * gap for i in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _scale(ticks: list[float], start: int, end: int) -> Scale:
    return lambda value: round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'


def _short(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"


def _axes(steps: list[float], values: list[float], x: Scale, y: Scale) -> list[str]:
    parts = []
    for value in values:
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#e2e2e2"/>')
        parts.append(_text(_LEFT - 6, y(value) + 4, f"{value:g}", 'text-anchor="end"'))
    for step in steps:
        parts.append(_text(x(step), _BOTTOM + 16, f"{step:,.0f}", 'text-anchor="middle"'))
    parts.append(_text(_LEFT - 12, _BOTTOM + 16, "step", 'text-anchor="end"'))
    return parts


def _line(points: np.ndarray, colour: str, x: Scale, y: Scale) -> list[str]:
    places = [(x(step), y(value)) for step, value in points.tolist()]
    path = " ".join(f"{left},{top}" for left, top in places)
    dots = places if len(places) <= _MOST_DOTS else []
    return [
        f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>',
        *(f'<circle cx="{left}" cy="{top}" r="2.5" fill="{colour}"/>' for left, top in dots),
    ]


def _panel(kind: str, curves: list[Curve], last_step: int) -> list[str]:
    # Training is drawn first, to lie under validation. Where colours run out, single sets are left out.
    shown = sorted(curves, key=lambda curve: (curve.name.count("/"), curve.name))[: len(_COLOURS)]
    lines = [[_thinned(stretch) for stretch in curve.stretches] for curve in shown]
    drawn = np.concatenate([stretch[:, 1] for stretches in lines for stretch in stretches])
    steps, values = _ticks(0, max(last_step, 1), least_gap=1), _ticks(drawn.min(), drawn.max())
    x, y = _scale([0, max(last_step, 1)], _LEFT, _RIGHT), _scale(values, _BOTTOM, _TOP)

    title = _short(kind) + (f" ({len(shown)} of {len(curves)} curves)" if len(shown) < len(curves) else "")
    parts = [_text(_LEFT, 20, title, 'font-size="13" font-weight="bold"')]
    parts += _axes([step for step in steps if step <= last_step], values, x, y)
    for i, (curve, stretches) in enumerate(zip(shown, lines, strict=True)):
        for stretch in stretches:
            parts += _line(stretch, _COLOURS[i], x, y)
        left, top = _LEFT + 165 * (i % 2), _BOTTOM + 36 + 15 * (i // 2)
        parts.append(f'<rect x="{left}" y="{top - 8}" width="8" height="8" fill="{_COLOURS[i]}"/>')
        parts.append(_text(left + 12, top, _short(curve.name)))
    return parts


def draw(curves: list[Curve]) -> str:
    last_step = max(curve.points[-1][0] for curve in curves)
    kinds = list(dict.fromkeys(kind_of(curve.name) for curve in curves))[:_MOST_PANELS]
    width, height = _WIDTH * min(len(kinds), _COLUMNS), _HEIGHT * math.ceil(len(kinds) / _COLUMNS)
    parts = [f'{CURVES_OPENING} width="{width}" height="{height}" font-family="sans-serif" font-size="11" fill="#333">']
    parts.append(f'<rect width="{width}" height="{height}" fill="white"/>')
    for i, kind in enumerate(kinds):
        parts.append(f'<g transform="translate({_WIDTH * (i % _COLUMNS)} {_HEIGHT * (i // _COLUMNS)})">')
        parts += _panel(kind, [curve for curve in curves if kind_of(curve.name) == kind], last_step)
        parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])


def write(path: Path, curves: list[Curve]) -> bool:
    """False if a file of the user's has the name."""
    if path.exists() and not is_curves(path):
        warn(f"{path} is not as puretune writes it, so it stays, and the curves are not drawn")
        return False
    write_text(path, draw(curves))
    return True
