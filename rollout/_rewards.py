"""Rewards in their three forms: NAME(reply, row), a function as TRL calls it, and a reward model's folder."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

import data
import feeds
import grad
import hf
import launch
import pack
import parallel
import states
from _internal.images.processing import Processor
from _internal.images.tower import with_tower
from _internal.plan.values import Program, Schedule
from _internal.weight_names import SCORE
from job import Job
from model import LoraConfig
from rollout._episodes import Episode, whole_chat
from safeio.errors import UserError, require


class _Call(NamedTuple):
    """What a reward may need besides the episodes, and where TRL's leave what they log."""

    program: Program
    schedule: Schedule
    steps_done: int
    column_names: Callable[[], list[str]]  # of all the run's rows, so that one that a row lacks is None for it
    columns: dict[str, list[Any]]  # for the conversation tables: a value for each episode
    metrics: dict[str, list[float]]


class Reward(NamedTuple):
    """As `load_rewards` gives it, for `scorer`."""

    address: str
    function: Callable[[list[Episode], _Call], Sequence[Any]]  # a number or None for each episode
    logs_metrics: bool = False  # it may log metrics of any name


class Score(NamedTuple):
    """An episode's. None means that a reward does not apply to it."""

    total: float | None  # the weighted sum of those that apply
    by_name: dict[str, float | None]
    columns: dict[str, str]  # what the rewards have logged about it


_event_loop = cache(asyncio.new_event_loop)  # one for all calls, since a reward may keep a client or a semaphore


def _column_names(sets: Iterable[data.Dataset]) -> list[str]:
    names: dict[str, None] = {}
    for dataset in sets:
        for i in range(len(dataset.members)):
            record = json.loads(data.row(dataset, i).record)
            names.update(dict.fromkeys(record if isinstance(record, dict) else ()))
    return list(names)


def _call_plain(function: Callable[..., Any], episodes: list[Episode], call: _Call) -> list[Any]:
    return [function(episode.last_reply, json.loads(episode.row.record)) for episode in episodes]


def _as_trl_has_it(episode: Episode, record: dict[str, Any]) -> tuple[Any, Any]:
    """The prompt and the completion: text where the file's `prompt` is text, and otherwise lists of messages."""
    prompt = episode.prompt
    if isinstance(prompt, str):
        return prompt, episode.last_reply
    if isinstance(record.get("prompt"), str) and len(prompt.messages) == 1:
        return record["prompt"], "".join(str(message.get("content") or "") for message in episode.messages)
    return prompt.messages, [dict(message) for message in episode.messages]


