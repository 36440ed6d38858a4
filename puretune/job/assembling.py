"""From the model as it was built to the one that is run: the objective's head, a tower for pictures, and precision."""

from typing import Any

import torch

from puretune import hf
from grad import Objective, Stage
from layers.traits import traits_of
from model import as_under_autocast
from puretune.decoding.sessions import Session
from puretune.hf.network import with_score_head
from puretune.images.tower import with_tower
from puretune.options import Config
from puretune.template import Chat


def max_logits(device: torch.device) -> int:
    """How many logits the head makes at a time."""
    return 2**28 if device.type == "cuda" else 2**25


def _padding(chat: Chat, source: hf.Source) -> dict[str, Any]:
    """What a reward model's config.json needs for transformers, which pads its rows.

    That scores a row at its last token that is not the pad, so the pad must be a token on which no chat ends.
    """
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    last = chat.tokenizer.encode(chat.render(turns)).ids[-1]
    usual = chat.tokenizer.token_to_id(chat.variables.get("pad_token", ""))
    special = [token for token, added in sorted(chat.tokenizer.get_added_tokens_decoder().items()) if added.special]
    changes = {"pad_token_id": next(token for token in [usual, *special, 0, 1] if token not in (None, last))}
    text = source.json("config.json").get("text_config")  # a model with a tower looks for its pad there
    return {**changes, "text_config": text | changes} if text else changes


def with_head_and_tower(
    net: hf.Model, config: Config, source: hf.Source, chat: Chat, needs: str, sees: bool
) -> hf.Model:
    """The model with all its weights: a head of one row if the objective needs scores, and a tower if it `sees`."""
    if needs == "scores":
        if traits_of(net.stages[-1].fn).head == "logprobs":
            net = with_score_head(net, source, config.seed)
        net = net._replace(config={**_padding(chat, source), **net.config})
    return with_tower(net, source, chat, is_frozen=not config.model.train_tower) if sees else net


def _last_stage(net: hf.Model, trained: list[str], objective: Objective, device: torch.device) -> Stage:
    last = hf.logit_stage(net) if objective.needs == "logits" else net.stages[-1]
    if not net.arch or traits_of(last.fn).head != "logprobs" or last.names["head.weight"] not in trained:
        return last
    # For each chunk, a trained head makes a gradient of its own full size. With a very large vocabulary, chunks are so
    # small that this would cost as much as they do. A size that the user has chosen stays.
    return last._replace(chunk=512) if last.chunk == max_logits(device) // net.arch.vocab < 256 else last


def ready_to_run(net: hf.Model, trained: list[str], objective: Objective, device: torch.device) -> hf.Model:
    """Settle what depends on which weights are trained: the head's chunks, and what stays in float32 or in 4 bits."""
    stages = [*net.stages[:-1], _last_stage(net, trained, objective, device)]
    functions = [stage.fn for stage in stages] + ([net.logits] if net.logits else [])
    # A function of the user's own may count on one dtype for everything, or the user may have chosen already.
    if all(traits_of(function).mixes_dtypes for function in functions) and not any(stage.exact for stage in stages):
        stages = as_under_autocast(stages, trained)
    if objective.float32_logits:
        stages[-1] = stages[-1]._replace(exact=(*stages[-1].exact, "head.weight"))
    packed = {name: net.packed[name] for name in net.packed.keys() - trained}
    return net._replace(stages=stages, packed=packed, session=Session())
