"""Takes the pictures out of a record, and reads them from their files or from the record itself.

What is left of the record is a row of text, with a mark wherever a picture stood. Nothing is fetched from the network.
"""

import base64
import hashlib
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map, tree_map_only

from puretune.files.json_rows import MAX_NESTING
from puretune.rows.hiding import IN_BASE64, PICTURE_TEXT
from puretune.rows.parts import are_result_parts, kind_of
from puretune.rows.turns import ROLES, speaker_of
from puretune.rows.values import Keys, decoded, has_value, plain
from safeio import UserError, as_user_error, require

MARK = "<image>"  # as LLaVA's files have it
_STORED = "(a picture)"  # replaces a picture's bytes in a stored record
_SPACED_MARK = re.compile(rf"\s*{MARK}\s*")
_COLUMN = re.compile(r"(decoded_)?image(s|_urls?|_paths?|_files?)?")
_PART_KEYS = ("image_url", "image", "url", "path", "value", "source", "data", "inlineData", "inline_data")

EXTRA = "pictures need transformers and Pillow: pip install 'transformers>=5.27' pillow"
_MAX_BYTES = 2**27
_MAX_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # for some other formats, Pillow runs an outside program

Given = Any  # a picture as a record gives it: a path, a data URL, bytes, or an object that holds one of those


def _is_a_result(value: dict[str, Any]) -> bool:
    is_bedrocks = "toolResult" in value  # it holds only parts, with any data under the key `json`
    return ROLES.get(speaker_of(Keys(value))) == "tool" or (kind_of(value) == "result" and not is_bedrocks)


def _is_a_picture(part: Any) -> bool:
    match part:
        case {"type": "image" | "image_url" | "input_image"} | {"image": {"source": {"bytes": _}}}:
            return True
        case {"inlineData": {"mimeType": str(kind)}} | {"inline_data": {"mime_type": str(kind)}}:
            return kind.startswith("image/")
    return False


