"""Reading text and JSON as people save them."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from safeio.errors import UserError, require


def open_text(path: str | Path) -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32, gzipped or not, with any line ending.

    Bytes that are not UTF-8 arrive as lone surrogates, so that the reader can name the line that holds them.
    """
    with open(path, "rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    stream = opener(path, "rb")
    start = stream.peek(4)[:4]
    encoding = json.detect_encoding(start.ljust(4, b" "))
    if start.startswith(codecs.BOM_UTF8) or encoding == "utf-8":
        return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    return io.TextIOWrapper(stream, encoding)


def read_pieces(path: str | Path, size: int = 2**16) -> Iterator[str]:
    """A file's text, `size` characters at a time."""
    line = 1
    try:
        with open_text(path) as file:
            while piece := file.read(size):
                if bad := re.search("[\x00\ud800-\udfff]", piece):
                    line += piece.count("\n", 0, bad.start())
                    raise UserError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8")
                line += piece.count("\n")
                yield piece
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def read_text(path: str | Path) -> str:
    return "".join(read_pieces(path))


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(value, dict), f"{path} should hold one JSON object")
    return value
