"""Tool calls and tool definitions, in each maker's spelling, to OpenAI's."""

from typing import Any

from rows._values import Keys, Notes, as_objects, decoded
from safeio.errors import require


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
    if "parameters" not in tool:  # Anthropic has its own name for them, which no template knows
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
