"""A sampled episode as plain data: one reply to a prompt, or several, with an environment's turns between them."""

import json
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

import data
from layers.pictures import digests
from pack import Row, Tokens
from puretune.decoding import Reply
from puretune.rows import Conversation
from puretune.template import Message


class Episode(NamedTuple):
    row: Row  # the prompt's, with all the pictures that the episode has shown
    index_in_group: int
    prompt: Conversation | str  # text, if the file's is plain or has been through a template already
    turns: tuple[tuple[list[int], Reply], ...] = ()  # each reply, after the context that it was sampled in
    messages: tuple[Message, ...] = ()  # all that has followed the prompt, as rewards and environments see it
    history: tuple[Message, ...] = ()  # the whole conversation, as a template takes it
    context: list[int] | None = None  # for the next reply; None once the episode has ended
    # The limit that ended it: on a reply's tokens, on the conversation's, or on the replies
    limit: Literal["reply", "length", "turns"] | None = None
    has_own_prompt: bool = False  # it is not just the row's `prompt` column
    has_tools: bool = False  # so its replies were read into reasoning, content and calls
    tool_calls: int = 0
    tool_errors: int = 0
    environment: Any = None  # its instance of the user's class, on the rank that played it

    @property
    def place(self) -> str:
        return f"{self.row.file}:{self.row.line}"

    @property
    def columns(self) -> dict[str, Any]:
        record = json.loads(self.row.record)
        return record if isinstance(record, dict) else {}

    @property
    def tools(self) -> Any:
        """The schemas that it is shown, if any."""
        return None if isinstance(self.prompt, str) else self.prompt.tools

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
        """A sequence for each reply, with the very ids that were drawn as its targets."""
        sequences = []
        for context, reply in self.turns:
            ids = np.array([*context, *reply.ids], np.int32)
            sequences.append(Tokens(ids, np.arange(len(ids)) >= len(context)))
        return self.row._replace(sequences=sequences, numbers={})


def seeds(seed: int, step: int, split: str, rows: list[Row], round: int = 0) -> list[list[int]]:
    """A seed for each row, from its content. Validation gets the same ones at every step.

    --data.repeats may put a row into a step twice, and so may a further `round`. Its copies must not sample alike.
    """
    found, copies = [], Counter[tuple[int, ...]]()
    for row in rows:
        content = row.sequences[0].ids.tobytes() + digests(row.pictures)
        own = seed, step if split == "train" else 0, row.line, zlib.crc32(content)
        found.append([*own, copies[own], round] if round else [*own, copies[own]] if copies[own] else [*own])
        copies[own] += 1
    return found


def column_names(sets: Iterable[data.Dataset]) -> list[str]:
    """In TRL every row has every column, with None where its file has nothing."""
    names: dict[str, None] = {}
    for dataset in sets:
        for i in range(len(dataset.members)):
            record = json.loads(data.row(dataset, i).record)
            names.update(dict.fromkeys(record if isinstance(record, dict) else ()))
    return list(names)
