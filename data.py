"""Tokenized rows on disk, and their order. Which rows make a step follows from the seed and the step alone."""

import datetime
import hashlib
import io
import json
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from tyro.conf import Suppress

from layers.pictures import Picture, Pictures, digests
from pack import Row, Tokens
from safeio import UserError, atomic_folder, crc32, lock, require, warn

_T = TypeVar("_T")
FORMAT_VERSION = 2


@dataclass(frozen=True)
class DataConfig:
    """What to train on. Naming your own training data drops the demo and its settings."""

    train: tuple[str, ...] = ()
    """Each FILE or NAME=FILE: JSONL, JSON, CSV, TSV, Parquet, Arrow or text. A FILE may be a folder, a glob, or
    hf://datasets/OWNER/NAME[@REVISION][:SUBSET][:SPLIT]."""
    val: tuple[str, ...] = ()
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
    """The day that a template sees, as YYYY-MM-DD. None: the day on which the run began."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Train every reply, only the last one, or every token."""
    reasoning: bool = True
    """Keep the replies' reasoning fields."""
    max_len: int | None = None
    """Most tokens in a sequence, and the window for plain text. None: 2048, or the model's context if less."""
    overlong: Literal["cut", "drop"] = "cut"
    """What to do with a row that is longer."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    skip_bad_rows: bool = False
    """Skip and count rows that cannot be read, rather than stop."""
    preview: int = 3
    """Training sequences to write to preview.jsonl, and to show in a dry run."""
    cache: bool = True
    """Keep the tokenized training data for later runs."""
    val_cache: bool | None = None
    """The same for validation data. None: as for training."""
    cache_dir: str | None = None
    """Where to keep it. None: ~/.cache/puretune."""
    image_folder: str | None = None
    """The folder that holds the pictures that rows name. None: their paths start from the working directory."""
    image_tiles: bool = True
    """Let SmolVLM cut a picture into tiles, if its processor does. Without them it is up to 17 times less work."""
    image_pixels: int | None = None
    """Shrink a picture to this many pixels at most, for Qwen. None: as its processor does."""
    repeats: tuple[float, ...] = ()
    """For each entry of --data.train, its passes in an epoch: 2 is each row twice, and 0.5 half of the rows."""

    def __post_init__(self) -> None:
        require(0 <= self.val_fraction < 1, "--data.val-fraction must be at least 0 and below 1")
        require(self.max_len is None or self.max_len >= 2, "--data.max-len must be at least 2")
        require(self.preview >= 0, "--data.preview cannot be negative")
        require(self.image_pixels is None or self.image_pixels > 0, "--data.image-pixels must be at least 1")
        require(all(0 <= repeat <= 1e6 for repeat in self.repeats), "--data.repeats must be from 0 to 1,000,000")
        require(any(self.repeats) or not self.repeats, "--data.repeats leaves nothing to train on")
        try:
            datetime.date.fromisoformat(self.date or "2000-01-01")
        except ValueError:
            raise UserError(f"--data.date takes YYYY-MM-DD, not {self.date!r}") from None

    @property
    def fields(self) -> tuple[str, str] | None:
        """The user's names for the prompt and the response. Pairs and prompts need only the first."""
        return (self.prompt_field, self.response_field or "") if self.prompt_field else None


_COLUMNS = (
    "first",  # the index of its first sequence
    "count",  # how many sequences it has
    "record",  # where its record starts in "records"
    "size",  # the record's bytes
    "numbers",  # the bytes of its numbers, which follow the record, as JSON
    "pictures",  # the bytes that describe its pictures, which follow the numbers, as JSON
    "file",
    "line",
    "tokens",
    "targets",
    "cut",
    "digest",  # of its ids, targets, numbers and pictures
)
_ROW = np.dtype([(name, "<i8") for name in _COLUMNS])
_ARRAYS: dict[str, Any] = {"ids": "<i4", "trained": "?", "ends": "<i8", "records": "u1", "rows": _ROW}


class Source(NamedTuple):
    """An entry of --data.train, as a part of a mixture."""

    name: str
    files: range  # its places in `Dataset.files`
    stored: range  # its stored rows, of which some may be held out
    repeat: float  # its passes in an epoch


