"""The status file that NVIDIA TAO reads.

    TAO_API_JOB_ID=job1 TAO_API_RESULTS_DIR=results python train.py --hooks examples/tao_status.py:hook

From Python, `train(config, [tao_status("status.json")])` writes to a path of your own.
"""

import json
import math
import os
import time
from datetime import datetime, timedelta
from pathlib import Path

from puretune.hooks import Event, Hook, Metrics

PHASES = {
    "pre_validation": "validation_starting",
    "pre_validation_step": "validation_batch_start",
    "post_validation_step": "validation_batch_complete",
    "post_validation": "validation_complete",
}


def _status(event: Event) -> tuple[str, str] | None:
    if event.name == "pre_training":
        return "STARTED", f"Resuming from step {event.step}" if event.step else "Training started"
    if event.name == "post_training":
        return {
            "completed": ("SUCCESS", "Training finished"),
            "stopped": ("RUNNING", f"Stopped at step {event.step}; the same command resumes"),
            "failed": ("FAILURE", f"Training failed: {event.error!r}"),
        }[event.outcome or "failed"]
    if event.name in PHASES:
        return (
            "RUNNING",
            f"Validating, batch {event.batch_index} of {event.batch_count}" if event.batch_index else "Validating",
        )
    if event.name == "metrics" and "train/loss" in event.metrics:
        return "RUNNING", f"Step {event.step} of {event.total_steps}"
    return None


def tao_status(path: str | Path | None = None) -> Hook:
    """With no path, use the job's folder; with no job either, do nothing."""
    began, kpi = 0.0, Metrics()

    def hook(event: Event) -> None:
        nonlocal began
        job, root = os.environ.get("TAO_API_JOB_ID"), os.environ.get("TAO_API_RESULTS_DIR", "/results")
        target, status = path or (job and Path(root, job, "status.json")), _status(event)
        if event.rank or not target or not status:
            return
        began, now = time.monotonic() if event.name == "pre_training" else began, datetime.now()
        per_step = (time.monotonic() - began) / max(event.step - event.resumed_from, 1)
        kpi.update(event.metrics)
        line = {
            "date": f"{now.month}/{now.day}/{now.year}",
            "time": f"{now.hour}:{now.minute}:{now.second}",
            "status": status[0],
            "verbosity": "ERROR" if status[0] == "FAILURE" else "INFO",
            "message": status[1],
            "component": "trainer",
            "epoch": event.epoch,
            "max_epoch": event.total_epochs,
            "eta": str(timedelta(seconds=round(per_step * max(event.total_steps - event.step, 0)))),
            "time_per_epoch": str(timedelta(seconds=round(per_step * event.steps_per_epoch))),
            "kpi": {name: value for name, value in kpi.items() if math.isfinite(value)},
            **({"phase": PHASES[event.name]} if event.name in PHASES else {}),
        }
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        with open(target, "a") as file:
            file.write(json.dumps(line) + "\n")

    return hook


hook = tao_status()
