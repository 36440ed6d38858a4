"""Parses a reply into its reasoning, words and tool calls. Rows are read back with this, and sampled replies are read.

No format is tied to a model: `make_chat` renders a trial call, and takes the first format that parses it back.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

Call = dict[str, Any]  # name and arguments


# Reasoning


class Thought(NamedTuple):
    """The markers around reasoning."""

    opener: str
    closer: str
    form: str = ""  # a whole thought with its white space, for a template that may leave out the last one


_THOUGHTS = {  # by a text that only such a template has
    "<channel|>": Thought("<|channel>thought", "<channel|>", "<|channel>thought\n{}<channel|>"),
    "[/THINK]": Thought("[THINK]", "[/THINK]", "[THINK]{}[/THINK]"),
    "<|channel|>analysis": Thought("<|channel|>analysis<|message|>", "<|end|>"),
    "to=self<|message|>": Thought("to=self<|message|>", "<|eom|>"),
    "<|content_thinking|>": Thought("<|content_thinking|>", "<|end_message|>"),
}


def thought_of(template: str) -> Thought:
    tag = next(iter(re.findall(r"</(\w+:think)>", template)), "think")
    usual = Thought(f"<{tag}>", f"</{tag}>", f"<{tag}>\n{{}}\n</{tag}>\n\n")
    return next((thought for sign, thought in _THOUGHTS.items() if sign in template), usual)


def split_thought(thought: Thought, prompt: str, reply: str) -> tuple[str | None, str]:
    """The reasoning that a reply begins with, or None, and the rest. The prompt may have opened the thought."""
    if not prompt.rstrip().endswith(thought.opener) and not reply.lstrip().startswith(thought.opener):
        return None, reply
    reasoning, _, rest = reply.lstrip().removeprefix(thought.opener).partition(thought.closer)
    return reasoning.strip(), rest.lstrip()


# Arguments that are not quite JSON. Each pattern finds the pieces to respell, and steps over strings.

_STRING = r"""(?P<json>"(?:[^"\\]|\\.)*")|(?P<single>'(?:[^'\\]|\\.)*')|(?P<constant>\b(?:True|False|None)\b)"""
_PYTHON = rf"(?P<function>[\w.-]+)\(|(?P<key>[\w.-]+)\s*=|(?P<end>\)\s*,?)|{_STRING}"
_GEMMA = rf'<\|"\|>(?P<raw>.*?)<\|"\|>|(?<=[{{,])(?P<key>[^{{}}\[\],"]+):|{_STRING}'


def _as_json(piece: re.Match[str]) -> str:
    text = piece[piece.lastgroup or 0]
    match piece.lastgroup:
        case "raw":
            return json.dumps(text)
        case "single":
            quotes = {"\\'": "'", '"': '\\"'}
            return '"' + re.sub(r'\\.|"', lambda found: quotes.get(found[0], found[0]), text[1:-1]) + '"'
        case "constant":
            return "null" if text == "None" else text.lower()
        case "key":
            return json.dumps(text.strip()) + ":"
        case "function":
            return f'{{"name": "{text}", "arguments": {{'
        case "end":
            return "}},"
    return text


def literal(text: str, pattern: str = _PYTHON) -> Any:
    """A value as JSON or Python writes it."""
    return json.loads(re.sub(pattern, _as_json, text, flags=re.DOTALL))


def python_calls(text: str, loads: Callable[[str], Any] = json.loads) -> list[Call]:
    """Calls such as f(a=1), in a list or one on each line. Unlike in Python, `from` and `a-b` can be keys."""
    calls = re.sub(_PYTHON, _as_json, text.strip().removeprefix("[").removesuffix("]"), flags=re.DOTALL)
    return loads(f"[{calls.strip().removesuffix(',')}]")


def _tagged(pattern: str, text: str) -> dict[str, str]:
    return dict(re.findall(pattern, text, flags=re.DOTALL))


def _tagged_with_types(text: str) -> dict[str, Any]:
    found = re.findall(r'(?s)parameter name="([^"]*)" string="(true|false)">(.*?)</｜DSML｜ ?parameter>', text)
    return {key: value if is_text == "true" else json.loads(value) for key, is_text, value in found}


# Calls


