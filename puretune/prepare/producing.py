"""Passes files through a `Reading`, which turns each record into a row, and counts what happened to the rows."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from puretune import chat, files, rows
from data import DataConfig, Prepared
from layers.pictures import Pictures, digests
from puretune.chat.tokens import batches
from puretune.template import Chat
from safeio import UserError, printable, read_text, require

Report = dict[str, Any]  # for each note: how many rows have it, and where the first of them is
_Count = Callable[[str, str], None]  # adds a note and its row's place to the report

BAD = "are bad, and were skipped"
DROPPED = ", and were dropped"  # ends every note on a row that was read but not kept
SKIP_ADVICE = " (--data.skip-bad-rows skips such rows)"
_HIDDEN_ADVICE = "to go on without, give --data.allow-hidden"
_BLOCK_ROWS = 512  # the most rows that are tokenized together
_BLOCK_SIZE = 2**20  # the most characters and tokens in those rows
_MAX_NOTES = 40  # each row might have an unused key of another name


class Draft(NamedTuple):
    """A row that is being prepared. `notes` and `dropped` are the ends of warnings that begin "3 row(s) "."""

    sequences: Sequence[Any] = ()  # each a `chat.Marked` until it is tokenized, and then `Tokens`
    notes: Iterable[str] = ()
    numbers: Mapping[str, float] = {}  # stored with the row, as `Row.numbers`
    cut: bool = False
    dropped: str | None = None  # why the row is not kept
    pictures: Pictures = ()
    prompts: tuple[str, ...] = ()  # as `held_out.prompts_in` gives them, if the row is a conversation


def _lines_as_records(config: DataConfig, tokenizer: Chat, path: Path) -> Iterator[tuple[int, Any]]:
    """Each line of a plain text file that is not empty, as {"text": line}."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return ((number, {"text": line}) for number, line in lines if line.strip())


class Reading(NamedTuple):
    """How a record becomes a row: `mark` gives its texts, many rows are tokenized at once, and `fit` finishes each.

    The cache's key holds `name`, `key` and the source files of these functions. If one of them is a closure or a
    partial, whose values we cannot see, the rows are not cached; but `mark` may be a partial if there is a `key`.
    """

    name: str
    mark: Callable[[DataConfig, Chat, Any], Draft]  # raises UserError for a bad record
    fit: Callable[[DataConfig, Chat, Draft], Draft]  # cuts the tokens to --data.max-len, or drops the row
    is_known: Callable[[rows.Fields, Iterable[str]], bool] = rows.is_known  # finds a table's header
    plain_text: Callable[[DataConfig, Chat, Path], Iterator[tuple[int, Any]]] = _lines_as_records  # records or drafts
    stored: Callable[[Any], bytes] = files.to_json  # gives `Row.record`
    key: Callable[[DataConfig, list[files.File]], Any] | None = None  # all else that the rows depend on
    is_whole: bool = False  # it keeps a row's pictures as they are, and shows the model none


class _Entry(NamedTuple):
    line: int
    record: bytes
    draft: Draft


def _records(config: DataConfig, tokenizer: Chat, reading: Reading, file: files.File) -> Iterator[tuple[int, Any]]:
    for line, record in files.records(file, partial(reading.is_known, config.fields)):
        if isinstance(record, Path):
            window = min(filter(None, [config.window, config.max_len]), default=None)
            yield from reading.plain_text(replace(config, max_len=window), tokenizer, record)
        else:
            yield line, Draft(dropped=record.reason) if isinstance(record, files.NoRow) else record


def _marked(config: DataConfig, tokenizer: Chat, reading: Reading, file: files.File, count: _Count) -> Iterator[_Entry]:
    for line, record in _records(config, tokenizer, reading, file):
        try:
            if isinstance(record, Draft):
                yield _Entry(line, b"{}", record)
            else:
                yield _Entry(line, reading.stored(record), reading.mark(config, tokenizer, record))
        except UserError as error:
            require(config.skip_bad_rows, f"{file.name}:{line}: {error}{SKIP_ADVICE}")
            count(BAD, f"{line}: {error}")


