"""The forms that a reward function can have: ours, TRL's and verl's.

A function gets the arguments that its own trainer would give it. The names of its parameters say which trainer that is.
"""

import copy
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from puretune import hf
from pack import common_length
from puretune.job import Job
from puretune.rollout.calls import call_by_name, takes
from puretune.rollout.episodes import Episode
from puretune.rows import prompt_as_text
from puretune.rows.values import decoded
from puretune.template import Chat, Message, decode
from safeio import require

_TRL = {"completions", "completion_ids", "environments"}
_VERL = ["data_source", "solution_str", "ground_truth", "extra_info"]  # for a batch, each name ends in an s


class Context(NamedTuple):
    """What a reward may need besides the episodes, and where it leaves what it logs."""

    job: Job
    steps_done: int
    column_names: Callable[[], list[str]]  # of all the run's rows; a column that a row lacks is None for that row
    columns: dict[str, list[Any]]  # for the conversation tables: a value for each episode
    metrics: dict[str, list[Any]]


class Reward(NamedTuple):
    """A reward of any form, as `load_rewards` gives it to `scorer`."""

    address: str  # names the reward in errors
    function: Callable[[list[Episode], Context], Any]  # a number or None for each episode
    is_by_episode: bool = False  # the function gets one episode at a time, and returns a single value
    logs_metrics: bool = False  # it may log metrics of any name
    model: hf.Model | None = None  # if the reward is a reward model
    is_penalty: bool = False  # no reply can pass it, so it has neither an accuracy nor pass@k


def _reply_texts(chat: Chat, episode: Episode) -> list[str]:
    """Each reply as TRL and verl decode it: with no special tokens."""
    return [chat.tokenizer.decode(reply.words, skip_special_tokens=True) for _, reply in episode.turns]


def _call_as_ours(function: Callable[..., Any], episodes: list[Episode], context: Context) -> Any:
    return function(episodes[0].last_reply, json.loads(episodes[0].row.record))


# TRL


def _as_trl_has_it(chat: Chat, episode: Episode, columns: dict[str, Any]) -> tuple[Any, str | list[Message]]:
    """The prompt and the completion: text where the file's `prompt` is text, and otherwise lists of messages."""
    prompt, given, texts = episode.prompt, columns.get("prompt"), _reply_texts(chat, episode)
    if isinstance(prompt, str):
        return prompt, "".join(texts)
    if isinstance(given, str) and len(prompt.messages) == 1 and prompt_as_text({"prompt": given}, None):
        return prompt.messages[0]["content"] if episode.has_own_prompt else given, "".join(texts)
    is_in_trls_form = isinstance(given, list) and all(isinstance(turn, dict) and "role" in turn for turn in given)
    plain = dict(zip([decode(chat, reply.words) for _, reply in episode.turns], texts, strict=True))
    turns = [dict(turn) for turn in episode.messages]
    while turns[-1]["role"] != "assistant":  # at the limit on turns, TRL does not run the last calls
        turns.pop()
    for turn in turns:
        if turn["role"] == "assistant" and str(turn.get("content")) in plain and not episode.has_tools:
            turn["content"] = plain[turn["content"]]
    return given if given and is_in_trls_form and not episode.has_own_prompt else copy.deepcopy(prompt.messages), turns


def _ids_as_trl_has_them(episode: Episode) -> list[int]:
    """The replies' ids, with the tools' results between them. Those follow a reply's stop token in the next context."""
    if not episode.has_tools or episode.is_rewritten:
        return episode.sampled_ids
    ids = []
    for (context, reply), (following, _) in pairwise(episode.turns):
        said = np.array([*context, *reply.ids[:-1]])
        rest = following[common_length(said, np.array(following)) :]
        ids += reply.ids + (rest[rest.index(reply.ids[-1]) + 1 :] if reply.ids[-1] in rest else [])
    return ids + episode.turns[-1][1].ids


def _call_as_trl(function: Callable[..., Any], signature: Signature, episodes: list[Episode], context: Context) -> Any:
    rows, schedule, step = [episode.columns for episode in episodes], context.job.schedule, context.steps_done
    pairs = [_as_trl_has_it(context.job.tokenizer, episode, row) for episode, row in zip(episodes, rows, strict=True)]
    state = SimpleNamespace(global_step=step, epoch=step / schedule.steps_per_epoch, max_steps=schedule.total_steps)
    values: dict[str, Any] = {name: [row.get(name) for row in rows] for name in context.column_names()}
    values.update(
        prompts=[prompt for prompt, _ in pairs],
        completions=[completion for _, completion in pairs],
        completion_ids=list(map(_ids_as_trl_has_them, episodes)),
        trainer_state=state,
        log_extra=lambda column, values: context.columns.update({column: list(values)}),
        log_metric=lambda name, value: context.metrics.setdefault(name, []).append(value),
    )
    if any(episode.environment is not None for episode in episodes):
        values["environments"] = [episode.environment for episode in episodes]
    return call_by_name(function, signature, values)


