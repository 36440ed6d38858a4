"""A run's metrics over its steps, read back from metrics.jsonl, so that they span every resume."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import ckpt
import grad
import records
from hooks import STEP_METRICS
from job import Job

Point = tuple[int, float]  # a step and its value


class Curve(NamedTuple):
    name: str
    stretches: list[list[Point]]  # a new one begins where the data that it is measured on has changed
    direction: int  # 0 if neither way is better

    @property
    def points(self) -> list[Point]:
        """Those that compare with the last."""
        return self.stretches[-1]

    @property
    def best(self) -> Point | None:
        """The later step wins a tie, as among checkpoints."""
        if not self.direction:
            return None
        return max(self.points, key=lambda point: (self.direction * point[1], point[0]))


def _logged(path: Path) -> Iterator[tuple[str, Point]]:
    """Every finite value. The others are null in the file."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # a line that a kill cut short
                metrics = json.loads(line)
                step = int(metrics.pop("step"))
                yield from ((name, (step, float(value))) for name, value in metrics.items() if value is not None)


def _stretches(name: str, points: list[Point], changes: list[dict[str, Any]]) -> list[list[Point]]:
    starts = []
    for change in changes:
        if ckpt._measured_on(name, change["was"]) != ckpt._measured_on(name, change["now"]):
            starts.append(change["from_step"])
    runs = groupby(points, key=lambda point: sum(start <= point[0] for start in starts))
    return [list(stretch) for _, stretch in runs]


def read(job: Job) -> list[Curve]:
    """What shows how the model learns, without speed and the like. The metric that ranks checkpoints is first."""
    ranking = job.config.ckpt
    ranked = ckpt.metric_name(ranking.metric or "")
    hidden = {f"train/{name}" for name in STEP_METRICS} - {"train/loss", ranked}
    found: dict[str, dict[int, float]] = {}
    for name, (step, value) in _logged(job.out / "metrics.jsonl"):
        if "/" in name and name not in hidden:
            found.setdefault(name, {})[step] = value

    directions = dict(ckpt._DIRECTIONS)
    if grad.as_objective(job.loss).ranked_by == "reward":  # a policy gradient's loss says nothing of progress
        del directions["loss"]
    changes, curves = records.validation_changes(job.out), []
    for name in sorted(found, key=lambda name: (name != ranked, not name.startswith("val/"))):
        if name != ranked and found[name] == found.get(name.rpartition("/")[0]):
            continue  # the only reward function, which the total already shows
        direction = directions.get(ckpt._kind_of(name), 0)
        if name == ranked:
            direction = 1 if ranking.higher_is_better else -1
        curves.append(Curve(name, _stretches(name, sorted(found[name].items()), changes), direction))
    return curves
