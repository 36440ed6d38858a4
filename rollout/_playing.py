"""Playing episodes: open each, sample a reply for all that go on, let the environment answer, and so on."""

import inspect
import json
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from torch.utils._pytree import tree_map
from tqdm import tqdm

import data
import decoding
import feeds
import files
import hf
import parallel
from _internal.chat.prompts import already_rendered
from _internal.images.marking import with_image_parts
from _internal.images.processing import Processor
from _internal.images.records import take_pictures
from _internal.images.sources import EXTRA
from _internal.rows.prompts import followed_by, prompt_as_text, question_of
from data import DataConfig
from decoding import Reply, SampleConfig
from grad import Params
from job import Job
from pack import Row
from rollout._calls import blaming, by_name, call_all
from rollout._environments import Environment, Kind, Respond
from rollout._episodes import Episode, column_names
from rollout._history import as_the_template_shows, joined, read_given, rendered
from rollout._prompts import EMPTY, NEEDS_TURNS, asked, names_its_prompt, with_tools
from rollout._replies import Reader, find_reader, read
from rollout._tools import run_calls
from rows import Conversation
from safeio import UserError, require, say, warn
from template import Chat, Message, decode

_TAIL = 64  # tokens of a context: enough to hold the opening of the reply


class _Stage:
    """What episodes are played with, on this rank."""

    def __init__(self, environment: Environment, source: hf.Source, chat: Chat, rows: DataConfig, sees: bool) -> None:
        self.environment, self.chat, self.rows, self.sees = environment, chat, rows, sees
        self.processor = Processor(source, chat)

    @cached_property
    def reader(self) -> Reader:
        return find_reader(self.chat, self.processor.source)

    def kind_of(self, episode: Episode) -> Kind:
        return self.environment.kind_of(episode.columns)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.environment.warned_of:
            self.environment.warned_of.add(topic)
            warn(message, every_rank=True)

    def read_given(self, episode: Episode, turns: Sequence[Message]) -> tuple[Episode, list[Message]]:
        """The episode with these turns' pictures, and the turns as a template takes them."""
        messages, pictures = read_given(turns, self.processor, self.rows.image_folder)
        require(self.sees or not pictures, EXTRA)
        return episode._replace(row=episode.row._replace(pictures=episode.row.pictures + pictures)), messages

    def context(self, episode: Episode, history: Sequence[Message]) -> list[int]:
        spelled = self.reader.spell(list(history)) if episode.has_tools else history
        return rendered(spelled, _tools(episode), episode.row.pictures, self.processor, opens_reply=True)


def _tools(episode: Episode) -> Any:
    return None if isinstance(episode.prompt, str) else episode.prompt.tools


# Opening


def _first(stage: _Stage, row: Row) -> Episode:
    """What all of a row's episodes have in common."""
    whole, ids, fields = files.parse_json(row.record.decode()), feeds.prompt_ids(row), stage.rows.fields
    kind, record = stage.environment.kind_of(whole), whole
    try:
        record, _ = take_pictures(whole)
        said = asked(record, stage.rows, bool(kind.make), set())
    except UserError:  # a shape that only the user's own reading knows
        said = decode(stage.chat, ids)
    may_be_rendered = not row.pictures and said is not EMPTY
    if (
        isinstance(said, Conversation)
        and may_be_rendered
        and (text := already_rendered(stage.chat, record, fields, said))
    ):
        said = prompt_as_text(record, fields) or text
    if isinstance(said, str):
        require(kind == Kind(), f"{row.file}:{row.line}: {NEEDS_TURNS}")
        return Episode(row, 0, said, context=ids)

    history, mark = said.messages, stage.processor.mark if row.pictures else ""
    if row.pictures:
        marked: Any = asked(take_pictures(whole, mark)[0], stage.rows, bool(kind.make), set())
        unmarked = len(row.pictures) - sum(message["content"].count(mark) for message in marked.messages)
        history = with_image_parts(marked.messages, mark, unmarked)
    first = Episode(row, 0, with_tools(said, kind.schemas), history=tuple(history), has_tools=bool(kind.schemas))
    return first._replace(context=stage.context(first, history) if kind.schemas else ids, has_own_prompt=bool(fields))


