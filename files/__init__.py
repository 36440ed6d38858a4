"""Users' files to records, each with its line: JSON Lines, JSON, CSV, TSV, Parquet, Arrow and plain text."""

from _internal.formats.detecting import Document, read
from _internal.formats.json_rows import MAX_NESTING, MAX_ROW_CHARS, parse_json, to_json
from _internal.formats.names import File, suffix
from _internal.formats.tables import Known
from files._finding import find
from safeio import UserError, open_text, read_text, require
