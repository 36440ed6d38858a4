"""A reward function gets what its own trainer would give it. Its parameters' names say which trainer that is."""

import copy
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from puretune import hf
from pack import common_length
from puretune.job import Job
from puretune.rollout.calls import by_name, takes
from puretune.rollout.episodes import Episode
from puretune.rows.prompts import prompt_as_text
from puretune.rows.values import decoded
from puretune.template import Chat, Message, decode
from safeio import require

_TRL = {"completions", "completion_ids", "environments"}
_VERL = ["data_source", "solution_str", "ground_truth", "extra_info"]  # for a batch, each has an s at its end
_Kind = inspect.Parameter


class Context(NamedTuple):
    """What a reward may need besides the episodes, and where it leaves what it logs."""

    job: Job
    steps_done: int
    column_names: Callable[[], list[str]]  # of all the run's rows, so that one that a row lacks is None for it
    columns: dict[str, list[Any]]  # for the conversation tables: a value for each episode
    metrics: dict[str, list[Any]]


class Reward(NamedTuple):
    """As `load_rewards` gives it, for `scorer`."""

    address: str
    function: Callable[[list[Episode], Context], Any]  # a number or None for each episode
    is_by_episode: bool = False  # it is given one episode at a time, and gives that one's value alone
    logs_metrics: bool = False  # it may log metrics of any name
    model: hf.Model | None = None  # if it is one


def _words(chat: Chat, episode: Episode) -> list[str]:
    """Each reply as TRL and verl decode it: with no special tokens."""
    return [chat.tokenizer.decode(reply.words, skip_special_tokens=True) for _, reply in episode.turns]


def _has(signature: inspect.Signature, kind: Any) -> bool:
    return any(parameter.kind is kind for parameter in signature.parameters.values())


def _call_as_ours(function: Callable[..., Any], episodes: list[Episode], context: Context) -> Any:
    return function(episodes[0].last_reply, json.loads(episodes[0].row.record))


# TRL


def _as_trl_has_it(chat: Chat, episode: Episode, columns: dict[str, Any]) -> tuple[Any, str | list[Message]]:
    """The prompt and the completion: text where the file's `prompt` is text, and otherwise lists of messages."""
    prompt, given, words = episode.prompt, columns.get("prompt"), _words(chat, episode)
    if isinstance(prompt, str):
        return prompt, "".join(words)
    if isinstance(given, str) and len(prompt.messages) == 1 and prompt_as_text({"prompt": given}, None):
        return prompt.messages[0]["content"] if episode.has_own_prompt else given, "".join(words)
    is_in_trls_form = isinstance(given, list) and all(isinstance(turn, dict) and "role" in turn for turn in given)
    plain = dict(zip([decode(chat, reply.words) for _, reply in episode.turns], words, strict=True))
    turns = [dict(turn) for turn in episode.messages]
    for turn in turns:
        if turn["role"] == "assistant" and str(turn.get("content")) in plain and not episode.has_tools:
            turn["content"] = plain[turn["content"]]
    return given if given and is_in_trls_form and not episode.has_own_prompt else copy.deepcopy(prompt.messages), turns


def _ids_as_trl_has_them(episode: Episode) -> list[int]:
    """With the tools' results between the replies: all that follows a reply's stop token in the next context."""
    if not episode.has_tools:
        return episode.sampled_ids
    ids = []
    for (context, reply), (following, _) in pairwise(episode.turns):
        said = np.array([*context, *reply.ids[:-1]])
        rest = following[common_length(said, np.array(following)) :]
        ids += reply.ids + (rest[rest.index(reply.ids[-1]) + 1 :] if reply.ids[-1] in rest else [])
    return ids + episode.turns[-1][1].ids


def _call_as_trl(
    function: Callable[..., Any], signature: inspect.Signature, episodes: list[Episode], context: Context
) -> Any:
    rows, schedule, step = [episode.columns for episode in episodes], context.job.schedule, context.steps_done
    pairs = [_as_trl_has_it(context.job.tokenizer, episode, row) for episode, row in zip(episodes, rows, strict=True)]
    state = SimpleNamespace(global_step=step, epoch=step / schedule.steps_per_epoch, max_steps=schedule.total_steps)
    offered: dict[str, Any] = {name: [row.get(name) for row in rows] for name in context.column_names()}
    offered.update(
        prompts=[prompt for prompt, _ in pairs],
        completions=[completion for _, completion in pairs],
        completion_ids=list(map(_ids_as_trl_has_them, episodes)),
        trainer_state=state,
        log_extra=lambda column, values: context.columns.update({column: list(values)}),
        log_metric=lambda name, value: context.metrics.setdefault(name, []).append(value),
    )
    if any(episode.environment is not None for episode in episodes):
        offered["environments"] = [episode.environment for episode in episodes]
    return by_name(function, signature, offered)


