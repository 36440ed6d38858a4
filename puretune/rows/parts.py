"""Split a turn's content into parts, and rewrite each maker's tool calls and tool definitions in OpenAI's form.

A list that is not made of parts is data, and becomes its JSON text.
"""

import re
from typing import Any, Literal, NamedTuple

from puretune.files.json_rows import json_text
from puretune.rows.values import MEDIA_ADVICE, Keys, Notes, as_objects, as_text, decoded, plain
from puretune.template import Message
from safeio import UserError, require

REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT = ("text", "input_text", "output_text")
_CALLS = ("tool_call", "function_call", "tool_use", "function", "functioncall")
_RESULTS = ("tool_result", "function_response", "functionresponse")
_MEDIA = re.compile(r"(input_)?(image|video|audio|file)(_url|_path)?|document|(inline|file)_?data")


def tool_call(given: dict[str, Any], notes: Notes) -> dict[str, Any]:
    call = Keys(given)
    call.take("type")
    call.take("index")
    function = Keys(call.take("function")) if isinstance(call.get("function"), dict) else call
    name = function.take("name")
    require(isinstance(name, str) and name, "a tool call has no name")
    what = f"the arguments of the call to {name}"
    arguments = decoded(function.take_filled("arguments", "parameters", "input", "args"), what) or {}
    require(isinstance(arguments, dict), f"{what} should be an object")
    call.report("tool call key", notes)
    function.report("tool call key", notes)
    result: dict[str, Any] = {"id": call.get("id")} if call.get("id") else {}
    result.update(type="function", function={"name": name, "arguments": arguments})
    return result


def _definition(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return tool
    if "parameters" not in tool:  # Anthropic calls them input_schema, which no template knows
        tool = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    return {"type": "function", "function": tool}


def tool_definitions(value: Any, notes: Notes) -> list[dict[str, Any]] | None:
    tools = []
    for given in as_objects(value, "tools"):
        entry = Keys(given)
        group = entry.take("functiondeclarations", "function_declarations")  # Gemini's
        if group is None:
            tools.append(given)
        else:
            tools += as_objects(group, "functionDeclarations")
            entry.report("tools key", notes)
    return [_definition(tool) for tool in tools] or None


class Part(NamedTuple):
    kind: Literal["text", "reasoning", "call", "result"]
    value: Any  # a string for text and reasoning, a tool call for a call, and a message for a result


def _is_kind(name: str) -> bool:
    return name in (*_TEXT, *REASONING, *_CALLS, *_RESULTS) or bool(_MEDIA.fullmatch(name))


def is_typed_part(item: Any) -> bool:
    return isinstance(item, dict) and _is_kind(str(item.get("type")))


def _is_bare_part(item: Any) -> bool:
    """Some formats leave out the type, and let the only key tell it: {"text": "Hello"}."""
    return isinstance(item, dict) and len(item) == 1 and all(_is_kind(plain(key)) for key in item)


def _is_part_of_a_result(item: Any) -> bool:
    """A tool's own records often have a type too, so the test for a part is stricter in a tool's result."""
    if not isinstance(item, dict):
        return False
    kind = str(item.get("type"))
    if kind in _TEXT:
        return any(key in item for key in ("text", "value", "content"))
    is_media = _MEDIA.fullmatch(kind) and kind not in ("file", "document")
    return bool(is_media) or kind in _RESULTS


def _result(result: Keys, notes: Notes) -> Message:
    """Anthropic's tool_result, or Gemini's functionResponse."""
    parts = content_parts(result.take("content", "response", "value"), "tool", notes)
    require(all(part.kind == "text" for part in parts), "a tool's result holds another result")
    message = {"role": "tool", "content": "".join(part.value for part in parts)}
    if name := result.take_filled("name"):
        message["name"] = name
    if call_id := result.take_filled("tool_use_id", "tool_call_id", "id"):
        message["tool_call_id"] = call_id
    return message


def _read_part(given: Any, notes: Notes) -> list[Part]:
    part = Keys(given if isinstance(given, dict) else {"text": given})
    kind = str(part.take("type") or next(filter(_is_kind, part.present()), "text"))
    if kind in _RESULTS:
        result = Keys(part.take(kind)) if isinstance(part.get(kind), dict) else part
        parts = [Part("result", _result(result, notes))]
        result.report("part key", notes)
    elif kind in _CALLS:
        calls = part.take_filled("text", "value", kind, "content")
        if calls is None or (kind == "function" and isinstance(calls, dict)):  # the part is itself the call
            return [Part("call", tool_call(given, notes))]
        parts = [Part("call", tool_call(call, notes)) for call in as_objects(calls, "a tool call")]
    elif kind in _TEXT or kind in REASONING:
        text = as_text(part.take("text", "value", kind, "content"), f"a {kind} part")
        is_reasoning = kind in REASONING or (isinstance(part.get("thought"), bool) and part.take("thought"))
        parts = [Part("reasoning" if is_reasoning else "text", text)]
    else:
        raise UserError(f"a text model cannot take a part of type {kind!r}; {MEDIA_ADVICE}")
    part.report("part key", notes)
    return parts


def listed_parts(items: Any, notes: Notes) -> list[Part]:
    """Read a value that is known to be a list of parts, such as Gemini's `parts`."""
    items = items if isinstance(items, list) else [items]
    return [part for item in items for part in _read_part(item, notes)]


def _are_parts(items: list[Any], role: str) -> bool:
    if role == "tool":
        return bool(items) and all(map(_is_part_of_a_result, items))
    one_text = len(items) == 1 and isinstance(items[0], str)
    return one_text or any(map(is_typed_part, items)) or all(map(_is_bare_part, items))


def content_parts(content: Any, role: str, notes: Notes) -> list[Part]:
    if content is None:
        return []
    if isinstance(content, dict) and content.get("type") == "text" and _are_parts([content], role):
        return listed_parts(content, notes)
    if not isinstance(content, list):
        return [Part("text", as_text(content, "content"))]
    return listed_parts(content, notes) if _are_parts(content, role) else [Part("text", json_text(content))]
