"""Decide which columns of a record hold its data, and read them as a conversation, a preference pair or a prompt."""

import os
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

from puretune.rows import columns
from puretune.rows.columns import CHATS, PROMPTS, RESPONSES, Conversation, holds_turns, is_chat, is_transcript
from puretune.rows.hiding import report_hidden
from puretune.rows.turns import Turn, as_switch, read_turns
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


def _first_of(wanted: Iterable[str], names: Container[str]) -> str | None:
    return next((name for name in wanted if name in names), None)


def _prompt_column(row: Keys, fields: Fields, of_a_pair: bool = False) -> str | None:
    """As in other trainers, `prompt` wins over other columns. In a pair, it does so only if it is made of turns."""
    if fields:
        require(columns.has_column(plain(fields[0]), row.names), f"no column {fields[0]!r}: found the columns {row}")
        return plain(fields[0])
    first = [] if of_a_pair and not holds_turns(row.get("prompt"), "prompt") else ["prompt"]
    return _first_of(first + _PROMPT_COLUMNS, [name for name in row.names if has_value(row.get(name))])


def _before_the_reply(messages: list[Message]) -> int:
    """How many of these messages stand before a final reply."""
    return max((i + 1 for i, message in enumerate(messages) if message["role"] != "assistant"), default=0)


def _plain_text(row: Keys, text: Any, notes: Notes) -> str:
    report_hidden(row, Conversation([{"role": "user", "content": as_text(text, "text")}], None, [True]), (), notes)
    return as_text(text, "text")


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


def read_row(row: Keys, fields: Fields, notes: Notes) -> Conversation | str:
    shape = _shape(row.present(), fields)
    if shape in (None, ("text",)):  # a null prompt or response is an error, even if there is a text column
        shape = _shape(row.names, fields)
    if shape is None or (fields and shape != tuple(map(plain, fields))):
        wanted = f"no columns {fields[0]!r} and {fields[1]!r}" if fields else "unknown shape"
        hint = "name the two to train on with --data.prompt-field and --data.response-field"
        raise UserError(f"{wanted}: found the columns {row}; {hint}")
    refuse_media(row, but=shape)
    match shape:
        case ["text"]:
            return _plain_text(row, row.take("text"), notes)
        case [prompt, response]:  # replies in the prompt are not trained
            require(response != "answers" or not isinstance(row.get(response), dict), "answers should be one text")
            turns = columns.chat_turns(row, "history", notes)
            turns += [Turn(turn.message, False) for turn in columns.prompt_turns(row, prompt, response, notes)]
            turns += read_turns(columns.column_turns(row.take(response), "assistant", response), notes)
        case [chat]:
            turns, reply = columns.chat_turns(row, chat, notes), _first_of(RESPONSES, set(map(plain, row.left())))
            if turns[-1].message["role"] != "assistant" and reply:
                flags = f"--data.prompt-field {chat} --data.response-field {reply}"
                notes.add(hidden(f"the last reply in the column {reply!r}", f"give {flags}"))
    said = columns.conversation(row, turns, notes)
    report_hidden(row, said, shape, notes)
    return said


def is_wanted(row: Keys) -> bool:
    """False for a row that is labelled as a bad example, as in KTO's data, or that has a weight of 0."""
    # A label of 0 may be the number of a class, so only true and false count.
    labels = [name for name in ("label", "kto_tag") if str(row.get(name)).lower() in ("true", "false")]
    weights = [name for name in ("weight", "loss_weight") if as_switch(row.get(name)) is not None]
    unused = set(map(plain, row.left()))  # a label column that is trained as the response is no switch
    return False not in [as_switch(row.take(name)) for name in labels + weights if name in unused]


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