def _with_observation(stage: _Stage, episode: Episode, observation: Any) -> Episode:
    """What `reset` returns goes on the end of the prompt's last turn."""
    prompt: Any = episode.prompt
    require(
        isinstance(observation, str | list), f"reset returns text, a list of parts or None, not {observation!r:.80}"
    )
    episode, [given] = stage.read_given(episode, [{"role": "user", "content": observation}])
    text = (
        given["content"] if isinstance(given["content"], str) else "".join(p.get("text", "") for p in given["content"])
    )
    history = episode.history
    if not names_its_prompt(episode.columns, stage.rows.fields) and not episode.row.pictures:
        if question_of(prompt).strip() not in text:
            advice = "To show a column too, call it `prompt`, or name it with --data.prompt-field"
            stage.warn_once("prompt", f"{episode.place} has no `prompt`, so the model sees only reset's text. {advice}")
        prompt, history = EMPTY._replace(tools=prompt.tools), tuple(EMPTY.messages)
    prompt = prompt._replace(messages=[*prompt.messages[:-1], joined(prompt.messages[-1], {"content": text})])
    history = (*history[:-1], joined(history[-1], given))
    context = stage.context(episode, history)
    most = stage.rows.max_len or 0
    require(len(context) < most, f"with reset's text the prompt has {len(context):,} tokens; raise --data.max-len")
    return episode._replace(prompt=prompt, history=history, context=context, has_own_prompt=True)


def _reset(environment: Environment, episode: Episode) -> Any:
    row = dict.fromkeys(environment.column_names) | episode.columns
    if None not in environment.kinds:
        del row["environment"]
    return by_name(episode.environment.reset, inspect.signature(episode.environment.reset), row)


def _opened(stage: _Stage, rows: Sequence[Row], group_size: int) -> list[Episode]:
    environment, firsts = stage.environment, [_first(stage, row) for row in rows]
    episodes = [first._replace(index_in_group=i) for first in firsts for i in range(group_size)]
    instances = environment.instances([stage.kind_of(episode) for episode in episodes])
    episodes = [episode._replace(environment=one) for episode, one in zip(episodes, instances, strict=True)]
    failures = {
        i: f"--grpo.env failed to reset on {episodes[i].place}" for i, x in enumerate(instances) if x is not None
    }
    calls = [(failure, partial(_reset, environment, episodes[i])) for i, failure in failures.items()]
    for (i, failure), observation in zip(failures.items(), call_all(calls, environment.limits), strict=True):
        with blaming(failure):
            if observation is not None:
                episodes[i] = _with_observation(stage, episodes[i], observation)
            elif episodes[i].history == tuple(EMPTY.messages):
                stage.warn_once("empty", f"{episodes[i].place} has no `prompt` and reset gives none, so it is empty")
    return episodes


# A turn


def _with_reply(stage: _Stage, episode: Episode, reply: Reply) -> Episode:
    context, history, text = episode.context or [], list(episode.history), decode(stage.chat, reply.words)
    begun = history.pop() if history and history[-1]["role"] == "assistant" else {"role": "assistant", "content": ""}
    message: Message = {"role": "assistant", "content": text}
    for_template = joined(begun, message)
    if episode.has_tools:
        opening = stage.context(episode, history) if begun["content"] else context
        found = read(stage.reader, for_template["content"], decode(stage.chat, opening[-_TAIL:]), _tools(episode))
        plain = dict(message, content=stage.chat.tokenizer.decode(reply.words, skip_special_tokens=True))
        message, for_template = found or (plain, joined(begun, plain))
    return episode._replace(
        turns=(*episode.turns, (context, reply)),
        messages=(*episode.messages, message),
        history=(*history, for_template),
        context=None,
        limit=None if reply.stopped else "reply",
    )


def _followed(stage: _Stage, episode: Episode, turns: list[Message], is_from_tools: bool) -> Episode:
    """With the environment's turns, and the context for the next reply. Turns that leave no room are left out."""
    answered, new = stage.read_given(episode, turns)
    history = [*episode.history, *new]
    if not is_from_tools:
        history = as_the_template_shows(stage.chat, history, _tools(episode), len(new), lambda: stage.reader)
    context = stage.context(answered, history)
    if len(context) >= (stage.rows.max_len or 0):
        return episode._replace(limit="length")
    return answered._replace(messages=(*episode.messages, *turns), history=tuple(history), context=context)


def _respond(function: Any, episode: Episode) -> Any:
    prompt: Any = episode.prompt
    copies = tree_map(lambda value: value, followed_by(prompt, episode.messages))
    return function(copies, json.loads(episode.row.record))


