"""Rewrite each maker's tool calls and tool definitions in OpenAI's form."""

from typing import Any

from puretune.rows.values import Keys, Notes, as_objects, decoded, has_value, hidden, snake
from puretune.template.formats import python_calls
from safeio import UserError, require

CALL_IDS = ("call_id", "tool_call_id", "tool_use_id")
_SCHEMAS = ("input_schema", "parameters_json_schema")  # other makers' names for `parameters`, which no template knows


def tool_call(call: Keys, notes: Notes, name: Any = None) -> dict[str, Any]:
    call.ignore("type", "index")
    function = Keys(call.take("function"), snake) if isinstance(call.get("function"), dict) else call
    name = function.take("name", "tool_name") or name
    require(isinstance(name, str) and name, "a tool call has no name")
    what = f"the arguments of the call to {name}"
    arguments = decoded(function.take_filled("arguments", "parameters", "input", "args"), what) or {}
    require(isinstance(arguments, dict), f"{what} should be an object")
    call_id = call.take(*CALL_IDS, "id")
    call.report("tool call key", notes)
    function.report("tool call key", notes)
    result = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **result} if has_value(call_id) else result


def tool_calls(value: Any, what: str, notes: Notes) -> list[dict[str, Any]]:
    return [tool_call(Keys(call, snake), notes) for call in as_objects(value, what)]


def labels(keys: Keys, *other_ids: str) -> dict[str, Any]:
    """The name of a speaker or a tool, and the id of the call that a result answers."""
    found = {"name": keys.take("name", "tool_name"), "tool_call_id": keys.take(*CALL_IDS, *other_ids)}
    return {key: label for key, label in found.items() if has_value(label)}


def written_calls(value: Any) -> Any:
    """OLMo's calls are text, with one on each line: tide(port="Oban")."""
    if not isinstance(value, str) or value.lstrip().startswith(("[{", "{")):
        return value
    try:
        return python_calls(value)
    except (ValueError, RecursionError):
        raise UserError(f"function_calls should be calls such as name(key=1), not {value!r:.100}") from None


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
