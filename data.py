"""Tokenized rows: how they are stored on disk, and which of them each step trains on.

A row is one example from a user's file, with one or more sequences of tokens. `store` writes rows into flat files, and
maps those into memory as a `Dataset`. `batch_at` finds a step's rows from the seed and the step number alone, so there
is no data loader whose state a checkpoint would have to keep. puretune/prepare turns users' files into rows.
"""

import datetime
import hashlib
import io
import json
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from tyro.conf import DisallowNone, Suppress

from layers.pictures import Picture, Pictures, digests
from pack import Row, Tokens
from safeio import (
    FROM_PYTHON,
    IntFrom0,
    IntFrom1,
    IntFrom2,
    Passed,
    Rows,
    as_user_error,
    atomic_folder,
    check_types,
    crc32,
    lock,
    require,
    warn,
)

_T = TypeVar("_T")
FORMAT_VERSION = 2


def _with_names(stem: str, entries: tuple[Any, ...]) -> tuple[str, ...]:
    """Rows from Python get a name, which takes the place of a file's in errors, logs and config.toml."""
    named = []
    for number, entry in enumerate(entries, 1):
        rows, name = getattr(entry, "value", entry), f"{stem}_{number}" if len(entries) > 1 else stem
        named.append(entry if isinstance(rows, str) else Passed(f"{FROM_PYTHON}{name} ({len(rows)} rows)", rows))
    return tuple(named)


@dataclass(frozen=True)
class DataConfig:
    """What to train on. If you name your own training data, the demo and its settings are not used."""

    train: tuple[Rows, ...] = ()
    """Training data, each FILE or NAME=FILE: JSONL, JSON, CSV, TSV, Parquet, Arrow or text. A FILE may be a folder, a
    glob, or hf://datasets/OWNER/NAME[@REVISION][:SUBSET][:SPLIT]."""
    val: tuple[Rows, ...] = ()
    """Validation data, each FILE or NAME=FILE. A named set is also reported on its own."""
    val_fraction: float = 0.0
    """Hold out this share of the training rows for validation."""
    prompt_field: str | None = None
    """The column with the user's turn, if its name is not a usual one."""
    response_field: str | None = None
    """The column with the reply, if its name is not a usual one."""
    template: str | None = None
    """A Jinja chat template to use in place of the model's. Set a variable with -- data.template_vars.NAME=VALUE."""
    template_vars: Suppress[dict[str, Any]] = field(default_factory=dict)
    date: str | None = None
    """The date that the chat template is given as today, as YYYY-MM-DD. None: the day on which the run began."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Train on every reply (assistant), on the last reply (last), or on every token (all)."""
    reasoning: bool = True
    """Keep the reasoning that replies have in a field such as reasoning_content."""
    max_len: IntFrom2 | None = None
    """The most tokens in a sequence. None: the model's context."""
    overlong: Literal["cut", "drop"] = "cut"
    """cut shortens a row that is longer than --data.max-len, and drop leaves it out."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    skip_bad_rows: bool = False
    """Skip and count rows that cannot be read, rather than stop."""
    preview: IntFrom0 = 3
    """How many training sequences to write to preview.jsonl, and to show in a dry run."""
    cache: bool = True
    """Keep the tokenized training data for later runs."""
    val_cache: bool | None = None
    """Keep the tokenized validation data too. None: as --data.cache."""
    cache_dir: str | None = None
    """The folder for tokenized data. None: ~/.cache/puretune."""
    image_folder: str | None = None
    """The folder that the rows' picture paths start from. None: the working directory."""
    image_tiles: bool = True
    """Let SmolVLM cut a picture into tiles, as its processor says. An uncut picture is up to 17 times less work."""
    image_pixels: IntFrom1 | None = None
    """For Qwen, shrink each picture to at most this many pixels. None: the limit of the model's processor."""
    repeats: tuple[float, ...] = ()
    """How often an epoch goes through each entry of --data.train: 2 uses each row twice, and 0.5 half of the rows."""
    window: IntFrom2 | None = None
    """Cut a file of plain text into rows of this many tokens. None: --data.max-len if you give it, or else 2048."""
    split_by: Literal["prompt", "row"] | None = None
    """For --data.val-fraction: prompt (the default) keeps rows with one first prompt together, and row does not."""
    skip_test_files: DisallowNone[bool | None] = None
    """Leave the files of --data.val, and those named like test data, out of a training folder or glob (default)."""
    allow_hidden: DisallowNone[bool | None] = None
    """Go on though a column's name or the template hides a part of the task, such as its choices, from the model."""

    def __post_init__(self) -> None:
        check_types(self, "data.")
        object.__setattr__(self, "train", _with_names("rows", self.train))
        object.__setattr__(self, "val", _with_names("val_rows", self.val))
        require(0 <= self.val_fraction < 1, "--data.val-fraction must be at least 0 and below 1")
        require(all(0 <= repeat <= 1e6 for repeat in self.repeats), "--data.repeats must be from 0 to 1,000,000")
        require(any(self.repeats) or not self.repeats, "--data.repeats leaves nothing to train on")
        with as_user_error("--data.date takes YYYY-MM-DD", ValueError):
            datetime.date.fromisoformat(self.date or "2000-01-01")

    @property
    def fields(self) -> tuple[str, str] | None:
        """The columns that the user named for the prompt and the response. Pairs and prompts need only the first."""
        return (self.prompt_field, self.response_field or "") if self.prompt_field else None


