"""Let a model learn to stop where its template ends a reply, with a marker that is new to it or under a frozen head."""

import re
from dataclasses import replace
from fnmatch import fnmatch

import torch

from puretune import hf
from grad import Objective
from puretune.options import Config
from puretune.template import Chat, decode, encode

_TAG = re.compile(r"(<[^<>\s]+>|\[[^\[\]\s]+\])\Z")  # other text may also stand in the middle of a reply


def _knows_token(read: hf.Read, head: str, token: int) -> bool:
    """A row of the head that was never trained is still near zero, or the same as the unused rows around it."""
    row, near = read(head, slice(token, token + 1)), read(head, slice(max(token - 2, 0), token + 3))
    return bool(row.norm() >= 1e-3 * near.norm() and (torch.cosine_similarity(row, near) > 0.999).sum() <= 1)


def marker_to_learn(config: Config, source: hf.Source, net: hf.Model, chat: Chat, objective: Objective) -> str | None:
    """The text at which replies should stop, if the model cannot learn that unless it is added as a token."""
    if config.model.learn_stop is False or not net.arch or objective.needs == "scores":
        return None
    tag, stop, head = _TAG.search(chat.ending), chat.stops[0], net.stages[-1].names.get("head.weight")
    if tag and len(encode(chat, tag[0])) > 1:
        # If the vocabulary cannot grow, the model's own stop token is trained after the marker.
        return None if objective.holds_a_model or net.arch.blocks[0].layer_inputs else tag[0]

    def is_named(patterns: tuple[str, ...]) -> bool:
        return any(fnmatch(str(head), pattern) for pattern in patterns)

    is_frozen = is_named(config.model.freeze) or (config.lora.rank and not is_named(config.lora.also_train))
    if not (head and is_frozen) or stop in source.trained_tokens:
        return None
    is_known = stop in hf.stop_ids(source) and (not source.shapes or _knows_token(net.read, head, stop))
    return None if is_known else decode(chat, [stop])


def with_marker(config: Config, marker: str) -> Config:
    return replace(config, model=replace(config.model, add_tokens=(*config.model.add_tokens, marker)))
