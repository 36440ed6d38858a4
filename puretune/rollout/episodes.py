"""An episode as plain data, and the seeds that it is sampled from.

An episode is one reply to a prompt, or several replies with the turns of tools or of an environment between them.
"""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

import data
from layers.pictures import Pictures, digests
from pack import Row, Tokens
from puretune.decoding import Reply, SampleConfig
from puretune.rows import Conversation
from puretune.template import Message


class Episode(NamedTuple):
    row: Row  # the prompt's row, with every picture that the episode has shown
    index_in_group: int
    prompt: Conversation | str  # text, if the file's prompt is plain text or has been rendered already
    turns: tuple[tuple[list[int], Reply], ...] = ()  # (the ids of a context, the reply that was sampled after it)
    messages: tuple[Message, ...] = ()  # the turns after the prompt, as rewards and environments see them
    history: tuple[Message, ...] = ()  # the whole conversation, in the form that the template takes
    context: list[int] | None = None  # the ids to sample the next reply after; None once the episode has ended
    # The limit that ended it: on a reply's tokens, the conversation's tokens, or the number of replies
    limit: Literal["reply", "length", "turns"] | None = None
    has_own_prompt: bool = False  # the prompt differs from the row's `prompt` column
    has_tools: bool = False  # if so, its replies were parsed into reasoning, content and calls
    tool_calls: int = 0
    tool_errors: int = 0
    environment: Any = None  # its instance of the user's class, on the rank that played it
    outcome: Any = None  # what the user's agent has returned, on that rank too
    seed: tuple[int, ...] = ()  # with a reply's number after it, that reply's seed
    failure: str = ""  # why it gets no reward, if a call has failed in it
    out_of_turn: int = 0  # the agent's requests that were not sampled in their wave
    pictures_by_turn: tuple[Pictures, ...] = ()  # of each of the agent's requests
    is_rewritten: bool = False  # one of those did not go on from the one before, so `history` is only the last
    tools: Any = None  # the schemas that are rendered with `history`, if any
    variables: Mapping[str, Any] = {}  # and the template's variables, from the row or from the agent

    @property
    def place(self) -> str:
        return f"{self.row.file}:{self.row.line}"

    @property
    def columns(self) -> dict[str, Any]:
        record = json.loads(self.row.record)
        return record if isinstance(record, dict) else {}

    @property
    def was_cut(self) -> bool:
        return self.limit in ("reply", "length")

    @property
    def sampled_ids(self) -> list[int]:
        return [token for _, reply in self.turns for token in reply.ids]

    @property
    def last_reply(self) -> str:
        return next(message["content"] for message in reversed(self.messages) if message["role"] == "assistant")

    def as_row(self) -> Row:
        """A row to train on. It has a sequence for each reply, whose targets are exactly the ids that were sampled."""
        sequences = []
        for context, reply in self.turns:
            ids = np.array([*context, *reply.ids], np.int32)
            sequences.append(Tokens(ids, np.arange(len(ids)) >= len(context)))
        return self.row._replace(sequences=sequences, numbers={})

    def apart(self) -> list["Episode"]:
        """Each reply as an episode of its own, for a loss that needs a row for each."""
        pairs = zip(self.turns, self.pictures_by_turn or [self.row.pictures] * len(self.turns), strict=True)
        return [self._replace(turns=(turn,), row=self.row._replace(pictures=pictures)) for turn, pictures in pairs]


Wave = list[tuple[Episode, list[int], SampleConfig]]  # episodes that have a context, each with its reply's seed
Draw = Callable[[Wave], list[Reply]]


def seeds(seed: int, step: int, split: str, rows: list[Row], round: int = 0) -> list[list[int]]:
    """A seed for each row, from its content. Validation gets the same seeds at every step.

    --data.repeats may put a row into a step twice, and so may a further `round`. Each copy gets another seed.
    """
    found, copies = [], Counter[tuple[int, ...]]()
    for row in rows:
        content = row.sequences[0].ids.tobytes() + digests(row.pictures)
        own = seed, step if split == "train" else 0, row.line, zlib.crc32(content)
        found.append([*own, copies[own], round] if round else [*own, copies[own]] if copies[own] else [*own])
        copies[own] += 1
    return found


def column_names(sets: Iterable[data.Dataset]) -> list[str]:
    """The columns of all rows. TRL gives every row every column, with None where its file has no value."""
    names: dict[str, None] = {}
    for dataset in sets:
        for i in range(len(dataset.members)):
            record = json.loads(data.row(dataset, i).record)
            names.update(dict.fromkeys(record if isinstance(record, dict) else ()))
    return list(names)
