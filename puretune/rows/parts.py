"""Read each maker's parts of a turn, tool calls and tool definitions into OpenAI's form.

A table has the types that the makers give their parts. A list that is not made of parts is data: its JSON text.
"""

import re
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from puretune.files.json_rows import json_text
from puretune.rows.values import MEDIA_ADVICE, Keys, Notes, as_objects, as_text, decoded, has_value, hidden, snake
from safeio import UserError, require

# What a part is, by its type in snake case. The first that matches counts.
_TYPES = {
    "text": "text|input_text|output_text|refusal",
    "reasoning": "reasoning|thinking|reasoning_content|reasoning_text|summary_text",
    "redacted": "redacted_thinking|redacted_reasoning|redacted_content",
    "call": "tool_call|function_call|function|tool_use|mcp_tool_use",
    "result": "tool_result|function_response|function_call_output|mcp_tool_result",
    "call with result": "dynamic_tool|tool_invocation|mcp_call",
    "nothing": "step_start|cache_point|for_the_screen",
    "media": "(input_)?(image|video|audio|file)(_url|_path)?|document|media|(inline|file)_data",
    "unknown": ".*((tool|function)_?(call|use|result|response|return|error|approval|invoc).*|_call(_output)?)",
}
_CALL_IDS = ("call_id", "tool_call_id", "tool_use_id")

# What an API says about a part, and no model reads.
_REMARKS = {"type", "annotations", "citations", "logprobs", "cache_control", "provider_options", "meta", "_meta"}
_LABELS = (*_REMARKS, "status", "state", "is_error", "signature", "thought_signature", "encrypted_content")
_MEDIA_KEYS = {"url", "path", "value", "source", "data", "detail", "file_id", "mime_type", "media_type"}


class Part(NamedTuple):
    kind: str  # "text" and "reasoning" have a string, "call" a tool call, and "result" a message
    value: Any


# Telling parts from data


@lru_cache(4096)
def _kind(name: str) -> str | None:
    return next((kind for kind, pattern in _TYPES.items() if re.fullmatch(pattern, name)), None)


def _type_of(part: Keys) -> str:
    given = part.get("type")
    if given is None:  # then a key tells it: {"toolUse": {...}}
        return next(filter(_kind, part.present()), "")
    if re.match("source$|source-|data-", str(given)):  # Vercel keeps these from the model
        return "for_the_screen"
    is_named_for_its_tool = str(given).startswith("tool-") and "state" in part.names  # Vercel's `tool-NAME`
    return "dynamic_tool" if is_named_for_its_tool else snake(str(given))


def kind_of(item: Any) -> str | None:
    """The kind of a part that data is unlikely to resemble; "unknown" if it only looks like a call or a result."""
    if not isinstance(item, dict):
        return None
    part = Keys(item, snake)
    name = _type_of(part)
    kind, is_typed = _kind(name), part.get("type") is not None
    is_sure = is_typed or (isinstance(part.get(name), dict) and kind not in ("text", "reasoning", "media"))
    if is_sure and (kind not in (None, "nothing") or any(map(part.get, _CALL_IDS))):
        return kind or "unknown"
    has_arguments = part.get("arguments") is not None or isinstance(part.get("args"), dict)
    return "unknown" if has_arguments and (part.get("name") or part.get("tool_name")) else None


def are_parts(content: Any) -> bool:
    """Outside a tool's result, one sure part shows that a list is made of parts. A lone object is more often data."""
    if isinstance(content, list):
        return any(map(kind_of, content))
    return kind_of(content) in ("text", "call", "result", "unknown") and "description" not in content


def _is_bare_part(item: Any) -> bool:
    """Bedrock leaves out the type, and lets the only key tell it: {"text": "Hello"}."""
    part = Keys(item if isinstance(item, dict) else {}, snake)
    names = part.present() or list(part.names)
    return len(names) == 1 and _kind(names[0]) is not None


def _is_result_part(item: Any) -> bool:
    kind = kind_of(item)
    names = set(Keys(item, snake).present()) - _REMARKS if kind else set()
    if kind != "media":
        return kind == "text" and names in ({"text"}, {"value"})
    is_a_picture = not isinstance(item.get("image", ""), str)  # its bytes, or a live tool's Pillow image
    has_own_keys = any(_kind(name) != "media" for name in names - _MEDIA_KEYS)
    return is_a_picture or not (has_own_keys or item.get("type") in ("file", "document"))


