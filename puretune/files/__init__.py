"""Find the user's data files and read their records: JSON Lines, JSON, CSV, TSV, Parquet, Arrow and plain text."""

from puretune.files.detecting import Document, read
from puretune.files.finding import find
from puretune.files.json_rows import MAX_ROW_CHARS, parse_json, to_json
from puretune.files.names import File, suffix