def pair_columns(record: Any, notes: Notes) -> Keys:
    """The record's columns. A nested pair is flattened into a column for the prompt and one for each side."""
    row = columns_of(record)
    inner = row.get("input")  # OpenAI keeps the messages and the tools in there
    if isinstance(inner, str) and re.match(r"""\s*\{\s*["'](messages|tools)["']""", inner):
        inner = decoded(inner, "input")
    if isinstance(inner, dict) and "messages" in inner:
        require(not row.given.keys() & inner.keys(), "input holds a key that is also a column of the row")
        row = row.replaced("input", inner)
    if "context" not in row.names or not re.search(r"""["']rank["']""", str(row.get("completions"))):
        return row
    ranked = as_objects(row.get("completions"), "completions")  # NeMo-RL's
    ranks = [int(entry["rank"]) for entry in ranked if str(entry.get("rank")).isdecimal()]
    is_a_pair = len(ranks) == len(ranked) and len(set(ranks)) > 1
    require(is_a_pair, "completions need ranks that differ, as whole numbers from 0 for the best")
    if len(ranked) > 2:
        notes.add("have more than two completions, of which only the best and the worst are used")
    chosen, rejected = (ranked[ranks.index(end(ranks))].get("completion") for end in (min, max))
    row = row.replaced("context", {"prompt": row.get("context")})
    return row.replaced("completions", {"chosen": chosen, "rejected": rejected})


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


def _side(row: Keys, column: str, prompt: list[Turn], after_transcript: bool, notes: Notes) -> list[Turn]:
    """A side's turns, after those of the prompt unless the side is a whole conversation already."""
    value = row.take(column)
    if is_transcript(value):
        side = columns.transcript_turns(value, notes)
    else:
        value = value.removeprefix(" ") if after_transcript and isinstance(value, str) else value  # "Assistant: "
        side = read_turns(columns.column_turns(value, "assistant", column), notes)
    opener, asked = side[0].message, [turn.message for turn in prompt]
    if opener["role"] == "assistant":
        return prompt[: _before_the_reply(asked)] + side
    is_whole = not asked or opener == asked[0] or opener["role"] == "system" or asked[-1]["role"] == "user"
    return side if is_whole and opener["role"] != "tool" else prompt + side


def _shared_turns(chosen: Conversation, rejected: Conversation) -> int:
    """How many messages the two sides share before they first differ."""
    are_same = [one == other for one, other in zip(chosen.messages, rejected.messages, strict=False)]
    return [*are_same, False].index(False)


def read_pair(row: Keys, fields: Fields, notes: Notes) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation of a row that `pair_columns` gave."""
    names = side_columns(row.present(), fields) or side_columns(row.names, fields)
    if names is None:
        raise UserError(f"the row has no chosen and rejected: found the columns {row}")
    column = _prompt_column(row, fields, of_a_pair=True) or ""
    refuse_media(row, but=[*names, column])
    prompt = columns.asked_turns(row, column, names[0], notes) if column else []
    if column == names[0]:
        prompt = prompt[: _before_the_reply([turn.message for turn in prompt])]
    sides = [_side(row, name, prompt, is_transcript(row.get(column)), notes) for name in names]
    if not all(any(turn.message["role"] != "assistant" for turn in side) for side in sides):
        raise UserError(f"the pair has no prompt, or an empty one: found the columns {row}; see --data.prompt-field")
    # Beside whole conversations, a prompt column usually only repeats their turns. Report one that says more.
    shown = "\n".join(turn.message["content"] for turn in sides[0] + sides[1])
    if any(turn.message["content"].strip() not in shown for turn in prompt if turn.message["role"] != "assistant"):
        notes.add(hidden("a turn in the prompt's column that neither side has", "put it into both sides"))
    row.ignore(*[name for name in PROMPTS if isinstance(row.get(name), str) and row.get(name).strip() in shown])
    chosen, rejected = (columns.conversation(row, side, notes) for side in sides)
    report_hidden(row, chosen, (column,) if column else (), notes)
    start = _shared_turns(chosen, rejected)
    chosen.trained[:start] = rejected.trained[:start] = [False] * start
    return chosen, rejected


def pair_of(record: Any, fields: Fields = None) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation. Replies are trained from the first turn in which they differ."""
    return read_pair(pair_columns(record, set()), fields, set())


