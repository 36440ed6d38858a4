"""The entries of --data.train and --data.val: their names, and the mixture that several of them make."""

import bisect
import glob
import os
import re
from itertools import accumulate, pairwise
from pathlib import Path

import data
from data import DataConfig, Dataset, Source
from safeio.errors import require
from safeio.terminal import warn

_MAX_UNNAMED = 10  # more entries than this, with no name or repeats, are one source's shards, as a shell lists them


def named(entry: str) -> tuple[str | None, str]:
    """NAME=FILE in its two parts. A path may have an = of its own, as in split=train/*.parquet."""
    match = re.fullmatch(r"([\w.:+-]+)=(.+)", entry)
    if not match or os.path.exists(entry) or glob.glob(entry):
        return None, entry
    return match[1], match[2]


def short_name(entry: str) -> str:
    """The name that an entry was given, or else that of its file, folder or hub dataset."""
    name, pattern = named(entry)
    ending = "[.@:]" if pattern.startswith("hf://") else "[.]"
    return name or re.sub(r"[^\w-]", "", re.split(ending, Path(pattern).name)[0])


def _source_names(entries: tuple[str, ...]) -> list[str]:
    """Entries that were given the same name share it. Other names that would clash are spelt out."""
    short, names = {entry: short_name(entry) for entry in entries}, []
    for entry in entries:
        is_unique = short[entry] and list(short.values()).count(short[entry]) == 1
        is_clear = named(entry)[0] or is_unique
        names.append(short[entry] if is_clear else re.sub(r"[^\w.-]+", "_", entry.removeprefix("hf://datasets/")))
    return names


def with_sources(dataset: Dataset, config: DataConfig, file_counts: list[int]) -> Dataset:
    """The training set as a mixture, if it is one. Its stored rows do not depend on the names or the repeats."""
    is_asked_for = config.repeats or any(named(entry)[0] for entry in config.train)
    if not is_asked_for and not 1 < len(config.train) <= _MAX_UNNAMED:
        return dataset
    file_edges = list(accumulate(file_counts, initial=0))
    row_edges = [bisect.bisect_left(dataset.arrays["rows"]["file"], edge) for edge in file_edges]
    repeats = config.repeats or [1.0] * len(config.train)
    parts = zip(_source_names(config.train), pairwise(file_edges), pairwise(row_edges), repeats, strict=True)
    sources = [Source(name, range(*files), range(*rows), repeat) for name, files, rows, repeat in parts]
    mixture = dataset._replace(sources=tuple(sources))
    for source in sources:
        if source.stored and not data.rows_of(mixture, source):
            warn(f"--data.val-fraction holds out every row of {source.name}, so none of it is trained")
    require(any(data.draws(mixture, source) for source in sources), "--data.repeats leaves nothing to train on")
    return mixture
