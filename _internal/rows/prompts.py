"""Any record to its prompt: what a model is shown before it writes a reply of its own."""

from collections.abc import Iterable
from typing import Any

from _internal.rows.columns import CHATS, PROMPTS
from _internal.rows.pairs import asked_turns, prompt_column, read_pair, shared_turns, side_columns, without_final_reply
from _internal.rows.shapes import Conversation, Fields, columns_of, conversation, first_of, found_columns
from _internal.rows.turns import Turn
from _internal.rows.values import Notes, as_text, plain, refuse_media
from safeio.errors import require


def has_prompt(fields: Fields, columns: Iterable[str]) -> bool:
    have = set(map(plain, columns))
    if fields:
        return plain(fields[0]) in have
    return bool(first_of([*CHATS, *PROMPTS, "text", "contents"], have) or side_columns(have))


def _before_the_reply(said: Conversation, end: int) -> Conversation:
    turns = without_final_reply([Turn(message, False) for message in said.messages[:end]])
    require(turns, "the row has no turn before its reply")
    return Conversation([turn.message for turn in turns], said.tools, [False] * len(turns))


def read_prompt(record: Any, fields: Fields, notes: Notes) -> Conversation | str:
    row = columns_of(record)
    if side_columns(row.present(), fields):
        chosen, rejected, _ = read_pair(record, fields, notes)
        return _before_the_reply(chosen, shared_turns(chosen, rejected))
    column = prompt_column(row, fields)
    refuse_media(row, but=[column or ""])
    if column is None:
        require(has_prompt(fields, row.names), f"no prompt: {found_columns(row)}; name one with --data.prompt-field")
        return as_text(row.take("text") or "", "text")
    response = plain(fields[1]) if fields else None
    said = conversation(row, asked_turns(row, column, response, notes), notes)
    return _before_the_reply(said, len(said.messages))


def prompt_of(record: Any, fields: Fields = None) -> Conversation | str:
    """The messages before the record's final reply, or its raw text."""
    return read_prompt(record, fields, set())
