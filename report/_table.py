"""Each metric's first, best and last value."""

from report._curves import Curve, Point
from safeio.terminal import aligned

HEADER = ["Metric", "First (step)", "Best (step)", "Last (step)"]


def number(value: float) -> str:
    is_plain = value == 0 or 1e-3 <= abs(value) < 1e6
    return f"{value:.4f}" if is_plain else f"{value:.2e}"


def _cell(point: Point | None) -> str:
    return f"{number(point[1])} ({point[0]})" if point else "-"


def cells(curve: Curve) -> list[str]:
    return [_cell(curve.points[0]), _cell(curve.best), _cell(curve.points[-1])]


def footnote(curves: list[Curve]) -> str:
    if all(len(curve.stretches) == 1 for curve in curves):
        return ""
    return "The validation data changed during the run. Values from before that do not compare, and are left out."


def as_text(curves: list[Curve]) -> str:
    rows = [HEADER, *([one_line(curve.name), *cells(curve)] for curve in curves)]
    return f"{aligned(rows, gap=3)}\n{footnote(curves)}".rstrip()


def one_line(text: str) -> str:
    """With line breaks and all else that cannot be shown spelled out. Users name sets, rewards and metrics."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
