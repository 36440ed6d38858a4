"""Loading rewards, and scoring episodes. A reward is a function or a reward model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from functools import cache, partial
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import grad
import pack
import parallel
from puretune import feeds, hf, launch
from layers.weight_names import SCORE
from model import LoraConfig
from puretune.images.processing import Processor
from puretune.images.tower import with_tower
from puretune.job import Job
from puretune.rollout.agents import Agent
from puretune.rollout.calls import Call, Limits, call_all
from puretune.rollout.environments import Environment, call_method
from puretune.rollout.episodes import Episode, column_names
from puretune.rollout.forms import Context, Reward, as_reward
from puretune.rollout.history import whole_chat
from safeio import Address, UserError, as_user_error, require, typed, warn

_LARGEST = 1e38  # float32 holds it, and its square fits a Python float
_NO_NUMBER = TypeError, ValueError, OverflowError, RuntimeError  # what `float` may raise
_REWARD_KEYS = {"score", "by_turn"}  # of a dict that a reward returns


class Score(NamedTuple):
    """An episode's rewards. None means that a reward does not apply to the episode."""

    total: float | None  # the weighted sum of the rewards that apply
    by_name: dict[str, float | None]
    columns: dict[str, str]  # what the rewards have logged about the episode
    by_turn: tuple[float, ...] = ()  # the part of the total that each reply has earned, if a reward has said so
    at_the_end: float = 0.0  # and then the rest of the total

    def from_turn(self, turn: int) -> float | None:
        """The return from a reply on: the total, without what earlier replies have earned."""
        return self.at_the_end + sum(self.by_turn[turn:]) if self.by_turn else self.total


class Sample(NamedTuple):
    episode: Episode
    score: Score
    advantages: tuple[float, ...] = ()  # one for each reply


Group = list[Sample]  # the samples for one prompt
_Value = list[float]  # what one reward gives an episode: at its end, and then perhaps for each reply. Empty for None.


def totals(samples: Sequence[Sample], turn: int = 0) -> list[float]:
    """The rewards of the samples that have one, counted from the reply `turn` on."""
    return [found for sample in samples if (found := sample.score.from_turn(turn)) is not None]


def ties(group: Group) -> bool:
    """Whether no reply of the group has an advantage."""
    turns = range(max(len(sample.episode.turns) for sample in group))
    return all(len(set(totals(group, turn))) < 2 for turn in turns)


# Loading


def _from_model(address: str, flag: str) -> Reward:
    """Each rank holds the whole reward model, and scores its own episodes, as that model's template renders them."""
    source = hf.open_source(hf.ModelConfig(address))
    advice = "`python -m recipes.reward` trains one"
    require(SCORE in source.shapes, f"{flag} {address} is not a reward model; {advice}")
    net, chat = hf.decoder(source, LoraConfig(), score=True), hf.open_chat(source, source.template, {}, date.today())
    assert net.arch
    most, reach = net.arch.context, net.arch.reach
    processor, warn_once = Processor(source, chat), cache(partial(warn, every_rank=True))

    @cache
    def loaded(sees: bool, plain: bool, alone: parallel.World, dtype: torch.dtype) -> tuple[hf.Model, grad.Params]:
        text = hf.decoder(source, LoraConfig(), score=True, plain=True) if plain else net
        whole = with_tower(text, source, chat) if sees else text
        return whole, hf.load_weights(whole, whole.shapes, alone, dtype)

    def reward(episodes: list[Episode], context: Context) -> list[float]:
        job = context.job
        alone = parallel.World(0, 1, job.world.device)
        whole, params = loaded(bool(job.net.tower), job.config.plain, alone, job.dtype)
        transport = parallel.transport(alone, job.dtype)
        rows, scores = [], [0.0] * len(episodes)
        for episode in episodes:
            ids, pictures = whole_chat(episode, processor)
            if len(ids) > most:
                too_long = f"longer than the context of the reward model {address}, {most:,} tokens"
                require(not pictures, f"the chat of {episode.place} is {too_long}, and its pictures cannot be cut")
                warn_once(f"some chats are {too_long}; it scores only their ends")
            rows.append(pack.Row([pack.marked_at_the_end(ids[-most:])], pictures=pictures))
        for batch in pack.deal(rows, 4096, lag=0, reach=reach):
            values = grad.forward(whole.stages, params, pack.to_device(batch, alone.device), transport).tolist()
            for row, value in zip(batch["rows"], values, strict=True):
                scores[row.slot] = value
        return scores

    return Reward(address, reward, model=net)


