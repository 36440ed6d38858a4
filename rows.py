"""A record in any of the usual shapes to one form: OpenAI-style messages with their tools, or plain text."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from files import parse_json
from safeio.errors import UserError, require
from template import Message

Fields = tuple[str, str] | None  # the user's own names for the prompt and the response

_CHATS = ["messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns"]
_PROMPTS = ["instruction", "prompt", "question", "questions", "query", "problem", "q", "user", "human"]
_PROMPTS += ["input", "inputs"]
_RESPONSES = ["output", "completion", "response", "solution", "answer", "answers", "assistant", "reply"]
_RESPONSES += ["target", "outputs", "targets", "responses", "bot", "a"]
_MEDIA = re.compile(r"(image|video|audio)(s|_urls?|_paths?|_files?)?")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_CALLS = ("tool_call", "function_call", "tool_use", "function")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    trained: list[bool]  # for each message


@lru_cache(4096)
def _plain(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def _shape(columns: Iterable[str], fields: Fields) -> tuple[str, ...] | None:
    """The columns that hold the data: a list of turns, a prompt and a response, or text."""
    have = {_plain(column) for column in columns}
    if fields and have >= set(map(_plain, fields)):
        return tuple(map(_plain, fields))
    chat, prompt, response = (next((n for n in names if n in have), None) for names in (_CHATS, _PROMPTS, _RESPONSES))
    response = None if response == "a" and {"b", "c"} <= have else response  # a multiple choice's first option
    return (chat,) if chat else (prompt, response) if prompt and response else ("text",) if "text" in have else None


def is_known(fields: Fields, columns: Iterable[str]) -> bool:
    return _shape(columns, fields) is not None


def unused_columns(record: Any, fields: Fields) -> list[str]:
    """Another column may hold what the reply depends on, such as the choices, or the very thing to learn."""
    columns = {key: _plain(key) for key, value in record.items() if value} if isinstance(record, dict) else {}
    shape = _shape(columns, fields) or ()
    used = {*shape, "id", "system", "system_prompt", "tools", "functions"}
    used |= {"input", "context", "history"} if len(shape) == 2 else set()
    return [key for key, plain in columns.items() if shape and plain not in used]


def _text(value: Any, what: str) -> str:
    require(value is not None and value == value, f"{what} is null")
    require(not isinstance(value, list), f"{what} is a list, where text was expected")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _decoded(value: Any, what: str) -> Any:
    """Tables and some exporters hold lists and objects as JSON text."""
    try:
        return (parse_json(value) if value.strip() else None) if isinstance(value, str) else value
    except UserError as error:
        raise UserError(f"{what}: {error}") from None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = _decoded(value, what) or []
    items = [_decoded(item, what) for item in value] if isinstance(value, list) else [value]
    require(all(isinstance(item, dict) for item in items), f"{what} should be a list of objects")
    return items


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    require(isinstance(function.get("name"), str) and function["name"], "a tool call has no name")
    given = next((function[key] for key in ("arguments", "parameters", "input", "args") if key in function), None)
    arguments = _decoded(given, f"the arguments of the call to {function['name']}") or {}
    require(isinstance(arguments, dict), f"the arguments of the call to {function['name']} should be an object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _is_on(turn: dict[str, Any]) -> bool:
    weights = [turn[key] for key in ("weight", "loss_weight", "loss", "train") if turn.get(key) is not None]
    weights = [_decoded(weight.lower(), "weight") if isinstance(weight, str) else weight for weight in weights]
    require(all(weight in (0, 1) for weight in weights), f"a turn's weight must be 0 or 1, not {weights}")
    return all(weights)


def _refuse_media(keys: Iterable[str]) -> None:
    if media := list(filter(_MEDIA.fullmatch, keys)):
        raise UserError(f"a text model cannot take this row's {' and '.join(media)}; see examples/images.py")


def _parts(content: Any, role: str) -> list[tuple[str, Any]]:
    """Content as (type, value). A tool's result may be a list of its own, which is not a list of parts."""
    content = [content] if isinstance(content, dict) and content.get("type") == "text" else content
    typed = isinstance(content, list) and content and all(isinstance(x, dict) and "type" in x for x in content)
    if role == "tool" and not typed:
        return [("text", content if isinstance(content, str) else json.dumps(content, ensure_ascii=False))]
    parts = []
    for part in content if isinstance(content, list) else [] if content is None else [_text(content, "content")]:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        value = next((part[key] for key in ("text", "value", kind, "content") if part.get(key) is not None), None)
        parts.append(("tool_call", value or part) if kind in _CALLS else (kind, value))
    return parts


