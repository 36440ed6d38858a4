"""Log to MLflow, by default in OUT/mlflow.db. Needs `pip install mlflow`.

python train.py --hooks examples/mlflow_hook.py:hook [-- custom.mlflow_uri=http://...]
"""

import re
from pathlib import Path

import mlflow
from puretune.hooks import Event, forgiving


def log(event: Event) -> None:
    if event.rank == 0 and event.name == "pre_training":
        out = Path(event.config.out).resolve()
        mlflow.set_tracking_uri(event.config.custom.get("mlflow_uri", f"sqlite:///{out}/mlflow.db"))
        mlflow.start_run(run_name=out.name)
    elif event.name == "metrics" and mlflow.active_run():
        mlflow.log_metrics({re.sub(r"[^\w./ -]", "_", name): x for name, x in event.metrics.items()}, step=event.step)
    elif event.name == "post_training":
        mlflow.end_run({"completed": "FINISHED", "stopped": "KILLED"}.get(event.outcome or "", "FAILED"))


hook = forgiving(log, "MLflow")
