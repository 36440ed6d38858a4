"""Read a file's records. The content decides the format where it can, since names often mislead.

In CSV and TSV, the header is the first line that names columns we know, and that line also decides the delimiter.
Parquet and Arrow are read through pyarrow, and JSON by json_rows.py.
"""

import csv
import datetime
import hashlib
import io
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from puretune.files.json_rows import MAX_NESTING, MAX_ROW_CHARS, is_json_lines, json_lines, json_values, parse_json
from safeio import UserError, as_user_error, import_extra, open_text, read_text, require, warn

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet", ".arrow", ".txt")
_GZIP_START = "\x1f\udc8b"  # the first two bytes of a gzip file, as `open_text` decodes them
_MAX_COLUMNS = 10_000
_DELIMITERS = ",;\t|"
_FENCE = "```"
_TOTAL = re.compile(r"(grand )?totals?:?( [\d.,]+)?", re.IGNORECASE)
_QUOTED_CELL = re.compile('"([^"]|"")*"')
_ROWS_AT_ONCE = 64

Known = Callable[[Iterable[str]], bool]  # do these column names make a shape that we can train on?


class File(NamedTuple):
    name: str  # as the user gave it
    path: Path
    rows: Any = None  # a list or a datasets.Dataset, in the place of a file


class NoRow(NamedTuple):
    """A line of a table that is not data."""

    reason: str  # completes the sentence "3 row(s) ..."


def suffix(name: str) -> str:
    """The ending that tells the format, in lower case and without .gz."""
    return Path(name.lower().removesuffix(".gz")).suffix


# CSV and TSV


class _Header(NamedTuple):
    lines_above: int  # the lines of a title
    delimiter: str
    width: int


def _header_with(delimiter: str, lines: list[str], known: Known) -> _Header | None:
    widths: list[int] = []
    for line in lines:
        cells = next(csv.reader([line], delimiter=delimiter))
        names = [cell.strip(' "') for cell in cells if cell.strip()]
        if known(names):
            # If the lines above are just as wide, this is no header, but a row with a cell such as "text".
            inside_a_table = len(names) > 1 and set(widths) == {len(names)}
            if inside_a_table and any(known([name]) for name in names):
                return None
            return _Header(len(widths), delimiter, len(names))
        widths.append(len(names))
    return None


def _find_header(lines: list[str], known: Known) -> _Header | None:
    """The first line that names known columns. A line with several columns is preferred to a line with one."""
    csv.field_size_limit(MAX_ROW_CHARS)
    found = [_header_with(delimiter, lines, known) for delimiter in _DELIMITERS]
    return min(filter(None, found), key=lambda header: (header.width < 2, header.lines_above), default=None)


def _first_line_as_header(lines: list[str]) -> _Header:
    """The fallback when no header is known. The first row will be refused, with an error that lists the columns."""
    first = next((i for i, line in enumerate(lines) if line.strip()), 0)
    delimiter = max(_DELIMITERS, key=lines[first].count)
    return _Header(first, delimiter, lines[first].count(delimiter) + 1)


def _is_raw_tsv(path: Path) -> bool:
    """Are the quotes in this file just text? Spreadsheets quote cells, but scripts often only join them with tabs."""
    widths, stray_quote = set(), False
    with open_text(path) as file:
        for line in filter(str.strip, file):
            cells = line.rstrip("\n").split("\t")
            widths.add(len(cells))
            stray_quote |= any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return len(widths) == 1 and stray_quote


def _columns(cells: list[str], where: str) -> list[str]:
    columns = [cell.strip() for cell in cells]
    named = Counter(filter(None, columns))
    require(len(named) <= _MAX_COLUMNS, f"{where}: {len(named):,} columns are over the limit of {_MAX_COLUMNS:,}")
    for column, count in named.items():
        require(count == 1, f"{where}: the column {column!r} stands twice")
    return columns


def _record(cells: list[str], columns: list[str], delimiter: str) -> dict[str, str] | UserError | None:
    """Gives None for an empty line, and for a repeat of the header, as in files that were joined."""
    if "".join(cells[len(columns) :]).strip():
        advice = f"put quotes around text that holds {delimiter!r}"
        return UserError(f"{len(cells)} cells under {len(columns)} columns; {advice}")
    if not "".join(cells).strip() or [cell.strip(" \ufeff") for cell in cells] == columns:
        return None
    return {column: cell for column, cell in zip(columns, cells, strict=False) if column}


def _is_a_total(record: Any) -> bool:
    filled = [cell.strip() for cell in record.values() if cell.strip()] if isinstance(record, dict) else []
    return bool(filled and _TOTAL.fullmatch(filled[0])) and not any(map(str.isalpha, "".join(filled[1:])))


def _marking_the_total(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Mark a spreadsheet's total as `NoRow`. Only the last row can be one."""
    for (line, record), (_, following) in pairwise(chain(rows, [(0, NoRow("end the table"))])):
        is_total = isinstance(following, NoRow) and _is_a_total(record)
        yield line, NoRow("are the total under a table") if is_total else record


def _table_rows(stream: TextIO, file: File, known: Known) -> Iterator[tuple[int, Any]]:
    lines = iter(lambda: stream.readline(MAX_ROW_CHARS), "")
    top = list(islice(lines, 20)) or [""]
    title_lines, delimiter, _ = _find_header(top, known) or _first_line_as_header(top)
    padded = top[title_lines].count(delimiter) == top[title_lines].count(f"{delimiter} ") > 0
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _is_raw_tsv(file.path) else csv.QUOTE_MINIMAL
    rest = chain(top[title_lines:], lines)
    reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=padded, quoting=quoting)
    columns, line = None, title_lines + 1
    try:
        for cells in reader:
            if columns is None:
                columns = _columns(cells, f"{file.name}:{line}")
            elif "".join(cells).strip() == _FENCE and any(title.startswith(_FENCE) for title in top[:title_lines]):
                after = NoRow("stand after the Markdown fence around the table")
                yield from ((number, after) for number, text in enumerate(rest, line + 1) if text.strip())
            elif (record := _record(cells, columns, delimiter)) is not None:
                yield line, record
            line = title_lines + reader.line_num + 1
    except csv.Error as error:
        advice = "check the quotes and length of the row that starts here"
        raise UserError(f"{file.name}:{line}: {error}; {advice}") from None