# verl


def _as_verl_has_it(chat: Chat, episode: Episode) -> dict[str, Any]:
    row = episode.columns
    judging, extra = (decoded(row.get(name), name) or {} for name in ("reward_model", "extra_info"))
    offered = {"data_source": row.get("data_source"), "solution_str": "".join(_words(chat, episode))}
    truths = [place["ground_truth"] for place in (judging, row) if isinstance(place, dict) and "ground_truth" in place]
    return offered | {"extra_info": extra} | ({"ground_truth": truths[0]} if truths else {})


def _call_as_verl(
    function: Callable[..., Any], signature: inspect.Signature, episodes: list[Episode], context: Context
) -> Any:
    """Its first two parameters may go by other names, or be ours: those are the reply and the row."""
    offered, names = _as_verl_has_it(context.job.tokenizer, episodes[0]), list(signature.parameters)
    ours = [episodes[0].last_reply if names[0] == "reply" else offered["solution_str"], episodes[0].columns]
    for parameter, value in zip(signature.parameters.values(), ours, strict=False):
        is_verls = parameter.name == "ground_truth" and "solution_str" in names
        if parameter.default is _Kind.empty and parameter.kind is _Kind.POSITIONAL_OR_KEYWORD and not is_verls:
            offered.setdefault(parameter.name, value)
    return by_name(function, signature, offered)


def _call_as_verl_batch(
    function: Callable[..., Any], signature: inspect.Signature, episodes: list[Episode], context: Context
) -> Any:
    each = [_as_verl_has_it(context.job.tokenizer, episode) for episode in episodes]
    known = [name for name in _VERL if any(name in offered for offered in each)]
    return by_name(function, signature, {f"{name}s": [offered.get(name) for offered in each] for name in known})


# Which of them


def _signatures(function: Any, depth: int = 4) -> list[inspect.Signature]:
    """Its own; or, if it takes anything, as a decorator does, those of the functions that it may hand that on to."""
    own, found = inspect.signature(function), []
    if depth and _has(own, _Kind.VAR_POSITIONAL) and _has(own, _Kind.VAR_KEYWORD):
        used = inspect.getclosurevars(function)[:2] if inspect.isfunction(function) else [vars(function)]
        for inner in filter(callable, [value for names in used for value in names.values()]):
            with suppress(ValueError, TypeError):  # a built-in may have neither a signature nor attributes
                found += _signatures(inner, depth - 1)
    return found or [own]


def bound(address: str, function: Callable[..., Any], flag: str) -> Reward:
    own, signatures = inspect.signature(function), _signatures(function)
    for signature in signatures:
        names = signature.parameters.keys()
        if names & _TRL:
            return Reward(address, partial(_call_as_trl, function, signature), logs_metrics=True)
        if "solution_strs" in names:
            return Reward(address, partial(_call_as_verl_batch, function, signature), logs_metrics=True)
        if names & {"solution_str", "ground_truth"} and "prompts" not in names:
            return Reward(address, partial(_call_as_verl, function, signature), is_by_episode=True, logs_metrics=True)
    # TRL passes everything by name, so a function of its may leave all to **kwargs.
    looks_them_up = _TRL.intersection(getattr(getattr(function, "__code__", None), "co_consts", ()))
    takes_only_names = not any(takes(one, 2) for one in signatures) and any(
        _has(one, _Kind.VAR_KEYWORD) for one in signatures
    )
    if takes_only_names or (looks_them_up and _has(own, _Kind.VAR_POSITIONAL) and _has(own, _Kind.VAR_KEYWORD)):
        return Reward(address, partial(_call_as_trl, function, own), logs_metrics=True)
    forms = "(reply, row), `completions` as in TRL, or `solution_str` as in verl"
    require(takes(own, 2), f"{flag} {address} must take {forms}")
    return Reward(address, partial(_call_as_ours, function), is_by_episode=True)
