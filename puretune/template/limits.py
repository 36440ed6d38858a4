"""Limits on the time and memory of one rendering. Jinja's sandbox guards only what a template can access."""

import re
import threading
import time
from collections.abc import Sequence
from typing import Any

from safeio import UserError

MAX_SECONDS = 5  # of processor time; a real template takes under a millisecond for a usual row
MAX_TEXT = 2**26  # characters in one text: four times the longest row
MAX_BUILT = 2**30  # characters in all the texts that one rendering builds
_STEPS_BETWEEN_CHECKS = 64  # reading the clock costs more than a step
_ITEM = 8  # an item of a list counts as this many characters
_BIT = 1024  # a bit of an integer counts as this many, since arithmetic on huge integers is slow


class OverLimit(UserError):
    """A template went over a limit. Unlike after other errors, we do not try again with the row in another form."""


def size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, (list, tuple)):
        return _ITEM * len(value)
    return _BIT * value.bit_length() if isinstance(value, int) else 0


def _repeated(left: Any, right: Any) -> int:
    value, times = (right, left) if isinstance(left, int) else (left, right)
    if isinstance(value, (list, tuple)):
        return (size(value) + sum(map(size, value))) * times
    return len(value) * times if isinstance(value, str) else 0


def foreseen_size(operation: str, operands: Sequence[Any]) -> int:
    """The size of a result, for the operations that can turn small operands into a huge one in a single step."""
    widest = max((x for x in operands if isinstance(x, int)), default=0)
    match operation, operands:
        case "*", [left, right] if isinstance(left, int) or isinstance(right, int):
            return _repeated(left, right)
        case "**", [int(base), int(power)]:
            return size(base) * power
        case "%" | "format", [str(form), *_]:
            widths = re.findall(r"[%:][-+<>^.# ]*(\d{1,18})", form)
            return max(map(int, widths), default=0)
        case "join", [list(items)]:
            return foreseen_size("join", [items, ""])
        case "replace", [str(text), str(old), str(new), *_]:
            return text.count(old) * len(new)
        case "join", [str(separator), list(items)] | [list(items), str(separator)]:
            return len(items) * len(separator) + sum(len(item) for item in items if isinstance(item, str))
        case "indent" | "expandtabs", [str(text), *_]:
            return (text.count("\n") + text.count("\t")) * widest
        case "center" | "ljust" | "rjust" | "zfill" | "tojson" | "batch" | "slice", _:
            return widest
    return 0


class Meter(threading.local):
    """Counts what the rendering in this thread has used, and ends it at a limit."""

    steps = 0
    built = 0
    deadline: float | None = None

    def reset(self) -> None:
        self.steps, self.built, self.deadline = 0, 0, None

    def step(self) -> None:
        self.steps += 1
        if self.steps % _STEPS_BETWEEN_CHECKS:
            return
        if self.deadline is None:
            self.deadline = time.thread_time() + MAX_SECONDS
        elif time.thread_time() > self.deadline:
            raise OverLimit(f"the chat template runs for more than the limit of {MAX_SECONDS} seconds")

    def build(self, characters: int) -> None:
        """Count a text of this size. Call this before the text is built if its size is known, and otherwise after."""
        if characters < 1000:  # a flood of small texts reaches the time limit first
            return
        self.built += characters
        if characters > MAX_TEXT or self.built > MAX_BUILT:
            limits = f"{MAX_TEXT:,} characters in one, and {MAX_BUILT:,} in all"
            raise OverLimit(f"the chat template builds texts beyond the limit of {limits}")