def _share_of_block(entry: _Entry) -> int:
    size = len(entry.record) + sum(len(text_or_ids) for text_or_ids, _ in entry.draft.sequences)
    return max(size, _BLOCK_SIZE // _BLOCK_ROWS)


def _before_the_targets(draft: Draft) -> tuple[str, ...]:
    """The prompts of a row whose reading names none: the tokens before its first target. Plain text has no prompt."""
    ids, trained = draft.sequences[0]
    start = np.argmax(trained)
    return (f"{list(map(int, ids[:start]))}{digests(draft.pictures)!r}",) * 2 if start > 1 else ()


def _fitted(config: DataConfig, tokenizer: Chat, reading: Reading, marked: Iterable[_Entry]) -> Iterator[_Entry]:
    enough = config.max_len + 1 if config.max_len else None  # one token more shows that a row is too long
    for block in batches(marked, _share_of_block, _BLOCK_SIZE):
        texts = [one for entry in block for one in entry.draft.sequences if isinstance(one, chat.Marked)]
        tokens = iter(chat.tokenize(tokenizer, texts, enough))
        for line, record, draft in block:
            sequences = [next(tokens) if isinstance(one, chat.Marked) else one for one in draft.sequences]
            if not draft.dropped:
                fitted = reading.fit(config, tokenizer, draft._replace(sequences=sequences))
                draft = fitted._replace(prompts=draft.prompts)
            yield _Entry(line, record, draft)


def _count(report: Report, file: int, note: str, place: str) -> None:
    report.setdefault(note, {"count": 0, "file": file, "first": place})["count"] += 1


def _count_notes(report: Report, notes: Iterable[str], file: int, line: int) -> None:
    has_more = False
    for note in sorted(notes):
        if note in report or len(report) < _MAX_NOTES or not note.endswith("which is not used"):
            _count(report, file, note, str(line))
        else:
            has_more = True
    if has_more:
        _count(report, file, "have still more columns or keys that are not used", str(line))


def report_lines(report: Report, names: list[str]) -> list[str]:
    return [f"{x['count']} row(s) {note} (first: {names[x['file']]}:{x['first']})" for note, x in report.items()]


def produce(
    config: DataConfig, tokenizer: Chat, reading: Reading, sources: list[files.File], report: Report
) -> Iterator[Prepared]:
    """Yield the rows to keep, and fill in `report`."""
    kept = 0
    with_progress = partial(tqdm, unit=" rows", delay=2, mininterval=1 if sys.stderr.isatty() else 30, leave=False)
    for number, file in enumerate(sources):
        count = partial(_count, report, number)
        entries = _fitted(config, tokenizer, reading, _marked(config, tokenizer, reading, file, count))
        for line, record, draft in with_progress(entries, f"reading {printable(file.name)}"):
            _count_notes(report, draft.notes, number, line)
            if draft.dropped:
                count(draft.dropped + DROPPED, str(line))
                continue
            hidden = [note for note in draft.notes if isinstance(note, rows.Hidden)]
            if hidden and not config.allow_hidden:
                raise UserError(f"{file.name}:{line}: rows such as this one {min(hidden)}; {_HIDDEN_ADVICE}")
            kept += 1
            sequences, prompts = list(draft.sequences), draft.prompts or _before_the_targets(draft)
            yield Prepared(sequences, number, line, record, draft.cut, draft.numbers, draft.pictures, prompts)
    names = [file.name for file in sources]
    causes = "".join(f"; {line}" for line in report_lines(report, names))
    require(kept or causes, f"there are no rows in {', '.join(names)}")
    limit = f" (--data.max-len is {config.max_len})" if config.max_len else ""
    require(kept, f"no row is left in {', '.join(names)}{limit}{causes}")