# verl


def _as_verl_has_it(chat: Chat, episode: Episode) -> dict[str, Any]:
    row = episode.columns
    judging, extra = (decoded(row.get(name), name) or {} for name in ("reward_model", "extra_info"))
    values = {"data_source": row.get("data_source"), "solution_str": "".join(_reply_texts(chat, episode))}
    truths = [place["ground_truth"] for place in (judging, row) if isinstance(place, dict) and "ground_truth" in place]
    return values | {"extra_info": extra} | ({"ground_truth": truths[0]} if truths else {})


def _call_as_verl(function: Callable[..., Any], signature: Signature, episodes: list[Episode], context: Context) -> Any:
    """If verl has no value for one of the first two parameters, that one gets the reply or the row, as in our form."""
    values, names = _as_verl_has_it(context.job.tokenizer, episodes[0]), list(signature.parameters)
    ours = [episodes[0].last_reply if names[0] == "reply" else values["solution_str"], episodes[0].columns]
    for parameter, value in zip(signature.parameters.values(), ours, strict=False):
        is_verls = parameter.name == "ground_truth" and "solution_str" in names
        if parameter.default is Parameter.empty and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and not is_verls:
            values.setdefault(parameter.name, value)
    return call_by_name(function, signature, values)


def _call_as_verl_batch(
    function: Callable[..., Any], signature: Signature, episodes: list[Episode], context: Context
) -> Any:
    by_episode = [_as_verl_has_it(context.job.tokenizer, episode) for episode in episodes]
    known = [name for name in _VERL if any(name in one for one in by_episode)]
    return call_by_name(function, signature, {f"{name}s": [one.get(name) for one in by_episode] for name in known})


# Which form a function has


def _has(signature: Signature, kind: Any) -> bool:
    return any(parameter.kind is kind for parameter in signature.parameters.values())


def _signatures(function: Any, depth: int = 4) -> list[Signature]:
    """The function's signature; or, if that has *args and **kwargs, the signatures of the functions that it holds.

    This sees through a decorator that lacks `functools.wraps`.
    """
    own, found = inspect.signature(function), []
    if depth and _has(own, Parameter.VAR_POSITIONAL) and _has(own, Parameter.VAR_KEYWORD):
        held = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else vars(function)
        for inner in filter(callable, held.values()):
            with suppress(ValueError, TypeError):  # a built-in may have neither a signature nor attributes
                found += _signatures(inner, depth - 1)
    return found or [own]


def _names_no_argument(signature: Signature) -> bool:
    return any(first.kind is Parameter.VAR_POSITIONAL for first in list(signature.parameters.values())[:1])


def _takes_reply_and_row(signature: Signature) -> bool:
    """TRL passes every argument by keyword, so a reward for TRL may leave the completions to its **kwargs."""
    may_be_trls = _names_no_argument(signature) or "prompts" in signature.parameters
    return takes(signature, 2) and not (may_be_trls and _has(signature, Parameter.VAR_KEYWORD))


def as_reward(address: str, function: Callable[..., Any], flag: str) -> Reward:
    own, signatures = inspect.signature(function), _signatures(function)
    for signature in signatures:
        names = signature.parameters.keys()
        if names & _TRL:
            return Reward(address, partial(_call_as_trl, function, signature), logs_metrics=True)
        if "solution_strs" in names:
            return Reward(address, partial(_call_as_verl_batch, function, signature), logs_metrics=True)
        if names & {"solution_str", "ground_truth"} and "prompts" not in names:
            return Reward(address, partial(_call_as_verl, function, signature), is_by_episode=True, logs_metrics=True)

    forms = "(reply, row), `completions` as in TRL, or `solution_str` as in verl"
    if _names_no_argument(own):  # the form that we choose may then be the wrong one
        address += f" (which should name its parameters: {forms})"
    if not any(map(_takes_reply_and_row, signatures)) and any(_has(one, Parameter.VAR_KEYWORD) for one in signatures):
        return Reward(address, partial(_call_as_trl, function, own), logs_metrics=True)
    require(takes(own, 2), f"{flag} {address} must take {forms}")
    return Reward(address, partial(_call_as_ours, function), is_by_episode=True)
