"""Playing episodes. `play` samples in waves: a reply for every episode that has a context, and then the next.

Between two waves, each episode gets a new context, or ends. That comes from the tools that its reply calls, from the
environment's function, or from the user's agent (agents.py).
"""

import copy
import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils._pytree import tree_map
from tqdm import tqdm

import data
import parallel
from puretune import decoding, launch
from grad import Params
from pack import Row
from puretune.decoding import Reply, SampleConfig
from puretune.files.json_rows import json_text
from puretune.job import Job
from puretune.rollout.agents import Agent, by_agent
from puretune.rollout.calls import Call, Failed, Limits, blaming, call_all, call_by_name, raise_first, try_all
from puretune.rollout.environments import Environment, Kind, Respond, call_method, is_busy
from puretune.rollout.episodes import Draw, Episode, Wave, column_names
from puretune.rollout.history import Renderer, with_answer, with_reply, with_results
from puretune.rollout.prompts import NEEDS_TURNS, new_episode, with_observation
from puretune.rollout.replies import find_reader
from puretune.rows.shapes import followed_by
from puretune.template import decode
from safeio import UserError, require, say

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
    world, chat, agree = job.world, job.tokenizer, partial(parallel.all_agree, job.world)
    keeps_cache, renderer = bool(environment) and max_turns > 1, _renderer(job)
    if not isinstance(environment, Environment):
        environment = Environment({None: Kind(respond=environment)})
    begun = _begin(job, renderer, environment, parallel.share(world, rows), parallel.share(world, seeds), group_size)

    def sample(wave: Wave) -> list[Reply]:
        contexts, pictures = [one.context or [] for one, _, _ in wave], [one.row.pictures for one, _, _ in wave]
        each_seed, configs = [seed for _, seed, _ in wave], [its_config for _, _, its_config in wave]
        bar.total = bar.n + sum(one.max_new_tokens for one in configs)
        how = configs or config
        return decoding.sample(net, params, contexts, each_seed, chat.stops, how, job.transport, agree, pictures)

    def draw(wave: Wave) -> list[Reply]:
        agree(False)  # ranks wait here for each other's tools, since this wait has a long timeout
        return sample(wave)

    layout, is_hidden = "{l_bar}{bar}| {elapsed}", True if world.rank else None
    bar = tqdm(desc="sampling", total=0, bar_format=layout, delay=1, leave=False, disable=is_hidden)
    with bar, decoding.session(job.net, partial(decode, chat), keeps_cache, bar.update) as net:
        drive: Any = by_agent if isinstance(environment, Agent) else _by_environment
        episodes = drive(environment, renderer, begun, draw, config, max_turns)
        while not agree(True):  # other ranks still sample, and may need this one's shards of the weights
            sample([])
    return _from_all_ranks(world, episodes)


def _renderer(job: Job) -> Renderer:
    return Renderer(job.source, job.tokenizer, job.config.data, bool(job.net.tower))


def _from_all_ranks(world: parallel.World, mine: list[Episode]) -> list[Episode]:
    """Other ranks get the turns as JSON values, and no instance, since the user's objects may not be picklable."""

    def to_send(episode: Episode) -> Episode:
        messages = json.loads(json.dumps(episode.messages, default=str, skipkeys=True))
        return episode._replace(messages=tuple(messages), environment=None, outcome=None)

    by_rank = parallel.collect(world, list(map(to_send, mine)) if world.size > 1 else [])
    return [episode for rank, sent in enumerate(by_rank) for episode in (mine if rank == world.rank else sent)]


# Beginning episodes


def check(environment: Environment | None, job: Job) -> None:
    """For `train`'s `on_plan`: refuse a template that cannot carry the tools. A dry run shows what `reset` adds."""
    if environment is None:
        return
    if any(kind.schemas for kind in environment.kinds.values()):
        find_reader(job.tokenizer, job.source)
    if job.config.dryrun and any(kind.make for kind in environment.kinds.values()):
        rows = [data.row(job.sets["train"], 0)]
        with environment.leaving():
            episode = _begin(job, _renderer(job), environment, rows, [[job.config.seed]], 1)[0]
        say(f"After reset, an episode of {episode.place} begins so:\n{decode(job.tokenizer, episode.context)}\n")


