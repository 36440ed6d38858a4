"""Read the prompt of any record: what a model is shown before it writes a reply of its own.

Rewards may read any column, so unused columns are not reported here. Two kinds are: a column that seems to be meant for
the model but is not shown to it, and a column that is added to a prompt which may have been complete.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from puretune.rows import pairs, shapes
from puretune.rows.columns import CHATS, PROMPTS, asked_turns, holds_turns, input_columns, is_chat, prompt_turns
from puretune.rows.shapes import PROMPT_COLUMNS, Conversation, Fields, found_columns, prompt_column
from puretune.rows.turns import Turn, read_turns, without_final_reply
from puretune.rows.values import Keys, Notes, as_text, has_value, holds_a_picture, plain, refuse_media
from puretune.template import Message
from safeio import UserError, require

ADDED = "which is added to the prompt; rename it if it is only for the rewards"
_FOR_THE_MODEL = [*CHATS, "instruction", "system", "system_prompt", "history"]


def has_prompt(fields: Fields, columns: Iterable[str]) -> bool:
    have = set(map(plain, columns))
    if fields:
        return plain(fields[0]) in have
    return not have.isdisjoint([*PROMPT_COLUMNS, "text"]) or pairs.has_sides(None, have)


def _column(row: Keys, fields: Fields) -> str | None:
    """As in other trainers, a `prompt` column wins over any other column that could hold the prompt."""
    return "prompt" if not fields and has_value(row.get("prompt")) else prompt_column(row, fields)


def _before_the_reply(messages: list[Message]) -> list[Message]:
    turns = without_final_reply([Turn(message, False) for message in messages])
    require(turns, "the row has no turn before its reply")
    return [turn.message for turn in turns]


def _up_to(said: Conversation, end: int) -> Conversation:
    return said._replace(messages=said.messages[:end], trained=[False] * end)


def _whole_prompt(row: Keys, column: str, notes: Notes) -> Conversation:
    """Read a prompt that is made of turns. A last turn by the assistant is the start of the model's reply."""
    said = shapes.with_tools(row, read_turns(prompt_turns(row, column, None), notes), notes)
    asked, last = _up_to(said, len(_before_the_reply(said.messages))), said.messages[-1]
    if last["role"] != "assistant" or (not last["content"] and last.keys() == {"role", "content"}):
        return asked
    if column not in PROMPTS:  # a column that the user named may hold a finished conversation
        notes.add(f"end in a reply, which is left out; to have the model go on from it, rename {column!r} to 'prompt'")
        return asked
    require("tool_calls" not in last, "the prompt ends in a tool call, with no result after it")
    return _up_to(said, len(said.messages))


def _texts(row: Keys, column: str) -> list[str]:
    """The texts that a column would give, if it were the prompt."""
    with suppress(UserError):
        turns = asked_turns(Keys({column: row.get(column)}), column, None, set())
        return [turn.message["content"] for turn in without_final_reply(turns)]
    return [str(row.get(column))]


def _report_unseen(row: Keys, shown: str, notes: Notes) -> None:
    for key in row.left():
        if holds_a_picture(row.given[key]):
            notes.add(
                f"have a picture in the column {key!r}, which the model is not shown; only `image` or `images` is"
            )
        elif plain(key) in _FOR_THE_MODEL and any(text.strip() not in shown for text in _texts(row, plain(key))):
            notes.add(f"have the column {key!r}, which says more than the prompt, and which the model is not shown")


def _read(row: Keys, fields: Fields, notes: Notes) -> Conversation | str:
    if texts := pairs.plain_pair(row, fields):
        return texts[0]
    if pairs.side_columns(row.present(), fields):
        chosen, rejected = pairs.read_pair(row, fields, notes)
        return _up_to(chosen, len(_before_the_reply(chosen.messages[: pairs.shared_turns(chosen, rejected)])))
    column, response = _column(row, fields), plain(fields[1]) if fields else None
    refuse_media(row, but=[column or ""])
    if column is None:
        require(has_prompt(fields, row.names), f"no prompt: {found_columns(row)}; name one with --data.prompt-field")
        return as_text(row.take("text") or "", "text")
    if not is_chat(row, column) and holds_turns(row.get(column), column):
        return _whole_prompt(row, column, notes)
    if column == "prompt":
        notes.update(f"have the column {name!r}, {ADDED}" for name in input_columns(row, column, response))
    said = shapes.conversation(row, asked_turns(row, column, response, notes), notes)
    return _up_to(said, len(_before_the_reply(said.messages)))


def read_prompt(record: Any, fields: Fields, notes: Notes) -> Conversation | str:
    row = pairs.pair_columns(record, notes)
    found = _read(row, fields, notes)
    texts = [found] if isinstance(found, str) else [message["content"] for message in found.messages]
    _report_unseen(row, "\n".join(texts), notes)
    return found


def prompt_of(record: Any, fields: Fields = None) -> Conversation | str:
    """The messages before the record's final reply, or its raw text. A `prompt` may end in the start of that reply."""
    return read_prompt(record, fields, set())


def prompt_as_text(record: Any, fields: Fields) -> str | None:
    """The prompt column's own value, if that is text and not turns."""
    row = pairs.pair_columns(record, set())
    column = _column(row, fields) or ""
    value = row.get(column)
    is_text = isinstance(value, str) and not is_chat(row, column) and not holds_turns(value, column)
    return value if is_text else None


def followed_by(prompt: Conversation, later: Sequence[Message]) -> list[Message]:
    """The prompt and the turns after it. If the prompt began the reply, the model's text is joined to that turn."""
    *earlier, last = prompt.messages
    if last["role"] != "assistant" or not later:
        return [*prompt.messages, *later]
    return [*earlier, dict(last, content=last["content"] + later[0]["content"]), *later[1:]]


def question_of(prompt: Conversation | str) -> str:
    """The last thing that was said to the model, which tables show in place of the whole prompt."""
    return prompt if isinstance(prompt, str) else _before_the_reply(prompt.messages)[-1]["content"]