def _without_parts(value: Any, mark: str, found: list[Given], in_result: bool, levels: int = MAX_NESTING) -> Any:
    """Replace each image part by a text part with the mark, and append its picture, or None, to `found`."""
    require(levels > 0, f"the row is nested more than {MAX_NESTING} levels deep")
    holds_data = isinstance(value, dict) and value.keys() in ({"name", "response"}, {"json"})  # Gemma's and Bedrock's
    is_a_call = kind_of(value) in ("call", "call with result", "unknown")
    if is_a_call or holds_data or (in_result and not are_result_parts(value)):
        return value  # a call's arguments and a tool's own data only look like parts
    if isinstance(value, dict):
        is_result = _is_a_result(value)
        return {key: _without_parts(item, mark, found, is_result, levels - 1) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = []
    for item in value:
        if _is_a_picture(item):
            found.append(next((item[key] for key in _PART_KEYS if has_value(item.get(key))), None))
            others = {key: x for key, x in item.items() if key not in _PART_KEYS}  # rows/ reports them as unused
            items.append(dict({} if in_result else others, type="text", text=mark))
        else:
            items.append(_without_parts(item, mark, found, in_result, levels - 1))
    return items


def unwrapped(given: Given) -> Given:
    """The picture inside an object. OpenAI uses the key `url`, verl `image`, and `datasets` both `bytes` and `path`."""
    while isinstance(given, dict):
        given = next(filter(None, map(given.get, ("bytes", *_PART_KEYS))), None)
    return f"data:image/*;base64,{given}" if isinstance(given, str) and given.startswith(IN_BASE64) else given


def _is_content(value: Any) -> bool:
    return isinstance(value, bytes) or (isinstance(value, str) and value.startswith((*PICTURE_TEXT, _STORED)))


def take_pictures(record: Any, mark: str = MARK) -> tuple[Any, list[Given]]:
    """Split a record into its text, with this mark for each picture, and the list of its pictures."""
    columns = {"messages": record} if isinstance(record, list) else record
    if not isinstance(columns, dict):
        return record, []
    text, in_columns, is_result = {}, [], _is_a_result(columns)  # a live tool's turn comes by itself
    in_parts: list[list[Given]] = []  # for each of the other columns
    for name, value in columns.items():
        if _COLUMN.fullmatch(plain(name)):
            if isinstance(value, str) and value.lstrip().startswith("["):  # a table's cell holds a list as text
                value = decoded(value, name)
            if has_value(value):
                in_columns.append(value if isinstance(value, list) else [value])
        else:
            in_parts.append([])
            text[name] = _without_parts(value, mark, in_parts[-1], is_result)

    # Both sides of a pair may repeat the prompt, and its pictures with it.
    lists = [pictures for pictures in in_columns + in_parts if any(pictures)]
    if not lists:
        require(not any(in_parts), "the row has an image part, but no picture: neither in the part nor in `images`")
        return record, []
    if len(set(map(len, lists))) == 1:  # prefer a column with the pictures' bytes to one with their names
        lists = [pictures for pictures in lists if all(_is_content(unwrapped(one)) for one in pictures)] or lists
    require(all(pictures == lists[0] for pictures in lists), "the row has different pictures in two of its columns")
    require(all(lists[0]), "one of the row's pictures is null or empty")
    if any(in_columns):  # the white space around LLaVA's marks goes, since a template adds what it needs
        text = tree_map_only(str, lambda value: mark.join(_SPACED_MARK.split(value)), text)
    return text, lists[0]


def without_content(record: Any) -> Any:
    """The record as it is stored for rewards and logs, which have no use for a picture's bytes."""
    return tree_map(lambda value: _STORED if _is_content(value) else value, record)


def source_of(given: Given, folder: str | None) -> str:
    """An absolute path, or a data URL."""
    given = unwrapped(given)
    if isinstance(given, bytes):
        return "data:;base64," + base64.b64encode(given).decode()
    require(isinstance(given, str), f"a picture should be a path, a data URL or bytes, not {given!r:.80}")
    if given.startswith("data:"):
        return given
    given = given.removeprefix("file://")  # as Qwen's tools write a path
    require("://" not in given, f"the image {given:.200} is not fetched; download it into --data.image-folder")
    root = Path(os.path.abspath(os.path.expanduser(folder or ".")))
    path = Path(os.path.abspath(root / given))
    require(not folder or path.is_relative_to(root), f"the image {given:.200} lies outside --data.image-folder {root}")
    return str(path)


def name_of(source: str) -> str:
    return "the image inside the row" if source.startswith("data:") else f"the image {source:.300}"


def read(source: str) -> bytes:
    with as_user_error(f"cannot read {name_of(source)}", OSError, ValueError):
        if source.startswith("data:"):
            header, _, encoded = source.partition(",")
            require(header.endswith(";base64"), "a picture's data URL should be in base64")
            return base64.b64decode(encoded)
        path = Path(source)
        require(path.is_file(), f"cannot read {name_of(source)}: there is no such file (see --data.image-folder)")
        require(path.stat().st_size <= _MAX_BYTES, f"{name_of(source)} is over the limit of {_MAX_BYTES:,} bytes")
        return path.read_bytes()


def load(source: str) -> tuple[Any, str]:
    """The picture as a Pillow image, fully decoded and turned upright, and a digest of its content."""
    from PIL import Image, ImageOps

    content = read(source)
    digest = hashlib.sha256(content).hexdigest()[:32]
    try:
        image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
        width, height = image.size
        require(width * height <= _MAX_PIXELS, f"{width} x {height} is over the limit of {_MAX_PIXELS:,} pixels")
        image.load()
        image = ImageOps.exif_transpose(image)
    except Image.UnidentifiedImageError:
        raise UserError(f"cannot read {name_of(source)}: it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise UserError(f"cannot read {name_of(source)}: {error}") from None
    # Pillow's conversion to RGB makes every value above 255 white, and so did earlier releases.
    if image.mode.startswith("I;16"):  # the other digest tells a run that began then that its data has changed
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)), digest + "+scaled"
    if image.mode in ("I", "F"):
        least, most = image.getextrema()
        is_as_bytes = least >= 0 and most <= 255 and (image.mode == "I" or most > 1)
        require(is_as_bytes, f"the 32-bit values of {name_of(source)} do not say what is white; use 8 or 16 bits")
    return image, digest
