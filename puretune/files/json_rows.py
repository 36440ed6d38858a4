"""Read records from JSON and JSON Lines, and write a record as JSON. Numbers keep their spelling both ways."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from safeio import UserError, require

MAX_ROW_CHARS = 16 * 2**20
MAX_NESTING = 64
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
_TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"
_WRAPPER = re.compile(r'\s*\{[^][{}]*?"(data|rows|records|items|examples|samples|instances|train)"\s*:\s*(?=\[)')
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_CHARS_AT_ONCE = 2**20


class _SpelledFloat(float):
    """A number that remembers how the file wrote it, so that an answer of 2.50 is not trained as 2.5."""

    spelling: str


def _number(spelling: str) -> float:
    if repr(float(spelling)) == spelling:
        return float(spelling)
    number = _SpelledFloat(spelling)
    number.spelling = spelling
    return number


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            require(item is value[key] or item == value[key], f"the key {key!r} stands twice, with different values")
    return value


_decoder = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys, parse_float=_number, strict=False)
_encoder = json.JSONEncoder(ensure_ascii=False, default=str)


def parse_json(text: str) -> Any:
    try:
        return _decoder.decode(text)
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except ValueError as error:
        raise UserError(f"invalid JSON: {str(error).replace('line 1 column', 'column')}") from None


def json_text(value: Any, levels: int = MAX_NESTING) -> str:
    """Like `json.dumps`, but each number is written as the file spelled it."""
    if isinstance(value, _SpelledFloat):
        return value.spelling
    if not isinstance(value, (dict, list)):
        return _encoder.encode(value)
    require(levels > 0, _TOO_DEEP)
    if isinstance(value, list):
        return "[" + ", ".join([json_text(item, levels - 1) for item in value]) + "]"
    entries = [f"{_encoder.encode(str(key))}: {json_text(item, levels - 1)}" for key, item in value.items()]
    return "{" + ", ".join(entries) + "}"


def to_json(record: Any) -> bytes:
    """The record as it is stored beside its tokens. The limits on a row are checked here, for every format."""
    if isinstance(record, UserError):
        raise record
    text = json_text(record)
    require(len(text) <= MAX_ROW_CHARS, _TOO_LONG)
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError("the row is not valid UTF-8 text; save the file as UTF-8") from None


def is_json_lines(start: str, suffix: str) -> bool:
    """Tell from the start of a file whether each line is one row, so that a broken row can be skipped."""
    first_line = start.lstrip().partition("\n")[0].rstrip()
    two_objects = re.match(r"\{.*\}\n+\{", start)
    list_of_turns = re.match(r'\[\{[^{}]*"(role|from)":.*\]$', first_line)
    one_value = suffix == ".json" or re.match(r"\{$|\[", first_line) or _WRAPPER.match(start)
    return bool(two_objects or list_of_turns or not one_value)


def json_lines(file: TextIO) -> Iterator[tuple[int, Any]]:
    lines = iter(lambda: file.readline(MAX_ROW_CHARS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARS:
            yield number, UserError(_TOO_LONG)
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARS)
            continue
        line = line.strip().lstrip("\ufeff\x1a")  # files that were joined keep their byte order marks
        if line:
            try:
                yield number, parse_json(line.removesuffix(","))
            except UserError as error:
                yield number, error


def _locate_error(error: ValueError, text: str, start: int) -> tuple[int, str]:
    """How many lines after `start` the decoder gave up, and why."""
    where, cause = getattr(error, "pos", start), getattr(error, "msg", str(error))
    reached_the_end = "Unterminated" in cause or where > len(text) - 10
    too_long = reached_the_end and len(text) - start > MAX_ROW_CHARS
    return text.count("\n", start, where), _TOO_LONG if too_long else f"invalid JSON: {cause}"


def json_values(file: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    """Read the items of an array, which may be wrapped as in {"data": [...]}, or one object after another."""
    text = file.read(_CHARS_AT_ONCE)
    wrapper = _WRAPPER.match(text)
    at = wrapper.end() if wrapper else 0
    line, in_array = 1 + text.count("\n", 0, at), False
    while True:
        start = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            if in_array and wrapper:
                rest = text[at:] + file.read()
                require("[" not in rest, f"{name}:{line}: another list follows; give each its own file")
                return
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = _decoder.raw_decode(text, at)
        except RecursionError:
            raise UserError(f"{name}:{line}: {_TOO_DEEP}") from None
        except UserError as error:
            raise UserError(f"{name}:{line}: {error}") from None
        except ValueError as error:  # either the JSON is invalid, or the value goes on in the next piece of the file
            unread = len(text) - at
            more = file.read(max(_CHARS_AT_ONCE, unread)) if unread <= MAX_ROW_CHARS else ""
            if more:
                text, at = text[at:] + more, 0
                continue
            if not unread:
                require(not in_array, f"{name}:{line}: the file ends before its array does")
                return
            lines_on, cause = _locate_error(error, text, at)
            raise UserError(f"{name}:{line + lines_on}: {cause}") from None
        yield line, value
        line, at = line + text.count("\n", at, end), end
