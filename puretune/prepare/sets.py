"""Loads the training and validation sets that a config names, from the cache if nothing that decides them changed."""

import bisect
import inspect
import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import tokenizers

import data
from puretune import files
from data import DataConfig, Dataset, Source
from puretune.files import named, short_name, training_files
from puretune.importing import source_files
from puretune.prepare.held_out import split
from puretune.prepare.producing import Reading, produce, report_lines
from puretune.prepare.readings import REPLIES, Encode, own_reading
from puretune.template import Chat
from safeio import UserError, crc32, require, warn

_MAX_UNNAMED = 10  # more unnamed entries than this are taken for the shards of one source, not for a mixture
# The options that decide which rows are stored.
_OPTIONS = ["fields", "train_on", "reasoning", "max_len", "window", "overlong", "skip_bad_rows", "allow_hidden"]
# The core's share in the rows. Users edit the rest of the core all the time, and that must not tokenize again.
_CORE = ["data", "safeio", "layers/pictures"]

Wrapper = Callable[[Reading], Reading]  # extends any reading, for instance to rows with pictures


def _source_names(entries: tuple[str, ...]) -> list[str]:
    """The user's name for each entry, or else its short name. Where short names clash, the whole path is used."""
    short, names = {entry: short_name(entry) for entry in entries}, []
    for entry in entries:
        is_unique = short[entry] and list(short.values()).count(short[entry]) == 1
        is_clear = named(entry)[0] or is_unique
        names.append(short[entry] if is_clear else re.sub(r"[^\w.-]+", "_", entry.removeprefix("hf://datasets/")))
    return names


def _with_sources(dataset: Dataset, config: DataConfig, file_counts: list[int]) -> Dataset:
    """The training set as a mixture, if it is one. Its stored rows do not depend on the names or the repeats."""
    is_asked_for = config.repeats or any(named(entry)[0] for entry in config.train)
    if not is_asked_for and not 1 < len(config.train) <= _MAX_UNNAMED:
        return dataset
    file_edges = list(accumulate(file_counts, initial=0))
    row_edges = [bisect.bisect_left(dataset.arrays["rows"]["file"], edge) for edge in file_edges]
    repeats = config.repeats or [1.0] * len(config.train)
    parts = zip(_source_names(config.train), pairwise(file_edges), pairwise(row_edges), repeats, strict=True)
    sources = [Source(name, range(*files), range(*rows), repeat) for name, files, rows, repeat in parts]
    return dataset._replace(sources=tuple(sources))


def _code_files(reading: Reading) -> list[Path] | None:
    """The source files that decide the rows, ours and the reading's. None if the rows cannot be cached."""
    paths = source_files(_CORE)
    mark = reading.mark.func if reading.key and isinstance(reading.mark, partial) else reading.mark
    for function in (mark, reading.fit, reading.is_known, reading.plain_text, reading.stored):
        if not inspect.isfunction(function) or function.__closure__:  # it holds values that we cannot see
            return None
        paths.append(Path(inspect.getfile(function)))
    return paths if all(path.is_file() for path in paths) else None


def _key(config: DataConfig, tokenizer: Chat, reading: Reading, sources: list[files.File], code: list[Path]) -> Any:
    return [
        [(files.suffix(file.name), files.digest(file)) for file in sources],
        [tokenizer.tokenizer.to_str(), tokenizer.template, tokenizer.bos, tokenizer.stops, tokenizer.variables],
        config.date if "strftime_now" in tokenizer.template else None,
        [reading.name, reading.key and reading.key(config, sources)],
        [getattr(config, option) for option in _OPTIONS],
        [tokenizers.__version__, jinja2.__version__, *map(crc32, code)],
    ]


def _warn_of_losses(dataset: Dataset, max_len: int | None) -> None:
    for line in report_lines(dataset.report, dataset.files):
        warn(line)
    used = set(np.unique(dataset.column("file")).tolist())
    for number, name in enumerate(dataset.files):
        if number not in used:
            warn(f"{name} gives no row to use")
    cut = np.flatnonzero(dataset.column("cut"))
    if len(cut):
        first = data.row(dataset, cut[0])
        warn(f"{len(cut)} row(s) were cut to --data.max-len {max_len} (first: {first.file}:{first.line})")


