"""Runs a chat template as transformers does, but within limits on time and memory.

Jinja's sandbox guards only what a template can access, so we count every loop, call and growing text.
"""

import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from functools import wraps
from typing import Any

import jinja2.sandbox
from jinja2 import nodes

from safeio import UserError

Message = dict[str, Any]  # role, content (text), and perhaps reasoning_content, tool_calls, name, tool_call_id
Render = Callable[..., str]  # (messages, tools=None, add_generation_prompt=False, variables=None) -> text

MAX_SECONDS = 5  # of processor time; a real template takes under a millisecond for a usual row
MAX_TEXT = 2**26  # characters in one text: four times the longest row
MAX_BUILT = 2**30  # characters in all the texts that one rendering builds
_STEPS_BETWEEN_CHECKS = 64  # reading the clock costs more than a step
_ITEM = 8  # an item of a list counts as this many characters
_BIT = 1024  # a bit of an integer counts as this many, since arithmetic on huge integers is slow


class OverLimit(UserError):
    """A template, or the prompt that it has made, went over a limit."""


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, (list, tuple)):
        return _ITEM * len(value)
    return _BIT * value.bit_length() if isinstance(value, int) else 0


def _foreseen_size(operation: str, operands: Sequence[Any]) -> int:
    """The size of a result, for the operations that can turn small operands into a huge one in a single step."""
    widest = max((x for x in operands if isinstance(x, int)), default=0)
    match operation, operands:
        case "*", [str(text), int(times)] | [int(times), str(text)]:
            return len(text) * times
        case "*", [[*items], int(times)] | [int(times), [*items]]:
            return (_size(items) + sum(map(_size, items))) * times
        case "**", [int(base), int(power)]:
            return _size(base) * power
        case "%" | "format", [str(form), *_]:
            widths = re.findall(r"[%:][-+<>^.# ]*(\d{1,18})", form)
            return max(map(int, widths), default=0)
        case "replace", [str(text), str(old), str(new), *_]:
            return text.count(old) * len(new)
        case "join", [list(items), *separators] | [*separators, list(items)]:
            return len(items) * sum(map(_size, separators)) + sum(len(item) for item in items if isinstance(item, str))
        case "indent" | "expandtabs", [str(text), *_]:
            return (text.count("\n") + text.count("\t")) * widest
        case "center" | "ljust" | "rjust" | "zfill" | "tojson" | "batch" | "slice", _:
            return widest
    return 0


class _Meter(threading.local):
    """Counts what the rendering in this thread has used, and ends it at a limit."""

    def reset(self) -> None:
        self.steps, self.built, self.deadline = 0, 0, 0.0

    def step(self) -> None:
        self.steps += 1
        if self.steps % _STEPS_BETWEEN_CHECKS:
            return
        self.deadline = self.deadline or time.thread_time() + MAX_SECONDS
        if time.thread_time() > self.deadline:
            raise OverLimit(f"it runs for more than the limit of {MAX_SECONDS} seconds")

    def build(self, characters: int) -> None:
        """Count a text of this size. Call this before the text is built if its size is known, and otherwise after."""
        if characters < 1000:  # a flood of small texts reaches the time limit first
            return
        self.built += characters
        if characters > MAX_TEXT or self.built > MAX_BUILT:
            raise OverLimit(f"it goes over the limit of {MAX_TEXT:,} characters in one text, or {MAX_BUILT:,} in all")


_meter = _Meter()


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) is type(right) is str:  # by far the most usual, so it is kept quick
            _meter.build(len(left) + len(right))
            return left + right
        _meter.build(_foreseen_size(operator, [left, right]))
        return _counted(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _meter.step()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        owner = getattr(method, "__self__", None)
        if isinstance(owner, str):
            args = _listed(args) if method.__name__ == "join" else args
            _meter.build(_foreseen_size(method.__name__, [owner, *args, *kwargs.values()]))
        return _counted(super().call(context, function, *args, **kwargs))

    @staticmethod
    def concat(texts: Iterable[str]) -> str:
        """Jinja joins the output of a template, a macro or a block with this."""
        kept, length = [], 0
        for text in texts:
            kept.append(text)
            length += len(text)
            if length > MAX_TEXT:
                break
        _meter.build(length)
        return "".join(kept)


def _counted(value: Any) -> Any:
    _meter.build(_size(value))
    return value


def _listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turn lazy arguments into lists, so that their size can be measured before they are joined."""
    return tuple(list(arg) if isinstance(arg, (Iterator, range, tuple)) else arg for arg in args)


def _stepped(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _meter.step()
        yield item


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skip = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja hands some filters its own state first

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        args = _listed(args) if name == "join" else args
        _meter.build(_foreseen_size(name, [*args[skip:], *kwargs.values()]))
        return _counted(function(*args, **kwargs))

    return metered


def _metered(tree: nodes.Template) -> nodes.Template:
    """The sandbox sees neither loops nor the operator ~, so their operands are sent through filters that count."""
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "_stepped", [], [], None, None)
    for joined in list(tree.find_all(nodes.Concat)):
        joined.nodes = [nodes.Filter(operand, "_counted", [], [], None, None) for operand in joined.nodes]
    return tree


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's tojson filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def compile_template(template: str, variables: dict[str, Any], day: date) -> Render:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = _to_json
    sandbox.filters = {name: _metered_filter(name, function) for name, function in sandbox.filters.items()}
    sandbox.filters.update(_stepped=_stepped, _counted=_counted)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=day.strftime, documents=None)
    del sandbox.globals["lipsum"]  # it makes random text of any length
    # Some templates mark replies with {% generation %}. We need only the scope that such a block has.
    template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    _meter.reset()  # Jinja works out constant expressions as it compiles
    try:
        compiled = sandbox.from_string(_metered(sandbox.parse(template)).set_environment(sandbox))  # type: ignore[arg-type]
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"the chat template has a mistake on line {error.lineno}: {error.message}") from None
    except Exception as error:  # such as Python's own limits on nesting and on numbers
        raise UserError(f"the chat template cannot be compiled: {error}") from None
    compiled.globals = dict(compiled.globals)  # Jinja copies them for each rendering, and its ChainMap is slow at that

    def render(messages: list[Message], tools: Any = None, prompt: bool = False, more: Any = None) -> str:
        _meter.reset()
        try:
            given = {**variables, "tools": tools, **(more or {})}
            return compiled.render(given, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            kind = OverLimit if isinstance(error, OverLimit) else UserError
            raise kind(f"the chat template refuses this row: {error}") from None

    return render


def with_parts(render: Render, messages: list[Message], *rest: Any) -> str:
    """Render with each content as a list of parts. Some templates, mostly of vision models, take no other form."""
    respelled = [
        dict(one, content=[{"type": "text", "text": one["content"]}]) if isinstance(one["content"], str) else one
        for one in messages
    ]
    return render(respelled, *rest)