def _answered(stage: _Stage, episodes: dict[int, Episode], is_last: bool) -> dict[int, Episode]:
    """Those of the episodes that the environment has something to say to."""
    environment, answered = stage.environment, {}
    calling = {i: episode for i, episode in episodes.items() if episode.messages[-1].get("tool_calls")}
    for (i, episode), (turns, errors) in zip(
        calling.items(), run_calls(environment, list(calling.values())), strict=True
    ):
        episode = episode._replace(tool_calls=episode.tool_calls + len(turns), tool_errors=episode.tool_errors + errors)
        with blaming(f"a tool's result cannot be shown on {episode.place}"):
            ended = episode._replace(messages=(*episode.messages, *turns), limit="turns")
            answered[i] = ended if is_last else _followed(stage, episode, turns, is_from_tools=True)

    asking = {i: one for i, one in episodes.items() if stage.kind_of(one).respond and i not in calling and not is_last}
    calls = [
        (f"--grpo.env failed on {x.place}", partial(_respond, stage.kind_of(x).respond, x)) for x in asking.values()
    ]
    for (i, episode), (failure, _), turns in zip(
        asking.items(), calls, call_all(calls, environment.limits), strict=True
    ):
        with blaming(failure):
            are_turns = isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns)
            if turns and not are_turns:
                raise UserError(f"an environment returns a list of messages or None, not this {type(turns).__name__}")
            answered[i] = _followed(stage, episode, turns, is_from_tools=False) if turns else episode
    return answered


def _for_other_ranks(episode: Episode) -> Episode:
    """A user's turn may hold what cannot be sent."""
    messages = json.loads(json.dumps(episode.messages, default=str, skipkeys=True))
    return episode._replace(messages=tuple(messages), environment=None)


def _stage(job: Job, environment: Environment | Respond | None) -> _Stage:
    if not isinstance(environment, Environment):
        environment = Environment({None: Kind(respond=environment)})
    if not environment.column_names and any(kind.make for kind in environment.kinds.values()):
        environment.column_names = column_names(job.sets.values())
    return _Stage(environment, job.source, job.tokenizer, job.config.data, bool(job.net.tower))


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

    With an `Environment`, call this and score the episodes within its `leaving`.
    """
    world, chat, stage = job.world, job.tokenizer, _stage(job, environment)
    agree, my_seeds = partial(parallel.all_agree, world), parallel.share(world, seeds)
    episodes = _opened(stage, parallel.share(world, rows), group_size)
    layout, is_hidden = "{l_bar}{bar}| {elapsed}", True if world.rank else None
    bar = tqdm(desc="sampling", total=0, bar_format=layout, delay=1, leave=False, disable=is_hidden)
    with bar, decoding.session(job.net, partial(decode, chat), bool(environment) and max_turns > 1, bar.update) as net:
        for turn in range(max_turns):
            going_on = {i: episode.context for i, episode in enumerate(episodes) if episode.context}
            if agree(not going_on):  # ranks wait for each other's tools here, where no timeout is near
                break
            bar.total = bar.n + len(going_on) * config.max_new_tokens
            turn_seeds = [[*my_seeds[i // group_size], episodes[i].index_in_group, turn] for i in going_on]
            contexts, pictures = list(going_on.values()), [episodes[i].row.pictures for i in going_on]
            replies = decoding.sample(
                net, params, contexts, turn_seeds, chat.stops, config, job.transport, agree, pictures
            )
            replied = {i: _with_reply(stage, episodes[i], reply) for i, reply in zip(going_on, replies, strict=True)}
            finished = {i: episode for i, episode in replied.items() if not episode.limit}
            for i, episode in (replied | _answered(stage, finished, is_last=turn + 1 == max_turns)).items():
                episodes[i] = episode
    by_rank = parallel.collect(world, list(map(_for_other_ranks, episodes)) if world.size > 1 else [])
    return [episode for rank, sent in enumerate(by_rank) for episode in (episodes if rank == world.rank else sent)]


def check(environment: Environment | None, job: Job) -> None:
    """For `train`'s `on_plan`: refuse a template that cannot carry the tools. A dry run shows what `reset` adds."""
    stage = _stage(job, environment)
    if stage.environment.has_tools:
        find_reader(stage.chat, job.source)
    if job.config.dryrun and any(kind.make for kind in stage.environment.kinds.values()):
        with stage.environment.leaving():
            [episode] = _opened(stage, [data.row(job.sets["train"], 0)], 1)
        say(f"After reset, an episode of {episode.place} begins so:\n{decode(stage.chat, episode.context)}\n")
