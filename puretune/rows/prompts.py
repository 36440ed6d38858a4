"""Any record to its prompt: what a model is shown before it writes a reply of its own.

Rewards may read any column, so one that is not used is no news here. What is reported is a column that looks as if it
were meant for the model and does not reach it, and one that reaches it though the prompt may have been whole.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from puretune.rows import pairs
from puretune.rows.columns import CHATS, PROMPTS, holds_turns, input_columns, prompt_turns
from puretune.rows.parts import tool_definitions
from puretune.rows.shapes import Conversation, Fields, conversation, first_of, found_columns
from puretune.rows.turns import Turn, read_turns
from puretune.rows.values import Keys, Notes, as_text, has_value, holds_a_picture, plain, refuse_media
from puretune.template import Message
from safeio import UserError, require

ADDED = "which is added to the prompt; rename it if it is only for the rewards"
_FOR_THE_MODEL = [*CHATS, "instruction", "system", "system_prompt", "history"]


def has_prompt(fields: Fields, columns: Iterable[str]) -> bool:
    have = set(map(plain, columns))
    if fields:
        return plain(fields[0]) in have
    return bool(first_of([*CHATS, *PROMPTS, "text", "contents"], have)) or pairs.has_sides(None, have)


def _column(row: Keys, fields: Fields) -> str | None:
    """Other trainers sample from `prompt`, whatever else a row has kept."""
    return "prompt" if not fields and has_value(row.get("prompt")) else pairs.prompt_column(row, fields)


def _before_the_reply(messages: list[Message]) -> list[Message]:
    turns = pairs.without_final_reply([Turn(message, False) for message in messages])
    require(turns, "the row has no turn before its reply")
    return [turn.message for turn in turns]


def _whole_prompt(row: Keys, column: str, notes: Notes) -> list[Message]:
    """A prompt's own turns. If the last is the assistant's, it is the start of the reply, and the model goes on."""
    messages = [turn.message for turn in read_turns(prompt_turns(row, column, None), notes)]
    asked, last = _before_the_reply(messages), messages[-1]
    if len(asked) == len(messages) or (not last["content"] and last.keys() == {"role", "content"}):
        return asked
    if column not in PROMPTS:  # the user's own name, which may as well be that of a conversation
        notes.add(f"end in a reply, which is left out; to have the model go on from it, rename {column!r} to 'prompt'")
        return asked
    require("tool_calls" not in last, "the prompt ends in a tool call, with no result after it")
    return messages


def _texts(row: Keys, column: str) -> list[str]:
    """What a column would have said before the reply."""
    with suppress(UserError):
        turns = pairs.asked_turns(Keys({column: row.get(column)}), column, None, set())
        return [turn.message["content"] for turn in pairs.without_final_reply(turns)]
    return [str(row.get(column))]


def _report_unseen(row: Keys, shown: str, notes: Notes) -> None:
    for key in row.left():
        if holds_a_picture(row.given[key]):
            notes.add(
                f"have a picture in the column {key!r}, which the model is not shown; only `image` or `images` is"
            )
        elif plain(key) in _FOR_THE_MODEL and any(text.strip() not in shown for text in _texts(row, plain(key))):
            notes.add(f"have the column {key!r}, which says more than the prompt, and which the model is not shown")


def _read(row: Keys, fields: Fields, notes: Notes) -> tuple[list[Message], Any] | str:
    if texts := pairs.plain_pair(row, fields):
        return texts[0]
    if pairs.side_columns(row.present(), fields):
        chosen, rejected = pairs.read_pair(row, fields, notes)
        return _before_the_reply(chosen.messages[: pairs.shared_turns(chosen, rejected)]), chosen.tools
    column, response = _column(row, fields), plain(fields[1]) if fields else None
    refuse_media(row, but=[column or ""])
    if column is None:
        require(has_prompt(fields, row.names), f"no prompt: {found_columns(row)}; name one with --data.prompt-field")
        return as_text(row.take("text") or "", "text")
    if not pairs.is_chat(row, column) and holds_turns(row.get(column), column):
        return _whole_prompt(row, column, notes), tool_definitions(row.take_filled("tools", "functions"), notes)
    if column == "prompt":
        notes.update(f"have the column {name!r}, {ADDED}" for name in input_columns(row, column, response))
    said = conversation(row, pairs.asked_turns(row, column, response, notes), notes)
    return _before_the_reply(said.messages), said.tools


def read_prompt(record: Any, fields: Fields, notes: Notes) -> Conversation | str:
    row = pairs.pair_columns(record, notes)
    found = _read(row, fields, notes)
    if isinstance(found, str):
        _report_unseen(row, found, notes)
        return found
    messages, tools = found
    _report_unseen(row, "\n".join(message["content"] for message in messages), notes)
    return Conversation(messages, tools, [False] * len(messages))


def prompt_of(record: Any, fields: Fields = None) -> Conversation | str:
    """The messages before the record's final reply, or its raw text. A `prompt` may end in the start of that reply."""
    return read_prompt(record, fields, set())


def prompt_as_text(record: Any, fields: Fields) -> str | None:
    """The prompt column's own value, if that is text and not turns."""
    row = pairs.pair_columns(record, set())
    column = _column(row, fields) or ""
    value = row.get(column)
    return (
        value if isinstance(value, str) and not pairs.is_chat(row, column) and not holds_turns(value, column) else None
    )


def followed_by(prompt: Conversation, later: Sequence[Message]) -> list[Message]:
    """The prompt and the turns after it. A reply that the prompt began is one turn with what the model added."""
    *earlier, last = prompt.messages
    if last["role"] != "assistant" or not later:
        return [*prompt.messages, *later]
    return [*earlier, dict(last, content=last["content"] + later[0]["content"]), *later[1:]]


def question_of(prompt: Conversation | str) -> str:
    """What a table shows of a prompt."""
    return prompt if isinstance(prompt, str) else _before_the_reply(prompt.messages)[-1]["content"]
