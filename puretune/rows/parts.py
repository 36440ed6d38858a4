"""Read each maker's parts of a turn, tool calls and tool definitions into OpenAI's form.

A table has the types that the makers give their parts. A list that is not made of parts is data: its JSON text.
"""

import re
from itertools import groupby
from typing import Any, NamedTuple

from puretune.files.json_rows import json_text
from puretune.rows.values import MEDIA_ADVICE, Keys, Notes, as_objects, as_text, decoded, has_value, hidden, snake
from safeio import UserError, require

# Types are compared in snake case. A part with no `type` has it as a key: {"toolUse": {...}}.
_TYPES = {
    "text": ("text", "input_text", "output_text", "refusal"),
    "reasoning": ("reasoning", "thinking", "reasoning_content", "reasoning_text", "summary_text"),
    "redacted": ("redacted_thinking", "redacted_reasoning", "redacted_content"),
    "call": ("tool_call", "function_call", "function", "tool_use", "mcp_tool_use"),
    "result": ("tool_result", "function_response", "function_call_output", "mcp_tool_result"),
    "call with result": ("dynamic_tool", "mcp_call", "tool_invocation"),
    "nothing": ("step_start", "cache_point", "for_the_screen"),
}
_KINDS = {name: kind for kind, names in _TYPES.items() for name in names}
_MEDIA = re.compile(r"(input_)?(image|video|audio|file)(_url|_path)?|document|media|(inline|file)_data")
_LIKE_A_CALL = re.compile(r"(tool|function)_?(call|use|result|response|return|error|approval|invoc)|_call(_output)?$")
_WRAPPERS = ("tool", "function", "mcp")  # how the type of a wrapper around a result begins
_OUTPUTS = ("text", "json", "error-text", "error-json", "execution-denied", "content")  # the types of Vercel's outputs
_CALL_IDS = ("call_id", "tool_call_id", "tool_use_id")
_SCHEMAS = ("input_schema", "parameters_json_schema")  # other makers' names for `parameters`, which no template knows

# What an API says about a part, and no model reads.
_REMARKS = {"type", "annotations", "citations", "logprobs", "cache_control", "provider_options", "meta", "_meta"}
_LABELS = (*_REMARKS, "status", "state", "is_error", "signature", "thought_signature", "encrypted_content")
_MEDIA_KEYS = {"url", "path", "value", "source", "data", "detail", "file_id", "mime_type", "media_type"}
_ENCRYPTED = "have reasoning that is encrypted, which is left out"
_ADVICE = "docs/data.md lists the parts that are. If it is only data, give the content as text"


class Part(NamedTuple):
    kind: str  # "text" and "reasoning" have a string, "call" a tool call, and "result" a message
    value: Any


# Calls and definitions


def _tool_call(call: Keys, notes: Notes, name: Any = None) -> dict[str, Any]:
    call.ignore("type", "index")
    function = Keys(call.take("function"), snake) if isinstance(call.get("function"), dict) else call
    name = function.take("name", "tool_name") or name
    require(isinstance(name, str) and name, "a tool call has no name")
    what = f"the arguments of the call to {name}"
    arguments = decoded(function.take_filled("arguments", "parameters", "input", "args"), what) or {}
    require(isinstance(arguments, dict), f"{what} should be an object")
    call_id = call.take(*_CALL_IDS, "id")
    call.report("tool call key", notes)
    function.report("tool call key", notes)
    result = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **result} if has_value(call_id) else result


def tool_calls(value: Any, what: str, notes: Notes) -> list[dict[str, Any]]:
    return [_tool_call(Keys(call, snake), notes) for call in as_objects(value, what)]


def labels(keys: Keys, *other_ids: str) -> dict[str, Any]:
    """The name of a speaker or a tool, and the id of the call that a result answers."""
    found = {"name": keys.take("name", "tool_name"), "tool_call_id": keys.take(*_CALL_IDS, *other_ids)}
    return {key: label for key, label in found.items() if has_value(label)}


def _function(given: dict[str, Any], notes: Notes) -> dict[str, Any]:
    """A definition's name, description and parameters. One that has them under these names is kept whole."""
    tool = Keys(given, snake)
    schema = tool.take(*_SCHEMAS)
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
        elif "type" in given and "name" not in given:
            notes.add(hidden(f"the built-in tool {given['type']!r:.80}", "define it with a name and parameters"))
        elif "cache_point" not in entry.names:
            flat = {
                key: item for key, item in given.items() if item is not None and (key, item) != ("type", "function")
            }
            tools.append({"type": "function", "function": _function(flat, notes)})
    return tools


# Telling parts from data


