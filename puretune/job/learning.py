"""Which of a model's weights learn. LoRA is one more way to freeze: all but the adapters, and what is asked for."""

import fnmatch
from collections.abc import Sequence

from layers.weight_names import adapted_modules, is_lora, lora_names
from model import LoraConfig
from puretune.hf.network import Model
from puretune.hf.opening import ModelConfig
from puretune.hf.source import Source
from safeio import require, say


def _matching(flag: str, patterns: Sequence[str], names: list[str], net: Model) -> set[str]:
    found = set()
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern)
        means_a_tied_head = net.arch and net.arch.tied and "lm_head" in pattern
        advice = " This model's head is its embedding, and goes by that name." if means_a_tied_head else ""
        require(matches, f"{flag} {pattern} matches none of {', '.join(names[:12])}, ...{advice}")
        found.update(matches)
    return found


def _beside_adapters(net: Model, source: Source, lora: LoraConfig) -> set[str]:
    """The base model's own weights that are trained in full."""
    own = [name for name in net.shapes if not is_lora(name) and name not in (*net.tower, *net.buffers)]
    whole = _matching("--lora.also-train", lora.also_train, own, net)
    for name in source.adapter.whole if source.adapter else ():
        is_unused = name in net.buffers or (name == "lm_head.weight" and name not in net.shapes)
        require(name in own or is_unused, f"--lora.adapter has the saved weight {name}, which cannot be trained here")
        whole.add(name)
    return whole


def learning(net: Model, source: Source, lora: LoraConfig, config: ModelConfig) -> list[str]:
    require(lora.rank or not lora.also_train, "--lora.also-train needs --lora.rank; without it all weights are trained")
    require(lora.rank or not config.quantize, "--model.quantize is for frozen weights, so it needs --lora.rank")
    require(net.tower or not config.train_tower, "--model.train-tower needs rows with pictures")
    token_rows = {name for name in net.shapes if source.trained_tokens and name.endswith(".rows")}
    frozen = set(net.buffers)
    if lora.rank:
        kept = {*net.fresh, *_beside_adapters(net, source, lora)}
        frozen.update(name for name in net.shapes if not is_lora(name) and name not in kept)
    if net.packed and not lora.rank:
        say("--lora.rank is 0, so the model's 4-bit weights are unpacked to be trained")
    frozen = frozen.difference(net.tower) if config.train_tower else frozen.union(net.tower)
    named = _matching("--model.freeze", config.freeze, list(net.shapes), net)
    frozen = frozen.union(named) - token_rows

    if source.adapter:  # a checkpoint takes all that is frozen from the base
        lost = sorted(named & {*source.adapter.halves, *source.adapter.whole})
        require(not lost, f"--model.freeze cannot freeze what --lora.adapter has trained, such as {lost[:1]}")
    pairs = map(lora_names, adapted_modules(net.shapes))
    require(all((a in frozen) == (b in frozen) for a, b in pairs), "--model.freeze cannot split an adapter's A and B")
    require(not frozen & set(net.fresh), f"--model.freeze cannot freeze a fresh weight: {', '.join(net.fresh)}")
    require(len(frozen) < len(net.shapes), "--model.freeze and --lora.rank leave nothing to train")
    require(not frozen or config.source != "scratch", "a model from scratch has to train all its weights")
    return [name for name in net.shapes if name not in frozen]
