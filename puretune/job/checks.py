"""Check the flags, the model and the data against each other, before anything is trained."""

import math
import shlex
from dataclasses import replace
from pathlib import Path

import ckpt
import data
from layers.weight_names import is_routed
from model import LoraConfig
from puretune.folder import has_weights
from puretune.hf import peft_folder
from puretune.hf.network import Model
from puretune.hf.opening import ModelConfig, base_of
from puretune.hf.peft_folder import Adapter
from puretune.hf.source import Source
from puretune.job.values import Job
from safeio import require, say, warn

# The model types for which transformers 5.27 has no class that scores a sequence.
NO_CLASSIFIER = {"gemma4", "gemma4_text", "granite", "idefics3", "smolvlm"}
NO_CLASSIFIER |= {"qwen2_5_vl", "qwen3_vl", "qwen3_5_moe", "qwen3_5_moe_text"}
NO_CLASSIFIER |= {"gemma4_unified", "gemma4_unified_text", "lfm2", "mistral3"}


def with_settings_of(adapter: Adapter, config: ModelConfig, lora: LoraConfig) -> tuple[ModelConfig, LoraConfig]:
    """Take rank, alpha, targets and base from the adapter. The user may give them too, as a config.toml does."""
    targets = tuple(sorted({name.split(".")[-2] for name in adapter.low_rank if not is_routed(name)}))
    has_experts = any(map(is_routed, adapter.low_rank))
    agreements = {
        f"--lora.rank {adapter.rank}": lora.rank in (0, adapter.rank),
        f"--lora.alpha {adapter.alpha:g}": lora.alpha is None or math.isclose(lora.alpha, adapter.alpha, rel_tol=1e-5),
        f"--lora.targets {' '.join(targets)}": set(lora.targets) in (set(), set(targets)),
        "--lora.no-experts": has_experts or not lora.experts,
    }
    for own, agrees in agreements.items():
        require(agrees, f"--lora.adapter brings its own {own}; leave that flag out")
    if config.source == ModelConfig.source:
        config = replace(config, source=base_of(adapter))
        say(f"The base model is the adapter's own, {config.source}.")
    return config, replace(lora, rank=adapter.rank, alpha=float(adapter.alpha), targets=targets, experts=has_experts)


def check_own_model(net: Model, source: Source, config: ModelConfig, lora: LoraConfig) -> None:
    """A model of the user's own may load the source's folder itself, and would silently miss these changes to it."""
    needs = {
        "4-bit weights": source.packed,
        "an adapter": source.adapter or peft_folder.is_adapter(source.folder),
        "--model.add-tokens": config.add_tokens,
    }
    for what, is_used in needs.items():
        require(net.arch or not is_used, f"only the built-in decoder takes {what}")
    if lora.rank and peft_folder.is_adapter(source.folder):
        say("PEFT cannot put an adapter on an adapter, so this run writes none. --lora.adapter goes on with the first.")


def check_source(config: ModelConfig) -> None:
    """A run starts from a checkpoint with its adapters merged in. Rounding that to 4 bits would undo most of them."""
    identity = ckpt.read_info(Path(config.source).expanduser()).get("identity", {})
    require(
        not (config.quantize and identity.get("--model.quantize")),
        f"{config.source} was trained over 4-bit weights. To go on in 4 bits, give its adapter to --lora.adapter: "
        "the run's adapter/ folder, or the one that export.py writes for this checkpoint.",
    )


def has_chats(dataset: data.Dataset) -> bool:
    """Plain text is trained from its second token on, and a chat is not."""
    return not all(data.row(dataset, i).sequences[0].trained[1:].all() for i in (0, -1))


def _check_lora(job: Job) -> None:
    """Earlier releases let these options pass, so a run that has begun with them goes on."""
    lora = job.config.lora
    given = {"alpha": lora.alpha, "targets": lora.targets, "experts": lora.experts, "also-train": lora.also_train}
    if not (lora.rank or has_weights(job.folder) or job.config.ckpt.branch_from):
        for name, value in given.items():
            require(not value, f"--lora.{name} needs --lora.rank; without it all weights are trained")


def check_job(job: Job) -> None:
    """The rows' tokens against the model's, and a reward model against what transformers can load."""
    arch, tokenizer, kind = job.net.arch, job.tokenizer.tokenizer, job.source.json("config.json").get("model_type")
    if arch and tokenizer.get_vocab_size() > arch.vocab:
        highest = max(int(dataset.arrays["ids"].max()) for dataset in job.sets.values())
        require(highest < arch.vocab, f"the data has the token id {highest}, but the model has only {arch.vocab} rows")
    if job.trained and job.objective.needs == "scores" and kind in NO_CLASSIFIER:
        warn(
            f"transformers has no reward model of the type {kind}, so the export will not load in "
            "AutoModelForSequenceClassification. puretune takes it, as --grpo.reward or --val.reward."
        )
    if job.trained:
        _check_lora(job)
    if job.trained and arch:
        ids = job.sets["train"].arrays["ids"]
        if unseen := [text for text in job.config.model.add_tokens if tokenizer.token_to_id(text) not in ids]:
            warn(f"--model.add-tokens: no training row has {shlex.join(unseen)}")
