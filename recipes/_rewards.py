"""Rewards in their three forms: NAME(reply, row), a function as TRL calls it, and a reward model's folder."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

import data
import grad
import hf
import launch
import pack
import parallel
import states
from job import Job
from model import LoraConfig
from recipes._episodes import Episode, prompt_of, whole_chat
from safeio.errors import UserError, require
from vision._processing import Processor
from vision._tower import with_tower


class Call(NamedTuple):
    """What a reward may need besides the episodes, and where TRL's leave what they log."""

    job: Job
    steps_done: int
    column_names: Sequence[str]  # of all the run's rows, so that one that a row lacks is None for it
    columns: dict[str, list[Any]]  # for the conversation tables: a value for each episode
    metrics: dict[str, list[float]]


Reward = Callable[[list[Episode], Call], Sequence[Any]]  # a number or None for each episode


_event_loop = cache(asyncio.new_event_loop)  # one for all calls, since a reward may keep a client or a semaphore


def column_names(sets: Iterable[data.Dataset]) -> list[str]:
    names: dict[str, None] = {}
    for dataset in sets:
        for i in range(len(dataset.members)):
            record = json.loads(data.row(dataset, i).record)
            names.update(dict.fromkeys(record if isinstance(record, dict) else ()))
    return list(names)


def _call_plain(function: Callable[..., Any], episodes: list[Episode], call: Call) -> list[Any]:
    return [function(episode.last_reply, json.loads(episode.row.record)) for episode in episodes]


def _as_trl_has_it(episode: Episode, record: dict[str, Any], call: Call) -> tuple[Any, Any]:
    """The prompt and the completion: text where the file's `prompt` is text, and otherwise lists of messages."""
    prompt = prompt_of(episode, call.job.config.data.fields)
    if isinstance(prompt, str):
        return prompt, episode.last_reply
    if isinstance(record.get("prompt"), str) and len(prompt.messages) == 1:
        return record["prompt"], "".join(str(message.get("content") or "") for message in episode.messages)
    return prompt.messages, [dict(message) for message in episode.messages]


def _call_as_trl(function: Callable[..., Any], episodes: list[Episode], call: Call) -> Any:
    records = [json.loads(episode.row.record) for episode in episodes]
    records = [record if isinstance(record, dict) else {} for record in records]
    pairs = [_as_trl_has_it(episode, record, call) for episode, record in zip(episodes, records, strict=True)]
    progress = {"global_step": call.steps_done, "epoch": call.steps_done / call.job.steps_per_epoch}
    arguments: dict[str, Any] = {name: [record.get(name) for record in records] for name in call.column_names}
    arguments.update(
        prompts=[prompt for prompt, _ in pairs],
        completions=[completion for _, completion in pairs],
        completion_ids=[episode.sampled_ids for episode in episodes],
        trainer_state=SimpleNamespace(max_steps=call.job.total_steps, **progress),
        log_extra=lambda column, values: call.columns.update({column: list(values)}),
        log_metric=lambda name, value: call.metrics.setdefault(name, []).append(float(value)),
    )

    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        is_needed = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        require(name in arguments or not is_needed, f"it takes {name!r}, and the rows have no such column")
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    result = function(**arguments)
    return _event_loop().run_until_complete(result) if inspect.iscoroutine(result) else result


