"""What a metric's name says, and which of a run's scores compare with each other."""

import re
from typing import Any

# 1 where higher is better, and -1 where lower is. Other metrics have no best value.
DIRECTIONS = {"loss": -1, "perplexity": -1, "accuracy": 1, "token_accuracy": 1, "margin": 1, "reward": 1}


def under(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def kind_of(name: str) -> str:
    """What a metric measures, whatever its split, set or reward function: val/gsm/loss is a loss."""
    parts = name.split("/")[1:]
    return "reward" if "reward" in parts[:-1] else parts[-1]


def data_key(set_name: str) -> str:
    """Where a run's identity has a set's fingerprint."""
    return f"data ({set_name})"


def data_sets(identity: dict[str, Any]) -> dict[str, str]:
    """Each set's fingerprint, by its name."""
    matches = (re.fullmatch(r"data \((.+)\)", key) for key in identity)
    return {match[1]: identity[match[0]] for match in matches if match}


def validation_sets(identity: dict[str, Any]) -> dict[str, str]:
    return {name: fingerprint for name, fingerprint in data_sets(identity).items() if name != "train"}


def measured_on(name: str, sets: dict[str, str]) -> list[str]:
    """What a metric's value depends on besides the weights: its own validation set, or all of them together.

    The sets share out the replies that are generated, so a set's reward depends on the others too.
    """
    if name.startswith("train/"):
        return []
    its_set = name.removeprefix("val/").rpartition("/")[0].partition("/")[0]
    is_its_own = its_set in sets and kind_of(name) != "reward"
    return [its_set, sets[its_set]] if is_its_own else sorted(sets.values())


def comparable_metrics(name: str, infos: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Each checkpoint's metrics, by step; or none, if it has measured `name` on other data than the newest has."""
    grounds = {step: measured_on(name, validation_sets(info["identity"])) for step, info in infos.items()}
    return {step: info["metrics"] if grounds[step] == grounds[max(infos)] else {} for step, info in infos.items()}
