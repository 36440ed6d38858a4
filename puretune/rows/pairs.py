"""A preference record to its two conversations. What they share is the prompt; the replies after it are trained."""

import os
import re
from collections.abc import Iterable
from typing import Any

from puretune.rows.columns import (
    CHATS,
    PROMPTS,
    Given,
    chat_turns,
    column_turns,
    history_turns,
    holds_turns,
    prompt_turns,
)
from puretune.rows.shapes import Conversation, Fields, columns_of, conversation, first_of, found_columns
from puretune.rows.turns import Turn, read_turns
from puretune.rows.values import Keys, Notes, as_objects, as_text, decoded, has_value, plain, refuse_media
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
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def side_columns(columns: Iterable[str], fields: Fields = None) -> tuple[str, str] | None:
    """The columns of the chosen and the rejected side. --data.response-field names the chosen one."""
    have = set(map(plain, columns))
    sides = [(plain(fields[1]), rejected) for _, rejected in _SIDES] if fields and fields[1] else _SIDES
    return next((pair for pair in sides if have.issuperset(pair)), None)


def has_sides(fields: Fields, columns: Iterable[str]) -> bool:
    have = set(map(plain, columns))
    return bool(side_columns(have, fields)) or have >= {"context", "completions"}


def prompt_column(row: Keys, fields: Fields) -> str | None:
    if fields:
        require(plain(fields[0]) in row.names, f"no column {fields[0]!r}: {found_columns(row)}")
        return plain(fields[0])
    if holds_turns(row.get("prompt"), "prompt"):  # it was made from the others, which were left in the file
        return "prompt"
    names = [*CHATS, *PROMPTS, "contents"]
    return first_of(names, [name for name in row.names if has_value(row.get(name))])


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def _transcript_turns(text: str) -> Given:
    """Anthropic's HH format: one text, in which a blank line and "Human:" or "Assistant:" open each turn."""
    _, *pieces = _TRANSCRIPT_TURN.split(text)
    return [{"role": role, "content": said} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]


def is_chat(row: Keys, column: str) -> bool:
    value = row.get(column)
    is_own_text = isinstance(value, str) and not re.match(r"\s*[\[{]", value)
    return column in (*CHATS, "contents") and not is_own_text


def asked_turns(row: Keys, column: str, response: str | None, notes: Notes) -> list[Turn]:
    """The turns in the prompt's column, in any shape that a prompt comes in."""
    value = row.get(column)
    if is_chat(row, column):
        return read_turns(chat_turns(row, column, notes), notes)
    if _is_transcript(value):
        return read_turns(_transcript_turns(row.take(column)), notes)
    return read_turns(history_turns(row) + prompt_turns(row, column, response), notes)


def without_final_reply(turns: list[Turn]) -> list[Turn]:
    end = len(turns)
    while end and turns[end - 1].message["role"] == "assistant":
        end -= 1
    return turns[:end]


def _side_turns(row: Keys, column: str, after_transcript: bool, notes: Notes) -> list[Turn]:
    value = row.take(column)
    if _is_transcript(value):
        return read_turns(_transcript_turns(value), notes)
    if after_transcript and isinstance(value, str):
        value = value.removeprefix(" ")  # the space after "Assistant:"
    return read_turns(column_turns(value, "assistant", column), notes)


def _joined(prompt: list[Turn], side: list[Turn]) -> list[Turn]:
    """A side goes on from the prompt, unless it is a whole conversation already."""
    opener = side[0].message
    if opener["role"] == "assistant":
        return without_final_reply(prompt) + side
    if not prompt or opener["role"] == "tool":
        return prompt + side
    is_whole = opener == prompt[0].message or opener["role"] == "system" or prompt[-1].message["role"] == "user"
    return side if is_whole else prompt + side


def _account_for_prompt(row: Keys, prompt: list[Turn], used: list[Turn], notes: Notes) -> None:
    """Beside whole conversations, a prompt column usually only repeats their turns. Report it if it says more."""
    texts = {turn.message["content"].strip() for turn in used} | {""}
    if any(turn.message["content"].strip() not in texts for turn in prompt):
        notes.add("have a turn in the prompt's column that neither side has, which is not used")
    for name in PROMPTS:
        if isinstance(row.get(name), str) and row.get(name).strip() in texts:
            row.take(name)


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
    """The record's columns, with the prompt and each side in one of its own, if it is a pair."""
    return _without_ranks(_without_wrapper(columns_of(record)), notes)


def plain_pair(row: Keys, fields: Fields) -> tuple[str, str, str] | None:
    """Two texts with no prompt, as TRL has them: the words that they both begin with, and then each of them whole."""
    sides = side_columns(row.present(), fields)
    if fields or not sides or first_of([*CHATS, *PROMPTS, "contents"], row.names):
        return None
    texts = [row.get(name) for name in sides]
    if not all(
        isinstance(text, str) and not _is_transcript(text) and not holds_turns(text, "a side") for text in texts
    ):
        return None
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    is_between_words = all(not text[len(shared) :][:1].strip() for text in texts)
    if not is_between_words and any(re.search(r"\s", text) for text in texts):  # some scripts have no spaces
        shared = re.sub(r"\S+\Z", "", shared)
    return (shared.rstrip(), row.take(sides[0]), row.take(sides[1])) if shared.strip() else None


def _trained_from(said: Conversation, start: int) -> Conversation:
    return said._replace(trained=[trained and i >= start for i, trained in enumerate(said.trained)])


def shared_turns(chosen: Conversation, rejected: Conversation) -> int:
    count = 0
    for ours, theirs in zip(chosen.messages, rejected.messages, strict=False):
        if ours != theirs:
            break
        count += 1
    return count


def read_pair(row: Keys, fields: Fields, notes: Notes) -> tuple[Conversation, Conversation]:
    """Chosen and rejected, from `pair_columns`."""
    columns = side_columns(row.present(), fields) or side_columns(row.names, fields)
    if columns is None:
        raise UserError(f"the row has no chosen and rejected: {found_columns(row)}")
    column = prompt_column(row, fields)
    refuse_media(row, but=[*columns, column or ""])
    prompt = asked_turns(row, column, columns[0], notes) if column else []
    if column == columns[0]:
        prompt = without_final_reply(prompt)
    after_transcript = _is_transcript(row.get(column or ""))
    sides = [_joined(prompt, _side_turns(row, name, after_transcript, notes)) for name in columns]
    if not all(any(turn.message["role"] != "assistant" for turn in side) for side in sides):
        raise UserError(f"the pair has no prompt, or an empty one: {found_columns(row)}; see --data.prompt-field")
    _account_for_prompt(row, prompt, sides[0] + sides[1], notes)
    chosen, rejected = (conversation(row, side, notes) for side in sides)
    start = shared_turns(chosen, rejected)
    return _trained_from(chosen, start), _trained_from(rejected, start)


def pair_of(record: Any, fields: Fields = None) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation. Replies are trained from the first turn in which they differ."""
    return read_pair(pair_columns(record, set()), fields, set())