def are_result_parts(items: Any) -> bool:
    """A tool's own records often have a type too. So in its result, a part may have no key that parts lack."""
    return isinstance(items, list) and bool(items) and all(map(_is_result_part, items))


def _wraps_a_result(item: Any) -> bool:
    """In a tool's turn: is this a wrapper around the result, and not a record that the tool gave?"""
    part = Keys(item if kind_of(item) in ("result", "unknown") else {}, snake)
    name, others = _type_of(part), set(part.present()) - {"id", "name", *_LABELS}
    is_bare = _kind(name) == "result" and len(others) <= 1
    return name.startswith(("tool", "function", "mcp")) and (is_bare or bool(others & {*_CALL_IDS, "approval_id"}))


# Reading parts


def _opened(part: Keys, *wrappers: str) -> Keys:
    """The part's keys, with those of an object that it holds under one of these names."""
    for name in wrappers:
        if isinstance(part.get(name), dict):
            part = part.replaced(name, part.get(name))
    part.ignore(*_LABELS)
    return part


def _tool_call(call: Keys, notes: Notes, name: Any = None) -> Part:
    name = call.take("name", "tool_name") or name
    require(isinstance(name, str) and name, "a tool call has no name")
    what = f"the arguments of the call to {name}"
    arguments = decoded(call.take_filled("arguments", "parameters", "input", "args", "raw_input"), what) or {}
    require(isinstance(arguments, dict), f"{what} should be an object")
    call_id = call.take(*_CALL_IDS, "id")
    call.ignore("index", "step")
    call.report("tool call key", notes)
    result = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return Part("call", {"id": call_id, **result} if has_value(call_id) else result)


def tool_calls(value: Any, what: str, notes: Notes) -> list[Part]:
    return [_tool_call(_opened(Keys(call, snake), "function"), notes) for call in as_objects(value, what)]


def labels(keys: Keys, *other_ids: str) -> dict[str, Any]:
    """The name of a speaker or a tool, and the id of the call that a result answers."""
    found = {"name": keys.take("name", "tool_name"), "tool_call_id": keys.take(*_CALL_IDS, *other_ids)}
    return {key: label for key, label in found.items() if has_value(label)}


def data_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json_text(value)


def _text_of(content: Any, what: str, notes: Notes) -> str:
    """The text of a value that is text, or parts of text."""
    parts = listed_parts(content, notes)
    require(all(part.kind in ("text", "reasoning") for part in parts), f"{what} holds a call or a result")
    return "".join(part.value for part in parts)


def _result_text(content: Any, notes: Notes) -> str:
    is_parts = are_result_parts([content] if kind_of(content) == "text" else content)
    return _text_of(content, "a result", notes) if is_parts else data_text(content)


def _result(part: Keys, notes: Notes) -> Part:
    key = next((key for key in ("content", "value", "output", "response", "result") if part.get(key) is not None), "")
    match key, part.take(key):
        case "content", list(blocks) if part.get("type") is None:  # Bedrock's are all parts, with any data in `json`
            blocks = [json_text(x["json"]) if isinstance(x, dict) and x.get("json") is not None else x for x in blocks]
            text = _text_of(blocks, "a result", notes)
        case "output", {"type": "text" | "json" | "error-text" | "error-json", "value": data}:  # Vercel's
            text = data_text(data)
        case ("output", {"type": "execution-denied", "reason": data}) | ("response" | "result", data):
            text = data_text(data)
        case ("output", {"type": "content", "value": content}) | (_, content):
            text = _result_text(content, notes)
    return Part("result", {"role": "tool", "content": text, **labels(part, "id")})


