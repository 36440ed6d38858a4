"""Find the user's data files and read their records: JSON Lines, JSON, CSV, TSV, Parquet, Arrow and plain text."""

from puretune.files.finding import find, named, short_name, training_files
from puretune.files.formats import File, NoRow, digest, read, records, suffix
from puretune.files.json_rows import MAX_ROW_CHARS, parse_json, to_json
