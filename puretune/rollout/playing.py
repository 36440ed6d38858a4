"""Playing episodes. `play` is one loop: sample a reply for every episode that has a context, and let it be answered.

An answer comes from the tools that the reply calls, or else from the environment's function. It gives the episode a
new context. An episode that gets no answer has ended.
"""

import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.utils._pytree import tree_map
from tqdm import tqdm

import data
import parallel
from puretune import decoding
from grad import Params
from pack import Row
from puretune.decoding import SampleConfig
from puretune.job import Job
from puretune.rollout.calls import Limits, blaming, call_all, call_by_name
from puretune.rollout.environments import Environment, Kind, Respond, run_calls
from puretune.rollout.episodes import Episode, column_names
from puretune.rollout.history import Renderer, with_answer, with_reply
from puretune.rollout.prompts import NEEDS_TURNS, new_episode, with_observation
from puretune.rollout.replies import find_reader
from puretune.rows.prompts import followed_by
from puretune.template import decode
from safeio import require, say

_Episodes = dict[int, Episode]  # some of this rank's episodes, by their index among all of this rank's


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
    episodes = _begin(job, renderer, environment, parallel.share(world, rows), group_size)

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
        with environment.leaving():
            episode = _begin(job, Renderer(job), environment, [data.row(job.sets["train"], 0)], 1)[0]
        say(f"After reset, an episode of {episode.place} begins so:\n{decode(job.tokenizer, episode.context)}\n")


def _for_each(
    episodes: _Episodes,
    call: Callable[[Episode], Any],
    add: Callable[[Episode, Any], Episode],
    limits: Limits,
    failure: str,
) -> _Episodes:
    """Make the user's `call` for all episodes concurrently, and then `add` each result to its episode."""
    notes = {i: f"{failure} on {episode.place}" for i, episode in episodes.items()}
    results = call_all([(notes[i], partial(call, episode)) for i, episode in episodes.items()], limits)
    changed = {}
    for i, result in zip(episodes, results, strict=True):
        with blaming(notes[i]):
            changed[i] = add(episodes[i], result)
    return changed


def _begin(job: Job, renderer: Renderer, environment: Environment, rows: Sequence[Row], group_size: int) -> _Episodes:
    """The rows' episodes, each with its own instance of the environment, reset and ready for the first reply."""
    if not environment.column_names and any(kind.make for kind in environment.kinds.values()):
        environment.column_names = column_names(job.sets.values())

    def reset(episode: Episode) -> Any:
        row = dict.fromkeys(environment.column_names) | episode.columns
        if None not in environment.kinds:
            del row["environment"]
        return call_by_name(episode.environment.reset, inspect.signature(episode.environment.reset), row)

    new, kinds = [], []
    for row in rows:
        kind = environment.kind_of(json.loads(row.record))
        episode = new_episode(renderer, row, kind.schemas, has_reset=bool(kind.make))
        require(kind == Kind() or not isinstance(episode.prompt, str), f"{episode.place}: {NEEDS_TURNS}")
        new += [episode._replace(index_in_group=i) for i in range(group_size)]
        kinds += [kind] * group_size
    episodes = {i: new[i]._replace(environment=instance) for i, instance in enumerate(environment.instances(kinds))}
    to_reset = {i: episode for i, episode in episodes.items() if episode.environment is not None}
    observe = partial(with_observation, renderer, environment.warn_once)
    return episodes | _for_each(to_reset, reset, observe, environment.limits, "--grpo.env failed to reset")


def _calls_tools(episode: Episode) -> bool:
    return bool(episode.messages[-1].get("tool_calls"))


def _answer_by_tools(renderer: Renderer, environment: Environment, episodes: _Episodes, is_last: bool) -> _Episodes:
    """The calls of the last allowed reply are run too, since a reward may depend on what they do."""
    calling = {i: episode for i, episode in episodes.items() if _calls_tools(episode)}
    answered = {}
    for i, (turns, errors) in zip(calling, run_calls(environment, list(calling.values())), strict=True):
        episode = calling[i]
        episode = episode._replace(tool_calls=episode.tool_calls + len(turns), tool_errors=episode.tool_errors + errors)
        if is_last:
            answered[i] = episode._replace(messages=(*episode.messages, *turns), limit="turns")
        else:
            with blaming(f"a tool's result cannot be shown on {episode.place}"):
                answered[i] = with_answer(renderer, episode, turns, is_from_tools=True)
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

    def add(episode: Episode, turns: Any) -> Episode:
        if not turns:
            return episode
        are_turns = isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns)
        expected = "an environment returns None or a list of messages with roles"
        require(are_turns, f"{expected}, not this {type(turns).__name__}")
        return with_answer(renderer, episode, turns, is_from_tools=False)

    asking = {i: episode for i, episode in episodes.items() if function_of(episode) and not _calls_tools(episode)}
    return _for_each(asking, ask, add, environment.limits, "--grpo.env failed")


def _from_all_ranks(world: parallel.World, mine: list[Episode]) -> list[Episode]:
    """Other ranks get the turns as JSON values, and no instance, since the user's objects may not be picklable."""

    def to_send(episode: Episode) -> Episode:
        messages = json.loads(json.dumps(episode.messages, default=str, skipkeys=True))
        return episode._replace(messages=tuple(messages), environment=None)

    by_rank = parallel.collect(world, list(map(to_send, mine)) if world.size > 1 else [])
    return [episode for rank, sent in enumerate(by_rank) for episode in (mine if rank == world.rank else sent)]
