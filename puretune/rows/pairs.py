"""Read a preference pair as two conversations. The turns that they share are the prompt, and the rest is trained."""

import os
import re
from collections.abc import Iterable
from typing import Any

from puretune.rows import shapes
from puretune.rows.columns import PROMPTS, asked_turns, column_turns, holds_turns, is_transcript, transcript_turns
from puretune.rows.hiding import report_hidden
from puretune.rows.shapes import Conversation, Fields
from puretune.rows.turns import Turn, read_turns, without_final_reply
from puretune.rows.values import Keys, Notes, as_objects, as_text, decoded, hidden, plain, refuse_media
from safeio import UserError, require

_SIDES = [
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),  # LlamaFactory
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("chosen_response", "rejected_response"),
    ("response", "rejected_response"),  # these three are ms-swift's, where the chosen side is a row as for SFT
    ("messages", "rejected_response"),
    ("messages", "rejected_messages"),
]


def side_columns(columns: Iterable[str], fields: Fields = None) -> tuple[str, str] | None:
    """The columns of the chosen and the rejected side. --data.response-field names the chosen one."""
    have = set(map(plain, columns))
    sides = [(plain(fields[1]), rejected) for _, rejected in _SIDES] if fields and fields[1] else _SIDES
    return next((pair for pair in sides if have.issuperset(pair)), None)


def has_sides(fields: Fields, columns: Iterable[str]) -> bool:
    have = set(map(plain, columns))
    return bool(side_columns(have, fields)) or have >= {"context", "completions"}


def _side_turns(row: Keys, column: str, after_transcript: bool, notes: Notes) -> list[Turn]:
    value = row.take(column)
    if is_transcript(value):
        return read_turns(transcript_turns(value), notes)
    if after_transcript and isinstance(value, str):
        value = value.removeprefix(" ")  # this is the space after "Assistant:"
    return read_turns(column_turns(value, "assistant", column), notes)


def _joined(prompt: list[Turn], side: list[Turn]) -> list[Turn]:
    """Put the prompt before a side, unless the side is a whole conversation already."""
    opener = side[0].message
    if opener["role"] == "assistant":
        return without_final_reply(prompt) + side
    if not prompt or opener["role"] == "tool":
        return prompt + side
    is_whole = opener == prompt[0].message or opener["role"] == "system" or prompt[-1].message["role"] == "user"
    return side if is_whole else prompt + side


def _report_unused_prompt(row: Keys, prompt: list[Turn], used: list[Turn], notes: Notes) -> None:
    """Beside whole conversations, a prompt column usually only repeats their turns. Report one that says more."""
    shown = "\n".join(turn.message["content"] for turn in used)
    if any(turn.message["content"].strip() not in shown for turn in prompt if turn.message["role"] != "assistant"):
        notes.add(hidden("a turn in the prompt's column that neither side has", "put it into both sides"))
    row.ignore(*[name for name in PROMPTS if isinstance(row.get(name), str) and row.get(name).strip() in shown])


def _without_wrapper(row: Keys) -> Keys:
    """OpenAI keeps the messages and the tools inside `input`. Move them up beside the other columns."""
    inner = row.get("input")
    if isinstance(inner, str) and re.match(r"""\s*\{\s*["'](messages|tools)["']""", inner):
        inner = decoded(inner, "input")
    if not isinstance(inner, dict) or "messages" not in inner:
        return row
    columns = {key: value for key, value in row.given.items() if key != row.names["input"]}
    require(not columns.keys() & inner.keys(), "input holds a key that is also a column of the row")
    return Keys({**inner, **columns})


def _without_ranks(row: Keys, notes: Notes) -> Keys:
    """NeMo-RL ranks the `completions` of a `context`, from 0 for the best. Make a pair of the best and the worst."""
    if "context" not in row.names or not re.search(r"""["']rank["']""", str(row.get("completions"))):
        return row
    ranked = as_objects(row.get("completions"), "completions")
    ranks = [as_text(entry.get("rank"), "a completion's rank") for entry in ranked]
    require(all(map(str.isdecimal, ranks)), "a completion's rank should be a whole number, from 0 for the best")
    order = list(map(int, ranks))
    require(len(set(order)) > 1, "a pair needs two completions of different ranks")
    if len(ranked) > 2:
        notes.add("have more than two completions, of which only the best and the worst are used")
    chosen, rejected = (ranked[order.index(end(order))].get("completion") for end in (min, max))
    others = {key: value for key, value in row.given.items() if plain(key) not in ("context", "completions")}
    return Keys(others | {"prompt": row.get("context"), "chosen": chosen, "rejected": rejected})


def pair_columns(record: Any, notes: Notes) -> Keys:
    """The record's columns. A nested pair is flattened into a column for the prompt and one for each side."""
    return _without_ranks(_without_wrapper(shapes.columns_of(record)), notes)


def plain_pair(row: Keys, fields: Fields) -> tuple[str, str, str] | None:
    """Read two texts with no prompt as TRL does. Gives the words that both begin with, and the two whole texts."""
    sides = side_columns(row.present(), fields)
    if fields or not sides or shapes.first_of(shapes.PROMPT_COLUMNS, row.names):
        return None
    texts = [row.get(name) for name in sides]
    if any(not isinstance(text, str) or is_transcript(text) or holds_turns(text, "a side") for text in texts):
        return None
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    is_between_words = all(not text[len(shared) :][:1].strip() for text in texts)
    if not is_between_words and any(re.search(r"\s", text) for text in texts):  # some languages have no spaces
        shared = re.sub(r"\S+\Z", "", shared)
    return (shared.rstrip(), row.take(sides[0]), row.take(sides[1])) if shared.strip() else None


def _trained_from(said: Conversation, start: int) -> Conversation:
    return said._replace(trained=[trained and i >= start for i, trained in enumerate(said.trained)])


def shared_turns(chosen: Conversation, rejected: Conversation) -> int:
    """How many messages the two sides share before they first differ."""
    are_same = [one == other for one, other in zip(chosen.messages, rejected.messages, strict=False)]
    return are_same.index(False) if False in are_same else len(are_same)


def read_pair(row: Keys, fields: Fields, notes: Notes) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation of a row that `pair_columns` gave."""
    columns = side_columns(row.present(), fields) or side_columns(row.names, fields)
    if columns is None:
        raise UserError(f"the row has no chosen and rejected: {shapes.found_columns(row)}")
    column = shapes.prompt_column(row, fields)
    refuse_media(row, but=[*columns, column or ""])
    prompt = asked_turns(row, column, columns[0], notes) if column else []
    if column == columns[0]:
        prompt = without_final_reply(prompt)
    after_transcript = is_transcript(row.get(column or ""))
    sides = [_joined(prompt, _side_turns(row, name, after_transcript, notes)) for name in columns]
    if not all(any(turn.message["role"] != "assistant" for turn in side) for side in sides):
        raise UserError(
            f"the pair has no prompt, or an empty one: {shapes.found_columns(row)}; see --data.prompt-field"
        )
    _report_unused_prompt(row, prompt, sides[0] + sides[1], notes)
    chosen, rejected = (shapes.conversation(row, side, notes) for side in sides)
    report_hidden(row, chosen.messages, chosen.tools, (column,) if column else (), notes)
    start = shared_turns(chosen, rejected)
    return _trained_from(chosen, start), _trained_from(rejected, start)


def pair_of(record: Any, fields: Fields = None) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation. Replies are trained from the first turn in which they differ."""
    return read_pair(pair_columns(record, set()), fields, set())
