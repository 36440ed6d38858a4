"""Sampled episodes: one reply to a prompt, or several, with an environment's turns between them."""

import copy
import json
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import decoding
import feeds
import files
import parallel
import prepare
from _internal.chat.plain import with_bos
from _internal.chat.prompts import already_rendered
from _internal.images.marking import continued
from _internal.images.processing import Processor
from _internal.images.records import take_pictures
from _internal.picture import Pictures, digests
from _internal.rows.prompts import followed_by, prompt_as_text
from decoding import Reply, SampleConfig
from grad import Params
from job import Job
from pack import Row, Tokens
from rollout._calls import blaming, call_all
from rows import Conversation, Fields
from safeio.errors import UserError, require
from template import Chat, Message, decode, encode

Environment = Callable[[list[Message], Any], list[Message] | None]  # (all turns so far, the file's row) -> the next


class Episode(NamedTuple):
    row: Row  # the prompt's
    index_in_group: int
    prompt: Conversation | str  # text, if the file's is plain or has been through a template already
    turns: tuple[tuple[list[int], Reply], ...] = ()  # each reply, after the context that it was sampled in
    messages: tuple[Message, ...] = ()  # all that has followed the prompt
    was_cut: bool = False
    context: list[int] | None = None  # for the next reply; None once the episode has ended
    fields: Fields = None  # --data.prompt-field and --data.response-field

    @property
    def place(self) -> str:
        return f"{self.row.file}:{self.row.line}"

    @property
    def sampled_ids(self) -> list[int]:
        return [token for _, reply in self.turns for token in reply.ids]

    @property
    def last_reply(self) -> str:
        return self.messages[-1]["content"]

    def as_row(self) -> Row:
        """A sequence for each reply, with the very ids that were drawn as its targets."""
        sequences = []
        for context, reply in self.turns:
            ids = np.array([*context, *reply.ids], np.int32)
            sequences.append(Tokens(ids, np.arange(len(ids)) >= len(context)))
        return self.row._replace(sequences=sequences, numbers={})


def seeds(seed: int, step: int, split: str, rows: list[Row]) -> list[list[int]]:
    """A seed for each row, from its content. Validation gets the same ones at every step.

    --data.repeats may put a row into a step twice, and its copies must not sample alike.
    """
    found, copies = [], Counter[tuple[int, ...]]()
    for row in rows:
        content = row.sequences[0].ids.tobytes() + digests(row.pictures)
        own = seed, step if split == "train" else 0, row.line, zlib.crc32(content)
        found.append([*own, copies[own]] if copies[own] else [*own])
        copies[own] += 1
    return found


def _prompt(chat: Chat, row: Row, fields: Fields) -> Conversation | str:
    try:
        record, _ = take_pictures(files.parse_json(row.record.decode()))
        said = prepare.prompt_of(record, fields)
    except UserError:  # a shape that only the user's own reading knows
        return decode(chat, feeds.prompt_ids(row))
    if isinstance(said, Conversation) and not row.pictures and (text := already_rendered(chat, record, fields, said)):
        return prompt_as_text(record, fields) or text
    return said


def whole_chat(episode: Episode, processor: Processor, opens_reply: bool) -> tuple[list[int], Pictures]:
    """The prompt and all that has followed, rendered anew for the model whose template and processor these are."""
    if episode.row.pictures:
        return continued(processor, episode.row, episode.fields, episode.messages, opens_reply)
    chat, prompt = processor.chat, episode.prompt
    if isinstance(prompt, str):
        return encode(chat, with_bos(chat, prompt + episode.last_reply)), ()
    return encode(chat, chat.render(followed_by(prompt, episode.messages), prompt.tools, opens_reply)), ()


def _checked_turns(answer: Any) -> list[Message]:
    try:
        shown = repr(answer)
        json.dumps(answer, default=str, ensure_ascii=False, skipkeys=True).encode()
    except ValueError as error:  # half of a surrogate pair, or a number of thousands of digits
        raise UserError(f"an environment's turn cannot be written as text: {error}") from None
    are_turns = isinstance(answer, list) and all(isinstance(turn, dict) and "role" in turn for turn in answer)
    require(are_turns, f"an environment returns a list of messages or None, not {shown:.200}")
    return answer


def _answer(episode: Episode, environment: Environment, processor: Processor, max_len: int) -> Episode:
    """Let the environment follow a reply. The template renders all again, as it would at inference."""
    prompt = episode.prompt
    if isinstance(prompt, str):
        raise UserError(f"{episode.place}: --grpo.env needs a prompt with turns, and this row's is one text")
    messages, failure = copy.deepcopy(followed_by(prompt, episode.messages)), f"--grpo.env failed on {episode.place}"
    [answer] = call_all([(failure, partial(environment, messages, json.loads(episode.row.record)))])
    with blaming(failure):
        if not answer:
            return episode
        answered = episode._replace(messages=(*episode.messages, *_checked_turns(answer)))
        context, _ = whole_chat(answered, processor, opens_reply=True)
    if len(context) >= max_len:
        return episode._replace(was_cut=True)
    return answered._replace(context=context)


def _with_reply(episode: Episode, reply: Reply, text: str) -> Episode:
    turns, message = (*episode.turns, (episode.context or [], reply)), {"role": "assistant", "content": text}
    return episode._replace(context=None, turns=turns, messages=(*episode.messages, message), was_cut=not reply.stopped)


def play(
    job: Job,
    params: Params,
    rows: list[Row],
    seeds: list[list[int]],
    config: SampleConfig,
    group_size: int = 1,
    environment: Environment | None = None,
    max_turns: int = 1,
) -> list[Episode]:
    """`group_size` episodes for each row, one group after another. A row's episodes follow from its seed."""
    chat, data, agree = job.tokenizer, job.config.data, partial(parallel.all_agree, job.world)
    processor, my_seeds = Processor(job.source, chat), parallel.share(job.world, seeds)
    mine = parallel.share(job.world, rows)
    firsts = [Episode(row, 0, _prompt(chat, row, data.fields), fields=data.fields) for row in mine]
    episodes = [
        first._replace(index_in_group=i, context=feeds.prompt_ids(first.row))
        for first in firsts
        for i in range(group_size)
    ]
    bar = tqdm(
        desc="sampling",
        total=0,
        bar_format="{l_bar}{bar}| {elapsed}",
        delay=1,
        leave=False,
        disable=True if job.world.rank else None,
    )
    with bar, decoding.session(job.net, partial(decode, chat), bool(environment) and max_turns > 1, bar.update) as net:
        for turn in range(max_turns):
            going_on = {i: episode.context for i, episode in enumerate(episodes) if episode.context}
            if agree(not going_on):
                break
            bar.total = bar.n + len(going_on) * config.max_new_tokens
            turn_seeds = [[*my_seeds[i // group_size], episodes[i].index_in_group, turn] for i in going_on]
            contexts, pictures = list(going_on.values()), [episodes[i].row.pictures for i in going_on]
            replies = decoding.sample(
                net, params, contexts, turn_seeds, chat.stops, config, job.transport, agree, pictures
            )
            for i, reply in zip(going_on, replies, strict=True):
                episodes[i] = _with_reply(episodes[i], reply, decode(chat, reply.words))
                if environment and reply.stopped and turn + 1 < max_turns:
                    episodes[i] = _answer(episodes[i], environment, processor, data.max_len or 0)
    return parallel.join(job.world, episodes)