def _message(turn: dict[str, Any]) -> tuple[Message, bool]:
    """A turn as a message, and whether it is trained."""
    given, turn = ", ".join(turn), {_plain(key): value for key, value in turn.items() if value is not None}
    speaker = str(turn.get("role", turn.get("from", ""))).strip().lower()
    _refuse_media(key for key, value in turn.items() if value)
    require(speaker, f"a turn has no role; its keys are {given}")
    require(speaker in _ROLES, f"unknown role {speaker!r}; the roles are system, user, assistant and tool")
    role, content = _ROLES[speaker], next((turn[key] for key in ("content", "value", "text") if key in turn), None)
    texts, thoughts = [], [_text(turn[key], key) for key in _REASONING if turn.get(key)][:1]
    calls = _objects(turn.get("tool_calls") or turn.get("function_call"), "tool_calls")
    may_be_empty = role == "assistant" and (calls or thoughts or len(turn) == 1)
    require(content is not None or may_be_empty, f"a {role} turn has no content; its keys are {given}")
    for kind, value in [("tool_call", content)] if speaker in _CALLS[:2] else _parts(content, role):
        if kind in ("text", "input_text", "output_text"):
            texts.append(_text(value, "a text part"))
        elif kind in _REASONING:
            thoughts.append(_text(value, "a reasoning part"))
        else:
            require(kind == "tool_call", f"a text model cannot take a part of type {kind!r}; see examples/images.py")
            calls += _objects(value, "a tool call")
    message: Message = {"role": role, "content": "".join(texts)}
    message |= {key: turn[key] for key in ("name", "tool_call_id") if key in turn}
    if thoughts:  # templates read it under either name
        message["reasoning_content"] = message["thinking"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message, role == "assistant" and _is_on(turn)


def _turns(value: Any, role: str, what: str) -> list[dict[str, Any]]:
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)":.*"(role|content)":', value):  # from a table
        value = _decoded(value, what)
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return value if "role" in value[0] or "from" in value[0] else [{"role": role, "content": value}]
    if isinstance(value, dict) and "role" in value:
        return [value]
    return [{"role": role, "content": _text(value, what)}]


def _pair(row: dict[str, Any], prompt: str, response: str) -> list[dict[str, Any]]:
    """Alpaca, prompt and completion, question and answer. Only the response is trained where the prompt is a list."""
    require(response != "answers" or not isinstance(row[response], dict), "answers is an object, not one answer")
    asked = _turns(row[prompt], "user", prompt)
    extras = [row[key] for key in ("input", "context") if key not in (prompt, response) and row.get(key)]
    if extras:
        texts = [_text(x, "the prompt or its input") for x in [asked[-1].get("content"), *extras]]
        asked[-1] = asked[-1] | {"content": "\n\n".join(filter(str.strip, texts))}
    history = _decoded(row.get("history"), "history") or []
    pairs = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    require(pairs, "history should be a list of [prompt, response] pairs")
    earlier = [{"role": "assistant" if i else "user", "content": pair[i]} for pair in history for i in (0, 1)]
    return earlier + [turn | {"weight": 0} for turn in asked] + _turns(row[response], "assistant", response)


def parse(record: Any, fields: Fields = None) -> Conversation | str:
    """The conversation that a record holds, or its plain text."""
    record = {"messages": record} if isinstance(record, list) else record
    require(isinstance(record, dict), f"a row should be an object, not {type(record).__name__}")
    row = {_plain(key): value for key, value in record.items()}
    shape = _shape([key for key, value in row.items() if value is not None], fields) or _shape(row, fields)
    if shape is None or (fields and shape != tuple(map(_plain, fields))):
        wanted = f"no columns {fields[0]!r} and {fields[1]!r}" if fields else "unknown shape"
        hint = "name the two to train on with --data.prompt-field and --data.response-field"
        raise UserError(f"{wanted}: found the columns {', '.join(map(repr, record))}; {hint}")
    _refuse_media(key for key, value in row.items() if value and key not in shape)
    if shape == ("text",):  # a pair with a null in it is a bad pair, even beside a text column
        shape = _shape(row, fields) or shape
    if shape == ("text",):
        return _text(row["text"], "text")
    turns = _objects(row[shape[0]], shape[0]) if len(shape) == 1 else _pair(row, *shape)
    require(turns, f"{shape[0]} is empty")
    messages, trained = map(list, zip(*map(_message, turns), strict=True))
    if (system := row.get("system") or row.get("system_prompt")) and messages[0]["role"] != "system":
        messages, trained = [_message({"role": "system", "content": system})[0], *messages], [False, *trained]
    tools = _objects(row.get("tools") or row.get("functions"), "tools")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return Conversation(messages, tools or None, trained)
