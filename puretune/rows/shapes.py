"""Decide which columns of a record hold its data, and read them as a conversation, a preference pair or a prompt."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from puretune.rows import columns
from puretune.rows.columns import CHATS, PROMPTS, RESPONSES, Conversation, holds_turns, is_chat, is_transcript
from puretune.rows.hiding import report_hidden
from puretune.rows.turns import Turn, as_switch, read_turns, without_final_reply
from puretune.rows.values import Keys, Notes, as_objects, as_text, decoded, has_value, hidden, plain, refuse_media
from puretune.template import Message
from safeio import UserError, require

Fields = tuple[str, str] | None  # the user's own names for the prompt and the response; the second may be empty
ADDED = "which is added to the prompt; rename it if it is only for the rewards"
_PROMPT_COLUMNS = [*CHATS, *PROMPTS, "contents"]  # where a prompt may be, in order of preference
_SIDES = [
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),  # LlamaFactory
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("chosen_response", "rejected_response"),
    ("response", "rejected_response"),  # these three are ms-swift's, where the chosen side is a row as for SFT
    ("messages", "rejected_response"),
    ("messages", "rejected_messages"),
]


def columns_of(record: Any) -> Keys:
    record = {"messages": record} if isinstance(record, list) else record
    require(isinstance(record, dict), f"a row should be an object, not {type(record).__name__}")
    return Keys(record)


def _found_columns(row: Keys) -> str:
    return f"found the columns {', '.join(map(repr, row.given))}"


def _first_of(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    have = set(names)
    return next((name for name in wanted if name in have), None)


def _prompt_column(row: Keys, fields: Fields) -> str | None:
    if fields:
        require(columns.has_column(plain(fields[0]), row.names), f"no column {fields[0]!r}: {_found_columns(row)}")
        return plain(fields[0])
    if holds_turns(row.get("prompt"), "prompt"):  # such a prompt was made from the other columns
        return "prompt"
    return _first_of(_PROMPT_COLUMNS, [name for name in row.names if has_value(row.get(name))])


# A conversation with its replies, or plain text


def _shape(names: Iterable[str], fields: Fields) -> tuple[str, ...] | None:
    """A column of turns, a prompt and a response, or ("text",)."""
    have = set(map(plain, names))
    if fields and all(columns.has_column(plain(field), have) for field in fields):
        return tuple(map(plain, fields))
    if chat := _first_of(CHATS, have):
        return (chat,)
    prompt, response = _first_of(PROMPTS, have), _first_of(RESPONSES, have)
    is_an_option = response == "a" and {"b", "c"} <= have  # the columns a, b and c are the choices of a question
    if prompt and response and not is_an_option:
        return prompt, response
    other = _first_of(["text", "contents"], have)  # Gemini's name comes last, since it often means something else
    return (other,) if other else None


def is_known(fields: Fields, names: Iterable[str]) -> bool:
    """Do these column names make a shape that `parse` can read?"""
    return _shape(names, fields) is not None


def _row_shape(row: Keys, fields: Fields) -> tuple[str, ...]:
    shape = _shape(row.present(), fields)
    if shape in (None, ("text",)):  # a null prompt or response is an error, even if there is a text column
        shape = _shape(row.names, fields)
    if shape is None or (fields and shape != tuple(map(plain, fields))):
        wanted = f"no columns {fields[0]!r} and {fields[1]!r}" if fields else "unknown shape"
        hint = "name the two to train on with --data.prompt-field and --data.response-field"
        raise UserError(f"{wanted}: {_found_columns(row)}; {hint}")
    return shape


def _prompt_and_response(row: Keys, prompt: str, response: str, notes: Notes) -> list[Turn]:
    """The turns of a row with two columns, such as question and answer. Replies in the prompt are not trained."""
    require(response != "answers" or not isinstance(row.get(response), dict), "answers is an object, not one answer")
    asked = read_turns(columns.prompt_turns(row, prompt, response), notes)
    answered = read_turns(columns.column_turns(row.take(response), "assistant", response), notes)
    return read_turns(columns.history_turns(row), notes) + [Turn(turn.message, False) for turn in asked] + answered


def read_row(row: Keys, fields: Fields, notes: Notes) -> Conversation | str:
    shape = _row_shape(row, fields)
    refuse_media(row, but=shape)
    if shape == ("text",):
        text = as_text(row.take("text"), "text")
        report_hidden(row, [{"role": "user", "content": text}], None, (), notes)
        return text
    if len(shape) == 1:
        turns = read_turns(columns.chat_turns(row, shape[0], notes), notes)
    else:
        turns = _prompt_and_response(row, shape[0], shape[1], notes)
    said = columns.conversation(row, turns, notes)
    is_unanswered = len(shape) == 1 and said.messages[-1]["role"] != "assistant"
    if is_unanswered and (response := _first_of(RESPONSES, map(plain, row.left()))):
        flags = f"--data.prompt-field {shape[0]} --data.response-field {response}"
        notes.add(hidden(f"the last reply in the column {response!r}", f"give {flags}"))
    report_hidden(row, said.messages, said.tools, shape, notes)
    return said


def is_wanted(row: Keys) -> bool:
    """False for a row that is labelled as a bad example, as in KTO's data, or that has a weight of 0."""
    # A label of 0 may be the number of a class, so only true and false count.
    labels = [name for name in ("label", "kto_tag") if str(row.get(name)).lower() in ("true", "false")]
    weights = [name for name in ("weight", "loss_weight") if as_switch(row.get(name)) is not None]
    unused = set(map(plain, row.left()))  # a label column that is trained as the response is no switch
    switches = [as_switch(row.take(name)) for name in labels + weights if name in unused]
    return all(switches)


