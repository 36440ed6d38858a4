"""A data file, and what its name says."""

import re
from pathlib import Path
from typing import NamedTuple

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow", ".txt")


class File(NamedTuple):
    name: str  # as the user gave it
    path: Path


def suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def as_text(name: str) -> str:
    """Spell out line breaks, escapes and bytes that are not text, so that a name cannot pass for a message."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0]).strip("'"), name)