def _reset(environment: Environment, episode: Episode) -> Any:
    row = dict.fromkeys(environment.column_names) | episode.columns
    if None not in environment.kinds:
        del row["environment"]
    launch.seed_random(hash(episode.seed))
    return call_by_name(episode.environment.reset, inspect.signature(episode.environment.reset), row)


def _begin(
    job: Job, renderer: Renderer, environment: Environment, rows: Sequence[Row], seeds: Sequence[list[int]], size: int
) -> list[Episode]:
    """`size` episodes for each row, each with its own instance of the environment, ready for the first reply."""
    if not environment.column_names and any(kind.make for kind in environment.kinds.values()):
        environment.column_names = column_names(job.sets.values())
    new, makers = [], list[Any]()
    for row, seed in zip(rows, seeds, strict=True):
        kind = environment.kind_of(json.loads(row.record))
        if isinstance(environment, Agent):  # its first request will be the prompt
            episode = Episode(row, 0, "", has_own_prompt=True)
        else:
            episode = new_episode(renderer, row, kind.schemas, has_reset=bool(kind.make))
        require(kind == Kind() or not isinstance(episode.prompt, str), f"{episode.place}: {NEEDS_TURNS}")
        new += [episode._replace(index_in_group=i, seed=(*seed, i)) for i in range(size)]
        makers += [kind.make] * size

    launch.seed_random(hash(tuple(map(tuple, seeds))))  # so that each rank's tools draw other numbers
    episodes, limits = dict(enumerate(new)), environment.limits
    to_reset, observations = [i for i in episodes if makers[i]], dict[int, Any]()
    for retries_left in reversed(range(1 + limits.retries)):  # each on another instance: the last may still be at work
        instances = environment.instances([makers[i] for i in to_reset])
        episodes |= {i: new[i]._replace(environment=one) for i, one in zip(to_reset, instances, strict=True)}
        calls = [partial(_reset, environment, episodes[i]) for i in to_reset]
        results = try_all(calls, limits._replace(retries=0), stop_at_failure=not retries_left)
        observations |= dict(zip(to_reset, results, strict=False))
        to_reset = [i for i, observation in observations.items() if isinstance(observation, Failed)]
    for i, observation in observations.items():
        failure = f"--grpo.env failed to reset on {episodes[i].place}"
        raise_first([failure], [observation])
        with blaming(failure):
            episodes[i] = with_observation(renderer, environment.warn_once, episodes[i], observation)
    return list(episodes.values())


# Answering replies


def _calls(episode: Episode) -> list[dict[str, Any]]:
    """The name and the arguments of each call in the last reply."""
    return [call["function"] for call in episode.messages[-1].get("tool_calls", [])]


def _by_environment(
    environment: Environment, renderer: Renderer, begun: list[Episode], draw: Draw, config: SampleConfig, max_turns: int
) -> list[Episode]:
    """The last allowed reply gets no answer. Its calls are still run, since a reward may depend on what they do."""
    episodes = dict(enumerate(begun))
    while live := {i: episode for i, episode in episodes.items() if episode.context}:
        replies = draw([(episode, [*episode.seed, len(episode.turns)], config) for episode in live.values()])
        episodes |= {i: with_reply(renderer, live[i], reply) for i, reply in zip(live, replies, strict=True)}

        complete = {i: episodes[i] for i in live if not episodes[i].limit}  # a cut-off reply gets no answer
        calling = {i: episode for i, episode in complete.items() if _calls(episode)}
        others = {i: episode for i, episode in complete.items() if i not in calling and len(episode.turns) < max_turns}
        for i, results in _run_calls(environment, calling).items():
            episodes[i] = _answer_by_tools(renderer, environment, calling[i], results, max_turns)
        episodes |= _answer_by_function(renderer, environment, others)
    return list(episodes.values())


