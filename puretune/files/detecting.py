"""Choose a file's reader, and read its records. The content decides where it can, since names often mislead."""

import csv
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from puretune.files.json_rows import is_json_lines, json_lines, json_values
from puretune.files.names import JSON_SUFFIXES, TABLE_SUFFIXES, File, suffix
from puretune.files.tables import Known, NoRow, arrow_rows, find_header, table
from safeio import UserError, open_text, read_text, require, warn

_GZIP_START = "\x1f\udc8b"  # the first two bytes of a gzip file, as `open_text` decodes them


class Document(NamedTuple):
    """The whole text of a plain text file."""

    text: str


class PlainText(NamedTuple):
    """A plain text file that has not been read yet, since it may be larger than memory."""

    path: Path


def _starts_with_a_header(start: str, known: Known) -> bool:
    first_line = start.lstrip().partition("\n")[0].rstrip()
    is_delimited = re.search("[,;\t]", first_line) and "\0" not in first_line
    return bool(is_delimited and find_header([first_line], known))


def _records(file: File, known: Known) -> Iterator[tuple[int, Any]]:
    kind = suffix(file.name)
    if kind in (".parquet", ".arrow"):
        yield from enumerate(arrow_rows(file), 1)
        return
    with open_text(file.path) as stream:
        start = stream.read(2**16)
    require(not start.startswith(("PK\x03", "%PDF")), f"{file.name} is a zip, Office or PDF file; save it as text")
    require(not start.startswith(_GZIP_START), f"{file.name} is gzipped; add .gz to its name")
    is_json = kind in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', start)
    with open_text(file.path) as stream:
        if is_json and is_json_lines(start, kind):
            yield from json_lines(stream)
        elif is_json:
            yield from json_values(stream, file.name)
        elif kind in TABLE_SUFFIXES or _starts_with_a_header(start, known):
            yield from table(stream, file, known)
        else:
            yield 1, PlainText(file.path)


def records(file: File, known: Known) -> Iterator[tuple[int, Any]]:
    """Like `read`, but a plain text file comes unread, as `PlainText`, and a line that is not data as `NoRow`."""
    line = 0
    try:
        for line, record in _records(file, known):
            yield line, record
    except (OSError, EOFError, UnicodeError, zlib.error, csv.Error) as error:
        where = f"{file.name} past line {line}" if line else file.name
        raise UserError(f"cannot read {where}: {error}") from error


def read(file: File, known: Known) -> Iterator[tuple[int, Any]]:
    """Yield (line, record). A broken row comes as a UserError, if the rows after it can still be read."""
    for line, record in records(file, known):
        if isinstance(record, NoRow):
            warn(f"1 row(s) {record.reason}, and were dropped ({file.name}:{line})")
        else:
            yield line, Document(read_text(record.path)) if isinstance(record, PlainText) else record
