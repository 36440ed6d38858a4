"""Log to Comet, offline, in OUT/comet; `comet upload` sends it. Needs `pip install comet_ml`.

python train.py --hooks examples/comet_hook.py:hook
"""

from typing import Any

import comet_ml
from puretune.hooks import Event, forgiving

experiment: Any = None


def log(event: Event) -> None:
    global experiment
    if event.rank == 0 and event.name == "pre_training":
        # Without the environment's details, Comet does not go looking for a cloud provider's metadata service.
        settings = comet_ml.ExperimentConfig(offline_directory=f"{event.config.out}/comet", log_env_details=False)
        experiment = comet_ml.start(project_name="puretune", online=False, experiment_config=settings)
    elif experiment and event.name == "metrics":
        experiment.log_metrics(event.metrics, step=event.step, epoch=event.epoch)
    elif experiment and event.name == "post_training":
        experiment.end()


hook = forgiving(log, "Comet")