def _call_tool(name: str, tool: Callable[..., Any] | None, arguments: dict[str, Any]) -> Any:
    if tool is None:
        raise ValueError(f"Tool {name} not found.")  # in TRL's words
    return tool(**copy.deepcopy(arguments))  # a tool that changes its arguments must not change the conversation


def _content(result: Any) -> Any:
    """What the model is shown of a tool's result. A list that has a JSON text stays a list, as it does in TRL."""
    if isinstance(result, Failed):
        error = result.error
        result = {"error": str(error) if isinstance(error, Exception) else repr(error)}
    if hasattr(result, "getpixel"):
        return [{"type": "image", "image": result}]
    if isinstance(result, list):
        with suppress(UserError, TypeError, ValueError):
            json_text({"content": result})
            return result
    return str(result).encode(errors="backslashreplace").decode()


def _run_calls(environment: Environment, episodes: _Episodes) -> dict[int, list[Any]]:
    """For each episode, the result of each call in its last reply, or `Failed`.

    The calls run concurrently, in waves. A wave has at most one call on each instance, so that an instance's state
    does not depend on how fast its methods are.
    """
    waves: dict[int, dict[tuple[int, int], Call]] = {}
    for i, episode in episodes.items():
        methods, method_calls = environment.kind_of(episode.columns).methods, 0
        for j, call in enumerate(_calls(episode)):
            name, tool, wave = call["name"], environment.functions.get(call["name"]), 0
            if name in methods:
                tool, wave = partial(call_method, episode.environment, name), method_calls
                method_calls += 1
            waves.setdefault(wave, {})[i, j] = partial(_call_tool, name, tool, call["arguments"])

    results: dict[tuple[int, int], Any] = {}
    for _, calls in sorted(waves.items()):
        results.update(zip(calls, try_all(list(calls.values()), environment.limits), strict=True))
    return {i: [results[i, j] for j in range(len(_calls(episode)))] for i, episode in episodes.items()}


def _answer_by_tools(
    renderer: Renderer, environment: Environment, episode: Episode, results: list[Any], max_turns: int
) -> Episode:
    # A result's `__str__` is the user's code too.
    contents = try_all([partial(_content, result) for result in results], Limits(timeout=environment.limits.timeout))
    turns, errors = [], episode.tool_errors
    for call, result, content in zip(_calls(episode), results, contents, strict=True):
        errors += isinstance(result, Failed) or isinstance(content, Failed)
        if isinstance(content, Failed):
            content = str({"error": f"the result cannot be written: {type(content.error).__name__}"})
        turns.append({"role": "tool", "name": call["name"], "content": content})
    episode = episode._replace(tool_calls=episode.tool_calls + len(turns), tool_errors=errors)

    if is_busy(episode.environment):
        environment.warn_once("timeout", f"a tool's thread has run out of time on {episode.place}; {_NO_REWARD}")
        return episode._replace(messages=(*episode.messages, *turns), failure=_NO_REWARD)
    if len(episode.turns) == max_turns:
        return episode._replace(messages=(*episode.messages, *turns), limit="turns")
    with blaming(f"a tool's result cannot be shown on {episode.place}"):
        return with_results(renderer, environment.warn_once, episode, turns)


def _answer_by_function(renderer: Renderer, environment: Environment, episodes: _Episodes) -> _Episodes:
    """For the episodes whose environment is a function of (messages, row)."""
    calls = {}
    for i, episode in episodes.items():
        if respond := environment.kind_of(episode.columns).respond:
            calls[i] = f"--grpo.env failed on {episode.place}", partial(_ask, respond, episode)
    answered = {}
    for (i, (failure, _)), turns in zip(calls.items(), call_all(list(calls.values()), environment.limits), strict=True):
        with blaming(failure):
            answered[i] = with_answer(renderer, episodes[i], turns) if turns else episodes[i]
    return answered


def _ask(respond: Respond, episode: Episode) -> Any:
    """The function gets a copy. `deepcopy` could fail, since its own earlier turns may hold any object."""
    assert not isinstance(episode.prompt, str)
    messages = tree_map(lambda value: value, followed_by(episode.prompt, episode.messages))
    return respond(messages, json.loads(episode.row.record))