# Parquet and Arrow


def _restored(value: Any, kind: Any) -> Any:
    """A value of an Arrow type, as it was before it was stored.

    Text of the JSON type is decoded. The nulls go that the shared schema gives a row for keys that only others have.
    """
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        return parse_json(value)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        return {key: _restored(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type) for item in value]
    return value


def _or_its_error(convert: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return convert(*arguments)
    except UserError as error:
        return error


def _rows_in(table: Any) -> Iterator[Any]:
    for start in range(0, len(table), _ROWS_AT_ONCE):
        for row in table.slice(start, _ROWS_AT_ONCE).to_pylist():
            yield _or_its_error(_restored, row, table.schema)


def _batches(stream: BinaryIO, kind: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == ".parquet":
        return pyarrow.parquet.ParquetFile(stream).iter_batches(_ROWS_AT_ONCE)
    has_index = stream.read(6) == b"ARROW1"  # Arrow's file format; `datasets` writes the stream format instead
    stream.seek(0)
    if has_index:
        reader = pyarrow.ipc.open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))
    return pyarrow.ipc.open_stream(stream)


def _arrow_rows(file: File) -> Iterator[Any]:
    pyarrow = import_extra("pyarrow", f"{file.name}: reading Parquet or Arrow", "pyarrow")
    with as_user_error(f"cannot read {file.name}", pyarrow.ArrowException), open(file.path, "rb") as stream:
        for batch in _batches(stream, suffix(file.name)):
            batch.validate(full=True)  # a damaged file's offsets could point anywhere in memory
            yield from _rows_in(batch)


# Rows from Python


def as_png(image: Any) -> bytes:
    """A Pillow image as the bytes of a PNG file. Its EXIF data says which way is up."""
    file, can_hold = io.BytesIO(), image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (image if can_hold else image.convert("RGB")).save(file, "PNG", exif=image.getexif() or None)
    return file.getvalue()


def _as_in_a_file(value: Any, levels: int = MAX_NESTING) -> Any:
    """Tuples and arrays become lists, numpy's numbers Python's, and a Pillow image its PNG file's bytes."""
    require(levels > 0, f"the row is nested more than {MAX_NESTING} levels deep")
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _as_in_a_file(item, levels - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_in_a_file(item, levels - 1) for item in value]
    if hasattr(value, "getpixel"):
        return as_png(value)
    is_plain = isinstance(value, str | int | float | bytes | datetime.date | None)
    require(is_plain, f"the row has a value of the type {type(value).__name__}, which no data file could hold")
    return value


def _passed_rows(file: File) -> Iterator[Any]:
    if isinstance(file.rows, list | tuple):
        return (_or_its_error(_as_in_a_file, row) for row in file.rows)
    require(file.rows.format["type"] != "custom", f"{file.name} has a transform, which is not run; apply it with `map`")
    return chain.from_iterable(map(_rows_in, file.rows.with_format("arrow").iter(_ROWS_AT_ONCE)))


# Any file


def _starts_with_a_header(start: str, known: Known) -> bool:
    first_line = start.lstrip().partition("\n")[0].rstrip()
    is_delimited = re.search("[,;\t]", first_line) and "\0" not in first_line
    return bool(is_delimited and _find_header([first_line], known))


def _text_rows(file: File, known: Known) -> Iterator[tuple[int, Any]]:
    with open_text(file.path) as stream:
        start = stream.read(2**16)
    require(not start.startswith(("PK\x03", "%PDF")), f"{file.name} is a zip, Office or PDF file; save it as text")
    require(not start.startswith(_GZIP_START), f"{file.name} is gzipped; add .gz to its name")
    kind = suffix(file.name)
    with open_text(file.path) as stream:
        if kind in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', start):
            yield from json_lines(stream) if is_json_lines(start, kind) else json_values(stream, file.name)
        elif kind in _TABLE_SUFFIXES or _starts_with_a_header(start, known):
            yield from _marking_the_total(_table_rows(stream, file, known))
        else:
            yield 1, file.path


def records(file: File, known: Known) -> Iterator[tuple[int, Any]]:
    """Like `read`, but a line that is not data comes as `NoRow`, and plain text, which may be huge, as its `Path`."""
    with as_user_error(f"cannot read {file.name}", OSError, EOFError, UnicodeError, zlib.error, csv.Error):
        if file.rows is not None:
            yield from enumerate(_passed_rows(file), 1)
        elif suffix(file.name) in (".parquet", ".arrow"):
            yield from enumerate(_arrow_rows(file), 1)
        else:
            yield from _text_rows(file, known)


def digest(file: File) -> str:
    if file.rows is None:
        with open(file.path, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    found = hashlib.sha256()
    for row in _passed_rows(file):
        found.update(ascii(row).encode())
    return found.hexdigest()


def read(file: File, known: Known) -> Iterator[tuple[int, Any]]:
    """Yield (line, record). A broken row comes as a UserError, if the rows after it can still be read."""
    for line, record in records(file, known):
        if isinstance(record, NoRow):
            warn(f"1 row(s) {record.reason}, and were dropped ({file.name}:{line})")
        else:
            yield line, {"text": read_text(record)} if isinstance(record, Path) else record