def _is_known(name: str) -> bool:
    return name in _KINDS or bool(_MEDIA.fullmatch(name) or _LIKE_A_CALL.search(name))


def _type_of(part: Keys) -> str:
    given = part.get("type")
    if given is None:
        return next(filter(_is_known, part.present()), "")
    if re.match("source$|source-|data-", str(given)):  # Vercel keeps these from the model
        return "for_the_screen"
    is_named_for_its_tool = str(given).startswith("tool-") and "state" in part.names  # Vercel's `tool-NAME`
    return "dynamic_tool" if is_named_for_its_tool else snake(str(given))


def kind_of(item: Any) -> str | None:
    """The kind of a part that data is unlikely to resemble; "unknown" if it only looks like a call or a result."""
    if not isinstance(item, dict):
        return None
    part = Keys(item, snake)
    name, is_typed = _type_of(part), part.get("type") is not None
    if is_typed and _MEDIA.fullmatch(name):
        return "media"
    is_sure = is_typed or (isinstance(part.get(name), dict) and _KINDS.get(name) not in ("text", "reasoning"))
    if is_sure and (
        _KINDS.get(name, "nothing") != "nothing" or _LIKE_A_CALL.search(name) or any(map(part.get, _CALL_IDS))
    ):
        return _KINDS.get(name, "unknown")
    has_arguments = part.get("arguments") is not None or isinstance(part.get("args"), dict)
    return "unknown" if has_arguments and (part.get("name") or part.get("tool_name")) else None


def _is_bare_part(item: Any) -> bool:
    """Bedrock leaves out the type, and lets the only key tell it: {"text": "Hello"}."""
    part = Keys(item if isinstance(item, dict) else {}, snake)
    names = part.present() or list(part.names)
    return len(names) == 1 and _is_known(names[0])


def _is_result_part(item: Any) -> bool:
    kind = kind_of(item)
    if kind not in ("text", "media"):
        return False
    part = Keys(item, snake)
    names = set(part.present()) - _REMARKS
    if kind == "text":
        return names in ({"text"}, {"value"})
    is_a_picture = not isinstance(item.get("image", ""), str)  # its bytes, or a live tool's Pillow image
    has_own_keys = not all(map(_MEDIA.fullmatch, names - _MEDIA_KEYS))
    return is_a_picture or not (has_own_keys or part.get("type") in ("file", "document"))


def are_result_parts(items: Any) -> bool:
    """A tool's own records often have a type too. So in its result, a part may have no key that parts lack."""
    return isinstance(items, list) and bool(items) and all(map(_is_result_part, items))


def _wraps_a_result(item: Any) -> bool:
    """In a tool's turn: is this a wrapper around the result, and not a record that the tool gave?"""
    if kind_of(item) not in ("result", "unknown") or not (name := _type_of(Keys(item, snake))).startswith(_WRAPPERS):
        return False
    others = set(Keys(item, snake).present()) - {"id", "name", *_LABELS}
    return not others.isdisjoint((*_CALL_IDS, "approval_id")) or (name in _KINDS and len(others) <= 1)


# Reading parts


def data_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json_text(value)


def _text_of(content: Any, what: str, notes: Notes) -> str:
    """The text of a value that is text, or parts of text."""
    parts = listed_parts(content, notes) if isinstance(content, list | dict) else [Part("text", as_text(content, what))]
    require(all(part.kind in ("text", "reasoning") for part in parts), f"{what} holds a call or a result")
    return "".join(part.value for part in parts)


def _result_text(content: Any, notes: Notes) -> str:
    is_parts = are_result_parts([content] if kind_of(content) == "text" else content)
    return _text_of(content, "a result", notes) if is_parts else data_text(content)


def _output_text(output: Any, notes: Notes) -> str:
    """Vercel wraps an output, to say what it is."""
    if not isinstance(output, dict) or output.get("type") not in _OUTPUTS or {"value", "reason"}.isdisjoint(output):
        return _result_text(output, notes)
    value = output.get("value", output.get("reason"))
    return _result_text(value, notes) if output["type"] == "content" else data_text(value)


def _result(result: Keys, has_blocks: bool, notes: Notes) -> Part:
    """With `has_blocks`, a list is Bedrock's: each item is a part, and data stands under the key `json`."""
    content = result.take("content", "value")
    if has_blocks and isinstance(content, list):
        blocks = [json_text(x["json"]) if isinstance(x, dict) and x.get("json") is not None else x for x in content]
        text = _text_of(blocks, "a result", notes)
    elif content is not None:
        text = _result_text(content, notes)
    elif result.get("output") is not None:
        text = _output_text(result.take("output"), notes)
    else:
        text = data_text(result.take("response", "result"))
    message = {"role": "tool", "content": text, **labels(result, "id")}
    result.report("part key", notes)
    return Part("result", message)


