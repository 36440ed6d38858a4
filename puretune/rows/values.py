"""Find a record's values by name, keep track of which were used, and turn them into text or objects."""

import ast
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from puretune.files.json_rows import json_text, parse_json, to_json
from safeio import UserError, require

Notes = set[str]  # what the user should know about a row; each completes the sentence "3 row(s) ..."
MEDIA_ADVICE = "docs/images.md says which models take pictures, and in which forms"
_MEDIA = re.compile(r"(image|video|audio)(s|_urls?|_paths?|_files?)?")


class Hidden(str):
    """A note on a part of the task that the model is not shown. It stops a run that lacks --data.allow-hidden."""


def hidden(what: str, how_to_show: str) -> Hidden:
    return Hidden(f"have {what}, which the model is not shown; to show it, {how_to_show}")


@lru_cache(4096)
def plain(name: str) -> str:
    """The form in which keys are compared: "System Prompt" becomes "system_prompt"."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


@lru_cache(4096)
def snake(name: str) -> str:
    """Like `plain`, and "toolCallId" becomes "tool_call_id". Makers of APIs write their keys in both ways."""
    return plain(re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[A-Z]+$)", "_", str(name)))


def has_value(value: Any) -> bool:
    """Null and empty values count as missing, but 0 and false do not."""
    return value not in (None, "", [], {})


class Keys:
    """An object's values, by names in any letter case. Keys that were never taken can be reported as unused."""

    def __init__(self, given: dict[str, Any], spelling: Callable[[str], str] = plain) -> None:
        self.given, self._spelling = given, spelling
        self.names = {spelling(key): key for key in given}
        self._taken = {"id"}  # an id is only a label, so it is never reported

    def __str__(self) -> str:
        return ", ".join(map(repr, self.given))

    def get(self, name: str) -> Any:
        """Look at a value without taking it."""
        return self.given[self.names[name]] if name in self.names else None

    def present(self) -> list[str]:
        return [name for name, key in self.names.items() if self.given[key] is not None]

    def take(self, *names: str) -> Any:
        """The first value under these synonyms that is not null. A synonym with the same value is taken too."""
        value = None
        for name in filter(self.names.__contains__, names):
            found = self.given[self.names[name]]
            if found is not None and (value is None or found == value):
                value = found
                self._taken.add(name)
        return value

    def take_filled(self, *names: str) -> Any:
        """Like `take`, but pass over a value that is empty, 0 or false."""
        return None if self.names.keys().isdisjoint(names) else self.take(*filter(self.get, names))

    def ignore(self, *names: str) -> None:
        """These keys are not to be reported."""
        self._taken.update(names)

    def replaced(self, name: str, more: dict[str, Any]) -> "Keys":
        """These keys, with `more` in the place of this one."""
        return Keys({key: value for key, value in self.given.items() if key != self.names[name]} | more, self._spelling)

    def left(self) -> list[str]:
        used = {self.names.get(name) for name in self._taken}
        return [key for key, value in self.given.items() if key not in used and has_value(value)]

    def report(self, what: str, notes: Notes) -> None:
        notes.update(f"have the {what} {key!r}, which is not used" for key in self.left())
        self.ignore(*self.names)  # each is reported once


def refuse_media(keys: Keys, but: Iterable[str] = ()) -> None:
    media = [name for name in filter(_MEDIA.fullmatch, keys.names) if keys.get(name) and name not in but]
    require(not media, f"a text model cannot take this row's {' and '.join(media)}; {MEDIA_ADVICE}")


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    require(value is not None and value == value, f"{what} is null")  # pandas writes NaN for null
    require(not isinstance(value, list), f"{what} is a list, where text was expected")
    return json_text(value)


def decoded(value: Any, what: str) -> Any:
    """Decode a list or object that is stored as text: as JSON, or as Python prints it, which pandas does."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        is_python = re.match(r"[\s\[{(]+'", value)
        result = ast.literal_eval(value.strip()) if is_python else parse_json(value)  # neither runs anything
        to_json(result)  # checks the decoded value against the limits on a row
    except UserError as error:
        raise UserError(f"{what}: {error}") from None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UserError(f"{what}: this is a list or object as Python prints it, but not a whole one") from None
    return result


def as_objects(value: Any, what: str) -> list[dict[str, Any]]:
    if not (value := decoded(value, what)):
        return []
    items = [decoded(item, what) for item in value] if isinstance(value, list) else [value]
    require(all(isinstance(item, dict) for item in items), f"{what} should be a list of objects")
    return items
