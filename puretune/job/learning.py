"""Which of a model's weights learn. LoRA is one more way to freeze: all but the adapters, and what is asked for."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from grad import Objective
from layers.weight_names import adapted_modules, is_lora, lora_names
from model import LoraConfig
from puretune.hf.network import Model
from puretune.hf.opening import ModelConfig
from puretune.hf.source import Read, Source
from puretune.options import Config
from puretune.template import Chat, decode, encode
from puretune.vocab import stop_ids
from safeio import require, say

_TAG = re.compile(r"(<[^<>\s]+>|\[[^\[\]\s]+\])\Z")  # other text may also stand in the middle of a reply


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


# The row of the token at which replies stop, which may be new to the model or lie in a frozen head


def _knows_token(read: Read, head: str, token: int) -> bool:
    """A row of the head that was never trained is still near zero, or the same as the unused rows around it."""
    row, near = read(head, slice(token, token + 1)), read(head, slice(max(token - 2, 0), token + 3))
    return bool(row.norm() >= 1e-3 * near.norm() and (torch.cosine_similarity(row, near) > 0.999).sum() <= 1)


def marker_to_learn(config: Config, source: Source, net: Model, chat: Chat, objective: Objective) -> str | None:
    """The text at which replies should stop, if the model cannot learn that unless it is added as a token."""
    if config.model.learn_stop is False or not net.arch or objective.needs == "scores":
        return None
    tag, stop, head = _TAG.search(chat.ending), chat.stops[0], net.stages[-1].names.get("head.weight")
    if tag and len(encode(chat, tag[0])) > 1:
        # If the vocabulary cannot grow, the model's own stop token is trained after the marker.
        return None if objective.holds_a_model or net.arch.blocks[0].layer_inputs else tag[0]

    def is_named(patterns: tuple[str, ...]) -> bool:
        return any(fnmatch.fnmatch(str(head), pattern) for pattern in patterns)

    is_frozen = is_named(config.model.freeze) or (config.lora.rank and not is_named(config.lora.also_train))
    if not (head and is_frozen) or stop in source.trained_tokens:
        return None
    is_known = stop in stop_ids(source.files) and (not source.shapes or _knows_token(net.read, head, stop))
    return None if is_known else decode(chat, [stop])


def with_marker(config: Config, marker: str) -> Config:
    return replace(config, model=replace(config.model, add_tokens=(*config.model.add_tokens, marker)))
