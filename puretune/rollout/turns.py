"""One turn of an episode: the model's reply, and what the tools or the environment say to it."""

import json
from functools import partial
from typing import Any

from torch.utils._pytree import tree_map

from puretune.decoding import Reply
from puretune.rollout.calls import blaming
from puretune.rollout.episodes import Episode
from puretune.rollout.history import as_the_template_shows, joined
from puretune.rollout.replies import read
from puretune.rollout.setting import Episodes, Setting
from puretune.rollout.tools import run_calls
from puretune.rows.prompts import followed_by
from puretune.template import Message, decode
from safeio import require

_TAIL = 64  # tokens of a context: enough to hold the opening of the reply


def with_reply(setting: Setting, episode: Episode, reply: Reply) -> Episode:
    chat, context, history = setting.chat, episode.context or [], list(episode.history)
    is_begun = not episode.turns and history and history[-1]["role"] == "assistant"
    begun = history.pop() if is_begun else {"role": "assistant", "content": ""}
    message: Message = {"role": "assistant", "content": decode(chat, reply.words)}
    for_template = joined(begun, message)
    if episode.has_tools:
        opening = setting.context(episode, history) if is_begun else context
        found = read(setting.reader, for_template["content"], decode(chat, opening[-_TAIL:]), episode.tools)
        plain = dict(message, content=chat.tokenizer.decode(reply.words, skip_special_tokens=True))
        message, for_template = found or (plain, joined(begun, plain))
    return episode._replace(
        turns=(*episode.turns, (context, reply)),
        messages=(*episode.messages, message),
        history=(*history, for_template),
        context=None,
        limit=None if reply.stopped else "reply",
    )


def _followed(setting: Setting, episode: Episode, turns: list[Message], is_from_tools: bool) -> Episode:
    """With the environment's turns, and the context for the next reply. Turns that leave no room are left out."""
    answered, new = setting.read_given(episode, turns)
    history = [*episode.history, *new]
    if not is_from_tools:
        history = as_the_template_shows(setting.chat, history, episode.tools, len(new), lambda: setting.reader)
    context = setting.context(answered, history)
    if len(context) >= (setting.rows.max_len or 0):
        return episode._replace(limit="length")
    return answered._replace(messages=(*episode.messages, *turns), history=tuple(history), context=context)


def _with_results(setting: Setting, episode: Episode, turns: list[Message], errors: int, is_last: bool) -> Episode:
    episode = episode._replace(tool_calls=episode.tool_calls + len(turns), tool_errors=episode.tool_errors + errors)
    if is_last:
        return episode._replace(messages=(*episode.messages, *turns), limit="turns")
    with blaming(f"a tool's result cannot be shown on {episode.place}"):
        return _followed(setting, episode, turns, is_from_tools=True)


def _respond(setting: Setting, episode: Episode) -> Any:
    prompt: Any = episode.prompt
    respond: Any = setting.kind_of(episode).respond
    copies = tree_map(lambda value: value, followed_by(prompt, episode.messages))  # its own turns may hold anything
    return respond(copies, json.loads(episode.row.record))


def _with_response(setting: Setting, episode: Episode, turns: Any) -> Episode:
    if not turns:
        return episode
    are_turns = isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns)
    require(are_turns, f"an environment returns None or a list of messages with roles, not this {type(turns).__name__}")
    return _followed(setting, episode, turns, is_from_tools=False)


def answered(setting: Setting, episodes: Episodes, is_last: bool) -> Episodes:
    """Those of the episodes that have something to hear after their reply. One that was cut off has not."""
    whole = {i: episode for i, episode in episodes.items() if not episode.limit}
    calling = {i: episode for i, episode in whole.items() if episode.messages[-1].get("tool_calls")}
    results = dict(zip(calling, run_calls(setting.environment, list(calling.values())), strict=True))
    changed = {i: _with_results(setting, calling[i], *results[i], is_last) for i in calling}
    if is_last:
        return changed
    asking = {i: episode for i, episode in whole.items() if setting.kind_of(episode).respond and i not in calling}
    respond, then = partial(_respond, setting), partial(_with_response, setting)
    return changed | setting.for_each(asking, "--grpo.env failed", respond, then)
