"""Users' files to records, each with its line: JSON Lines, JSON, CSV, TSV, Parquet, Arrow and plain text."""

from files._finding import find
from files._json import MAX_NESTING, MAX_ROW_CHARS, parse_json, to_json
from files._names import File, suffix
from files._reading import Document, read
from files._tables import Known
from safeio.errors import UserError, require
from safeio.text import open_text, read_text
