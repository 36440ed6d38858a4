"""Stop when validation has not improved for a while.

    python train.py --hooks examples/early_stop.py:hook --val.every-steps 50 -- custom.patience=3

It goes by --ckpt.metric, and keeps no state: the history is in metrics.jsonl, so it survives a resume.
"""

import json
from pathlib import Path

import ckpt
from hooks import Event, Request


def hook(event: Event) -> Request | None:
    name = ckpt.metric_name(event.config.ckpt.metric or "")
    is_new = event.name == "metrics" and name in event.metrics
    if event.rank or not (is_new or event.name == "checkpoint_loaded"):
        return None
    with open(Path(event.config.out, "metrics.jsonl")) as file:
        history = [ckpt.score(event.config.ckpt, line) for line in map(json.loads, file) if name in line]
    scores = [float("-inf") if score is None else score for score in history]
    since_best = len(scores) - 1 - scores.index(max(scores)) if scores else 0
    return Request.STOP if since_best >= event.config.custom.get("patience", 3) else None
