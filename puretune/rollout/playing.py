"""Playing episodes. `play` is one loop: sample a reply for every episode that has a context, and let it be answered.

An answer comes from the tools that the reply calls, or else from the environment's function. It gives the episode a
new context. An episode that gets no answer has ended.
"""

import inspect
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.utils._pytree import tree_map
from tqdm import tqdm

import data
import parallel
from puretune import decoding, launch
from grad import Params
from pack import Row
from puretune.decoding import SampleConfig
from puretune.job import Job
from puretune.rollout.calls import Failed, blaming, call_all, call_by_name, raise_first, try_all
from puretune.rollout.environments import Environment, Kind, Respond, is_busy, run_calls
from puretune.rollout.episodes import Episode, column_names
from puretune.rollout.history import Renderer, with_answer, with_reply, with_results
from puretune.rollout.prompts import NEEDS_TURNS, new_episode, with_observation
from puretune.rollout.replies import find_reader
from puretune.rows.shapes import followed_by
from puretune.template import decode
from safeio import require, say

_Episodes = dict[int, Episode]  # some of this rank's episodes, by their index among all of this rank's
_NO_REWARD = "its instance cannot be used while it runs on, so such an episode ends with no reward"


def play(
    job: Job,
    params: Params,
    rows: list[Row],
    seeds: list[list[int]],
    config: SampleConfig,
    group_size: int = 1,
    environment: Environment | Respond | None = None,
    max_turns: int = 1,
) -> list[Episode]:
    """`group_size` episodes for each row, one group after another. A row's episodes follow from its seed.

    With an `Environment`, call this and score the episodes within `with environment.leaving():`.
    """
    world, chat, renderer = job.world, job.tokenizer, Renderer(job)
    keeps_cache = bool(environment) and max_turns > 1
    if not isinstance(environment, Environment):
        environment = Environment({None: Kind(respond=environment)})
    agree, my_seeds = partial(parallel.all_agree, world), parallel.share(world, seeds)
    episodes = _begin(job, renderer, environment, parallel.share(world, rows), my_seeds, group_size)

    layout, is_hidden = "{l_bar}{bar}| {elapsed}", True if world.rank else None
    bar = tqdm(desc="sampling", total=0, bar_format=layout, delay=1, leave=False, disable=is_hidden)
    with bar, decoding.session(job.net, partial(decode, chat), keeps_cache, bar.update) as net:
        for turn in range(max_turns):
            live = {i: episode.context for i, episode in episodes.items() if episode.context}
            if agree(not live):  # ranks wait here for each other's tools, since this wait has a long timeout
                break
            bar.total = bar.n + len(live) * config.max_new_tokens
            turn_seeds = [[*my_seeds[i // group_size], episodes[i].index_in_group, turn] for i in live]
            contexts, pictures = list(live.values()), [episodes[i].row.pictures for i in live]
            replies = decoding.sample(
                net, params, contexts, turn_seeds, chat.stops, config, job.transport, agree, pictures
            )
            episodes |= {i: with_reply(renderer, episodes[i], reply) for i, reply in zip(live, replies, strict=True)}

            complete = {i: episodes[i] for i in live if not episodes[i].limit}  # a cut-off reply gets no answer
            is_last = turn + 1 == max_turns
            episodes |= _answer_by_tools(renderer, environment, complete, is_last)
            if not is_last:
                episodes |= _answer_by_function(renderer, environment, complete)
    return _from_all_ranks(world, list(episodes.values()))


def check(environment: Environment | None, job: Job) -> None:
    """For `train`'s `on_plan`: refuse a template that cannot carry the tools. A dry run shows what `reset` adds."""
    if environment is None:
        return
    if environment.has_tools:
        find_reader(job.tokenizer, job.source)
    if job.config.dryrun and any(kind.make for kind in environment.kinds.values()):
        rows = [data.row(job.sets["train"], 0)]
        with environment.leaving():
            episode = _begin(job, Renderer(job), environment, rows, [[job.config.seed]], 1)[0]
        say(f"After reset, an episode of {episode.place} begins so:\n{decode(job.tokenizer, episode.context)}\n")


def _reset(environment: Environment, episode: Episode, seed: list[int]) -> Any:
    row = dict.fromkeys(environment.column_names) | episode.columns
    if None not in environment.kinds:
        del row["environment"]
    launch.seed_random(hash((*seed, episode.index_in_group)))
    return call_by_name(episode.environment.reset, inspect.signature(episode.environment.reset), row)


def _begin(
    job: Job, renderer: Renderer, environment: Environment, rows: Sequence[Row], seeds: Sequence[list[int]], size: int
) -> _Episodes:
    """`size` episodes for each row, each with its own instance of the environment, ready for the first reply."""
    if not environment.column_names and any(kind.make for kind in environment.kinds.values()):
        environment.column_names = column_names(job.sets.values())
    new, kinds = [], []
    for row in rows:
        kind = environment.kind_of(json.loads(row.record))
        episode = new_episode(renderer, row, kind.schemas, has_reset=bool(kind.make))
        require(kind == Kind() or not isinstance(episode.prompt, str), f"{episode.place}: {NEEDS_TURNS}")
        new += [episode._replace(index_in_group=i) for i in range(size)]
        kinds += [kind] * size

    launch.seed_random(hash(tuple(map(tuple, seeds))))  # so that each rank's tools draw other numbers
    episodes, limits = dict(enumerate(new)), environment.limits
    to_reset, observations = [i for i in episodes if kinds[i].make], dict[int, Any]()
    for retries_left in reversed(range(1 + limits.retries)):  # each on another instance: the last may still be at work
        instances = environment.instances([kinds[i] for i in to_reset])
        episodes |= {i: new[i]._replace(environment=one) for i, one in zip(to_reset, instances, strict=True)}
        calls = [partial(_reset, environment, episodes[i], seeds[i // size]) for i in to_reset]
        results = try_all(calls, limits._replace(retries=0), stop_at_failure=not retries_left)
        observations |= dict(zip(to_reset, results, strict=False))
        to_reset = [i for i, observation in observations.items() if isinstance(observation, Failed)]
    for i, observation in observations.items():
        failure = f"--grpo.env failed to reset on {episodes[i].place}"
        raise_first([failure], [observation])
        with blaming(failure):
            episodes[i] = with_observation(renderer, environment.warn_once, episodes[i], observation)
    return episodes


def _calls_tools(episode: Episode) -> bool:
    return bool(episode.messages[-1].get("tool_calls"))


def _answer_by_tools(renderer: Renderer, environment: Environment, episodes: _Episodes, is_last: bool) -> _Episodes:
    """The calls of the last allowed reply are run too, since a reward may depend on what they do."""
    calling = {i: episode for i, episode in episodes.items() if _calls_tools(episode)}
    answered = {}
    for i, (turns, errors) in zip(calling, run_calls(environment, list(calling.values())), strict=True):
        episode = calling[i]
        episode = episode._replace(tool_calls=episode.tool_calls + len(turns), tool_errors=episode.tool_errors + errors)
        if is_busy(episode.environment):
            environment.warn_once("timeout", f"a tool's thread has run out of time on {episode.place}; {_NO_REWARD}")
            answered[i] = episode._replace(messages=(*episode.messages, *turns), limit="timeout")
        elif is_last:
            answered[i] = episode._replace(messages=(*episode.messages, *turns), limit="turns")
        else:
            with blaming(f"a tool's result cannot be shown on {episode.place}"):
                answered[i] = with_results(renderer, environment.warn_once, episode, turns)
    return answered


def _answer_by_function(renderer: Renderer, environment: Environment, episodes: _Episodes) -> _Episodes:
    """For replies that call no tool, where the environment is a function of (messages, row)."""

    def function_of(episode: Episode) -> Any:
        return environment.kind_of(episode.columns).respond

    def ask(episode: Episode) -> Any:
        prompt: Any = episode.prompt
        # The function gets a copy. `deepcopy` could fail, since its own earlier turns may hold any object.
        messages = tree_map(lambda value: value, followed_by(prompt, episode.messages))
        return function_of(episode)(messages, json.loads(episode.row.record))

    asking = {i: episode for i, episode in episodes.items() if function_of(episode) and not _calls_tools(episode)}
    calls = [(f"--grpo.env failed on {episode.place}", partial(ask, episode)) for episode in asking.values()]
    answered = {}
    for i, (failure, _), turns in zip(asking, calls, call_all(calls, environment.limits), strict=True):
        with blaming(failure):
            answered[i] = with_answer(renderer, asking[i], turns) if turns else asking[i]
    return answered


def _from_all_ranks(world: parallel.World, mine: list[Episode]) -> list[Episode]:
    """Other ranks get the turns as JSON values, and no instance, since the user's objects may not be picklable."""

    def to_send(episode: Episode) -> Episode:
        messages = json.loads(json.dumps(episode.messages, default=str, skipkeys=True))
        return episode._replace(messages=tuple(messages), environment=None)

    by_rank = parallel.collect(world, list(map(to_send, mine)) if world.size > 1 else [])
    return [episode for rank, sent in enumerate(by_rank) for episode in (mine if rank == world.rank else sent)]