def parse(record: Any, fields: Fields = None) -> Conversation | str:
    """The conversation that a record holds, or its plain text."""
    return read_row(columns_of(record), fields, set())


# A pair: two conversations. The turns that they share are the prompt, and the rest is trained.


def side_columns(names: Iterable[str], fields: Fields = None) -> tuple[str, str] | None:
    """The columns of the chosen and the rejected side. --data.response-field names the chosen one."""
    have = set(map(plain, names))
    sides = [(plain(fields[1]), rejected) for _, rejected in _SIDES] if fields and fields[1] else _SIDES
    return next((pair for pair in sides if have.issuperset(pair)), None)


def has_sides(fields: Fields, names: Iterable[str]) -> bool:
    have = set(map(plain, names))
    return bool(side_columns(have, fields)) or have >= {"context", "completions"}


def _side_turns(row: Keys, column: str, after_transcript: bool, notes: Notes) -> list[Turn]:
    value = row.take(column)
    if is_transcript(value):
        return read_turns(columns.transcript_turns(value), notes)
    if after_transcript and isinstance(value, str):
        value = value.removeprefix(" ")  # this is the space after "Assistant:"
    return read_turns(columns.column_turns(value, "assistant", column), notes)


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
    others = {key: value for key, value in row.given.items() if key != row.names["input"]}
    require(not others.keys() & inner.keys(), "input holds a key that is also a column of the row")
    return Keys(inner | others)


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
    return _without_ranks(_without_wrapper(columns_of(record)), notes)


def plain_pair(row: Keys, fields: Fields) -> tuple[str, str, str] | None:
    """Read two texts with no prompt as TRL does. Gives the words that both begin with, and the two whole texts."""
    sides = side_columns(row.present(), fields)
    if fields or not sides or _first_of(_PROMPT_COLUMNS, row.names):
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


def _shared_turns(chosen: Conversation, rejected: Conversation) -> int:
    """How many messages the two sides share before they first differ."""
    are_same = [one == other for one, other in zip(chosen.messages, rejected.messages, strict=False)]
    return are_same.index(False) if False in are_same else len(are_same)


def read_pair(row: Keys, fields: Fields, notes: Notes) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation of a row that `pair_columns` gave."""
    names = side_columns(row.present(), fields) or side_columns(row.names, fields)
    if names is None:
        raise UserError(f"the row has no chosen and rejected: {_found_columns(row)}")
    column = _prompt_column(row, fields)
    refuse_media(row, but=[*names, column or ""])
    prompt = columns.asked_turns(row, column, names[0], notes) if column else []
    if column == names[0]:
        prompt = without_final_reply(prompt)
    after_transcript = is_transcript(row.get(column or ""))
    sides = [_joined(prompt, _side_turns(row, name, after_transcript, notes)) for name in names]
    if not all(any(turn.message["role"] != "assistant" for turn in side) for side in sides):
        raise UserError(f"the pair has no prompt, or an empty one: {_found_columns(row)}; see --data.prompt-field")
    _report_unused_prompt(row, prompt, sides[0] + sides[1], notes)
    chosen, rejected = (columns.conversation(row, side, notes) for side in sides)
    report_hidden(row, chosen.messages, chosen.tools, (column,) if column else (), notes)
    start = _shared_turns(chosen, rejected)
    return _trained_from(chosen, start), _trained_from(rejected, start)


def pair_of(record: Any, fields: Fields = None) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation. Replies are trained from the first turn in which they differ."""
    return read_pair(pair_columns(record, set()), fields, set())


