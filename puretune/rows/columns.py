"""The usual names of columns, and the conversation that they hold, whether as text, as messages or as a transcript."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from puretune.files.json_rows import json_text
from puretune.rows.parts import are_parts, data_text, kind_of, tool_definitions
from puretune.rows.turns import CONTENT, ROLES, Turn, as_turn, read_turns, speaker_of, with_results_in_order
from puretune.rows.values import Keys, Notes, as_objects, as_text, decoded, has_value
from puretune.template import Message
from safeio import UserError, require

CHATS = ["messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns"]
PROMPTS = ["instruction", "prompt", "question", "questions", "query", "problem", "q", "user", "human"]
PROMPTS += ["input", "inputs"]
RESPONSES = ["output", "completion", "response", "solution", "answer", "answers", "assistant", "reply"]
RESPONSES += ["target", "outputs", "targets", "responses", "bot", "a"]

RawTurns = list[dict[str, Any]]  # turns as the file has them, before `read_turns`

_STARTS_LIKE_TURNS = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value)["']\s*:""")
_NAMES_A_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_HAS_ITEMS = re.compile(r"""\s*\[\s*\{.*["']type["']:\s*["'](output_text|function_call)["']""", re.DOTALL)  # OpenAI's
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    trained: list[bool]  # for each message
    variables: Mapping[str, Any] = {}  # the row's own for the template, from `chat_template_kwargs`


def is_turn(item: Any) -> bool:
    """A key `role` or `from` is not enough, since a reply may be a JSON object with such a key."""
    if not isinstance(item, dict):
        return False
    turn = Keys(item) if kind_of(item) else as_turn(item)
    has_content = any(name in turn.names for name in CONTENT)
    return speaker_of(turn) in ROLES or ("role" in turn.names and has_content)


def _unpacked(text: str, role: str, what: str) -> Any:
    """A table's cell may hold turns as text. Any other text stays as it is."""
    if not (_HAS_ITEMS.match(text) or (_STARTS_LIKE_TURNS.match(text) and _NAMES_A_SPEAKER.search(text))):
        return text
    if text.lstrip().startswith("["):
        return as_objects(text, what)
    with suppress(UserError):
        turn = Keys(decoded(text, what))
        if ROLES.get(speaker_of(turn)) == role and any(name in turn.names for name in CONTENT):
            return turn.given
    return text


def holds_turns(value: Any, what: str) -> bool:
    """Is this prompt made of turns? If so it is complete, and no other column is added to it."""
    value = _unpacked(value, "user", what) if isinstance(value, str) else value
    return any(map(is_turn, value)) if isinstance(value, list) else is_turn(value)


def _reply_in(answer: dict[str, Any]) -> Any:
    """The reply in an API's whole answer: OpenAI's two, Gemini's or Bedrock's. Any other object stays as it is."""
    match answer:
        case {"object": "response", "output": items}:
            return items
        case {"choices": [{"message": turn}, *_]} | {"candidates": [{"content": turn}, *_]} if is_turn(turn):
            return turn
        case {"output": {"message": turn}} if is_turn(turn):
            return turn
    return answer


def column_turns(value: Any, role: str, what: str) -> RawTurns:
    """The turns in a prompt or a response. A value that is not made of turns becomes one turn by `role`."""
    if isinstance(value, str):
        value = _unpacked(value, role, what)
    value = _reply_in(value) if isinstance(value, dict) else value
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        return [{"role": role, "content": as_text(value, what)}]
    if any(map(is_turn, items)):
        return list(items)
    return [{"role": role, "content": value if are_parts(value) else json_text(value)}]


def _exchange(prompt: Any, response: Any) -> RawTurns:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def _is_two_texts(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item)


def _item_turns(item: dict[str, Any], notes: Notes) -> RawTurns:
    """An item of a conversation is one turn, or an exchange such as {"human": ..., "assistant": ...}."""
    if "role" in item or "from" in item:
        return [item]
    pair = Keys(item)
    prompt, response = pair.take(*PROMPTS), pair.take(*RESPONSES)
    if speaker_of(pair) or prompt is None or response is None:
        return [item]
    system = pair.take_filled("system")
    pair.report("turn key", notes)
    opening = [{"role": "system", "content": system}] if system else []
    return opening + _exchange(prompt, response)


def chat_turns(row: Keys, column: str, notes: Notes) -> RawTurns:
    """The turns in a column that holds a whole conversation."""
    value = decoded(row.take(column), column)
    if isinstance(value, list) and value and all(map(_is_two_texts, value)):
        return [turn for pair in value for turn in _exchange(*pair)]
    turns = [turn for item in as_objects(value, column) for turn in _item_turns(item, notes)]
    require(turns, f"{column} is empty")
    return turns


