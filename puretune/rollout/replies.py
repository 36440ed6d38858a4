"""Reads a sampled reply as a turn with reasoning, content and tool calls, in the format that the template writes."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from puretune import hf
from puretune.chat.replies import prompt_and_reply
from puretune.template import MARK, Chat, Message, with_reasoning
from puretune.template.chat import CALL, FUNCTION, QUESTION, REASONING_FIELDS, RESULT, TOOLS, without_stop
from puretune.template.formats import Format, are_whole, literal, split_calls, split_thought
from safeio import UserError, import_extra

Tools = list[dict[str, Any]]  # the tools' JSON schemas


class Reader(NamedTuple):
    chat: Chat
    parse: Callable[[str, str, Tools], Message | None]  # (reply, prompt, tools); None if a call is malformed
    keeps_reasoning: bool  # the template renders the reasoning that came before an earlier call


def transformers_utils() -> Any:
    return import_extra("transformers.utils.chat_parsing", "calling tools", "'transformers>=5.27'").utils


def _kinds(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type") or []
    kinds = {declared} if isinstance(declared, str) else set(declared)
    choices = [*schema.get("anyOf", []), *schema.get("oneOf", [])]
    return kinds.union(*map(_kinds, choices), ["null"] if schema.get("nullable") else [])


def _typed(form: Format, value: Any, kinds: set[str]) -> Any:
    """Text as the type that the tool's schema asks for, if it can be read as such."""
    is_null = "null" in kinds and not form.has_types and value in ("null", "None")
    if isinstance(value, str) and kinds and ("string" not in kinds or is_null):
        with suppress(ValueError, RecursionError):
            return literal(value)
    return value


def _parse(chat: Chat, form: Format, text: str, prompt: str, tools: Tools) -> Message | None:
    reasoning, rest = split_thought(chat.thought, prompt, text)
    if not (found := split_calls(form, rest)):
        return None
    schemas = {tool["function"].get("name"): tool["function"].get("parameters") or {} for tool in tools}
    calls = []
    for call in found[1]:
        properties = schemas.get(call["name"], {}).get("properties") or {}
        arguments = {key: _typed(form, value, _kinds(properties.get(key))) for key, value in call["arguments"].items()}
        calls.append({"type": "function", "function": {"name": call["name"], "arguments": arguments}})
    fields = {form.reasoning_field: reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": found[0]} | {name: value for name, value in fields.items() if value}


def _parse_as_described(description: Any, text: str, prompt: str, tools: Tools) -> Message | None:
    """With the model's own `response_template`. A model's text can make that parser raise many kinds of error."""
    with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
        found = transformers_utils().chat_parsing.parse_response(text, description, prefix=prompt, tools=tools)
        if are_whole([call["function"] for call in found.get("tool_calls", [])]):
            return {"role": "assistant", "content": "", **found}
    return None


def find_reader(chat: Chat, source: hf.Source) -> Reader:
    """The reader for a template that shows a call's result, and whose calls can be read."""
    own = source.json("tokenizer_config.json").get("response_template")
    parse = partial(_parse, chat, chat.calls) if chat.calls else partial(_parse_as_described, own)
    with suppress(UserError):
        prompt, reply = prompt_and_reply(chat, [QUESTION, CALL], TOOLS, chat.render([QUESTION, CALL], TOOLS))
        found = ((chat.calls or own) and parse(without_stop(chat, reply), prompt, TOOLS)) or {}
        later = chat.render([QUESTION, with_reasoning(CALL, MARK + "Thought"), RESULT], TOOLS, True)
        if [call["function"] for call in found.get("tool_calls", [])] == [FUNCTION] and RESULT["content"] in later:
            return Reader(chat, parse, keeps_reasoning=MARK + "Thought" in later)
    raise UserError(
        "the chat template cannot carry a tool call and its result, or writes calls in a form that is not known here. "
        "A training run takes another as --data.template; docs/agents.md says which work"
    )


def _renders_its_calls(chat: Chat, message: Message) -> bool:
    """A template may refuse two calls in a reply, or drop a call that has words beside it."""
    names = Counter(call["function"]["name"] for call in message.get("tool_calls", []))
    with suppress(UserError):
        text = chat.render([QUESTION, message]) if names else ""
        return all(text.count(name) >= times for name, times in names.items())
    return False


def read(reader: Reader, text: str, prompt: str, tools: Tools | None) -> tuple[Message, Message] | None:
    """The reply as TRL gives it to rewards, and as the template needs it. None if it must count as plain text."""
    message = reader.parse(text, prompt, tools or [])
    if not message or not any(value for name, value in message.items() if name != "role"):
        return None
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), "")
    candidates = [with_reasoning(message, reasoning)]
    if reasoning and not reader.keeps_reasoning and "tool_calls" in message:  # as content, the next turn sees it
        thought = text.removesuffix(split_thought(reader.chat.thought, prompt, text)[1])
        candidates.insert(0, with_reasoning(message, "") | {"content": (thought + message["content"]).strip()})
    return next(((message, one) for one in candidates if _renders_its_calls(reader.chat, one)), None)