class Dataset(NamedTuple):
    arrays: dict[str, np.ndarray]  # memory-mapped; the names are _ARRAYS's
    members: np.ndarray  # the stored rows that belong to this set
    files: list[str]
    report: dict[str, Any]  # what was dropped, and why
    cached: bool
    sources: tuple[Source, ...] = ()  # only a mixture has them

    def column(self, name: str) -> np.ndarray:
        return self.arrays["rows"][name][self.members]


class Prepared(NamedTuple):
    """A row on its way into the store."""

    sequences: list[Tokens]
    file: int
    line: int
    record: bytes
    cut: bool
    numbers: Mapping[str, float] = {}
    pictures: Pictures = ()


Produce = Callable[[dict[str, Any]], Iterable[Prepared]]  # yields the rows, and fills in the report that it is given


def _numbers_as_json(numbers: Mapping[str, float]) -> bytes:
    """Nothing at all for a row with none, so that its digest is that of its tokens alone."""
    if not numbers:
        return b""
    return json.dumps({name: np.asarray(value).item() for name, value in numbers.items()}, sort_keys=True).encode()


def _write(folder: Path, produce: Produce) -> None:
    report: dict[str, Any] = {}
    with ExitStack() as stack:
        out = {name: stack.enter_context(open(folder / name, "wb")) for name in _ARRAYS}
        out["ends"].write(np.int64(0).tobytes())
        sequences = tokens = records = 0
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
            out["records"].write(row.record + numbers + pictures)
            places = [sequences, len(row.sequences), records, len(row.record), len(numbers), len(pictures)]
            facts = [row.file, row.line, tokens - start, targets, row.cut]
            out["rows"].write(np.array(places + facts, "<i8").tobytes() + digest.digest())
            sequences += len(row.sequences)
            records += len(row.record) + len(numbers) + len(pictures)
    info = {"format_version": FORMAT_VERSION, "crc32": _checksums(folder, report), "report": report}
    (folder / "info.json").write_text(json.dumps(info))


def _checksums(folder: Path, report: dict[str, Any]) -> list[int]:
    return [*(crc32(folder / name) for name in _ARRAYS), zlib.crc32(json.dumps(report).encode())]


def _is_whole(folder: Path) -> bool:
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
    """The rows that `produce` yields, from the cache if `key`, which is all that decides them, has been seen before."""
    if cache_dir is None:
        with tempfile.TemporaryDirectory() as scratch:  # a mapped file outlives its name
            _write(Path(scratch), produce)
            return _open(Path(scratch), files, cached=False)
    folder = cache_dir / hashlib.sha256(json.dumps([FORMAT_VERSION, key], sort_keys=True).encode()).hexdigest()[:32]
    if _is_whole(folder):
        return _open(folder, files, cached=True)
    cache_dir.mkdir(parents=True, exist_ok=True)
    with lock(folder.with_suffix(".lock")):  # one process prepares; the others wait here, outside any collective
        if not _is_whole(folder):
            if folder.exists():
                warn(f"the cache entry {folder} is damaged; building it again")
            with atomic_folder(folder) as draft:
                _write(draft, produce)
        return _open(folder, files, cached=False)


def row(dataset: Dataset, i: int) -> Row:
    arrays = dataset.arrays
    first, count, start, size, numbers_size, pictures_size, file, line, *_ = arrays["rows"][dataset.members[i]].item()
    ends = arrays["ends"][first : first + count + 1]
    sequences = [Tokens(arrays["ids"][a:b], arrays["trained"][a:b]) for a, b in pairwise(ends)]
    stored = io.BytesIO(arrays["records"][start : start + size + numbers_size + pictures_size].tobytes())
    record = stored.read(size)
    numbers = json.loads(stored.read(numbers_size)) if numbers_size else {}
    pictures = tuple(Picture(*values) for values in json.loads(stored.read())) if pictures_size else ()
    return Row(sequences, dataset.files[file], line, record, numbers=numbers, pictures=pictures)