# What the table of rows holds for each row.
_COLUMNS = (
    "first",  # the index of the row's first sequence
    "count",  # how many sequences the row has
    "record",  # where the row's bytes start in "records"
    "size",  # how many of those bytes are the record, as the user's file had it
    "numbers",  # how many bytes follow for `Row.numbers`
    "pictures",  # how many bytes follow for `Row.pictures`
    "file",  # an index into `Dataset.files`
    "line",
    "tokens",  # how many tokens the row has
    "targets",  # how many of them are trained
    "cut",  # 1 if the row was cut to --data.max-len
    "digest",  # a hash of the row's ids, targets, numbers and pictures
    "first_prompt",  # a hash of each of `Prepared.prompts`, or else the digest again
    "prompt",
)
# A store is a folder with one flat file for each of these arrays.
_ARRAYS: dict[str, Any] = {
    "ids": "<i4",  # the tokens of all sequences, one after another
    "trained": "?",  # for each token, whether it is a target
    "ends": "<i8",  # sequence i is ids[ends[i] : ends[i + 1]]
    "records": "u1",  # for each row, its record, numbers and pictures, as JSON
    "rows": np.dtype([(name, "<i8") for name in _COLUMNS]),
}


class Source(NamedTuple):
    """One entry of --data.train. Several of them make a mixture."""

    name: str
    files: range  # indices into `Dataset.files`
    stored: range  # the indices of its stored rows, including any that are held out
    repeat: float  # how often an epoch goes through it


class Dataset(NamedTuple):
    """Some of the rows of one store. A training set and the rows held out of it share their arrays."""

    arrays: dict[str, np.ndarray]  # memory-mapped, with the names in _ARRAYS
    members: np.ndarray  # the indices of the stored rows that belong to this set
    files: list[str]
    report: dict[str, Any]  # how many rows were dropped or changed, and why
    cached: bool  # the rows were found in the cache
    sources: tuple[Source, ...] = ()  # empty unless this is a mixture
    paths: tuple[Path, ...] = ()  # where `files` are on this machine

    def column(self, name: str) -> np.ndarray:
        return self.arrays["rows"][name][self.members]


class Prepared(NamedTuple):
    """A tokenized row, as `store` takes it."""

    sequences: list[Tokens]
    file: int
    line: int
    record: bytes
    cut: bool
    numbers: Mapping[str, float] = {}
    pictures: Pictures = ()
    prompts: tuple[str, ...] = ()  # the first prompt and the whole prompt, by which rows that ask the same are found


Produce = Callable[[dict[str, Any]], Iterable[Prepared]]  # yields the rows, and fills in the report that it is given


def _numbers_as_json(numbers: Mapping[str, float]) -> bytes:
    """Empty for a row with no numbers, so that the row's digest depends on its tokens alone."""
    if not numbers:
        return b""
    return json.dumps({name: np.asarray(value).item() for name, value in numbers.items()}, sort_keys=True).encode()


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()


