"""What an evaluation without training leaves: its folder, and a summary for the terminal."""

import json
import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import hooks
from puretune import prepare
from data import Dataset
from hooks import Metrics
from puretune.folder import EVALUATION_KEY
from puretune.options import Config, ValConfig
from puretune.template import Chat
from puretune.validation.breakdown import Shown
from puretune.validation.sets import first_places, groups
from safeio import aligned, with_nulls, write_json


def _by_falling_loss(rows: list[Shown]) -> list[Shown]:
    """Samples have none, and keep their order."""
    return sorted(rows, key=lambda row: -math.inf if math.isnan(row.get("loss", 0)) else -row.get("loss", 0))


def write(
    path: Path, config: Config, statistics: dict[str, Any], metrics: Metrics, losses: dict[str, list[Shown]]
) -> None:
    record = {
        EVALUATION_KEY: 1,  # the format's version; it also marks the folder
        "config": json.loads(json.dumps(asdict(config), default=str)),
        "data": statistics,
        "metrics": with_nulls(metrics),
        "rows": {name: list(map(with_nulls, _by_falling_loss(rows))) for name, rows in losses.items()},
    }
    write_json(path, record)


def with_perplexity(event: hooks.Event) -> Metrics:
    """For a loss that is the cross-entropy."""
    names = [name for name in event.metrics if name.endswith("/loss")]
    losses = torch.tensor([event.metrics[name] for name in names], dtype=torch.float64)
    return dict(zip([name.removesuffix("loss") + "perplexity" for name in names], losses.exp().tolist(), strict=True))


def table(sets: dict[str, Dataset], val: ValConfig, metrics: Metrics) -> str:
    """A column for each set and, if there are several, one for all together."""
    by_prefix = groups(list(sets), is_alone=True)
    of_one_set = tuple(f"{prefix}/" for prefix in by_prefix if prefix != "val")
    names = [name.removeprefix("val/") for name in metrics if not name.startswith(of_one_set)]
    names.sort(key=lambda name: name not in ("loss", "perplexity"))
    titles = {f"val/{name}": name for name in sets} | {"val": "all"} if len(sets) > 1 else {"val": next(iter(sets))}

    counts = {"rows": {name: len(dataset.members) for name, dataset in sets.items()}}
    if val.generate:
        counts["replies"] = Counter(name for name, _ in first_places(sets, val.generate) * val.samples)
    cells = [["", *titles.values()]]
    for unit, by_set in counts.items():
        cells.append([unit, *(f"{sum(by_set[name] for name in by_prefix[prefix]):,}" for prefix in titles)])
    for name in names:
        values = [metrics.get(f"{prefix}/{name}") for prefix in titles]
        cells.append([name, *("-" if value is None else f"{value:.4f}" for value in values)])
    return aligned(cells, gap=2)


def preview(sets: dict[str, Dataset], chat: Chat, count: int) -> str:
    """Each set's first rows, with what is scored between double brackets."""
    entries = [entry for rows in sets.values() for entry in prepare.preview(rows, count)]
    return "\n".join(prepare.show(chat, entry) for entry in entries)


def worst(losses: dict[str, list[Shown]], count: int) -> str:
    lines = []
    for name, found in losses.items():
        rows = [row for row in found if "start" in row]
        if rows and count:
            lines.append(f"\nHighest loss in {name}:")
        for row in _by_falling_loss(rows)[:count]:
            lines.append(f"  {row['loss']:7.4f}  {row['file']}:{row['line']}  {row['start']}")
    return "".join(f"{line}\n" for line in lines)