# A prompt. Rewards may read any column, so an unused one is reported only if it holds a part of the task.


def has_prompt(fields: Fields, names: Iterable[str]) -> bool:
    have = set(map(plain, names))
    if fields:
        return columns.has_column(plain(fields[0]), have)
    return not have.isdisjoint([*_PROMPT_COLUMNS, "text"]) or has_sides(None, have)


def _column(row: Keys, fields: Fields) -> str | None:
    """As in other trainers, a `prompt` column wins over any other column that could hold the prompt."""
    return "prompt" if not fields and has_value(row.get("prompt")) else _prompt_column(row, fields)


def _before_the_reply(said: Conversation, end: int | None = None) -> Conversation:
    """The turns before `end`, without a final reply."""
    turns = without_final_reply([Turn(message, False) for message in said.messages[:end]])
    require(turns, "the row has no turn before its reply")
    return said._replace(messages=said.messages[: len(turns)], trained=[False] * len(turns))


def _whole_prompt(row: Keys, column: str, notes: Notes) -> Conversation:
    """Read a prompt that is made of turns. A last turn by the assistant is the start of the model's reply."""
    said = columns.with_tools(row, read_turns(columns.prompt_turns(row, column, None), notes), notes)
    asked, last = _before_the_reply(said), said.messages[-1]
    if last["role"] != "assistant" or (not last["content"] and last.keys() == {"role", "content"}):
        return asked
    if column not in PROMPTS:  # a column that the user named may hold a finished conversation
        notes.add(f"end in a reply, which is left out; to have the model go on from it, rename {column!r} to 'prompt'")
        return asked
    require("tool_calls" not in last, "the prompt ends in a tool call, with no result after it")
    return said._replace(trained=[False] * len(said.messages))


def read_prompt(record: Any, fields: Fields, notes: Notes) -> Conversation | str:
    row = pair_columns(record, notes)
    if texts := plain_pair(row, fields):
        return texts[0]
    if side_columns(row.present(), fields):
        chosen, rejected = read_pair(row, fields, notes)
        return _before_the_reply(chosen, _shared_turns(chosen, rejected))
    column, response = _column(row, fields), plain(fields[1]) if fields else None
    refuse_media(row, but=[column or ""])
    if column is None:
        require(has_prompt(fields, row.names), f"no prompt: {_found_columns(row)}; name one with --data.prompt-field")
        text = as_text(row.take("text") or "", "text")
        report_hidden(row, [{"role": "user", "content": text}], None, (), notes)
        return text
    if not is_chat(row, column) and holds_turns(row.get(column), column):
        said = _whole_prompt(row, column, notes)
        # Such a prompt was made from the other columns, so the texts that it leaves out are for the rewards.
        report_hidden(row, said.messages, said.tools, (), notes, but=("context", "prompt"))
        return said
    if column == "prompt":
        notes.update(f"have the column {name!r}, {ADDED}" for name in columns.input_columns(row, column, response))
    said = columns.conversation(row, columns.asked_turns(row, column, response, notes), notes)
    # Rewards often read these two: the right SQL, and the inputs of a program's tests.
    report_hidden(row, said.messages, said.tools, (column,), notes, but=("query", "inputs"))
    return _before_the_reply(said)


def prompt_of(record: Any, fields: Fields = None) -> Conversation | str:
    """The messages before the record's final reply, or its raw text. A `prompt` may end in the start of that reply."""
    return read_prompt(record, fields, set())


def prompt_as_text(record: Any, fields: Fields) -> str | None:
    """The prompt column's own value, if that is text and not turns."""
    row = pair_columns(record, set())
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
    return prompt if isinstance(prompt, str) else _before_the_reply(prompt).messages[-1]["content"]