def _write(folder: Path, produce: Produce) -> None:
    """Append one row at a time to the arrays' files, since the data may be larger than memory."""
    report: dict[str, Any] = {}
    folder.chmod(0o700)  # it holds the rows' text, whoever may read their files
    with ExitStack() as stack:
        out = {name: stack.enter_context(open(folder / name, "wb")) for name in _ARRAYS}
        out["ends"].write(np.int64(0).tobytes())
        sequences = tokens = records = 0  # how many sequences, tokens and bytes of records have been written
        for row in produce(report):
            digest, start, targets = hashlib.blake2b(digest_size=8), tokens, 0
            for sequence in row.sequences:
                ids, trained = np.asarray(sequence.ids, "<i4").tobytes(), np.asarray(sequence.trained, bool).tobytes()
                tokens, targets = tokens + len(trained), targets + trained.count(1)
                out["ids"].write(ids)
                out["trained"].write(trained)
                out["ends"].write(tokens.to_bytes(8, "little"))
                digest.update(ids + trained)
            numbers = _numbers_as_json(row.numbers)
            pictures = json.dumps([astuple(picture) for picture in row.pictures]).encode() if row.pictures else b""
            digest.update(numbers + digests(row.pictures))
            places = [sequences, len(row.sequences), records, len(row.record), len(numbers), len(pictures)]
            facts = [row.file, row.line, tokens - start, targets, row.cut]
            hashes = digest.digest() + (b"".join(map(_hash, row.prompts)) or 2 * digest.digest())
            out["rows"].write(np.array(places + facts, "<i8").tobytes() + hashes)  # in the order of _COLUMNS
            records += out["records"].write(row.record + numbers + pictures)
            sequences += len(row.sequences)
    info = {"format_version": FORMAT_VERSION, "crc32": _checksums(folder, report), "report": report}
    (folder / "info.json").write_text(json.dumps(info))


def _checksums(folder: Path, report: dict[str, Any]) -> list[int]:
    return [*(crc32(folder / name) for name in _ARRAYS), zlib.crc32(json.dumps(report).encode())]


def _is_intact(folder: Path) -> bool:
    try:
        info = json.loads((folder / "info.json").read_text())
        return info["crc32"] == _checksums(folder, info["report"])
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _open(folder: Path, files: list[str], cached: bool) -> Dataset:
    arrays = {name: np.asarray(np.memmap(folder / name, dtype, "r")) for name, dtype in _ARRAYS.items()}
    report = json.loads((folder / "info.json").read_text())["report"]
    return Dataset(arrays, np.arange(len(arrays["rows"])), files, report, cached)


def cache_folder(config: DataConfig) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "puretune"
    return Path(config.cache_dir or home).expanduser()


def store(produce: Produce, files: list[str], cache_dir: Path | None, key: Any) -> Dataset:
    """Store the rows that `produce` yields, or find them in the cache. `key` must hold all that the rows depend on."""
    if cache_dir is None:
        with tempfile.TemporaryDirectory() as scratch:  # a mapped file stays readable after it is deleted
            _write(Path(scratch), produce)
            return _open(Path(scratch), files, cached=False)
    key = [FORMAT_VERSION, _COLUMNS, os.getuid(), key]  # users who share a cache cannot read each other's entries
    folder = cache_dir / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    if _is_intact(folder):
        return _open(folder, files, cached=True)
    cache_dir.mkdir(parents=True, exist_ok=True)
    with lock(folder.with_suffix(".lock")):  # the other ranks wait here, where no collective can time out
        if not _is_intact(folder):
            if folder.exists():
                warn(f"the cache entry {folder} is damaged; building it again")
            with atomic_folder(folder) as draft:
                _write(draft, produce)
        return _open(folder, files, cached=False)