def _read_part(part: Keys, name: str, notes: Notes) -> list[Part]:
    contents = ("text", "value", name, "content")
    require(not str(part.get("state")).endswith("streaming"), f"a {name} part was saved before it was finished")
    match _kind(name):
        case "text":
            is_thought = isinstance(part.get("thought"), bool) and part.take("thought")  # Gemini's
            return [Part("reasoning" if is_thought else "text", as_text(part.take(*contents), f"a {name} part"))]
        case "reasoning" | "redacted" as kind:
            part.ignore("details", *(["data", name] if kind == "redacted" else []))  # Vercel repeats it in `details`
            whole, summary = kind == "reasoning" and part.take_filled(*contents), part.take_filled("summary") or []
            paragraphs = summary if not whole and isinstance(summary, list) else [whole or summary]
            if not any(paragraphs) and (kind == "redacted" or part.get("encrypted_content") or part.get("signature")):
                notes.add("have reasoning that is encrypted, which is left out")
            return [Part("reasoning", "\n\n".join(_text_of(one, "a reasoning part", notes) for one in paragraphs))]
        case "call":
            inside = part.take_filled(*contents)
            return tool_calls(inside, "a tool call", notes) if inside else [_tool_call(part, notes)]
        case "result":
            return [_result(part, notes)]
        case "call with result":
            outcome = part.take("output", "result", "error_text", "error")
            call = _tool_call(part, notes, name=str(part.get("type") or "").removeprefix("tool-"))
            result = {"role": "tool", "content": data_text(outcome), "tool_call_id": call.value.get("id")}
            is_done = outcome is not None or str(part.get("state")).startswith(("output", "result"))
            return [call, Part("result", result)] if is_done else [call]
        case "media":
            raise UserError(f"a text model cannot take a part of type {name!r}; {MEDIA_ADVICE}")
    advice = "docs/data.md lists the parts that are. If it is only data, give the content as text"
    raise UserError(f"the part {json_text(part.given):.100} is not understood; {advice}")


def _part(item: Any, notes: Notes) -> list[Part]:
    part = Keys(item if isinstance(item, dict) else {"text": as_text(item, "a part")}, snake)
    name = _type_of(part)
    if _kind(name) == "nothing":
        return []
    part = _opened(part, name, "function") if _kind(name) in ("call", "result", "call with result") else _opened(part)
    found = _read_part(part, name, notes)
    part.report("part key", notes)
    return found


def listed_parts(items: Any, notes: Notes) -> list[Part]:
    """Read a value that is known to be a list of parts, such as Gemini's `parts`."""
    parts = []
    for kind, run in groupby(items if isinstance(items, list) else [items], kind_of):
        read = [found for item in run for found in _part(item, notes)]
        # Such calls in a row were made together, before any of their results came.
        parts += sorted(read, key=lambda part: part.kind == "result") if kind == "call with result" else read
    return parts


def content_parts(content: Any, role: str, notes: Notes) -> list[Part]:
    if not isinstance(content, list | dict):
        return [] if content in (None, "") else [Part("text", as_text(content, "content"))]
    items = content if isinstance(content, list) else [content]
    if role == "tool":
        is_wrapped = any(map(_wraps_a_result, items))
        return listed_parts(items, notes) if is_wrapped else [Part("text", _result_text(content, notes))]
    is_one_text = len(items) == 1 and isinstance(items[0], str)
    if are_parts(content) or is_one_text or (isinstance(content, list) and all(map(_is_bare_part, items))):
        return listed_parts(items, notes)
    return [Part("text", json_text(content))]


# Tool definitions


def _function(given: dict[str, Any], notes: Notes) -> dict[str, Any]:
    """A definition's name, description and parameters. One that has them under these names is kept whole."""
    tool = Keys(given, snake)
    schema = tool.take("input_schema", "parameters_json_schema")
    if schema is None or tool.get("parameters"):
        return given
    if isinstance(schema, dict):  # Bedrock and Vercel wrap it once more
        schema = schema.get("json") or schema.get("jsonSchema") or schema
    words: dict[str, Any] = {key: tool.take(key) for key in ("name", "description") if key in tool.present()}
    tool.ignore("type", "title", "output_schema", "annotations", "cache_control")
    tool.report("tools key", notes)
    return {**words, "parameters": schema}


def tool_definitions(value: Any, notes: Notes) -> list[dict[str, Any]]:
    tools = []
    for given in as_objects(value, "tools"):
        entry = Keys(given, snake)
        if inner := entry.take_filled("function_declarations", "tool_spec", "tools"):  # Gemini's, Bedrock's and MCP's
            tools += tool_definitions(inner, notes)
            entry.report("tools key", notes)
        elif isinstance(given.get("function"), dict):
            tools.append(dict(given, function=_function(given["function"], notes)))
        elif all(isinstance(tool, dict) and "description" in tool for tool in given.values()):  # Vercel's, by name
            tools += tool_definitions([{"name": name, **tool} for name, tool in given.items()], notes)
        elif "type" in given and "name" not in given:
            notes.add(hidden(f"the built-in tool {given['type']!r:.80}", "define it with a name and parameters"))
        elif "cache_point" not in entry.names:
            flat = {key: x for key, x in given.items() if x is not None and (key, x) != ("type", "function")}
            tools.append({"type": "function", "function": _function(flat, notes)})
    return tools
