"""From a user's files to training and validation sets, with every row kept, cut or dropped, and counted."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import chat
import data
import files
import rows
import template
from data import DataConfig, Dataset, Prepared
from pack import Tokens
from safeio.errors import UserError, require
from safeio.terminal import warn
from template import Chat, decode

Encode = Callable[[Chat, Any], list[Tokens]]  # a user's own: (chat, a record as it is in the file) -> its sequences
# Line, record as JSON, its sequences or what is wrong with it, and notes for the user.
_Encoded = tuple[int, bytes, list[Tokens] | UserError, set[str]]

_BAD, _NO_TARGET = "are bad, and were skipped", "have no target, and were dropped"
_TOO_LONG = "are over --data.max-len, and were dropped"


def _mark(config: DataConfig, tokenizer: Chat, record: Any) -> tuple[list[chat.Marked], set[str]]:
    said = rows.parse(record, config.fields)
    unused = {f"have the column {name!r}, which is not used" for name in rows.unused_columns(record, config.fields)[:5]}
    if isinstance(said, str):
        return [chat.mark_text(tokenizer, said)] if said.strip() else [], unused
    marked, notes = chat.mark(tokenizer, said, config.train_on, config.reasoning)
    return marked, notes | unused


def _encode_file(config: DataConfig, tokenizer: Chat, encode: Encode | None, file: files.File) -> Iterator[_Encoded]:
    records = files.read(file, partial(rows.is_known, config.fields))
    while block := list(islice(records, 512)):  # the tokenizer works through a block's texts in parallel
        marked: list[tuple[int, bytes, Any, set[str]]] = []
        for line, record in block:
            if isinstance(record, files.Document):
                windows = chat.windows(tokenizer, record.text, config.max_len or 0) if record.text.strip() else []
                yield from ((line, b"{}", [window], set()) for line, window in windows)
                continue
            try:
                stored = files.to_json(record)
                row, notes = (encode(tokenizer, record), set()) if encode else _mark(config, tokenizer, record)
                marked.append((line, stored, row, notes))
            except UserError as error:
                marked.append((line, b"", error, set()))
        texts = [] if encode else [text for _, _, row, _ in marked if isinstance(row, list) for text in row]
        tokens = iter(chat.tokenize(tokenizer, texts))
        for line, stored, row, notes in marked:
            yield line, stored, row if encode or isinstance(row, UserError) else [next(tokens) for _ in row], notes


def _produce(
    config: DataConfig, tokenizer: Chat, encode: Encode | None, sources: list[files.File], report: dict[str, Any]
) -> Iterator[Prepared]:
    """Yield the rows to keep. `report` gets, for each note: how many rows it is true of, and the first of them."""
    kept, limit = 0, config.max_len
    for number, file in enumerate(sources):
        encoded, pause = _encode_file(config, tokenizer, encode, file), 1 if sys.stderr.isatty() else 30
        progress = tqdm(encoded, f"reading {file.path.name!a}", unit=" rows", delay=2, mininterval=pause, leave=False)
        for line, stored, row, notes in progress:
            if isinstance(row, UserError):
                require(config.skip_bad_rows, f"{file.name}:{line}: {row} (--data.skip-bad-rows skips such rows)")
                notes = {_BAD}
            else:
                cut = any(len(ids) > (limit or 0) for ids, _ in row)
                sequences = [Tokens(ids[:limit], trained[:limit]) for ids, trained in row if trained[1:limit].any()]
                # A user's sequences belong together, as a pair's do; ours are a conversation's separate replies.
                if not sequences or (cut and config.overlong == "drop") or (encode and len(sequences) < len(row)):
                    notes.add(_TOO_LONG if cut else _NO_TARGET)
                else:
                    kept += 1
                    yield Prepared(sequences, number, line, stored, cut)
            for note in notes:
                cause = f": {row}" if isinstance(row, UserError) else ""
                report.setdefault(note, {"count": 0, "file": number, "first": f"{line}{cause}"})["count"] += 1
    causes = "".join(f"; {line}" for line in _describe(report, [file.name for file in sources]))
    require(kept, f"no row is left in {', '.join(file.name for file in sources)} (--data.max-len is {limit}){causes}")


def _describe(report: dict[str, Any], names: list[str]) -> list[str]:
    return [f"{x['count']} row(s) {note} (first: {names[x['file']]}:{x['first']})" for note, x in report.items()]


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load(config: DataConfig, tokenizer: Chat, encode: Encode | None, patterns: list[str], cache: bool) -> Dataset:
    sources = files.find(patterns)
    options = ["fields", "train_on", "reasoning", "max_len", "overlong", "skip_bad_rows"]
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "puretune"
    # We cannot see all that a user's own encoding depends on, so it is never cached.
    cache_dir = Path(config.cache_dir or home).expanduser() if cache and not encode else None
    code = [Path(path) for path in (files.__file__, rows.__file__, template.__file__, chat.__file__, __file__)]
    try:
        key = cache_dir and [
            [(files.suffix(file.name), _digest(file.path)) for file in sources],
            [tokenizer.tokenizer.to_str(), tokenizer.template, tokenizer.bos, tokenizer.stops, tokenizer.variables],
            config.date if "strftime_now" in tokenizer.template else None,
            [getattr(config, option) for option in options],
            [_digest(path) for path in code],
        ]
        produce = partial(_produce, config, tokenizer, encode, sources)
        dataset = data.store(produce, [file.name for file in sources], cache_dir, key)
    except OSError as error:
        raise UserError(f"cannot use {error.filename or cache_dir}: {error.strerror} (see --data.cache-dir)") from error
    for line in _describe(dataset.report, dataset.files):
        warn(line)
    for i in set(range(len(sources))) - set(np.unique(dataset.column("file")).tolist()):
        warn(f"{sources[i].name} gives no row to use")
    if len(cut := np.flatnonzero(dataset.column("cut"))):
        first = data.row(dataset, cut[0])
        warn(f"{len(cut)} row(s) were cut to --data.max-len {config.max_len} (first: {first.file}:{first.line})")
    return dataset


def load_sets(
    config: DataConfig, tokenizer: Chat, encode: Encode | None, seed: int, max_val_rows: int | None
) -> dict[str, Dataset]:
    """The sets by name: "train", then "val" for unnamed validation data, and the user's own names."""
    half_named = not config.fields and (config.prompt_field or config.response_field)
    require(not half_named, "give --data.prompt-field and --data.response-field together")
    named: dict[str, list[str]] = {}
    for entry in config.val:
        match = None if os.path.exists(entry) else re.fullmatch(r"([\w.:+-]+)=(.+)", entry)
        named.setdefault(match[1] if match else "val", []).append(match[2] if match else entry)
    require("train" not in named, "--data.val: a validation set cannot be named train")
    require(not (config.val_fraction and "val" in named), "with --data.val-fraction, write --data.val as NAME=FILE")
    train, held_out = _load(config, tokenizer, encode, list(config.train), config.cache), {}
    if config.val_fraction:
        train, held_out["val"] = data.split(train, config.val_fraction, seed)
    cache = config.cache if config.val_cache is None else config.val_cache
    held_out |= {name: _load(config, tokenizer, encode, patterns, cache) for name, patterns in named.items()}
    capped = {name: held._replace(members=held.members[:max_val_rows]) for name, held in held_out.items()}
    return {"train": train, **capped}