def row(dataset: Dataset, i: int) -> Row:
    """The set's i-th row. Its tokens are views of the mapped files."""
    arrays = dataset.arrays
    first, count, start, size, numbers_size, pictures_size, file, line, *_ = arrays["rows"][dataset.members[i]].item()
    ends = arrays["ends"][first : first + count + 1]
    sequences = [Tokens(arrays["ids"][a:b], arrays["trained"][a:b]) for a, b in pairwise(ends)]
    stored = io.BytesIO(arrays["records"][start : start + size + numbers_size + pictures_size].tobytes())
    record = stored.read(size)
    numbers = json.loads(stored.read(numbers_size)) if numbers_size else {}
    pictures = tuple(Picture(*values) for values in json.loads(stored.read())) if pictures_size else ()
    return Row(sequences, dataset.files[file], line, record, numbers=numbers, pictures=pictures)


def rows_of(dataset: Dataset, source: Source) -> range:
    """The indices, as `row` takes them, of a source's rows."""
    return range(*np.searchsorted(dataset.members, [source.stored.start, source.stored.stop]))


def files_by_source(dataset: Dataset) -> dict[str, set[str]]:
    """The files of each source in a mixture, by the source's name. Sources with the same name count as one."""
    found: dict[str, set[str]] = {}
    for source in dataset.sources:
        found.setdefault(source.name, set()).update(dataset.files[number] for number in source.files)
    return found


def is_repeated(dataset: Dataset) -> bool:
    return any(source.repeat != 1 for source in dataset.sources)


def draws(dataset: Dataset, source: Source) -> int:
    """How many rows a source gives to an epoch, rounded up."""
    return math.ceil(round(source.repeat * len(rows_of(dataset, source)), 9))  # 0.07 * 100 is a little over 7


def _parts(dataset: Dataset) -> tuple[tuple[range, int], ...]:
    """The rows of each source that an epoch draws from, and how many it draws. A set without repeats is one source."""
    if not is_repeated(dataset):
        return ((range(len(dataset.members)), len(dataset.members)),)
    parts = [(rows_of(dataset, source), draws(dataset, source)) for source in dataset.sources]
    return tuple((rows, count) for rows, count in parts if count)


def epochs_for_all_rows(dataset: Dataset) -> int:
    """How many epochs it takes until every row has been drawn once. A repeat below 1 makes that more than one."""
    return max(math.ceil(len(rows) / count) for rows, count in _parts(dataset))


def steps_per_epoch(dataset: Dataset, batch_size: int) -> int:
    return math.ceil(sum(count for _, count in _parts(dataset)) / batch_size)


@lru_cache(2)
def _order(parts: tuple[tuple[range, int], ...], seed: int | None, epoch: int) -> np.ndarray:
    """The indices of an epoch's rows. Until it is shuffled, the epoch lists one source after another.

    A source with a repeat of 2.5 has two whole passes over its rows, and then half a pass, which continues where the
    last epoch's half stopped. All epochs take such rows in one order, so that every row gets its turn.
    """
    # NumPy promises never to change RandomState's numbers, so an upgrade cannot reorder a run that is being resumed.
    passes = []
    for rows, count in parts:
        whole_passes, rest = divmod(count, len(rows))
        indices = np.arange(rows.start, rows.stop)
        turns = indices if seed is None or not rest else np.random.RandomState([seed, 0, 1]).permutation(indices)
        passes += [indices] * whole_passes + [turns.take(epoch * rest % len(rows) + np.arange(rest), mode="wrap")]
    order = np.concatenate(passes)
    if seed is not None:
        np.random.RandomState([seed, epoch + 1]).shuffle(order)  # [seed, 0] chooses the held-out rows
    return order


def batch_at(dataset: Dataset, batch_size: int, seed: int | None, step: int) -> list[Row]:
    """The rows of a step. Steps count from 1, and an epoch's last batch may be short. No seed means no shuffling."""
    epoch, within = divmod(step - 1, steps_per_epoch(dataset, batch_size))
    order = _order(_parts(dataset), seed, epoch)
    return [row(dataset, i) for i in order[within * batch_size : (within + 1) * batch_size]]


def prefetched(load: Callable[[int], _T], steps: range) -> Generator[_T, None, None]:
    """Like `map(load, steps)`, but a thread loads the next step while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(load, step) for step in steps)
        ahead = next(futures, None)
        while ahead:
            loaded, ahead = ahead.result(), next(futures, None)
            yield loaded
