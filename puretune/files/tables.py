"""Read records from tables: CSV and TSV, and through pyarrow, Parquet and Arrow.

In CSV and TSV, the header is the first line that names columns we know, and that line also decides the delimiter.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from puretune.files.json_rows import MAX_ROW_CHARS, parse_json
from puretune.files.names import File, suffix
from safeio import UserError, open_text, require

MAX_COLUMNS = 10_000
_DELIMITERS = ",;\t|"
_FENCE = "```"
_TOTAL = re.compile(r"(grand )?totals?:?( [\d.,]+)?", re.IGNORECASE)
_QUOTED_CELL = re.compile('"([^"]|"")*"')
_ROWS_AT_ONCE = 64

Known = Callable[[Iterable[str]], bool]  # do these column names make a shape that we can train on?


class Header(NamedTuple):
    lines_above: int  # the lines of a title
    delimiter: str
    width: int


class NoRow(NamedTuple):
    """A line of a table that is not data."""

    reason: str  # completes the sentence "3 row(s) ..."


_A_TOTAL = NoRow("are the total under a table")


def _header_with(delimiter: str, lines: list[str], known: Known) -> Header | None:
    widths: list[int] = []
    for line in lines:
        cells = next(csv.reader([line], delimiter=delimiter))
        names = [cell.strip(' "') for cell in cells if cell.strip()]
        if known(names):
            # If the lines above are just as wide, this is no header, but a row with a cell such as "text".
            inside_a_table = len(names) > 1 and set(widths) == {len(names)}
            if inside_a_table and any(known([name]) for name in names):
                return None
            return Header(len(widths), delimiter, len(names))
        widths.append(len(names))
    return None


def find_header(lines: list[str], known: Known) -> Header | None:
    """The first line that names known columns. A line with several columns is preferred to a line with one."""
    csv.field_size_limit(MAX_ROW_CHARS)
    found = [_header_with(delimiter, lines, known) for delimiter in _DELIMITERS]
    return min(filter(None, found), key=lambda header: (header.width < 2, header.lines_above), default=None)


def _first_line_as_header(lines: list[str]) -> Header:
    """The fallback when no header is known. The first row will be refused, with an error that lists the columns."""
    first = next((i for i, line in enumerate(lines) if line.strip()), 0)
    delimiter = max(_DELIMITERS, key=lines[first].count)
    return Header(first, delimiter, lines[first].count(delimiter) + 1)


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
    require(len(named) <= MAX_COLUMNS, f"{where}: {len(named):,} columns are over the limit of {MAX_COLUMNS:,}")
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


def _marking_the_total(records: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Mark a spreadsheet's total as `NoRow`. Only the last row can be one, so such a row waits for the next."""
    held = None
    for line, record in records:
        if held:
            is_last = isinstance(record, NoRow)
            yield (held[0], _A_TOTAL) if is_last else held
        held = (line, record) if _is_a_total(record) else None
        if not held:
            yield line, record
    if held:
        yield held[0], _A_TOTAL


def table(stream: TextIO, file: File, known: Known) -> Iterator[tuple[int, Any]]:
    return _marking_the_total(_rows(stream, file, known))


def _rows(stream: TextIO, file: File, known: Known) -> Iterator[tuple[int, Any]]:
    lines = iter(lambda: stream.readline(MAX_ROW_CHARS), "")
    top = list(islice(lines, 20)) or [""]
    title_lines, delimiter, _ = find_header(top, known) or _first_line_as_header(top)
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


def _arrow_row(row: dict[str, Any], schema: Any) -> Any:
    try:
        return _restored(row, schema)
    except UserError as error:
        return error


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


def arrow_rows(file: File) -> Iterator[Any]:
    try:
        import pyarrow
    except ImportError:
        raise UserError(f"{file.name}: reading Parquet or Arrow needs `pip install pyarrow`") from None
    try:
        with open(file.path, "rb") as stream:
            for batch in _batches(stream, suffix(file.name)):
                batch.validate(full=True)  # a damaged file's offsets could point anywhere in memory
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    yield from (_arrow_row(row, batch.schema) for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist())
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {file.name}: {error}") from error