def statistics(sets: dict[str, Dataset]) -> dict[str, dict[str, Any]]:
    """What data.json holds. Warns of validation rows that are also training rows."""
    result = {}
    for name, dataset in sets.items():
        bad, *others = (dataset.report.get(note, {}).get("count", 0) for note in (_BAD, _TOO_LONG, _NO_TARGET))
        kept, dropped = len(dataset.members), bad + sum(others)
        truncated, tokens, targets = (int(dataset.column(column).sum()) for column in ("cut", "tokens", "targets"))
        result[name] = {"rows": kept + dropped, "kept": kept, "truncated": truncated, "dropped": dropped, "bad": bad}
        result[name] |= {"tokens": tokens, "targets": targets, "cached": dataset.cached}
        if name != "train":
            seen = np.flatnonzero(np.isin(dataset.column("digest"), sets["train"].column("digest")))
            result[name]["also_in_train"] = len(seen)
            for first in (data.row(dataset, i) for i in seen[:1]):
                warn(f"{len(seen)} validation row(s) are also training rows (first: {first.file}:{first.line})")
    return result


def fingerprint(dataset: Dataset) -> str:
    """Names the tokens and targets themselves, wherever their files have moved."""
    return f"{len(dataset.members)} rows, tokens {hashlib.sha256(dataset.column('digest').tobytes()).hexdigest()[:16]}"


def preview(dataset: Dataset, count: int) -> list[dict[str, Any]]:
    """The first sequences, in file order."""
    entries = (
        {"file": row.file, "line": row.line, "tokens": ids.tolist(), "trained": trained.astype(int).tolist()}
        for row in map(partial(data.row, dataset), range(len(dataset.members)))
        for ids, trained in row.sequences
    )
    return list(islice(entries, count))


def show(tokenizer: Chat, entry: dict[str, Any]) -> str:
    """A preview entry as text, with what is trained between double brackets."""
    runs = np.split(entry["tokens"], np.flatnonzero(np.diff(entry["trained"])) + 1)
    texts = [decode(tokenizer, run) for run in runs]
    return f"--- {entry['file']}:{entry['line']}\n" + "".join(f"⟦{t}⟧" if i % 2 else t for i, t in enumerate(texts))
