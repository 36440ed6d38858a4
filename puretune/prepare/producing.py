"""Files through a `Reading` to the rows to store, a block at a time, with a count of all that happened to them."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from puretune import chat, files
from data import DataConfig, Prepared
from puretune.files.detecting import PlainText, records
from puretune.files.tables import NoRow
from puretune.prepare.drafts import Draft, Reading
from puretune.template import Chat
from safeio import UserError, printable, require

Report = dict[str, Any]  # for each note: how many rows it is true of, and the first of them

BAD = "are bad, and were skipped"
DROPPED = ", and were dropped"  # ends every note on a row that was read but not kept
_BLOCK_ROWS, _BLOCK_SIZE = 512, 2**20  # a block ends at either; its size is in characters and tokens
_MAX_NOTES = 40  # rows may each have keys of their own


class _Entry(NamedTuple):
    line: int
    record: bytes
    draft: Draft | UserError


def _records(config: DataConfig, tokenizer: Chat, reading: Reading, file: files.File) -> Iterator[tuple[int, Any]]:
    for line, record in records(file, partial(reading.is_known, config.fields)):
        if isinstance(record, PlainText):
            yield from reading.plain_text(config, tokenizer, record.path)
        else:
            yield line, Draft(dropped=record.reason) if isinstance(record, NoRow) else record


def _marked(config: DataConfig, tokenizer: Chat, reading: Reading, file: files.File) -> Iterator[_Entry]:
    for line, record in _records(config, tokenizer, reading, file):
        if isinstance(record, Draft):
            yield _Entry(line, b"{}", record)
            continue
        try:
            entry = _Entry(line, reading.stored(record), reading.mark(config, tokenizer, record))
        except UserError as error:
            require(config.skip_bad_rows, f"{file.name}:{line}: {error} (--data.skip-bad-rows skips such rows)")
            entry = _Entry(line, b"", error)
        yield entry


def _sequences(entry: _Entry) -> Iterable[Any]:
    return entry.draft.sequences if isinstance(entry.draft, Draft) else []


def _blocks(entries: Iterable[_Entry]) -> Iterator[list[_Entry]]:
    block: list[_Entry] = []
    size = 0
    for entry in entries:
        block.append(entry)
        size += len(entry.record) + sum(len(text_or_ids) for text_or_ids, _ in _sequences(entry))
        if len(block) == _BLOCK_ROWS or size >= _BLOCK_SIZE:
            yield block
            block, size = [], 0
    yield block


def _fitted(config: DataConfig, tokenizer: Chat, reading: Reading, file: files.File) -> Iterator[_Entry]:
    enough = config.max_len + 1 if config.max_len else None  # one token more shows that a row is too long
    for block in _blocks(_marked(config, tokenizer, reading, file)):
        texts = [one for entry in block for one in _sequences(entry) if isinstance(one, chat.Marked)]
        tokens = iter(chat.tokenize(tokenizer, texts, enough))
        for line, record, draft in block:
            if isinstance(draft, Draft):
                sequences = [next(tokens) if isinstance(one, chat.Marked) else one for one in draft.sequences]
                if not draft.dropped:
                    draft = reading.fit(config, tokenizer, draft._replace(sequences=sequences))
            yield _Entry(line, record, draft)


def _count(report: Report, note: str, file: int, first: str) -> None:
    report.setdefault(note, {"count": 0, "file": file, "first": first})["count"] += 1


def _count_notes(report: Report, notes: Iterable[str], file: int, line: int) -> None:
    has_more = False
    for note in sorted(notes):
        if note in report or len(report) < _MAX_NOTES or not note.endswith("which is not used"):
            _count(report, note, file, str(line))
        else:
            has_more = True
    if has_more:
        _count(report, "have still more columns or keys that are not used", file, str(line))


def describe(report: Report, names: list[str]) -> list[str]:
    return [f"{x['count']} row(s) {note} (first: {names[x['file']]}:{x['first']})" for note, x in report.items()]


def _with_progress(entries: Iterator[_Entry], file: files.File) -> Iterable[_Entry]:
    pause = 1 if sys.stderr.isatty() else 30
    return tqdm(entries, f"reading {printable(file.name)}", unit=" rows", delay=2, mininterval=pause, leave=False)


def produce(
    config: DataConfig, tokenizer: Chat, reading: Reading, sources: list[files.File], report: Report
) -> Iterator[Prepared]:
    """Yield the rows to keep, and fill in `report`."""
    kept = 0
    for number, file in enumerate(sources):
        for line, record, draft in _with_progress(_fitted(config, tokenizer, reading, file), file):
            if isinstance(draft, UserError):
                _count(report, BAD, number, f"{line}: {draft}")
                continue
            _count_notes(report, draft.notes, number, line)
            if draft.dropped:
                _count(report, draft.dropped + DROPPED, number, str(line))
                continue
            kept += 1
            yield Prepared(list(draft.sequences), number, line, record, draft.cut, draft.numbers, draft.pictures)
    names = [file.name for file in sources]
    causes = "".join(f"; {line}" for line in describe(report, names))
    require(kept, f"no row is left in {', '.join(names)} (--data.max-len is {config.max_len}){causes}")