class Format(NamedTuple):
    opening: str  # a pattern; if it captures no name, `read` gives a list of whole calls
    closing: str
    read: Callable[[str], Any]  # gives the arguments, from the text between the two
    words: Callable[[str], str] = str.strip  # gives the content, from the text outside the calls
    reasoning_field: str = "reasoning_content"  # where TRL gives rewards the reasoning
    has_types: bool = True  # if not, every value is read as text


_NAME = r'(?P<name>[^<>{\["\n]+)'
_PARAMETERS = partial(_tagged, r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>")
_KEYS_AND_VALUES = partial(_tagged, r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>")

FORMATS = {
    "Qwen 2.5 and 3, SmolLM3": Format(r"\n?<tool_call>", "</tool_call>", lambda text: [json.loads(text)], words=str),
    "Qwen3.5 and Coder": Format(rf"<tool_call>\s*<function={_NAME}>", "</tool_call>", _PARAMETERS, has_types=False),
    "GLM, Laguna": Format(f"<tool_call>{_NAME}", "</tool_call>", _KEYS_AND_VALUES, has_types=False),
    "Llama 3.1": Format(
        rf'(?:<\|python_tag\|>)?\{{(?:"type": "function", )?"name":\s*"{_NAME}",\s*"parameters":',
        r"\}\s*\Z",
        json.loads,
    ),
    "Gemma 4": Format(rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", partial(literal, pattern=_GEMMA)),
    "gpt-oss": Format(  # the template names the recipient before the channel, but the model may do so after
        r"to=functions\.(?P<name>[^\s<]+).*?<\|message\|>",
        r"<\|call\|>",
        json.loads,
        words=lambda text: text.partition("<|channel|>final<|message|>")[2].strip(),
        reasoning_field="thinking",
    ),
    "Ministral 3": Format(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", r"(?=\[TOOL_CALLS\])", json.loads),
    "Mistral 0.3": Format(r"\[TOOL_CALLS\]", r"\Z", json.loads),
    "LFM2": Format(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", python_calls, reasoning_field="thinking"),
    "OLMo 3": Format("<function_calls>", "</function_calls>", python_calls),
    "DeepSeek": Format(
        f"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?{_NAME}(?:\n```json|<｜tool▁sep｜>)",
        r"(?:```)?<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?",
        json.loads,
    ),
    "DeepSeek-V4": Format(
        rf'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="{_NAME}">',
        r"</｜DSML｜ ?invoke>\s*(?:</｜DSML｜ ?\w*calls>)?",
        _tagged_with_types,
    ),
    "Muse": Format(
        rf'(?:<atem:function_calls>\s*)?<atem:invoke name="{_NAME}">',
        r"</atem:invoke>\s*(?:</atem:function_calls>)?",
        partial(_tagged, r'<atem:parameter name="([^"]*)">(.*?)</atem:parameter>'),
        words=lambda text: re.sub(r"(\A|<\|start\|>assistant) ?to=[^\s<]+<\|message\|>|<\|eom\|>", "", text).strip(),
        has_types=False,
    ),
    "Inkling": Format(
        rf'(?:\A|<\|message_model\|>)[^<]*<\|content_invoke_tool_json\|>\{{"name":\s*"{_NAME}",\s*"args":',
        r"\}(?:<\|end_message\|>|\Z)",
        json.loads,
        words=lambda text: re.sub(r"<\|(message_model|content_text|end_message)\|>", "", text).strip(),
    ),
}


def are_whole(calls: list[Any]) -> bool:
    """Raises ValueError for half of a surrogate pair, which could never be rendered."""
    json.dumps(calls, ensure_ascii=False).encode()
    return all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls)


def split_calls(form: Format, text: str) -> tuple[str, list[Call]] | None:
    """The words and the calls in a reply that has no thought and no stop token. None if a call is malformed."""
    pattern = re.compile(rf"{form.opening}(?P<body>.*?)(?:{form.closing}|\Z)\s*", re.DOTALL)
    calls: list[Call] = []
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        for match in pattern.finditer(text):
            value = form.read(match["body"])
            calls += [{"name": match["name"], "arguments": value}] if "name" in pattern.groupindex else value
        if are_whole(calls):
            return form.words(pattern.sub("", text)), calls
    return None
