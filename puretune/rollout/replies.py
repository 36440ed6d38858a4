"""Reading a reply into reasoning, content and calls, in the format that the model's own template writes."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from puretune import hf
from puretune.chat.marking import DIALECTS, respelled
from puretune.chat.replies import prompt_and_reply, special_stops, without_stop
from puretune.rollout.formats import FORMATS, REASONING_FIELDS, Format
from puretune.template import MARK, Chat, Message
from safeio import UserError

Tools = list[dict[str, Any]]  # their schemas
_QUESTION = {"role": "user", "content": "a"}
_TYPES = {"code": {"type": "string", "description": "a"}, "count": {"type": "integer", "description": "b"}}
_PARAMETERS = {"type": "object", "properties": _TYPES, "required": ["code"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "c", "parameters": _PARAMETERS}}]
_CALLS = [{"type": "function", "function": {"name": "probe", "arguments": {"code": "007", "count": 3}}}]


class Reader(NamedTuple):
    chat: Chat
    form: Format
    spell: Callable[[list[Message]], list[Message]]  # calls and results as this template wants them
    keeps_reasoning: bool  # the template writes a call's reasoning out again


def transformers_utils() -> Any:
    try:
        import transformers.utils.chat_parsing
    except ImportError:
        raise UserError("tool calls need transformers: pip install 'transformers>=5.27'") from None
    return transformers.utils


def _parse(form: Format, text: str, prompt: str, tools: Tools | None) -> Message | None:
    """None if a call in it is malformed. What a model writes can make the parser fail in any way."""
    parse = transformers_utils().chat_parsing.parse_response
    try:
        found = parse(form.respell(text), form.description, prefix=prompt, tools=tools)
        json.dumps(found, ensure_ascii=False).encode()
        functions = [call["function"] for call in found.get("tool_calls", [])]
        if all(isinstance(one["name"], str) and isinstance(one["arguments"], dict) for one in functions):
            return {"role": "assistant", "content": "", **found}
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        pass
    return None


def _for_any_template(message: Message) -> Message:
    """Templates read reasoning under either name."""
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message


def _with_ids(messages: list[Message]) -> list[Message]:
    """Some templates insist on an id of nine characters for each call, and on the same for its result."""
    numbered, calls, results = [], 0, 0
    for message in messages:
        if message.get("tool_calls"):
            with_ids = [{"id": f"call{calls + i:05}", **call} for i, call in enumerate(message["tool_calls"])]
            message, results, calls = dict(message, tool_calls=with_ids), calls, calls + len(with_ids)
        elif message["role"] == "tool":
            message, results = {"tool_call_id": f"call{results:05}", **message}, results + 1
        numbered.append(message)
    return numbered


def _spelled(dialect: tuple[bool, bool], needs_ids: bool, messages: list[Message]) -> list[Message]:
    messages = [respelled(message, *dialect) for message in messages]
    return _with_ids(messages) if needs_ids else messages


def _readers(chat: Chat, forms: list[Format]) -> Iterator[Reader]:
    """Those that read a call back as the template writes it, under a template that then shows the result."""
    call = {"role": "assistant", "content": "", "tool_calls": _CALLS}
    result = {"role": "tool", "name": "probe", "content": MARK}
    thinking = _for_any_template(call | {"thinking": MARK})
    for needs_ids, dialect in product((False, True), DIALECTS):
        spell = partial(_spelled, dialect, needs_ids)
        with suppress(UserError):
            if MARK not in chat.render(spell([_QUESTION, call, result]), _TOOLS, True):
                continue
            keeps_reasoning = MARK in chat.render(spell([_QUESTION, thinking, dict(result, content="d")]), _TOOLS, True)
            turns = spell([_QUESTION, call])
            prompt, reply = prompt_and_reply(chat, turns, _TOOLS, chat.render(turns, _TOOLS), call, set())
            for form in forms:
                found = _parse(form, without_stop(reply, special_stops(chat)), prompt, _TOOLS) or {}
                if [one["function"] for one in found.get("tool_calls", [])] == [_CALLS[0]["function"]]:
                    yield Reader(chat, form, spell, keeps_reasoning)


def find_reader(chat: Chat, source: hf.Source) -> Reader:
    """By trial, so that an edited template is still understood."""
    own = source.json("tokenizer_config.json").get("response_template")
    for reader in _readers(chat, [*([Format(own)] if own else []), *FORMATS.values()]):
        return reader
    raise UserError(
        "the chat template cannot carry a tool call and its result, or writes calls in a form that is not known here. "
        "Give another with --data.template; docs/agents.md says which work"
    )


def _is_carried(reader: Reader, message: Message) -> bool:
    """A template may refuse two calls in a reply, or drop a call that has words beside it."""
    calls = message.get("tool_calls", [])
    with suppress(UserError):
        text = reader.chat.render(reader.spell([_QUESTION, message])) if calls else ""
        return all(call["function"]["name"] in text for call in calls)
    return False


def read(reader: Reader, text: str, prompt: str, tools: Tools | None) -> tuple[Message, Message] | None:
    """The reply as TRL gives it to rewards, and as the template is to get it. None if it is only plain content."""
    message = _parse(reader.form, text, prompt, tools)
    if not message or not any(value for name, value in message.items() if name != "role"):
        return None
    candidates = [_for_any_template(message)]
    if not reader.keeps_reasoning and "tool_calls" in message:  # it stays in the content, for the next turn to see
        description = reader.form.description
        fields = {name: field for name, field in description["fields"].items() if name not in REASONING_FIELDS}
        candidates[:0] = [
            _parse(reader.form._replace(description=description | {"fields": fields}), text, prompt, tools) or {}
        ]
    return next(((message, one) for one in candidates if one and _is_carried(reader, one)), None)
