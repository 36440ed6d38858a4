"""A run's metrics over its steps, and their table. They are read back from metrics.jsonl, so they span every resume."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import ckpt
import grad
from puretune import records
from hooks import STEP_METRICS
from puretune.folder import RunFolder
from puretune.scores import measured_on
from safeio import aligned

Point = tuple[int, float]  # a step and its value
HEADER = ["Metric", "First (step)", "Best (step)", "Last (step)"]


class Curve(NamedTuple):
    name: str
    stretches: list[list[Point]]  # a new stretch begins where the validation data or the scoring has changed
    direction: int  # 1 if higher is better, -1 if lower is, and 0 if neither

    @property
    def points(self) -> list[Point]:
        """The points that can be compared with the last one."""
        return self.stretches[-1]

    @property
    def best(self) -> Point | None:
        """The later step wins a tie, as among checkpoints."""
        if not self.direction:
            return None
        return max(self.points, key=lambda point: (self.direction * point[1], point[0]))


def _logged(path: Path) -> Iterator[tuple[str, Point]]:
    """Every finite value in metrics.jsonl, with its metric's name."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # a line that a kill cut short
                metrics = json.loads(line)
                step = int(metrics.pop("step"))
                yield from ((name, (step, float(value))) for name, value in metrics.items() if value is not None)


def _stretches(name: str, points: list[Point], changes: list[dict[str, Any]]) -> list[list[Point]]:
    starts = []
    for change in changes:
        if measured_on(name, change["was"]) != measured_on(name, change["now"]):
            starts.append(change["from_step"])
    runs = groupby(points, key=lambda point: sum(start <= point[0] for start in starts))
    return [list(stretch) for _, stretch in runs]


def read_curves(folder: RunFolder, ranking: ckpt.CkptConfig, objective: grad.Objective) -> list[Curve]:
    """The curves that show learning, without speed and the like. The metric that ranks checkpoints comes first."""
    ranked = ckpt.metric_name(ranking.metric or "")
    hidden = {f"train/{name}" for name in STEP_METRICS} - {"train/loss", ranked}
    found: dict[str, dict[int, float]] = {}
    for name, (step, value) in _logged(folder.metrics):
        if "/" in name and name not in hidden:
            found.setdefault(name, {})[step] = value

    directions = dict(ckpt.DIRECTIONS)
    if objective.ranked_by == "reward":  # a policy gradient's loss says nothing of progress
        del directions["loss"]
    changes, curves = records.validation_changes(folder.root), []
    for name in sorted(found, key=lambda name: (name != ranked, not name.startswith("val/"))):
        if name != ranked and found[name] == found.get(name.rpartition("/")[0]):
            continue  # the only reward function, which the total already shows
        direction = ckpt.direction(ranking) if name == ranked else directions.get(ckpt.kind_of(name), 0)
        curves.append(Curve(name, _stretches(name, sorted(found[name].items()), changes), direction))
    return curves


def best_values(folder: RunFolder, ranking: ckpt.CkptConfig, objective: grad.Objective) -> dict[str, float]:
    """The best value of each validation metric, and of the metric that ranks checkpoints, as best/NAME."""
    curves, ranked = read_curves(folder, ranking, objective), ckpt.metric_name(ranking.metric or "")
    scored = [curve for curve in curves if curve.name.startswith("val/") or curve.name == ranked]
    return {f"best/{curve.name}": curve.best[1] for curve in scored if curve.best}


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


def as_table(curves: list[Curve]) -> str:
    rows = [HEADER, *([one_line(curve.name), *cells(curve)] for curve in curves)]
    return f"{aligned(rows, gap=3)}\n{footnote(curves)}".rstrip()


def one_line(text: str) -> str:
    """Spell out line breaks and other unprintable characters, since users name the sets, rewards and metrics."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