def load_rewards(addresses: Sequence[str], flag: str) -> dict[str, Reward]:
    """The rewards, by the names that they are logged under. Errors name the `flag`. No weights are loaded yet."""
    rewards: dict[str, Reward] = {}
    for number, address in enumerate(typed(addresses, tuple[Address, ...], flag), 1):
        if ":" in address or address.endswith(".py"):
            name, reward = address.rpartition(":")[2], as_reward(address, launch.load_function(address, flag), flag)
        else:
            folder, forms = Path(address).expanduser().resolve(), "FILE.py:NAME, MODULE:NAME or a reward model's folder"
            require(folder.is_dir(), f"{flag} takes {forms}; there is no {address}")
            name = folder.parent.name if folder.name in ("export", "adapter") else folder.name
            reward = _from_model(address, flag)
        rewards[f"{name}_{number}" if name in rewards else name] = reward
    return rewards


def _own_reward(cls: Any, episodes: list[Episode], context: Context) -> Any:
    return call_method(episodes[0].environment, "get_reward") if type(episodes[0].environment) is cls else None


def rewards_of(environment: Environment | None) -> dict[str, Reward]:
    """What an agent returns; or each class's `get_reward`, under that class's name and for that class's episodes."""
    if isinstance(environment, Agent):
        address, outcomes = environment.address, lambda episodes, context: [episode.outcome for episode in episodes]
        return {address.rpartition(":")[2]: Reward(address, outcomes, logs_metrics=True)}
    classes = [kind.cls for kind in environment.kinds.values()] if environment else []
    return {
        cls.__name__: Reward(f"{cls.__name__}.get_reward", partial(_own_reward, cls), is_by_episode=True)
        for cls in classes
        if hasattr(cls, "get_reward")
    }


def reward_models(rewards: dict[str, Reward]) -> tuple[hf.Model, ...]:
    """The models among the rewards, for `capacity.Held`."""
    return tuple(reward.model for reward in rewards.values() if reward.model)


# Scoring


def _places(episodes: list[Episode]) -> str:
    places = list(dict.fromkeys(episode.place for episode in episodes))
    return ", ".join(places[:8]) + (f" and {len(places) - 8} more rows" if len(places) > 8 else "")


def _text(value: Any) -> str:
    """Text that a log can store, whatever the value is."""
    with suppress(ValueError):  # Python will not print a whole number of thousands of digits
        return str(value).encode(errors="backslashreplace").decode()
    return "a huge number"


def _number(name: str, value: Any, place: str) -> float:
    with suppress(*_NO_NUMBER):
        if not isinstance(value, str | bytes) and abs(float(value)) <= _LARGEST:
            return float(value)
    advice = f"it must give a finite number, of at most {_LARGEST:g} in size, or None"
    if callable(value):
        advice = "it makes a reward, so call it in a file of your own, and name the result"
    raise UserError(f"{name} gave {repr(value) if isinstance(value, str) else _text(value):.80} for {place}; {advice}")


def _length(values: Any) -> int | str:
    return len(values) if isinstance(values, Sequence) or np.ndim(values) else "no list of"


def _value(name: str, given: dict[str, Any], episode: Episode) -> _Value:
    score, by_turn, replies = given.get("score"), given.get("by_turn"), len(episode.turns)
    if by_turn is None:
        return [] if score is None else [_number(name, score, episode.place)]
    problem = f"{_length(by_turn)} numbers in by_turn for {episode.place}, whose episode has {replies} replies"
    require(_length(by_turn) == replies, f"{name} gave {problem}")
    return [_number(name, x, episode.place) for x in [0 if score is None else score, *by_turn]]


def _log_extras(dicts: list[dict[str, Any]], context: Context) -> None:
    """A reward may return a dict, as in verl. What is not the reward itself is logged."""
    for name in dict.fromkeys(name for extras in dicts for name in extras if name not in _REWARD_KEYS):
        context.columns[name] = [extras.get(name, "") for extras in dicts]
        numbers = [value for value in context.columns[name] if isinstance(value, int | float | np.number | np.bool_)]
        context.metrics.setdefault(name, []).extend(numbers)


def _calls(reward: Reward, episodes: list[Episode], context: Context) -> list[tuple[str, Call]]:
    parts = [[one] for one in episodes] if reward.is_by_episode or not episodes else [episodes]
    failure = f"the reward {reward.address} failed on"
    return [(f"{failure} {_places(part)}", partial(reward.function, part, context)) for part in parts]