def _from_model(address: str, flag: str) -> Reward:
    """Each rank holds the whole reward model, and scores its own episodes, as that model's template renders them."""
    source = hf.open_source(hf.ModelConfig(address))
    advice = "`python -m recipes.reward` trains one"
    require("score.weight" in source.shapes, f"{flag} {address} is not a reward model; {advice}")
    net, chat = hf.decoder(source, LoraConfig(), score=True), hf.open_chat(source, source.template, {}, date.today())
    assert net.arch
    context, reach = net.arch.context, net.arch.reach
    processor = Processor(source, chat)

    @cache
    def loaded(sees_pictures: bool, device: torch.device, dtype: torch.dtype) -> tuple[list[grad.Stage], grad.Params]:
        whole = with_tower(net, source, chat) if sees_pictures else net
        return whole.stages, states.load_weights(whole, whole.shapes, parallel.World(0, 1, device), dtype)

    def reward(episodes: list[Episode], call: Call) -> list[float]:
        device, fields = call.job.world.device, call.job.config.data.fields
        stages, params = loaded(bool(call.job.net.tower), device, call.job.dtype)
        transport = parallel.transport(parallel.World(0, 1, device), call.job.dtype)
        rows, scores = [], [0.0] * len(episodes)
        for episode in episodes:
            ids, pictures = whole_chat(episode, processor, fields, opens_reply=False)
            rows.append(pack.Row([pack.marked_at_the_end(ids[:context])], pictures=pictures))
        for batch in pack.deal(rows, 4096, lag=0, reach=reach):
            values = grad.forward(stages, params, pack.to_device(batch, device), transport).tolist()
            for row, value in zip(batch["rows"], values, strict=True):
                scores[row.slot] = value
        return scores

    return reward


def _load(address: str, flag: str) -> tuple[str, Reward]:
    if ":" not in address and not address.endswith(".py"):
        folder = Path(address).expanduser().resolve()
        require(folder.is_dir(), f"{flag} takes FILE.py:NAME or a reward model's folder, and there is no {address}")
        return folder.parent.name if folder.name in ("export", "adapter") else folder.name, _from_model(address, flag)
    function = launch.load_function(address, flag)
    name, signature = address.rpartition(":")[2], inspect.signature(function)
    if signature.parameters.keys() & {"completions", "completion_ids"}:
        return name, partial(_call_as_trl, function)
    try:
        signature.bind("reply", "row")
    except TypeError:
        raise UserError(f"{flag} {address} must take (reply, row), or `completions` as in TRL") from None
    return name, partial(_call_plain, function)


def may_log_metrics(rewards: dict[str, Reward]) -> bool:
    return any(getattr(reward, "func", None) is _call_as_trl for reward in rewards.values())


def load(addresses: Sequence[str], flag: str = "--grpo.reward") -> dict[str, Reward]:
    """By the names that they are logged under. No weight is loaded yet."""
    rewards: dict[str, Reward] = {}
    for number, address in enumerate(addresses, 1):
        name, reward = _load(address, flag)
        rewards[f"{name}_{number}" if name in rewards else name] = reward
    return rewards


def _culprit(reward: Reward, episodes: list[Episode], call: Call) -> str:
    """The row on which a reward fails by itself; or all rows, if it only fails on them together."""
    for episode in episodes:
        try:
            reward([episode], call)
        except Exception:
            return episode.place
    return ", ".join(dict.fromkeys(episode.place for episode in episodes))


def _checked(name: str, value: Any, place: str) -> float | None:
    try:
        if value is None or (not isinstance(value, str) and math.isfinite(value)):
            return None if value is None else float(value)
    except (TypeError, ValueError):
        pass
    raise UserError(f"the reward {name} gave {value!r:.80} for {place}; it must give a finite number, or None")


def score(rewards: dict[str, Reward], episodes: list[Episode], call: Call) -> list[dict[str, float | None]]:
    """Each episode's rewards by name. None means that a function does not apply to it."""
    scores: list[dict[str, float | None]] = [{} for _ in episodes]
    for name, reward in rewards.items() if episodes else ():
        try:
            values = reward(episodes, call)
        except Exception as error:
            error.add_note(f"the reward {name} failed on {_culprit(reward, episodes, call)}")
            raise
        count = len(values) if isinstance(values, Sequence) or np.ndim(values) else "no list of"
        places = ", ".join(dict.fromkeys(episode.place for episode in episodes))
        require(
            count == len(episodes), f"the reward {name} gave {count} values for {len(episodes)} replies to {places}"
        )
        for of_episode, episode, value in zip(scores, episodes, values, strict=True):
            of_episode[name] = _checked(name, value, episode.place)
    return scores
