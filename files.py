"""Users' files to records: JSON Lines, JSON, CSV, TSV, Parquet and plain text, each record with its line."""

import csv
import glob
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from safeio.errors import UserError, require
from safeio.text import open_text, read_text

MAX_ROW_CHARS = 16 * 2**20
MAX_NESTING = 64
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
_TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_WRAPPER = re.compile(r'\s*\{[^][{}]*?"(data|rows|records|items|examples|samples|instances|train)"\s*:\s*(?=\[)')

Known = Callable[[Iterable[str]], bool]  # do these column names make a shape that we can train on?


class File(NamedTuple):
    name: str  # as the user gave it
    path: Path


class Document(NamedTuple):
    """A plain text file, whole."""

    text: str


def suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _download(url: str) -> File:
    import huggingface_hub

    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", url)
    if not match:
        raise UserError(f"{url}: expected hf://datasets/OWNER/NAME[@REVISION]/PATH")
    try:
        path = huggingface_hub.hf_hub_download(match[1], match[3], repo_type="dataset", revision=match[2])
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(f"cannot download {url}: {error}") from error
    return File(url, Path(path))


def find(patterns: Iterable[str]) -> list[File]:
    """Files, the data files in folders, globs and hub addresses, in a fixed order."""
    files = []
    for pattern in patterns:
        if pattern.startswith("hf://"):
            files.append(_download(pattern))
            continue
        path, suffixes = Path(pattern).expanduser(), (*_JSON, *_TABLES, ".parquet", ".txt")
        if path.is_dir():
            visible = [p for p in path.rglob("*") if not any(part[0] == "." for part in p.relative_to(path).parts)]
            found = [p for p in visible if suffix(p.name) in suffixes]
        else:
            found = [path] if path.exists() else [Path(name) for name in glob.glob(str(path), recursive=True)]
        found = sorted(p for p in found if p.is_file())
        require(found, f"{pattern}: " + (f"no {', '.join(suffixes)} file in it" if path.is_dir() else "no such file"))
        files += [File(pattern if p == path else str(p), p) for p in found]
    return files


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = [key for key, item in pairs if item is not value[key] and item != value[key]]
        require(not keys, f"the key {keys[:1]} stands twice, with different values")
    return value


_decoder = json.JSONDecoder(object_pairs_hook=_unique, strict=False)


def parse_json(text: str) -> Any:
    try:
        return _decoder.decode(text)
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except ValueError as error:
        raise UserError(f"invalid JSON: {str(error).replace('line 1 column', 'column')}") from None


def _nesting_exceeds(value: Any, levels: int) -> bool:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return children is not None and (levels == 0 or any(_nesting_exceeds(child, levels - 1) for child in children))


def to_json(record: Any) -> bytes:
    """The record as it is stored beside its tokens. The limits on a row are checked here, for every format."""
    if isinstance(record, UserError):
        raise record
    require(not _nesting_exceeds(record, MAX_NESTING), _TOO_DEEP)
    text = json.dumps(record, ensure_ascii=False, default=str)
    require(len(text) <= MAX_ROW_CHARS, _TOO_LONG)
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError("the row is not valid UTF-8 text; save the file as UTF-8") from None


def _json_lines(file: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            yield number, UserError(_TOO_LONG)
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARS)
        elif line := line.strip().lstrip("\ufeff\x1a"):  # joined files keep each one's byte order mark
            try:
                yield number, parse_json(line.removesuffix(","))
            except UserError as error:
                yield number, error