def _call_as_trl(function: Callable[..., Any], episodes: list[Episode], call: _Call) -> Any:
    records = [json.loads(episode.row.record) for episode in episodes]
    records = [record if isinstance(record, dict) else {} for record in records]
    pairs = [_as_trl_has_it(episode, record) for episode, record in zip(episodes, records, strict=True)]
    progress = {"global_step": call.steps_done, "epoch": call.steps_done / call.schedule.steps_per_epoch}
    arguments: dict[str, Any] = {name: [record.get(name) for record in records] for name in call.column_names()}
    arguments.update(
        prompts=[prompt for prompt, _ in pairs],
        completions=[completion for _, completion in pairs],
        completion_ids=[episode.sampled_ids for episode in episodes],
        trainer_state=SimpleNamespace(max_steps=call.schedule.total_steps, **progress),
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
    require(SCORE in source.shapes, f"{flag} {address} is not a reward model; {advice}")
    net, chat = hf.decoder(source, LoraConfig(), score=True), hf.open_chat(source, source.template, {}, date.today())
    assert net.arch
    context, reach = net.arch.context, net.arch.reach
    processor = Processor(source, chat)

    @cache
    def loaded(sees_pictures: bool, device: torch.device, dtype: torch.dtype) -> tuple[list[grad.Stage], grad.Params]:
        whole = with_tower(net, source, chat) if sees_pictures else net
        return whole.stages, states.load_weights(whole, whole.shapes, parallel.World(0, 1, device), dtype)

    def reward(episodes: list[Episode], call: _Call) -> list[float]:
        device, dtype = call.program.world.device, call.program.dtype
        stages, params = loaded(bool(call.program.net.tower), device, dtype)
        transport = parallel.transport(parallel.World(0, 1, device), dtype)
        rows, scores = [], [0.0] * len(episodes)
        for episode in episodes:
            ids, pictures = whole_chat(episode, processor, opens_reply=False)
            rows.append(pack.Row([pack.marked_at_the_end(ids[:context])], pictures=pictures))
        for batch in pack.deal(rows, 4096, lag=0, reach=reach):
            values = grad.forward(stages, params, pack.to_device(batch, device), transport).tolist()
            for row, value in zip(batch["rows"], values, strict=True):
                scores[row.slot] = value
        return scores

    return Reward(address, reward)


def _load(address: str, flag: str) -> tuple[str, Reward]:
    if ":" not in address and not address.endswith(".py"):
        folder = Path(address).expanduser().resolve()
        require(folder.is_dir(), f"{flag} takes FILE.py:NAME or a reward model's folder, and there is no {address}")
        return folder.parent.name if folder.name in ("export", "adapter") else folder.name, _from_model(address, flag)
    function = launch.load_function(address, flag)
    name, signature = address.rpartition(":")[2], inspect.signature(function)
    if signature.parameters.keys() & {"completions", "completion_ids"}:
        return name, Reward(address, partial(_call_as_trl, function), logs_metrics=True)
    try:
        signature.bind("reply", "row")
    except TypeError:
        raise UserError(f"{flag} {address} must take (reply, row), or `completions` as in TRL") from None
    return name, Reward(address, partial(_call_plain, function))


def load_rewards(addresses: Sequence[str], flag: str) -> dict[str, Reward]:
    """By the names that they are logged under. No weight is loaded yet. Errors name the `flag` that gave them."""
    rewards: dict[str, Reward] = {}
    for number, address in enumerate(addresses, 1):
        name, reward = _load(address, flag)
        rewards[f"{name}_{number}" if name in rewards else name] = reward
    return rewards


def _culprit(reward: Reward, episodes: list[Episode], call: _Call) -> str:
    """The row on which a reward fails by itself; or all rows, if it only fails on them together."""
    for episode in episodes:
        try:
            reward.function([episode], call)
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


def _values(reward: Reward, episodes: list[Episode], call: _Call) -> list[float | None]:
    if not episodes:
        return []
    try:
        values = reward.function(episodes, call)
    except Exception as error:
        error.add_note(f"the reward {reward.address} failed on {_culprit(reward, episodes, call)}")
        raise
    count = len(values) if isinstance(values, Sequence) or np.ndim(values) else "no list of"
    places = ", ".join(dict.fromkeys(episode.place for episode in episodes))
    mismatch = f"the reward {reward.address} gave {count} values for {len(episodes)} replies to {places}"
    require(count == len(episodes), mismatch)
    return [_checked(reward.address, value, episode.place) for episode, value in zip(episodes, values, strict=True)]


def _whole_groups(world: parallel.World, episodes: list[Episode]) -> list[Episode]:
    """This rank's share. A reward may compare the replies to one prompt."""
    starts = [i for i, episode in enumerate(episodes) if i == 0 or episode.index_in_group == 0]
    return [one for a, b in parallel.share(world, list(pairwise([*starts, len(episodes)]))) for one in episodes[a:b]]


def scorer(
    job: Job, rewards: dict[str, Reward], weights: Sequence[float] = (), for_validation: bool = False
) -> Callable[[list[Episode], int], tuple[list[Score], dict[str, float]]]:
    """`score(episodes, steps_done)`, which gives each episode's score, and the metrics that the rewards have logged.

    `weights` has one for each reward, or none for all 1. `for_validation` is how --val.reward is called: on rank 0
    alone, and with the columns of the validation sets alone.
    """
    program, schedule, world, weights = job.program, job.schedule, job.world, weights or [1.0] * len(rewards)
    column_names = cache(partial(_column_names, (job.held_out if for_validation else job.sets).values()))

    def score(episodes: list[Episode], steps_done: int) -> tuple[list[Score], dict[str, float]]:
        mine = (episodes if world.rank == 0 else []) if for_validation else _whole_groups(world, episodes)
        call = _Call(program, schedule, steps_done, column_names, columns={}, metrics={})
        values, scores = {name: _values(reward, mine, call) for name, reward in rewards.items()}, []
        for i in range(len(mine)):
            by_name = {name: values[name][i] for name in rewards}
            terms = [weight * x for weight, x in zip(weights, by_name.values(), strict=True) if x is not None]
            columns = {name: str(column[i]) for name, column in call.columns.items() if i < len(column)}
            scores.append(Score(sum(terms) if terms else None, by_name, columns))
        return parallel.join(world, scores), feeds.means(parallel.collect(world, call.metrics))

    return score
