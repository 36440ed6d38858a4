"""Find the columns that hold a part of the task, and that the model is not shown because of their names.

Such a column is known by its name or by its values. It is hidden unless the conversation has its words anyway.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from puretune.rows.columns import RESPONSES, Conversation, holds_turns, is_chat, is_turn
from puretune.rows.parts import tool_definitions
from puretune.rows.turns import CONTENT, ROLES, speaker_of
from puretune.rows.values import Keys, Notes, decoded, hidden, plain, snake
from safeio import UserError

PICTURE_NAME = "a picture's name"

# What a column holds, by its whole name in snake case. The first that matches counts.
_NAMES = {
    "label": r"(source|original|chosen|rejected|ground_truth)(_\w+)?|(\w+_)?(id|label|source|chosen|rejected)s?"
    r"|url|link|meta|metadata|extra_info|reward_model",
    "choices": r"((answer|multiple|mc)_)?(choices|options|endings)|(choice|option|ending)_?([a-j]|\d+)"
    r"|(op|answer_?)[a-e]",
    "instructions": r"system(_prompt|_message|_instruction)?|instructions?",
    "turns": r"(\w+_)?history|messages|conversations?|dialog(ue)?",
    "context": r"(\w+_)?(context|passage|paragraph)s?(_text)?|(retrieved_)?(document|doc)s?|article|story|background"
    r"|evidence|table|(db_)?schema|premise|hypothesis",
    "prompt": r"prompt|question|query|problem|inputs?|text",
}
_ADVICE = {
    "instructions": "put it into the system turn, or if there is none, call it `system`",
    "turns": "put it into the conversation, or call it `history` if it has [prompt, response] pairs",
    "tools": "call it `tools`",
    "a picture": "call it `image` or `images`",
    PICTURE_NAME: "call it `image` or `images`",
}
_ONE_WORD = re.compile(r"[\w./:#@-]*", re.ASCII)  # a label or a file's name, and not a text to read
_PICTURE_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")
IN_BASE64 = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # how a PNG, a JPEG, a GIF and a WebP begin
PICTURE_TEXT = ("data:image/", *IN_BASE64)
_PICTURE_FILE = re.compile(r"\S{1,500}\.(png|jpe?g|webp|gif|bmp|tiff?)(\?\S*)?", re.IGNORECASE)


@lru_cache(4096)
def _kind_by_name(column: str) -> str | None:
    return next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, snake(column))), None)


def _leaves(value: Any) -> Iterator[Any]:
    """The texts, numbers and bytes in a value. Replies are left out, since a row may have others beside its own."""
    if is_turn(value):
        turn = Keys(value)
        value = turn.take(*CONTENT) if ROLES.get(speaker_of(turn)) in ("system", "user") else None
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "type"]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif value is not None and not isinstance(value, bool) and value == value:
        yield value


def _tool_names(value: Any) -> list[str]:
    with suppress(UserError):
        functions = [tool["function"] for tool in tool_definitions(value, set())]
        return [str(one["name"]) for one in functions if one.keys() >= {"name", "description", "parameters"}]
    return []


def _kind(row: Keys, column: str, value: Any, said: Conversation) -> str | None:
    kind, is_list = _kind_by_name(column), isinstance(value, list)
    if kind == "label":
        return None
    if plain(column) in tuple("abcdefghij") and row.names.keys() >= {"a", "b"}:
        return "choices"
    if is_list and any(map(is_turn, value)):
        return "turns"
    if isinstance(value, list | dict) and _tool_names(value):
        return "tools"
    for leaf in _leaves(value):
        if leaf.startswith(_PICTURE_BYTES) if isinstance(leaf, bytes) else str(leaf).startswith(PICTURE_TEXT):
            return "a picture"
        if isinstance(leaf, str) and _PICTURE_FILE.fullmatch(leaf) and plain(column) not in RESPONSES:
            return PICTURE_NAME
    # A list of any name has the choices if the answer is a letter, and the question offers none to choose from.
    if is_list and not kind and any(re.fullmatch(r"\(?[A-J][.)]?", str(row.get(name))) for name in RESPONSES):
        are_offered = any(re.search(r"\bB\b", one["content"]) for one in said.messages if one["role"] == "user")
        return None if are_offered else "choices"
    return kind


def _is_hidden(kind: str, value: Any, said: Conversation) -> bool:
    texts = _tool_names(value) if kind == "tools" else [" ".join(str(leaf).split()) for leaf in _leaves(value)]
    if kind in ("context", "prompt"):
        texts = [text for text in texts if not _ONE_WORD.fullmatch(text)]
    questions = [one["content"].strip().partition("\n")[0] for one in said.messages if one["role"] == "user"]
    if kind == "prompt" and any(question and question in str(value) for question in questions):
        return False  # it is the same row in another form, as when Alpaca's template has been applied
    # A reply may quote the choices or name a tool, but then it is too late.
    seen = [one["content"] for one in said.messages if one["role"] != "assistant" or kind not in ("choices", "tools")]
    shown = " ".join(word for text in [*seen, *(said.tools or [])] for word in str(text).split())
    return any(text not in shown for text in texts)


def report_hidden(row: Keys, said: Conversation, used: tuple[str, ...], notes: Notes, but: Iterable[str] = ()) -> None:
    """`used` has the prompt's column and the response's, if any. The kinds and columns in `but` are not reported."""
    of_the_question = []
    for column in row.left():
        value = row.given[column]
        if isinstance(value, str) and value.startswith(("[", "{")):  # a table's cell
            with suppress(UserError):
                value = decoded(value, column)
        kind = _kind(row, column, value, said)
        if kind and {kind, plain(column)}.isdisjoint(but) and _is_hidden(kind, value, said):
            row.ignore(plain(column))
            if kind in _ADVICE:
                notes.add(hidden(f"{kind} in the column {column!r}", _ADVICE[kind]))
            else:
                of_the_question.append(column)
    if of_the_question:
        advice = "put it into a turn"
        if used and not is_chat(row, used[0]) and not holds_turns(row.get(used[0]), used[0]):
            response = f" --data.response-field {shlex.quote(used[1])}" if used[1:] else ""
            advice = f"give --data.prompt-field {shlex.quote('+'.join([used[0], *of_the_question]))}{response}"
        notes.add(hidden(f"a part of the question in the column(s) {', '.join(map(repr, of_the_question))}", advice))
