"""Stop when validation has not improved for a while.

    python train.py --hooks examples/early_stop.py:hook --val.every-steps 50 -- custom.patience=3

It goes by --ckpt.metric, and keeps no state: the history is in metrics.jsonl, so it survives a resume.
"""

import json
from pathlib import Path

from puretune.hooks import Event, Request

from puretune import ckpt, records


def hook(event: Event) -> Request | None:
    name = ckpt.metric_name(event.config.ckpt.metric or "")
    is_new = event.name == "metrics" and name in event.metrics
    if event.rank or not (is_new or event.name == "checkpoint_loaded"):
        return None
    changes = records.validation_changes(Path(event.config.out))  # scores from before one do not compare
    first = changes[-1]["from_step"] if changes else 0
    with open(Path(event.config.out, "metrics.jsonl")) as file:
        lines = [line for line in map(json.loads, file) if name in line and line["step"] >= first]
    history = [ckpt.score(event.config.ckpt, line) for line in lines]
    scores = [float("-inf") if score is None else score for score in history]
    since_best = len(scores) - 1 - scores.index(max(scores)) if scores else 0
    return Request.STOP if since_best >= event.config.custom.get("patience", 3) else None