def history_turns(row: Keys) -> RawTurns:
    """The earlier exchanges in Alpaca's `history` column."""
    history = decoded(row.take_filled("history"), "history") or []
    are_pairs = isinstance(history, list) and all(isinstance(x, list | tuple) and len(x) == 2 for x in history)
    require(are_pairs, "history should be a list of [prompt, response] pairs")
    return [turn for pair in history for turn in _exchange(*pair)]


def has_column(name: str, have: Collection[str]) -> bool:
    """The user may name several columns as one prompt: question+choices."""
    return name in have or all(column in have for column in name.split("+"))


def input_columns(row: Keys, prompt: str, response: str | None) -> list[str]:
    """The columns that are added to a prompt of text, such as Alpaca's `input`."""
    used = [*prompt.split("+"), response]
    names = [name for name in ("input", "context") if name not in used and has_value(row.get(name))]
    return [] if not names or holds_turns(row.get(prompt), prompt) else names


def prompt_turns(row: Keys, prompt: str, response: str | None) -> RawTurns:
    first, *named = [prompt] if prompt in row.names else prompt.split("+")
    require(not named or not holds_turns(row.get(first), first), f"only text can be joined, and {first} holds turns")
    turns = column_turns(row.take(first), "user", first)
    extras = [as_text(row.take(name), name) for name in input_columns(row, prompt, response)]
    extras += [f"{row.names[name]}: {data_text(row.take(name))}" for name in named if has_value(row.get(name))]
    if extras:
        texts = [as_text(turns[-1].get("content"), "the prompt"), *extras]
        turns[-1] = dict(turns[-1], content="\n\n".join(filter(str.strip, texts)))
    return turns


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def transcript_turns(text: str) -> RawTurns:
    """Anthropic's HH format: one text, in which a blank line and "Human:" or "Assistant:" open each turn."""
    _, *pieces = _TRANSCRIPT_TURN.split(text)
    return [{"role": role, "content": said} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]


def is_chat(row: Keys, column: str) -> bool:
    """Does this column hold a conversation? One with such a name may also hold a prompt as plain text."""
    value = row.get(column)
    is_plain_text = isinstance(value, str) and not re.match(r"\s*[\[{]", value)
    return column in (*CHATS, "contents") and not is_plain_text


def asked_turns(row: Keys, column: str, response: str | None, notes: Notes) -> list[Turn]:
    """The turns in the prompt's column, in any shape that a prompt comes in."""
    value = row.get(column)
    if is_chat(row, column):
        return read_turns(chat_turns(row, column, notes), notes)
    if is_transcript(value):
        return read_turns(transcript_turns(row.take(column)), notes)
    return read_turns(history_turns(row) + prompt_turns(row, column, response), notes)


def _system_turns(row: Keys, first: Message, notes: Notes) -> list[Turn]:
    """The system column as a turn. If the conversation has its own, a column that differs is left unused."""
    if "input" in row.names and row.get("instructions"):  # OpenAI's Responses put them before any system turn
        return read_turns([{"role": "system", "content": row.take("instructions")}], notes)
    names = ("system", "system_prompt")
    if first["role"] == "system":
        row.take(*[name for name in names if row.get(name) == first["content"]])
        return []
    system = row.take_filled(*names)
    if not system and "contents" in row.names:
        system = row.take_filled("systeminstruction", "system_instruction")
        if isinstance(system, dict):  # Gemini's is a turn, whose role it ignores
            return [turn for turn in read_turns([system | {"role": "system"}], notes) if turn.message["content"]]
    return read_turns([{"role": "system", "content": system}], notes) if system else []


def _tools(row: Keys, messages: list[Message], notes: Notes) -> list[dict[str, Any]] | None:
    is_bedrocks = "toolSpec" in str(row.get("toolconfig"))  # Gemini has settings under that name
    tools = tool_definitions(row.take("toolconfig") if is_bedrocks else row.take_filled("tools", "functions"), notes)
    in_turns = [tool for one in messages if "functions" in one for tool in tool_definitions(one["functions"], notes)]
    return tools + [tool for tool in in_turns if tool not in tools] or None


def with_tools(row: Keys, turns: list[Turn], notes: Notes) -> Conversation:
    """The turns as a conversation, with the row's tools and its variables for the template."""
    turns = with_results_in_order(turns)
    variables = decoded(row.take_filled("chat_template_kwargs"), "chat_template_kwargs") or {}
    require(isinstance(variables, dict), "chat_template_kwargs should be an object")
    messages = [turn.message for turn in turns]
    return Conversation(messages, _tools(row, messages, notes), [turn.trained for turn in turns], variables)


def conversation(row: Keys, turns: list[Turn], notes: Notes) -> Conversation:
    """Like `with_tools`, and with the row's system prompt."""
    return with_tools(row, _system_turns(row, turns[0].message, notes) + turns, notes)