def _values(reward: Reward, episodes: list[Episode], results: list[Any], context: Context) -> list[_Value]:
    name, values = f"the reward {reward.address}", results if reward.is_by_episode or not episodes else results[0]
    count = _length(values)
    require(count == len(episodes), f"{name} gave {count} values for {len(episodes)} replies to {_places(episodes)}")
    dicts = [value if isinstance(value, dict) and _REWARD_KEYS & value.keys() else {"score": value} for value in values]
    _log_extras(dicts, context)
    return [_value(name, given, episode) for given, episode in zip(dicts, episodes, strict=True)]


def _weighted(values: dict[str, _Value], weights: list[float], columns: dict[str, str]) -> Score:
    by_name = {name: sum(value) if value else None for name, value in values.items()}
    if not any(values.values()):
        return Score(None, by_name, columns)
    weighted = [[weight * x for x in value] for weight, value in zip(weights, values.values(), strict=True)]
    at_the_end, *by_turn = map(sum, zip_longest(*weighted, fillvalue=0.0))
    return Score(at_the_end + sum(by_turn), by_name, columns, tuple(by_turn), at_the_end)


def _all_values(
    rewards: dict[str, Reward], episodes: list[Episode], contexts: dict[str, Context], limits: Limits
) -> dict[str, list[_Value]]:
    """The functions run concurrently. Each logs into its own context, so the order in which they end does not count."""
    calls = {name: _calls(reward, episodes, contexts[name]) for name, reward in rewards.items()}
    results = iter(call_all([call for name in rewards if not rewards[name].model for call in calls[name]], limits))
    values = {}
    for name, reward in rewards.items():
        own = call_all(calls[name], Limits()) if reward.model else list(islice(results, len(calls[name])))
        values[name] = _values(reward, episodes, own, contexts[name])
    return values


def _logged(metrics: dict[str, list[Any]]) -> dict[str, list[float]]:
    """The metrics as floats. NaN is allowed, since it only says that there was nothing to measure."""
    numbers: dict[str, list[float]] = {}
    for name, values in metrics.items():
        with as_user_error(f"a reward has logged the metric {name!r}, but not as a number", *_NO_NUMBER):
            numbers[_text(name)] = [float(value) for value in values]
    return numbers


def _whole_groups(world: parallel.World, episodes: list[Episode]) -> list[Episode]:
    """This rank's share of the episodes. No group is split, since a reward may compare the replies to one prompt."""
    starts = [i for i, episode in enumerate(episodes) if i == 0 or episode.index_in_group == 0]
    return [one for a, b in parallel.share(world, list(pairwise([*starts, len(episodes)]))) for one in episodes[a:b]]


def scorer(
    job: Job,
    rewards: dict[str, Reward],
    weights: Sequence[float] = (),
    for_validation: bool = False,
    limits: Limits = Limits(),  # noqa: B008
) -> Callable[[list[Episode], int], tuple[list[Score], dict[str, float]]]:
    """Returns `score(episodes, steps_done)`, which gives each episode's score, and the metrics that rewards logged.

    `weights` are for the first rewards, and any others have a weight of 1. `for_validation` is for --val.reward: the
    rewards run only on rank 0, and get only the columns of the validation sets.
    """
    world, weights = job.world, [*weights, *[1.0] * (len(rewards) - len(weights))]
    columns_of_all = cache(partial(column_names, (job.held_out if for_validation else job.sets).values()))

    def score(episodes: list[Episode], steps_done: int) -> tuple[list[Score], dict[str, float]]:
        mine = (episodes if world.rank == 0 else []) if for_validation else _whole_groups(world, episodes)
        contexts = {name: Context(job, steps_done, columns_of_all, columns={}, metrics={}) for name in rewards}
        places = [i for i, episode in enumerate(mine) if not episode.failure]
        values = _all_values(rewards, [mine[place] for place in places], contexts, limits)
        logged = {name: column for context in contexts.values() for name, column in context.columns.items()}
        scores = [Score(None, dict.fromkeys(rewards), {})] * len(mine)
        for i, place in enumerate(places):
            columns = {_text(name): _text(column[i]) for name, column in logged.items() if i < len(column)}
            scores[place] = _weighted({name: values[name][i] for name in rewards}, weights, columns)
        metrics = [_logged(context.metrics) for context in contexts.values()]
        return parallel.join(world, scores), feeds.means(parallel.join(world, metrics))

    return score
