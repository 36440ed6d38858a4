"""Loading rewards, and scoring episodes. A reward is a function or a reward model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from functools import cache, partial
from itertools import islice, pairwise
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
from puretune.rollout.calls import Call, Limits, call_all
from puretune.rollout.environments import Environment, call_method
from puretune.rollout.episodes import Episode, column_names
from puretune.rollout.forms import Context, Reward, as_reward
from puretune.rollout.history import whole_chat
from safeio import UserError, require, warn

_LARGEST = 1e38  # float32 holds it, and its square fits a Python float


class Score(NamedTuple):
    """An episode's rewards. None means that a reward does not apply to the episode."""

    total: float | None  # the weighted sum of the rewards that apply
    by_name: dict[str, float | None]
    columns: dict[str, str]  # what the rewards have logged about the episode


class Sample(NamedTuple):
    episode: Episode
    score: Score  # its `total` is the reward, or None if no reward applies to the episode
    advantage: float = 0.0


Group = list[Sample]  # the samples for one prompt


def totals(samples: Sequence[Sample]) -> list[float]:
    """The rewards of the samples that have one."""
    return [sample.score.total for sample in samples if sample.score.total is not None]


def ties(group: Group) -> bool:
    return len(set(totals(group))) < 2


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
    for number, address in enumerate(addresses, 1):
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
    """The `get_reward` of each class that has one, under that class's name. It applies to that class's episodes."""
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


def _checked(name: str, value: Any, place: str) -> float | None:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if value is None or (not isinstance(value, str | bytes) and abs(float(value)) <= _LARGEST):
            return None if value is None else float(value)
    advice = f"it must give a finite number, of at most {_LARGEST:g} in size, or None"
    if callable(value):
        advice = "it makes a reward, so call it in a file of your own, and name the result"
    raise UserError(f"{name} gave {repr(value) if isinstance(value, str) else _text(value):.80} for {place}; {advice}")


def _without_extras(values: list[Any], context: Context) -> list[Any]:
    """A reward may return a dict, as in verl. Its `score` counts, and the rest is logged."""
    dicts = [value if isinstance(value, dict) and "score" in value else {} for value in values]
    for name in dict.fromkeys(name for extras in dicts for name in extras if name != "score"):
        context.columns[name] = [extras.get(name, "") for extras in dicts]
        numbers = [value for value in context.columns[name] if isinstance(value, int | float | np.number | np.bool_)]
        context.metrics.setdefault(name, []).extend(numbers)
    return [extras.get("score", value) for extras, value in zip(dicts, values, strict=True)]


def _calls(reward: Reward, episodes: list[Episode], context: Context) -> list[tuple[str, Call]]:
    parts = [[one] for one in episodes] if reward.is_by_episode or not episodes else [episodes]
    failure = f"the reward {reward.address} failed on"
    return [(f"{failure} {_places(part)}", partial(reward.function, part, context)) for part in parts]


def _values(reward: Reward, episodes: list[Episode], results: list[Any], context: Context) -> list[float | None]:
    name, values = f"the reward {reward.address}", results if reward.is_by_episode or not episodes else results[0]
    count = len(values) if isinstance(values, Sequence) or np.ndim(values) else "no list of"
    require(count == len(episodes), f"{name} gave {count} values for {len(episodes)} replies to {_places(episodes)}")
    values = _without_extras(list(values), context)
    return [_checked(name, value, episode.place) for episode, value in zip(episodes, values, strict=True)]


def _all_values(
    rewards: dict[str, Reward], episodes: list[Episode], contexts: dict[str, Context], limits: Limits
) -> dict[str, list[float | None]]:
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
        try:
            numbers[_text(name)] = [float(value) for value in values]
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise UserError(f"a reward has logged the metric {name!r}, but not as a number: {error}") from None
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
        places = [i for i, episode in enumerate(mine) if episode.limit != "timeout"]  # a thread still runs in others
        values = _all_values(rewards, [mine[place] for place in places], contexts, limits)
        logged = {name: column for context in contexts.values() for name, column in context.columns.items()}
        scores = [Score(None, dict.fromkeys(rewards), {})] * len(mine)
        for i, place in enumerate(places):
            by_name = {name: values[name][i] for name in rewards}
            terms = [weight * x for weight, x in zip(weights, by_name.values(), strict=True) if x is not None]
            columns = {_text(name): _text(column[i]) for name, column in logged.items() if i < len(column)}
            scores[place] = Score(sum(terms) if terms else None, by_name, columns)
        metrics = [_logged(context.metrics) for context in contexts.values()]
        return parallel.join(world, scores), feeds.means(parallel.join(world, metrics))

    return score
