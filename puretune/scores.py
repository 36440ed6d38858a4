"""What a metric's name says, and which of a run's scores compare with each other."""

import json
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ckpt import kind_of
from safeio import as_flag

SCORING = "scoring"  # in a run's identity, the digests of `scoring_options`; absent if empty, and in earlier releases
CONTENT = " (its content)"  # after a flag, this is the key of a digest of the files that the option names
_NEED_NO_SAMPLING = ("loss", "perplexity", "token_accuracy", "margin")  # measured on the replies in the data


def under(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def beside(ours: Collection[str], logged: dict[str, Any]) -> dict[str, Any]:
    """What a reward has logged. A name that is also one of ours gets the prefix logged_, so that both are kept."""
    return {f"logged_{name}" if name in ours else name: value for name, value in logged.items()}


def data_key(set_name: str) -> str:
    """The key of a data set's fingerprint in a run's identity."""
    return f"data ({set_name})"


def data_sets(identity: dict[str, Any]) -> dict[str, str]:
    """Each set's fingerprint, by its name."""
    matches = (re.fullmatch(r"data \((.+)\)", key) for key in identity)
    return {match[1]: identity[match[0]] for match in matches if match}


def scored_like(identity: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """The identity with the validation sets and the scoring of another. Those may change within one run."""
    may_change = {SCORING, *map(data_key, data_sets(identity | other))} - {data_key("train")}
    kept = {key: value for key, value in identity.items() if key not in may_change}
    return kept | {key: value for key, value in other.items() if key in may_change}


def digest(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value).encode()):08x}"


def scoring_options(options: dict[str, Any], more: Iterable[str]) -> dict[str, Any]:
    """The options that decide how replies are scored, by their flags. `options` is a config as a dict."""
    val = options.get("val", {})
    keys = ["val.generate", "val.reward", "val.max_new_tokens"] if val.get("generate") else []
    if val.get("samples", 1) > 1 or val.get("temperature") not in (None, "None"):
        keys += ["val.samples", "val.temperature"]
    found = {}
    for key in [*keys, *more]:
        group, name = key.split(".")
        value = options.get(group, {}).get(name)
        found[as_flag(key)] = None if value == "None" else value  # as a config.toml has it
    return found


def conditions_of(identity: dict[str, Any], assumed: Mapping[str, str] = {}) -> dict[str, str]:
    """What a score depends on besides the weights: a digest of each validation set, and of each option that scores.

    Earlier releases did not record those options, or not their content. What is missing is taken from `assumed`.
    """
    sets = {name: fingerprint for name, fingerprint in data_sets(identity).items() if name != "train"}
    flags = identity.get(SCORING, flags_among(assumed))
    return sets | {flag + CONTENT: assumed[flag + CONTENT] for flag in flags if flag + CONTENT in assumed} | flags


def flags_among(conditions: Mapping[str, str]) -> dict[str, str]:
    """The options among the conditions. The other conditions are validation sets."""
    return {key: value for key, value in conditions.items() if key.startswith("--")}


def measured_on(name: str, conditions: dict[str, str]) -> list[str]:
    """The conditions that one metric depends on: some options, and either its own validation set or all the sets.

    --val.generate is divided among the sets, so one set's reward depends on the other sets too.
    """
    flags = sorted(flags_among(conditions))
    sets = {key: value for key, value in conditions.items() if key not in flags}
    if name.startswith("train/") or name.rpartition("/")[2] in _NEED_NO_SAMPLING:
        flags = [flag for flag in flags if not flag.startswith("--val.")]
    settings = [flag + conditions[flag] for flag in flags]
    if name.startswith("train/"):
        return settings
    its_set = name.removeprefix("val/").rpartition("/")[0].partition("/")[0]
    is_its_own = its_set in sets and kind_of(name) not in ("reward", "pass@k")
    return settings + ([its_set, sets[its_set]] if is_its_own else sorted(sets.values()))


def comparable_steps(name: str, infos: dict[int, dict[str, Any]], identity: dict[str, Any] | None = None) -> list[int]:
    """The checkpoints that have measured the metric `name` under the conditions of `identity`, or of the newest."""
    now = conditions_of(identity or infos[max(infos)]["identity"]) if infos else {}
    found = {step: measured_on(name, conditions_of(info["identity"], now)) for step, info in infos.items()}
    return [step for step in infos if found[step] == measured_on(name, now)]
