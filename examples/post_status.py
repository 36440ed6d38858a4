"""POST a line of JSON to a URL when the run starts, validates, saves and ends.

python train.py --hooks examples/post_status.py:hook -- custom.status_url=http://127.0.0.1:8000/status
"""

import json
import math
import urllib.request

from puretune.hooks import Event, forgiving


def post(event: Event) -> None:
    if event.rank == 0 and event.name in ("pre_training", "post_validation", "checkpoint_saved", "post_training"):
        metrics = {name: value for name, value in event.metrics.items() if math.isfinite(value)}
        body = json.dumps({"event": event.name, "step": event.step, "outcome": event.outcome, "metrics": metrics})
        request = urllib.request.Request(
            event.config.custom["status_url"], body.encode(), {"Content-Type": "application/json"}
        )
        urllib.request.urlopen(request, timeout=3).close()


hook = forgiving(post, "The status URL")
