"""What the flags make of the model that a run starts from: an adapter to go on with, four bits and new tokens."""

import math
from dataclasses import replace
from typing import Any

from hf import _adapted, _new_tokens, _peft
from hf._peft import Adapter
from hf.network import Model
from hf.opening import ModelConfig, base_of, check_base
from hf.source import Source
from model import LoraConfig
from safeio.errors import require
from safeio.terminal import say


def with_settings_of(adapter: Adapter, config: ModelConfig, lora: LoraConfig) -> tuple[ModelConfig, LoraConfig]:
    """The options that an adapter brings along. A run's config.toml has them, so they may be given if they agree."""
    targets = tuple(sorted({name.split(".")[-2] for name in adapter.low_rank}))
    agreements = {
        f"--lora.rank {adapter.rank}": lora.rank in (0, adapter.rank),
        f"--lora.alpha {adapter.alpha:g}": lora.alpha is None or math.isclose(lora.alpha, adapter.alpha, rel_tol=1e-5),
        f"--lora.targets {' '.join(targets)}": set(lora.targets) in (set(), set(targets)),
    }
    for own, agrees in agreements.items():
        require(agrees, f"--lora.adapter brings its own {own}; leave that flag out")
    if config.source == ModelConfig.source:
        config = replace(config, source=base_of(adapter))
        say(f"The base model is the adapter's own, {config.source}.")
    return config, replace(lora, rank=adapter.rank, alpha=float(adapter.alpha), targets=targets)


def _continued(base: Source, adapter: Adapter) -> Source:
    require(not _peft.is_adapter(base.folder), "--lora.adapter needs a whole model as --model.source, not an adapter")
    check_base(adapter, base)
    if adapter.settings.get("lora_dropout"):
        say("The adapter's config asks for lora_dropout; puretune trains without it.")
    source = _adapted.continued(base, adapter)
    if source.adapter and source.adapter.whole:
        whole = source.adapter.whole
        say(f"The adapter has {len(whole)} whole weight(s), such as {whole[0]}. They go on training too.")
    return source


def prepared(
    source: Source, config: ModelConfig, lora: LoraConfig, adapter: Adapter | None, template: str | None
) -> Source:
    """`source` is opened, and so quantized, already."""
    if adapter:
        source = _continued(source, adapter)
    if config.add_tokens:
        source = _new_tokens.with_tokens(source, config.add_tokens, template or source.template or "")
    trains_every_row = not lora.rank and not config.freeze
    return source._replace(trained_tokens=()) if trains_every_row else source


def check(net: Model, source: Source, config: ModelConfig, lora: LoraConfig) -> None:
    """A model of the user's own may read the source's folder, and then has none of this."""
    needs = {
        "4-bit weights": source.packed,
        "an adapter": source.adapter or _peft.is_adapter(source.folder),
        "--model.add-tokens": config.add_tokens,
    }
    for what, is_used in needs.items():
        require(net.arch or not is_used, f"only the built-in decoder takes {what}")
    if lora.rank and _peft.is_adapter(source.folder):
        say("PEFT cannot put an adapter on an adapter, so this run writes none. --lora.adapter goes on with the first.")


def identity(source: Source, config: ModelConfig, lora: LoraConfig) -> dict[str, Any]:
    """Only the flags that are used, so that runs from before them resume."""
    flags = {
        "--model.train-tower": config.train_tower,
        "--model.quantize": config.quantize,
        "--model.add-tokens": list(config.add_tokens),
        "--lora.adapter": source.adapter and source.adapter.digest,
        "--lora.also-train": sorted(lora.also_train),
    }
    return {flag: value for flag, value in flags.items() if value}