# A prompt. Rewards may read any column, so an unused one is reported only if it holds a part of the task.


def has_prompt(fields: Fields, names: Iterable[str]) -> bool:
    have = set(map(plain, names))
    if fields:
        return columns.has_column(plain(fields[0]), have)
    return not have.isdisjoint([*_PROMPT_COLUMNS, "text"]) or has_sides(None, have)


def _as_prompt(said: Conversation, end: int | None = None, keeps_reply: bool = False) -> Conversation:
    """The turns before `end`, without a final reply unless the model is to go on from it."""
    asked = said.messages[: _before_the_reply(said.messages[:end])]
    require(asked, "the row has no turn before its reply")
    messages = said.messages if keeps_reply else asked
    return said._replace(messages=messages, trained=[False] * len(messages))


def read_prompt(record: Any, fields: Fields, notes: Notes) -> Conversation | str:
    row = pair_columns(record, notes)
    if texts := plain_pair(row, fields):
        return texts[0]
    if side_columns(row.present(), fields):
        chosen, rejected = read_pair(row, fields, notes)
        return _as_prompt(chosen, _shared_turns(chosen, rejected))
    column, response = _prompt_column(row, fields), plain(fields[1]) if fields else None
    refuse_media(row, but=[column or ""])
    if column is None:
        require(has_prompt(fields, row.names), f"no prompt: found the columns {row}; name one with --data.prompt-field")
        return _plain_text(row, row.take("text") or "", notes)
    if is_chat(row, column) or not holds_turns(row.get(column), column):
        if column == "prompt":
            notes.update(f"have the column {name!r}, {ADDED}" for name in columns.input_columns(row, column, response))
        said = columns.conversation(row, columns.asked_turns(row, column, response, notes), notes)
        report_hidden(row, said, (column,), notes, but=("query", "inputs"))  # the right SQL, and a program's tests
        return _as_prompt(said)
    # A prompt of turns was made from the other columns, so the texts that it leaves out are for the rewards.
    said = columns.conversation(row, columns.prompt_turns(row, column, None, notes), notes, adds_system=False)
    report_hidden(row, said, (), notes, but=("context", "prompt"))
    last = said.messages[-1]
    begins_the_reply = last["role"] == "assistant" and last != {"role": "assistant", "content": ""}
    if begins_the_reply and column not in PROMPTS:  # a column that the user named may hold a finished conversation
        notes.add(f"end in a reply, which is left out; to have the model go on from it, rename {column!r} to 'prompt'")
        return _as_prompt(said)
    require("tool_calls" not in last, "the prompt ends in a tool call, with no result after it")
    return _as_prompt(said, keeps_reply=begins_the_reply)


def prompt_of(record: Any, fields: Fields = None) -> Conversation | str:
    """The messages before the record's final reply, or its raw text. A `prompt` may end in the start of that reply."""
    return read_prompt(record, fields, set())


def prompt_as_text(record: Any, fields: Fields) -> str | None:
    """The prompt column's own value, if that is text and not turns."""
    row = pair_columns(record, set())
    column = _prompt_column(row, fields) or ""
    value = row.get(column)
    return value if isinstance(value, str) and not is_chat(row, column) and not holds_turns(value, column) else None


def followed_by(prompt: Conversation, later: Sequence[Message]) -> list[Message]:
    """The prompt and the turns after it. If the prompt began the reply, the model's text is joined to that turn."""
    *earlier, last = prompt.messages
    if last["role"] != "assistant" or not later:
        return [*prompt.messages, *later]
    return [*earlier, dict(last, content=last["content"] + later[0]["content"]), *later[1:]]


def question_of(prompt: Conversation | str) -> str:
    """The last thing that was said to the model, which tables show in place of the whole prompt."""
    return prompt if isinstance(prompt, str) else prompt.messages[_before_the_reply(prompt.messages) - 1]["content"]
