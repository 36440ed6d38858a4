"""Read the prompt of any record: what a model is shown before it writes a reply of its own.

Rewards may read any column, so unused columns are not reported here, unless they hold a part of the task.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from puretune.rows import pairs, shapes
from puretune.rows.columns import PROMPTS, asked_turns, has_column, holds_turns, input_columns, is_chat, prompt_turns
from puretune.rows.hiding import report_hidden
from puretune.rows.shapes import PROMPT_COLUMNS, Conversation, Fields, found_columns, prompt_column
from puretune.rows.turns import Turn, read_turns, without_final_reply
from puretune.rows.values import Keys, Notes, as_text, has_value, plain, refuse_media
from puretune.template import Message
from safeio import require

ADDED = "which is added to the prompt; rename it if it is only for the rewards"


def has_prompt(fields: Fields, columns: Iterable[str]) -> bool:
    have = set(map(plain, columns))
    if fields:
        return has_column(plain(fields[0]), have)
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


def read_prompt(record: Any, fields: Fields, notes: Notes) -> Conversation | str:
    row = pairs.pair_columns(record, notes)
    if texts := pairs.plain_pair(row, fields):
        return texts[0]
    if pairs.side_columns(row.present(), fields):
        chosen, rejected = pairs.read_pair(row, fields, notes)
        return _up_to(chosen, len(_before_the_reply(chosen.messages[: pairs.shared_turns(chosen, rejected)])))
    column, response = _column(row, fields), plain(fields[1]) if fields else None
    refuse_media(row, but=[column or ""])
    if column is None:
        require(has_prompt(fields, row.names), f"no prompt: {found_columns(row)}; name one with --data.prompt-field")
        text = as_text(row.take("text") or "", "text")
        report_hidden(row, [{"role": "user", "content": text}], None, (), notes)
        return text
    if not is_chat(row, column) and holds_turns(row.get(column), column):
        said = _whole_prompt(row, column, notes)
        # Such a prompt was made from the other columns, so the texts that it leaves out are for the rewards.
        report_hidden(row, said.messages, said.tools, (), notes, but=("context", "prompt"))
        return said
    if column == "prompt":
        notes.update(f"have the column {name!r}, {ADDED}" for name in input_columns(row, column, response))
    said = shapes.conversation(row, asked_turns(row, column, response, notes), notes)
    # Rewards often read these two: the right SQL, and the inputs of a program's tests.
    report_hidden(row, said.messages, said.tools, (column,), notes, but=("query", "inputs"))
    return _up_to(said, len(_before_the_reply(said.messages)))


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