@lru_cache(2)
def _permutation(length: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps RandomState's stream fixed for good, so an upgrade cannot reorder a run that is being resumed.
    return np.random.RandomState([seed, epoch]).permutation(length)


def split(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """Training and held-out rows, each still in file order."""
    count = len(dataset.members)
    held, order = max(round(fraction * count), 1), dataset.members[_permutation(count, seed, 0)]
    require(held < count, f"--data.val-fraction leaves none of the {count} rows to train on")
    held_out = dataset._replace(members=np.sort(order[:held]), report={}, sources=())
    return dataset._replace(members=np.sort(order[held:])), held_out


def rows_of(dataset: Dataset, source: Source) -> range:
    """A source's places among the set's members."""
    return range(*np.searchsorted(dataset.members, [source.stored.start, source.stored.stop]))


def files_by_source(dataset: Dataset) -> dict[str, set[str]]:
    """What `Row.file` may be in each source of a mixture. Entries with the same name count as one."""
    found: dict[str, set[str]] = {}
    for source in dataset.sources:
        found.setdefault(source.name, set()).update(dataset.files[number] for number in source.files)
    return found


def is_repeated(dataset: Dataset) -> bool:
    return any(source.repeat != 1 for source in dataset.sources)


def draws(dataset: Dataset, source: Source) -> int:
    """How many rows a source gives to an epoch, rounded up."""
    return math.ceil(round(source.repeat * len(rows_of(dataset, source)), 9))  # 0.07 * 100 is a little over 7


def _epoch_length(dataset: Dataset) -> int:
    if not is_repeated(dataset):
        return len(dataset.members)
    return sum(draws(dataset, source) for source in dataset.sources)


def epochs_for_all_rows(dataset: Dataset) -> int:
    """After this many epochs, every row that will ever be drawn has been."""
    drawn = [source for source in dataset.sources if draws(dataset, source)]
    return max((math.ceil(len(rows_of(dataset, source)) / draws(dataset, source)) for source in drawn), default=1)


@cache
def _round(length: int, seed: int) -> np.ndarray:
    """The order in which parts of passes go round a source. It is the same in every epoch, so no row is left behind."""
    return np.random.RandomState([seed, 0, 1]).permutation(length)


def _drawn(dataset: Dataset, seed: int | None, epoch: int, places: np.ndarray) -> np.ndarray:
    """The members at some places of an epoch that is not yet shuffled.

    That holds one source after another: its whole passes, and then a part of a pass, which goes on where the last
    epoch's ended.
    """
    drawn, start = np.empty_like(places), 0
    for source in dataset.sources:
        rows, count = rows_of(dataset, source), draws(dataset, source)
        is_here = (start <= places) & (places < start + count)
        if is_here.any():
            whole_passes, rest = divmod(count, len(rows))
            passes, within = np.divmod(places[is_here] - start, len(rows))
            if rest:
                turns = (epoch * rest + within) % len(rows)
                partial = turns if seed is None else _round(len(rows), seed)[turns]
                within = np.where(passes < whole_passes, within, partial)
            drawn[is_here] = rows.start + within
        start += count
    return drawn


def steps_per_epoch(dataset: Dataset, batch_size: int) -> int:
    return -(-_epoch_length(dataset) // batch_size)


def batch_at(dataset: Dataset, batch_size: int, seed: int | None, step: int) -> list[Row]:
    """The rows of a step, counted from 1; in file order if there is no seed. An epoch's last step may be short."""
    epoch, within = divmod(step - 1, steps_per_epoch(dataset, batch_size))
    length = _epoch_length(dataset)
    order = range(length) if seed is None else _permutation(length, seed, epoch + 1)
    places = np.asarray(order[within * batch_size : (within + 1) * batch_size])
    if is_repeated(dataset):
        places = _drawn(dataset, seed, epoch, places)
    return [row(dataset, i) for i in places]


def prefetched(load: Callable[[int], _T], steps: range) -> Iterator[_T]:
    """`map(load, steps)`, with the next one loading in the background while this one is used."""
    with ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(load, step) for step in steps)
        ahead = next(futures, None)
        while ahead:
            loaded, ahead = ahead.result(), next(futures, None)
            yield loaded
