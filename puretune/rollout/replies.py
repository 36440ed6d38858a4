"""Parsing a reply into reasoning, content and tool calls, in the format that the model's own template writes.

`FORMATS` describes the known formats to transformers' response parser. No format is tied to a model: `find_reader`
renders a trial call with the template, and takes the first format that parses it back.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from puretune import hf
from puretune.chat.marking import DIALECTS, respelled
from puretune.chat.replies import prompt_and_reply, special_stops, without_stop
from puretune.template import MARK, Chat, Message
from safeio import UserError

Tools = list[dict[str, Any]]  # the tools' JSON schemas
Field = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking")
_NAME = r"(?P<name>[\w.-]+)"
_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


class Format(NamedTuple):
    description: dict[str, Any]  # a `response_template`, for a reply without its stop token
    respell: Callable[[str], str] = str  # rewrites a reply that the parser cannot read as the model writes it


def _between(opening: str, closing: str, **more: Any) -> Field:
    return {"open_pattern": opening, "close_pattern": rf"(?:{closing})\s*", **more}


def _calls(opening: str, closing: str, content: str = "json", **arguments: Any) -> Field:
    """`opening` captures a call's name. The text from there to `closing` is the call's arguments."""
    return _between(opening, closing, repeats=True, content=content, content_args=arguments, transform=_CALL)


def _python_calls(opening: str, closing: str) -> Field:
    each = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    return _between(opening, closing, content="python-call-list", transform=each, transform_each=True)


_THINK = _between("<think>", "</think>")
_CONTENT = {"repeats": True, "join": ""}  # all the text outside the other fields


def _format(calls: Field, content: Field = _CONTENT, **reasoning: Field) -> Format:
    fields = {"tool_calls": calls, "content": content, **(reasoning or {"reasoning_content": _THINK})}
    # Of the prompt, only a <think> at its end is part of the reply.
    return Format({"start_anchor_pattern": r"\A.*?(?=(?:<think>\s*)?\Z)", "fields": fields})


def _lines_as_a_list(text: str) -> str:
    def as_list(match: re.Match[str]) -> str:
        return "[" + ",".join(filter(str.strip, match[0].split("\n"))) + "]"

    return re.sub(r"(?s)(?<=<function_calls>).*(?=</function_calls>)", as_list, text)


_WHOLE_CALL = {"repeats": True, "content": "json", "transform": {"type": "function", "function": "{content}"}}
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_RECIPIENT = rf"to=functions\.{_NAME}"

FORMATS = {
    "Qwen 2.5 and 3, SmolLM3, Granite": _format(
        _between(r"\n?<tool_call>", "</tool_call>", **_WHOLE_CALL), _CONTENT | {"content_args": {"strip": False}}
    ),
    "Qwen3.5 and Coder": _format(
        _calls(rf"<tool_call>\s*<function={_NAME}>", "</tool_call>", "xml-inline", tag_pattern=_PARAMETER)
    ),
    "Llama 3.1": _format(
        _calls(rf'(?:<\|python_tag\|>)?\{{(?:"type": "function", )?"name":\s*"{_NAME}",\s*"parameters":', r"\}\s*\Z")
    ),
    "Gemma 4": _format(
        _calls(rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", string_delims=[['<|"|>'] * 2], unquoted_keys=True),
        reasoning_content=_between(r"<\|channel>thought\n", r"<channel\|>"),
    ),
    "gpt-oss": _format(  # the template names the recipient before the channel, but the model may do so after
        _calls(rf"(?:<\|channel\|>\w+ )?{_RECIPIENT}(?:[^<]|<\|(?!message))*<\|message\|>", r"\Z"),
        _between(r"<\|channel\|>final<\|message\|>", r"<\|end\|>"),
        thinking=_between(r"<\|channel\|>analysis<\|message\|>", r"<\|end\|>"),
    ),
    "Ministral 3": _format(
        _calls(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
        reasoning_content=_between(r"\[THINK\]", r"\[/THINK\]"),
    ),
    "Mistral 0.3": _format(_python_calls(r"\[TOOL_CALLS\]", r"\Z") | {"content": "json"}),
    "LFM2": _format(_python_calls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>"), thinking=_THINK),
    "OLMo 3": _format(_python_calls("<function_calls>", "</function_calls>"))._replace(respell=_lines_as_a_list),
    "DeepSeek-R1's distillations": _format(
        _calls(
            rf"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}\n```json",
            r"```<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?",
        )
    ),
}

# The trial call
_QUESTION = {"role": "user", "content": "a"}
_TYPES = {"code": {"type": "string", "description": "a"}, "count": {"type": "integer", "description": "b"}}
_PARAMETERS = {"type": "object", "properties": _TYPES, "required": ["code"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "c", "parameters": _PARAMETERS}}]
_CALLS = [{"type": "function", "function": {"name": "probe", "arguments": {"code": "007", "count": 3}}}]


class Reader(NamedTuple):
    chat: Chat
    form: Format
    spell: Callable[[list[Message]], list[Message]]  # rewrites calls and results as this template wants them
    keeps_reasoning: bool  # the template renders the reasoning that came before an earlier call


def transformers_utils() -> Any:
    try:
        import transformers.utils.chat_parsing
    except ImportError:
        raise UserError("tool calls need transformers: pip install 'transformers>=5.27'") from None
    return transformers.utils


def _parse(form: Format, text: str, prompt: str, tools: Tools | None) -> Message | None:
    """None if the text has a malformed call. A model's text can make the parser raise many kinds of error."""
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


def _with_both_names(message: Message) -> Message:
    """Templates differ in the name under which they look for reasoning."""
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message


def _with_ids(messages: list[Message]) -> list[Message]:
    """Some templates insist on an id of nine characters for each call, and on the same id for its result."""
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
    """Each reader with which the template shows the trial call's result, and the rendered call parses back."""
    call = {"role": "assistant", "content": "", "tool_calls": _CALLS}
    result = {"role": "tool", "name": "probe", "content": MARK}
    thinking = _with_both_names(call | {"thinking": MARK})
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
    """The format is found by trial, so that an edited template is still understood."""
    own = source.json("tokenizer_config.json").get("response_template")
    for reader in _readers(chat, [*([Format(own)] if own else []), *FORMATS.values()]):
        return reader
    raise UserError(
        "the chat template cannot carry a tool call and its result, or writes calls in a form that is not known here. "
        "Give another with --data.template; docs/agents.md says which work"
    )


def _renders_its_calls(reader: Reader, message: Message) -> bool:
    """A template may refuse two calls in a reply, or drop a call that has words beside it."""
    calls = message.get("tool_calls", [])
    with suppress(UserError):
        text = reader.chat.render(reader.spell([_QUESTION, message])) if calls else ""
        return all(call["function"]["name"] in text for call in calls)
    return False


def read(reader: Reader, text: str, prompt: str, tools: Tools | None) -> tuple[Message, Message] | None:
    """The reply as TRL gives it to rewards, and as the template needs it. None if it must count as plain text."""
    message = _parse(reader.form, text, prompt, tools)
    if not message or not any(value for name, value in message.items() if name != "role"):
        return None
    candidates = [_with_both_names(message)]
    if not reader.keeps_reasoning and "tool_calls" in message:  # leave it in the content, so the next turn sees it
        description = reader.form.description
        fields = {name: field for name, field in description["fields"].items() if name not in REASONING_FIELDS}
        without_reasoning = reader.form._replace(description=description | {"fields": fields})
        candidates.insert(0, _parse(without_reasoning, text, prompt, tools) or {})
    return next(((message, one) for one in candidates if one and _renders_its_calls(reader, one)), None)
