"""Take the pictures out of a record. What is left is a row of text, with a mark wherever a picture stood."""

import re
from typing import Any

from puretune.files.json_rows import MAX_NESTING
from puretune.rows.values import decoded, has_value, plain
from safeio import require

MARK = "<image>"  # as LLaVA's files have it
_STORED = "(a picture)"
_SPACED_MARK = re.compile(rf"\s*{MARK}\s*")
_COLUMN = re.compile(r"(decoded_)?image(s|_urls?|_paths?|_files?)?")
_PART_TYPES = ("image", "image_url", "input_image")
_PART_KEYS = ("image_url", "image", "url", "path", "value")

Given = Any  # a picture as a record gives it: a path, a data URL, bytes, or an object that holds one of those


def _listed(value: Any, column: str) -> list[Given]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # a table's cell holds a list as text
        value = decoded(value, column)
    if not has_value(value):
        return []
    return value if isinstance(value, list) else [value]


def _without_parts(value: Any, mark: str, found: list[Given], levels: int = MAX_NESTING) -> Any:
    """Each image part becomes a text part with the mark. Its picture is added to `found`: None if it has none."""
    require(levels > 0, f"the row is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, dict):
        return {key: _without_parts(item, mark, found, levels - 1) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = []
    for item in value:
        if isinstance(item, dict) and item.get("type") in _PART_TYPES:
            found.append(next((item[key] for key in _PART_KEYS if has_value(item.get(key))), None))
            others = {key: x for key, x in item.items() if key not in _PART_KEYS}  # rows/ reports them as unused
            items.append(dict(others, type="text", text=mark))
        else:
            items.append(_without_parts(item, mark, found, levels - 1))
    return items


def _with_marks(value: Any, mark: str) -> Any:
    """LLaVA's files set a mark off with a line break. A model's template has its own way to do that."""
    if isinstance(value, dict):
        return {key: _with_marks(item, mark) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_marks(item, mark) for item in value]
    return mark.join(_SPACED_MARK.split(value)) if isinstance(value, str) else value


def unwrapped(given: Given) -> Given:
    """OpenAI's object has a url, verl's an image, and that of the datasets library bytes, a path, or both."""
    while isinstance(given, dict):
        given = next(filter(None, map(given.get, ("bytes", *_PART_KEYS))), None)
    return given


def _is_content(value: Any) -> bool:
    return isinstance(value, bytes) or (isinstance(value, str) and value.startswith(("data:image/", _STORED)))


def take_pictures(record: Any, mark: str = MARK) -> tuple[Any, list[Given]]:
    """The record as text with this mark for each picture, and the pictures in their order."""
    columns = {"messages": record} if isinstance(record, list) else record
    if not isinstance(columns, dict):
        return record, []
    text, in_columns = {}, []
    in_parts: list[list[Given]] = []  # for each of the other columns
    for name, value in columns.items():
        if _COLUMN.fullmatch(plain(name)):
            in_columns.append(_listed(value, name))
        else:
            in_parts.append([])
            text[name] = _without_parts(value, mark, in_parts[-1])

    # Both sides of a pair may repeat the prompt, and its pictures with it.
    lists = [pictures for pictures in in_columns + in_parts if any(pictures)]
    if not lists:
        require(not any(in_parts), "the row has an image part, but no picture: neither in the part nor in `images`")
        return record, []
    if len(set(map(len, lists))) == 1:  # beside the pictures themselves, names only say where they came from
        lists = [pictures for pictures in lists if all(_is_content(unwrapped(one)) for one in pictures)] or lists
    require(all(pictures == lists[0] for pictures in lists), "the row has different pictures in two of its columns")
    require(all(lists[0]), "one of the row's pictures is null or empty")
    return _with_marks(text, mark) if any(in_columns) else text, lists[0]


def without_content(value: Any) -> Any:
    """The record as it is stored for rewards and logs, which have no use for a picture's bytes."""
    if isinstance(value, dict):
        return {key: without_content(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_content(item) for item in value]
    return _STORED if _is_content(value) else value