def _load(
    config: DataConfig, tokenizer: Chat, reading: Reading, code: list[Path] | None, sources: list[files.File]
) -> Dataset:
    """The rows are cached if the `code` that decides them is given."""
    cache_dir = data.cache_folder(config) if code else None
    try:
        key = _key(config, tokenizer, reading, sources, code) if code else None
        rows = partial(produce, config, tokenizer, reading, sources)
        dataset = data.store(rows, [file.name for file in sources], cache_dir, key)
        if cache_dir and not config.cache_dir and cache_dir.stat().st_mode & 0o077:
            cache_dir.chmod(0o700)  # earlier releases left their entries there for all to read
    except OSError as error:
        raise UserError(f"cannot use {error.filename or cache_dir}: {error.strerror} (see --data.cache-dir)") from error
    _warn_of_losses(dataset, config.max_len)
    return dataset._replace(paths=tuple(file.path for file in sources if file.rows is None))


def _validation_patterns(config: DataConfig) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    for name, pattern in map(named, config.val):
        patterns.setdefault(name or "val", []).append(pattern)
    require("train" not in patterns, "--data.val: a validation set cannot be named train")
    require(not (config.val_fraction and "val" in patterns), "with --data.val-fraction, write --data.val as NAME=FILE")
    return patterns


def _reading(config: DataConfig, encode: Encode | Reading | None) -> Reading:
    require(config.prompt_field or not config.response_field, "--data.response-field needs --data.prompt-field")
    if isinstance(encode, Reading):
        return encode
    has_both = config.response_field or not config.prompt_field
    require(has_both, "give --data.prompt-field and --data.response-field together")
    return own_reading(encode) if encode else REPLIES


def load_sets(
    config: DataConfig,
    tokenizer: Chat,
    encode: Encode | Reading | None,
    seed: int,
    max_val_rows: int | None,
    wrapper: Wrapper | None = None,
) -> dict[str, Dataset]:
    """The sets by name: "train", then "val" for unnamed validation data, and the user's own names.

    `encode` is None for supervised rows, a `Reading`, or a user's own function. That function's rows are never
    cached, since we cannot see all that it depends on. It gets each record as the file has it, with no `wrapper`.
    With no training data, as in evaluate.py, "train" is one validation row, so that a job can still be planned.
    """
    reading, val_patterns = _reading(config, encode), _validation_patterns(config)
    counts = f"{len(config.repeats)} number(s) for {len(config.train)} of them: {' '.join(config.train)}"
    require(len(config.repeats) in (0, len(config.train)), f"--data.repeats needs one for each --data.train; {counts}")
    code = _code_files(reading)
    if wrapper and not (callable(encode) or reading.is_whole):
        reading = wrapper(reading)
    load = partial(_load, config, tokenizer, reading)

    val_files = {name: files.find(patterns, for_validation=True) for name, patterns in val_patterns.items()}
    train, held_out = None, {}
    if config.train:
        validation = [file for found in val_files.values() for file in found]
        by_entry = [training_files(named(entry)[1], validation, config.skip_test_files) for entry in config.train]
        train = load(code if config.cache else None, [file for found in by_entry for file in found])
        train = _with_sources(train, config, [len(found) for found in by_entry])
        if config.val_fraction:  # split before rows are repeated, or a row's copies would be in both sets
            train, held_out["val"] = split(train, config.val_fraction, seed, by_prompt=config.split_by != "row")
        require(data.steps_per_epoch(train, 1), "--data.repeats leaves nothing to train on")
    cache = config.cache if config.val_cache is None else config.val_cache
    held_out |= {name: load(code if cache else None, found) for name, found in val_files.items()}
    if train is None:
        require(held_out, "name the data to train on with --data.train")
        first = next(iter(held_out.values()))
        train = first._replace(members=first.members[:1])

    sets = {"train": train}
    for name, dataset in held_out.items():
        sets[name] = dataset._replace(members=dataset.members[:max_val_rows])
    return sets
