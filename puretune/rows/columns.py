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


def _unpacked(value: Any, role: str, what: str) -> Any:
    """A table's cell may hold turns as text. Any other value stays as it is."""
    text = value if isinstance(value, str) else ""
    if not (_HAS_ITEMS.match(text) or (_STARTS_LIKE_TURNS.match(text) and _NAMES_A_SPEAKER.search(text))):
        return value
    if text.lstrip().startswith("["):
        return as_objects(text, what)
    with suppress(UserError):
        turn = Keys(decoded(text, what))
        if ROLES.get(speaker_of(turn)) == role and any(name in turn.names for name in CONTENT):
            return turn.given
    return text


def holds_turns(value: Any, what: str) -> bool:
    """Is this prompt made of turns? If so it is complete, and no other column is added to it."""
    value = _unpacked(value, "user", what)
    return any(map(is_turn, value)) if isinstance(value, list) else is_turn(value)


def column_turns(value: Any, role: str, what: str) -> RawTurns:
    """The turns in a prompt or a response. A value that is not made of turns becomes one turn by `role`."""
    value = _unpacked(value, role, what)
    match value:  # an API's whole answer: OpenAI's two, Gemini's or Bedrock's
        case {"object": "response", "output": items}:
            value = items
        case {"choices": [{"message": turn}, *_]} | {"candidates": [{"content": turn}, *_]} if is_turn(turn):
            value = turn
        case {"output": {"message": turn}} if is_turn(turn):
            value = turn
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        return [{"role": role, "content": as_text(value, what)}]
    if any(map(is_turn, items)):
        return list(items)
    return [{"role": role, "content": value if are_parts(value) else json_text(value)}]


def _item_turns(item: Any, what: str, notes: Notes) -> RawTurns:
    """An item of a conversation is one turn, or an exchange: [prompt, response] or {"human": ..., "bot": ...}."""
    if isinstance(item, list | tuple) and len(item) == 2 and (what == "history" or isinstance(item[0], str)):
        item = {"user": item[0], "assistant": item[1]}
    require(isinstance(item, dict), f"{what} should be a list of turns, or of [prompt, response] pairs")
    if "role" in item or "from" in item:
        return [item]
    pair = Keys(item)
    prompt, response, system = pair.take(*PROMPTS), pair.take(*RESPONSES), pair.take_filled("system")
    if speaker_of(pair) or prompt is None or (response is None and "assistant" not in item):
        return [item]
    pair.report("turn key", notes)
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def chat_turns(row: Keys, column: str, notes: Notes) -> list[Turn]:
    """The turns in a column that holds a whole conversation, or in Alpaca's `history`, which may be empty."""
    value = decoded(decoded(row.take_filled(column), column), column) or []  # some files encode it twice
    require(value or column == "history", f"{column} is empty")
    items = [decoded(item, column) for item in value] if isinstance(value, list) else [value]
    return read_turns([turn for item in items for turn in _item_turns(item, column, notes)], notes)


def has_column(name: str, have: Collection[str]) -> bool:
    """The user may name several columns as one prompt: question+choices."""
    return name in have or all(column in have for column in name.split("+"))


def input_columns(row: Keys, prompt: str, response: str | None) -> list[str]:
    """The columns that are added to a prompt of text, such as Alpaca's `input`."""
    used = [*prompt.split("+"), response]
    names = [name for name in ("input", "context") if name not in used and has_value(row.get(name))]
    return [] if not names or holds_turns(row.get(prompt), prompt) else names


def prompt_turns(row: Keys, prompt: str, response: str | None, notes: Notes) -> list[Turn]:
    first, *named = [prompt] if prompt in row.names else prompt.split("+")
    require(not named or not holds_turns(row.get(first), first), f"only text can be joined, and {first} holds turns")
    turns = column_turns(row.take(first), "user", first)
    extras = [as_text(row.take(name), name) for name in input_columns(row, prompt, response)]
    extras += [f"{row.names[name]}: {data_text(row.take(name))}" for name in named if has_value(row.get(name))]
    if extras:
        texts = [as_text(turns[-1].get("content"), "the prompt"), *extras]
        turns[-1] = dict(turns[-1], content="\n\n".join(filter(str.strip, texts)))
    return read_turns(turns, notes)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def transcript_turns(text: str, notes: Notes) -> list[Turn]:
    """Anthropic's HH format: one text, in which a blank line and "Human:" or "Assistant:" open each turn."""
    turns = re.findall(r"(?s)(?:\A\s*|\n\n)(Human|Assistant): ?(.*?)(?=\n\n(?:Human|Assistant):|\Z)", text)
    return read_turns([{"role": role, "content": said} for role, said in turns], notes)


def is_chat(row: Keys, column: str) -> bool:
    """Does this column hold a conversation? One with such a name may also hold a prompt as plain text."""
    value = row.get(column)
    return column in (*CHATS, "contents") and not (isinstance(value, str) and not re.match(r"\s*[\[{]", value))


def asked_turns(row: Keys, column: str, response: str | None, notes: Notes) -> list[Turn]:
    """The turns in the prompt's column, in any shape that a prompt comes in."""
    if is_chat(row, column):
        return chat_turns(row, column, notes)
    if is_transcript(row.get(column)):
        return transcript_turns(row.take(column), notes)
    return chat_turns(row, "history", notes) + prompt_turns(row, column, response, notes)


def _with_system(row: Keys, turns: list[Turn], notes: Notes) -> list[Turn]:
    """The turns after the row's system prompt. If they have their own, a column that differs is left unused."""
    names, first, system = ("system", "system_prompt"), turns[0].message, None
    if "input" in row.names and row.get("instructions"):  # OpenAI's Responses put them before any system turn
        system = row.take("instructions")
    elif first["role"] == "system":
        row.take(*[name for name in names if row.get(name) == first["content"]])
    elif not (system := row.take_filled(*names)) and "contents" in row.names:
        system = row.take_filled("systeminstruction", "system_instruction")
        if isinstance(system, dict):  # Gemini's is a turn, whose role it ignores
            return [one for one in read_turns([system | {"role": "system"}], notes) if one.message["content"]] + turns
    return read_turns([{"role": "system", "content": system}], notes) + turns if system else turns


def conversation(row: Keys, turns: list[Turn], notes: Notes, adds_system: bool = True) -> Conversation:
    """The turns as a conversation, with the row's system prompt, its tools and its variables for the template."""
    turns = with_results_in_order(_with_system(row, turns, notes) if adds_system else turns)
    messages = [turn.message for turn in turns]
    is_bedrocks = "toolSpec" in str(row.get("toolconfig"))  # Gemini has settings under that name
    tools = tool_definitions(row.take("toolconfig") if is_bedrocks else row.take_filled("tools", "functions"), notes)
    in_turns = [tool for one in messages if "functions" in one for tool in tool_definitions(one["functions"], notes)]
    tools += [tool for tool in in_turns if tool not in tools]
    variables = decoded(row.take_filled("chat_template_kwargs"), "chat_template_kwargs") or {}
    require(isinstance(variables, dict), "chat_template_kwargs should be an object")
    return Conversation(messages, tools or None, [turn.trained for turn in turns], variables)