def _json_values(file: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    """The items of an array, bare or as in {"data": [...]}, or one object after another; read a piece at a time."""
    text, depth, between = file.read(2**20), 0, re.compile(r"[\s,\ufeff\x1a]*")
    wrapper = _WRAPPER.match(text)
    at = wrapper.end() if wrapper else 0
    line = 1 + text.count("\n", 0, at)
    while True:
        start = between.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if wrapper and depth and text[at : at + 1] == "]":
            require("[" not in text[at:] + file.read(), f"{name}:{line}: another list follows; give each its own file")
            return
        if text[at : at + 1] == "[]"[depth]:
            at, depth = at + 1, 1 - depth
            continue
        try:
            value, end = _decoder.raw_decode(text, at)
        except (RecursionError, UserError) as error:
            raise UserError(f"{name}:{line}: {error if isinstance(error, UserError) else _TOO_DEEP}") from None
        except ValueError as error:  # a mistake, or only the end of what has been read so far
            if len(text) - at <= MAX_ROW_CHARS and (more := file.read(max(2**20, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            require(at < len(text) or not depth, f"{name}:{line}: the file ends before its array does")
            if at == len(text):
                return
            where, cause = getattr(error, "pos", at), getattr(error, "msg", str(error))
            ran_out = len(text) - at > MAX_ROW_CHARS and ("Unterminated" in cause or where > len(text) - 10)
            line += text.count("\n", at, where)
            raise UserError(f"{name}:{line}: {_TOO_LONG if ran_out else f'invalid JSON: {cause}'}") from None
        yield line, value
        line, at = line + text.count("\n", at, end), end


def _header(lines: list[str], known: Known) -> tuple[int, str] | None:
    """Which line is the header, and the delimiter: the first that give known columns. Lines above it are a title."""
    found = []
    for mark in ",;\t|":
        split = (next(csv.reader([line], delimiter=mark)) for line in lines)
        cells = [[cell.strip(' "') for cell in row if cell.strip()] for row in split]
        for i in [i for i, names in enumerate(cells) if known(names)][:1]:
            # Under lines that are all as wide, this is a row that happens to say "text", and the header is unknown.
            as_wide = i and all(len(above) == len(cells[i]) > 1 for above in cells[:i])
            found += [] if as_wide and any(known([cell]) for cell in cells[i]) else [(len(cells[i]) < 2, i, mark)]
    return min(found, key=lambda candidate: candidate[:2])[1:] if found else None


def _is_raw_tsv(path: Path) -> bool:
    """Spreadsheets quote cells; scripts only join them with tabs, and then a quote is just text."""
    with open_text(path) as file:
        cells = (line.rstrip("\n").split("\t") for line in file if line.strip())
        seen = {(len(row), any(c[:1] == '"' and not re.fullmatch('"([^"]|"")*"', c) for c in row)) for row in cells}
    return len({width for width, _ in seen}) == 1 and any(stray for _, stray in seen)


def _table(file: TextIO, name: str, path: Path, known: Known) -> Iterator[tuple[int, Any]]:
    lines = iter(lambda: file.readline(MAX_ROW_CHARS), "")
    top = list(islice(lines, 20)) or [""]
    first = next((i for i, line in enumerate(top) if line.strip()), 0)
    # With no known header, the first row will be refused, and the error will list the columns.
    skipped, mark = _header(top, known) or (first, max(",;\t|", key=top[first].count))
    padded = top[skipped].count(mark) == top[skipped].count(f"{mark} ") > 0
    quoting: Any = csv.QUOTE_NONE if mark == "\t" and _is_raw_tsv(path) else csv.QUOTE_MINIMAL
    rest = chain(top[skipped:], lines)
    reader = csv.reader(rest, delimiter=mark, strict=True, skipinitialspace=padded, quoting=quoting)
    columns, line = None, skipped + 1
    try:
        for cells in reader:
            if columns is None:
                columns = [cell.strip() for cell in cells]
                twice = [column for column in columns if column and columns.count(column) > 1]
                require(not twice, f"{name}:{line}: the column {twice[:1]} stands twice")
            elif any(cell.strip() for cell in cells[len(columns) :]):
                cause = f"{len(cells)} cells under {len(columns)} columns; put quotes around text that holds {mark!r}"
                yield line, UserError(cause)
            elif any(cell.strip() for cell in cells) and [cell.strip(" \ufeff") for cell in cells] != columns:
                yield line, {column: cell for column, cell in zip(columns, cells, strict=False) if column}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}:{line}: {error}; check the quotes and length of the row that starts here") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parquet(file: File) -> Iterator[tuple[int, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{file.name}: reading Parquet needs `pip install pyarrow`") from None
    try:
        batches = pyarrow.parquet.ParquetFile(file.path).iter_batches(1024)
        # One schema serves all rows, so each row has a null for every key that only others have.
        yield from enumerate((_without_nulls(row) for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {file.name}: {error}") from error


def _has_a_row_a_line(start: str, first: str, kind: str) -> bool:
    """Is this JSON Lines, where a broken row can be skipped? `first` is the first line of `start` that has text."""
    two_objects = re.match(r"\{.*\}\n+\{", start)
    list_of_turns = re.match(r'\[\{[^{}]*"(role|from)":.*\]$', first)
    one_value = kind == ".json" or re.match(r"\{$|\[", first) or _WRAPPER.match(start)
    return bool(two_objects or list_of_turns or not one_value)


def _records(file: File, known: Known) -> Iterator[tuple[int, Any]]:
    with open_text(file.path) as stream:
        start, kind = stream.read(2**16), suffix(file.name)
    require(not start.startswith(("PK\x03", "%PDF")), f"{file.name} is a zip, Office or PDF file; save it as text")
    first = start.lstrip().partition("\n")[0].rstrip()
    is_json = kind in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', start)
    with open_text(file.path) as stream:
        if is_json:
            yield from _json_lines(stream) if _has_a_row_a_line(start, first, kind) else _json_values(stream, file.name)
        elif kind in _TABLES or (re.search("[,;\t]", first) and "\0" not in first and _header([first], known)):
            yield from _table(stream, file.name, file.path, known)
        else:
            yield 1, Document(read_text(file.path))


def read(file: File, known: Known) -> Iterator[tuple[int, Any]]:
    """Yield (line, record). The record is a UserError where one row is broken but the file can be read on."""
    csv.field_size_limit(MAX_ROW_CHARS)
    line = 0
    try:
        for line, record in _parquet(file) if suffix(file.name) == ".parquet" else _records(file, known):
            yield line, record
    except (OSError, EOFError, UnicodeError, zlib.error, csv.Error) as error:
        raise UserError(f"cannot read {file.name}{f' past line {line}' if line else ''}: {error}") from error
