"""What can be told from the name of a data file, or from an entry of --data.train or --data.val."""

import glob
import os
import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow", ".txt")
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(set)?(?![a-z])")
_TRAINING = re.compile(r"(?<![a-z])train")


class File(NamedTuple):
    name: str  # as the user gave it
    path: Path


def suffix(name: str) -> str:
    """The ending that tells the format, in lower case and without .gz."""
    return Path(name.lower().removesuffix(".gz")).suffix


def escaped(name: str) -> str:
    """Spell out line breaks, escapes and bytes that are not text, so that a name cannot pass for a message."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0]).strip("'"), name)


def named(entry: str) -> tuple[str | None, str]:
    """Split NAME=FILE, unless the entry is a path with an = in it, such as split=train/*.parquet."""
    match = re.fullmatch(r"([\w.:+-]+)=(.+)", entry)
    if not match or os.path.exists(entry) or glob.glob(entry):
        return None, entry
    return match[1], match[2]


def short_name(entry: str) -> str:
    """The name that an entry was given, or else the name of its file, folder or hub dataset."""
    name, pattern = named(entry)
    ending = "[.@:]" if pattern.startswith("hf://") else "[.]"
    return name or re.sub(r"[^\w-]", "", re.split(ending, Path(pattern).name)[0])


def searched_folder(pattern: str) -> Path:
    """The folder that a pattern searches: the path up to its first wildcard."""
    path = Path(pattern).expanduser()
    if path.exists():
        return path
    return Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))


def looks_held_out(file: File, pattern: str) -> bool:
    """Is a file that a folder or glob gave named like a test or validation split, by a word that was not typed?"""
    below = str(file.path.relative_to(searched_folder(pattern))).lower()
    typed = str(Path(pattern).expanduser().relative_to(searched_folder(pattern))).lower()
    is_for_training = _TRAINING.search(file.path.name.lower())  # such as unit_test_train.jsonl
    return bool(_HELD_OUT.search(below) and not _HELD_OUT.search(typed) and not is_for_training)
