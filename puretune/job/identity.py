"""What makes a run the run that it is. Checkpoints store that, and a resume compares it."""

import os
from dataclasses import asdict
from typing import Any

import data
import grad
from puretune import hf, launch, prepare
from puretune.options import Config
from puretune.scores import CONTENT, SCORING, data_key, digest, scoring_options


def _content(address: str, flag: str) -> Any:
    """What a reward model's folder holds, or the code of a function. None for any other value of an option."""
    if os.path.isdir(os.path.expanduser(address)):
        return hf.fingerprint(hf.open_source(hf.ModelConfig(address)))
    return launch.code_at(address, flag)


def _scoring(config: Config, objective: grad.Objective) -> dict[str, str]:
    """The options that score replies, and what those name: an edited reward is another reward."""
    digests = {}
    for flag, value in scoring_options(asdict(config), objective.scoring).items():
        digests[flag] = digest(value)
        addresses = [one for one in (value if isinstance(value, tuple) else [value]) if isinstance(one, str)]
        if addresses and not config.dryrun:
            digests[flag + CONTENT] = digest([_content(address, flag) for address in addresses])
    return digests


def identity(
    config: Config, source: hf.Source, sets: dict[str, data.Dataset], objective: grad.Objective
) -> dict[str, Any]:
    newer_flags = {
        "--model.train-tower": config.model.train_tower,
        "--model.quantize": config.model.quantize or source.rounded_for_adapter,
        "--model.add-tokens": list(config.model.add_tokens),
        "--lora.adapter": source.adapter and source.adapter.digest,
        "--lora.also-train": sorted(config.lora.also_train),
        "--lora.experts": config.lora.experts and config.lora.rank > 0,
        SCORING: _scoring(config, objective),  # like the validation sets, it may change at a resume
    }
    return {
        "model": None if config.dryrun else hf.fingerprint(source),  # it takes a pass over all the weights
        "objective": objective.name,
        **{data_key(name): prepare.fingerprint(dataset) for name, dataset in sets.items()},
        "--batch-size": config.batch_size,
        "--seed": config.seed,
        "--data.shuffle": config.data.shuffle,
        "--lora.rank": config.lora.rank,
        "--lora.alpha / rank": config.lora.scale,
        "--lora.targets": sorted(config.lora.targets),
        "--model.freeze": sorted(config.model.freeze),
        **{flag: value for flag, value in newer_flags.items() if value},  # so that runs from before them resume
    }
