"""What an evaluation without training leaves: its folder, and a summary for the terminal."""

import json
import math
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import export
import hooks
import prepare
from files._finding import EVALUATION_FILES, is_evaluation
from hooks import Metrics
from job import Job
from safeio.atomic import with_nulls, write_json
from safeio.errors import require
from safeio.terminal import aligned
from validation._rows import Shown
from validation._sets import first_places, groups, held_out

_SIGNS_OF_A_RUN = ("launch.json", "checkpoints", export.STAMP, "info.json")


def check_folder(out: Path) -> None:
    """An evaluation replaces an earlier one, and nothing else."""
    is_a_run = any((out / name).exists() for name in _SIGNS_OF_A_RUN)
    advice = f"give the evaluation its own --out, such as {out / 'evaluation'}"
    require(not is_a_run, f"{out} belongs to a training run, whose records must stay as they are; {advice}")
    for path in (out / name for name in EVALUATION_FILES):
        is_free = is_evaluation(out) or not os.path.lexists(path)
        require(is_free, f"{path} is in the way, and no evaluation wrote it; choose another --out")


def _by_falling_loss(rows: list[Shown]) -> list[Shown]:
    return sorted(rows, key=lambda row: -math.inf if math.isnan(row["loss"]) else -row["loss"])


def write(job: Job, statistics: dict[str, Any], metrics: Metrics, losses: dict[str, list[Shown]]) -> None:
    record = {
        "puretune_evaluation": 1,  # the format's version; it also marks the folder
        "config": json.loads(json.dumps(asdict(job.config), default=str)),
        "data": statistics,
        "metrics": with_nulls(metrics),
        "rows": {name: list(map(with_nulls, _by_falling_loss(rows))) for name, rows in losses.items()},
    }
    write_json(job.out / "evaluation.json", record)


def with_perplexity(event: hooks.Event) -> Metrics:
    """For a loss that is the cross-entropy."""
    names = [name for name in event.metrics if name.endswith("/loss")]
    losses = torch.tensor([event.metrics[name] for name in names], dtype=torch.float64)
    return dict(zip([name.removesuffix("loss") + "perplexity" for name in names], losses.exp().tolist(), strict=True))


def table(job: Job, metrics: Metrics) -> str:
    """A column for each set and, if there are several, one for all together."""
    sets, by_prefix = held_out(job), groups(job)
    of_one_set = tuple(f"{prefix}/" for prefix in by_prefix if prefix != "val")
    names = [name.removeprefix("val/") for name in metrics if not name.startswith(of_one_set)]
    names.sort(key=lambda name: name not in ("loss", "perplexity"))
    titles = {f"val/{name}": name for name in sets} | {"val": "all"} if len(sets) > 1 else {"val": next(iter(sets))}

    counts = {"rows": {name: len(dataset.members) for name, dataset in sets.items()}}
    if job.config.val.generate:
        counts["replies"] = Counter(name for name, _ in first_places(sets, job.config.val.generate))
    cells = [["", *titles.values()]]
    for unit, by_set in counts.items():
        cells.append([unit, *(f"{sum(by_set[name] for name in by_prefix[prefix]):,}" for prefix in titles)])
    for name in names:
        values = [metrics.get(f"{prefix}/{name}") for prefix in titles]
        cells.append([name, *("-" if value is None else f"{value:.4f}" for value in values)])
    return aligned(cells, gap=2)


def preview(job: Job) -> str:
    """Each set's first rows, with what is scored between double brackets."""
    entries = [entry for rows in held_out(job).values() for entry in prepare.preview(rows, job.config.data.preview)]
    return "\n".join(prepare.show(job.tokenizer, entry) for entry in entries)


def worst(losses: dict[str, list[Shown]], count: int) -> str:
    lines = []
    for name, rows in losses.items():
        if rows and count:
            lines.append(f"\nHighest loss in {name}:")
        for row in _by_falling_loss(rows)[:count]:
            lines.append(f"  {row['loss']:7.4f}  {row['file']}:{row['line']}  {row['start']}")
    return "".join(f"{line}\n" for line in lines)
