"""Gives a template a plain conversation in the form that it needs. Trial renderings show which form that is."""

import json
import os
import re
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from puretune.template.formats import FORMATS, Format, split_calls
from puretune.template.sandbox import Message, Render
from safeio import UserError

MARK = "Zq7Mark"  # stands in for a text, to see what a template does with one
REASONING_FIELDS = ("reasoning_content", "thinking")  # some templates read the one, and some the other
_INLINE_THOUGHT = re.compile(r"(?:\s*<think>|(?!.*<think>))(.*?)</think>\n*", re.DOTALL)

# The trial conversation
_PARAMETERS = {"type": "object", "properties": {"code": {"type": "string", "description": "a"}}, "required": ["code"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": MARK + "Tool", "parameters": _PARAMETERS}}]
FUNCTION = {"name": "probe", "arguments": {"code": "007"}}
QUESTION = {"role": "user", "content": "a"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "name": "probe", "content": MARK + "Result"}


class Dialect(NamedTuple):
    needs_ids: bool = False
    arguments_as_text: bool = False
    content_as_null: bool = False  # beside a call that has no words
    moves_thoughts: bool = False  # from the content, where the template would take them for words
    holds_results: bool = False  # in the turn that made the calls, as Gemma's `tool_responses`


def reasoning_and_answer(message: Message) -> tuple[str, str]:
    """A reply has its reasoning in a field of its own, or in its content before </think>."""
    reasoning, content = message.get("reasoning_content") or "", message["content"]
    inline = _INLINE_THOUGHT.match(content) if "</think>" in content else None
    if not inline:
        return reasoning.strip(), content
    thoughts = dict.fromkeys([reasoning.strip(), inline[1].strip()])  # some servers give the same text in both places
    return "\n".join(thoughts).strip(), content[inline.end() :]


def with_reasoning(message: Message, reasoning: str) -> Message:
    """The message with this text in the fields for reasoning, or with no such fields if it is empty."""
    others = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return others | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else others


def _respelled(dialect: Dialect, message: Message) -> Message:
    content = message.get("content")
    if dialect.moves_thoughts and isinstance(content, str) and "</think>" in content:
        reasoning, content = reasoning_and_answer(message)
        message = with_reasoning(message, reasoning) | {"content": content}
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = dict(call["function"])
        if dialect.arguments_as_text and isinstance(function["arguments"], dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        calls.append(dict(call, function=function))
    return dict(message, tool_calls=calls, content=content or (None if dialect.content_as_null else ""))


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


def _render_in(
    dialect: Dialect, render: Render, messages: list[Message], tools: Any = None, prompt: bool = False, *rest: Any
) -> str:
    turns: list[Message] = []
    for message in messages:
        if dialect.holds_results and "response" in message and turns:
            turns[-1] = dict(turns[-1], tool_responses=[*turns[-1].get("tool_responses", []), message])
        else:
            turns.append(_respelled(dialect, message) if message["role"] == "assistant" else message)
    turns = _with_ids(turns) if dialect.needs_ids else turns
    if tools and (listed := turns[0].get("functions")):  # OLMo's templates write this key's own text, if given no tools
        text = render(turns, None, prompt, *rest)
        if listed in text and all(tool["function"]["name"] in listed for tool in tools):
            return text
    return render(turns, tools, prompt, *rest)


def common_start(a: str, b: str) -> str:
    """The longest start that two texts share, but never ending in the middle of a tag such as <|end|>."""
    return re.sub(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z", "", os.path.commonprefix([a, b]))  # noqa: RUF071


def _try_calls(render: Render, ending: str) -> tuple[int, Format | None]:
    """How well a template takes the trial call, from 0 to 3, and the format in which it writes it."""
    with suppress(UserError):
        prompt, text = render([QUESTION], TOOLS, True), render([QUESTION, CALL], TOOLS)
        reply = text.removeprefix(common_start(prompt, text)).removesuffix(ending)
        for form in FORMATS.values():
            _, calls = split_calls(form, reply) or ("", [])
            if [{key: call[key] for key in FUNCTION} for call in calls] == [FUNCTION]:
                return 2 + (RESULT["content"] in render([QUESTION, CALL, RESULT], TOOLS, True)), form
        return int("007" in reply), None
    return 0, None


def _moves_thoughts(render: Render) -> bool:
    """Does the template write reasoning from its field, and leave a thought in the content as it stands?"""
    with suppress(UserError):
        apart = render([QUESTION, with_reasoning(CALL, MARK)])
        inline = render([QUESTION, dict(CALL, content=f"<think>{MARK}</think>")])
        return MARK in apart and inline.count("</think>") > apart.count("</think>")
    return False


def in_its_dialect(render: Render, template: str, ending: str) -> tuple[Render, Format | None]:
    """A `render` that takes plain conversations, and the format of its calls, if that is a known one."""
    dialects = [Dialect(*choices) for choices in product((False, True), repeat=3)]
    trials = {dialect: _try_calls(partial(_render_in, dialect, render), ending) for dialect in dialects}
    best = max(trials, key=lambda dialect: trials[dialect][0])
    moves_thoughts = _moves_thoughts(partial(_render_in, best, render))
    dialect = best._replace(moves_thoughts=moves_thoughts, holds_results="tool_responses" in template)
    return partial(_render_in, dialect, render), trials[best][1]
