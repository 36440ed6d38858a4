"""How models write calls and reasoning, as descriptions for transformers' response parser.

None is tied to a model or a template: rollout/_replies.py takes the first that reads the template's own call back.
A reply comes to them without its stop token.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

Field = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking")
_NAME = r"(?P<name>[\w.-]+)"
_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


class Format(NamedTuple):
    description: dict[str, Any]  # a `response_template`
    respell: Callable[[str], str] = str  # for what the parser cannot read as the model writes it


def _between(opening: str, closing: str, **more: Any) -> Field:
    return {"open_pattern": opening, "close_pattern": rf"(?:{closing})\s*", **more}


def _calls(opening: str, closing: str, content: str = "json", **arguments: Any) -> Field:
    """`opening` finds a call's name, and what follows are its arguments."""
    return _between(opening, closing, repeats=True, content=content, content_args=arguments, transform=_CALL)


def _python_calls(opening: str, closing: str) -> Field:
    each = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    return _between(opening, closing, content="python-call-list", transform=each, transform_each=True)


_THINK = _between("<think>", "</think>")
_WORDS = {"repeats": True, "join": ""}  # all that lies outside the other fields


def _format(calls: Field, content: Field = _WORDS, **reasoning: Field) -> Format:
    fields = {"tool_calls": calls, "content": content, **(reasoning or {"reasoning_content": _THINK})}
    # Of the prompt, only a <think> at its end is part of the reply.
    return Format({"start_anchor_pattern": r"\A.*?(?=(?:<think>\s*)?\Z)", "fields": fields})


def _lines_as_a_list(text: str) -> str:
    return re.sub(r"(?s)(?<=<function_calls>).*(?=</function_calls>)", lambda m: f"[{_joined(m[0])}]", text)


def _joined(lines: str) -> str:
    return ",".join(filter(str.strip, lines.split("\n")))


_WHOLE_CALL = {"repeats": True, "content": "json", "transform": {"type": "function", "function": "{content}"}}
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_RECIPIENT = rf"to=functions\.{_NAME}"

FORMATS = {
    "Qwen 2.5 and 3, SmolLM3, Granite": _format(
        _between(r"\n?<tool_call>", "</tool_call>", **_WHOLE_CALL), _WORDS | {"content_args": {"strip": False}}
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
    "gpt-oss": _format(  # the model may name the recipient after the channel, where the template has it before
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