def _call_with_result(part: Keys, notes: Notes) -> list[Part]:
    outcome = part.take("output", "result", "error_text", "error")
    part.ignore("step")
    call = _tool_call(part, notes, name=(part.get("type") or "").removeprefix("tool-"))
    if outcome is None and not str(part.get("state")).startswith(("output", "result")):
        return [Part("call", call)]
    result = {"role": "tool", "content": data_text(outcome), "tool_call_id": call.get("id")}
    return [Part("call", call), Part("result", result)]


def _labelled(given: Any) -> Keys:
    part = Keys(given if isinstance(given, dict) else {"text": as_text(given, "a part")}, snake)
    part.ignore(*_LABELS)
    return part


def _reasoning(part: Keys, name: str, notes: Notes) -> Part:
    """Where OpenAI hides the reasoning itself, the paragraphs of its summary take its place."""
    whole, summary = part.take_filled("text", "value", name, "content"), part.take_filled("summary") or []
    part.ignore("details")  # Vercel 4 has the same text there
    paragraphs = summary if not whole and isinstance(summary, list) else [whole or summary]
    if not any(paragraphs) and (part.get("encrypted_content") or part.get("signature")):
        notes.add(_ENCRYPTED)
    return Part("reasoning", "\n\n".join(_text_of(paragraph, "a reasoning part", notes) for paragraph in paragraphs))


def _calls(part: Keys, name: str, notes: Notes) -> list[Part]:
    inside = part.take_filled("text", "value", name, "content")
    if inside is None or (name == "function" and isinstance(inside, dict)):  # the part is itself the call
        return [Part("call", _tool_call(part, notes))]
    return [Part("call", call) for call in tool_calls(inside, "a tool call", notes)]


def _read_part(part: Keys, notes: Notes) -> list[Part]:
    name = _type_of(part)
    is_nested = isinstance(part.get(name), dict)
    match _KINDS.get(name):
        case "text":
            is_thought = isinstance(part.get("thought"), bool) and part.take("thought")  # Gemini's
            text = as_text(part.take("text", "value", name, "content"), f"a {name} part")
            return [Part("reasoning" if is_thought else "text", text)]
        case "reasoning":
            return [_reasoning(part, name, notes)]
        case "redacted":
            notes.add(_ENCRYPTED)
            part.ignore("data", name)
            return [Part("reasoning", "")]
        case "call":
            return _calls(part, name, notes)
        case "result":
            return [_result(_labelled(part.take(name)) if is_nested else part, is_nested, notes)]
        case "call with result":
            return _call_with_result(_labelled(part.take(name)) if is_nested else part, notes)
        case "nothing":
            part.ignore(*part.names)
            return []
    require(not _MEDIA.fullmatch(name), f"a text model cannot take a part of type {name!r}; {MEDIA_ADVICE}")
    raise UserError(f"the part {json_text(part.given):.100} is not understood; {_ADVICE}")


def listed_parts(items: Any, notes: Notes) -> list[Part]:
    """Read a value that is known to be a list of parts, such as Gemini's `parts`."""
    given = [_labelled(item) for item in (items if isinstance(items, list) else [items])]
    parts = []
    for have_results, run in groupby(given, lambda part: _KINDS.get(_type_of(part)) == "call with result"):
        read = [found for part in run for found in _read_part(part, notes)]
        # Such calls in a row were made together, before any of their results came.
        parts += sorted(read, key=lambda part: part.kind == "result") if have_results else read
    for part in given:
        part.report("part key", notes)
    return parts


def are_parts(content: Any) -> bool:
    """Outside a tool's result, one sure part shows that a list is made of parts. A lone object is more often data."""
    if isinstance(content, list):
        return any(map(kind_of, content))
    return kind_of(content) in ("text", "call", "result", "unknown") and "description" not in content


def content_parts(content: Any, role: str, notes: Notes) -> list[Part]:
    if content is None:
        return []
    if not isinstance(content, list | dict):
        return [Part("text", as_text(content, "content"))]
    items = content if isinstance(content, list) else [content]
    if role == "tool":
        is_wrapped = any(map(_wraps_a_result, items))
        return listed_parts(items, notes) if is_wrapped else [Part("text", _result_text(content, notes))]
    is_one_text = len(items) == 1 and isinstance(items[0], str)
    if are_parts(content) or is_one_text or (isinstance(content, list) and all(map(_is_bare_part, items))):
        return listed_parts(items, notes)
    return [Part("text", json_text(content))]
