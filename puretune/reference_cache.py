"""The starting model's values for each row. They are computed before the first step, so that model need not be kept.

Only the rows that the run will reach are computed, each in the batch in which it first appears. So a row's value has
the same bits whether it is computed now or read from the cache of an earlier launch.
"""

import hashlib
import inspect
import json
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import data
import grad
import parallel
from puretune import hf
from grad import Batch, Params
from layers.pictures import digests
from layers.traits import Traits, traits_of
from model import edits
from pack import Row
from puretune.images.processing import settings_of
from puretune.importing import CORE, source_files
from puretune.job import Job
from puretune.scores import data_key
from safeio import lock, say, warn, write_text

_Batches = list[dict[str, Any]]  # for each batch of a set, its rows' values by `_row_key`
_SAVE_SECONDS = 300


def _row_key(row: Row) -> str:
    content = b"".join(ids.tobytes() + trained.tobytes() for ids, trained in row.sequences)
    return hashlib.blake2b(content + digests(row.pictures), digest_size=8).hexdigest()


def _cache_key(job: Job, reduce: Callable[..., Any]) -> list[Any] | None:
    """Everything but the rows that decides the values' bits. None if the model has code of the user's own."""
    config, device, stages = job.config, job.world.device, job.net.stages
    if any(traits_of(stage.fn) == Traits() for stage in stages) or (job.net.arch and edits(job.net.arch).functions):
        return None
    code = [*source_files(CORE), Path(inspect.getfile(reduce))]
    flags = "--batch-size", "--seed", "--data.shuffle", "--model.quantize", "--model.add-tokens", "--lora.adapter"
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return [
        [job.identity["model"], *(job.identity.get(flag) for flag in flags), job.net.fresh, settings_of(job.source)],
        # Which weights learn decides which stay in float32, and which stay in 4 bits.
        [[stage.names, stage.exact, stage.chunk] for stage in stages],
        [str(job.dtype), sorted(job.trained), sorted(job.net.packed), config.lora.rank, config.lora.scale],
        # These decide the shapes of the products, and the kernels, and so the order in which sums are taken.
        [job.micro_tokens, job.shared_cost(), job.config.shard, job.world.size, config.deterministic, config.plain],
        [torch.__version__, chip, torch.get_num_threads()],
        [zlib.crc32(path.read_bytes()) for path in code],
    ]


def _read(path: Path | None) -> _Batches:
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged file is computed again
        stored = json.loads(path.read_bytes()) if path else {}
        if stored["crc32"] == zlib.crc32(json.dumps(stored["batches"]).encode()):
            return stored["batches"]
    return []


def _write(path: Path, batches: _Batches) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with lock(path.with_suffix(".lock")):
            write_text(path, json.dumps({"crc32": zlib.crc32(json.dumps(batches).encode()), "batches": batches}))
    except OSError as error:
        warn(f"cannot cache the reference's log-probabilities in {path.parent}: {error.strerror}")


def _compute(job: Job, params: Params, rows: list[Row], reduce: Callable[[Tensor, Batch], Tensor]) -> dict[str, Any]:
    mine: dict[str, Any] = {}
    for batch in job.deal(rows):
        values = reduce(grad.forward(job.net.stages, params, batch, job.transport), batch).tolist()
        if batch["weight"]:
            mine.update(zip(map(_row_key, batch["rows"]), values, strict=True))
    return dict(parallel.join(job.world, mine.items()))


def once(
    job: Job, prepare: Callable[[list[Row]], list[Row]], reduce: Callable[[Tensor, Batch], Tensor]
) -> Callable[[Row], Any]:
    """Returns a function that looks up a row's value: `reduce(log-probabilities, batch)` on `prepare(rows)`."""
    world, size = job.world, job.config.batch_size
    cache_key = _cache_key(job, reduce) if job.config.data.cache else None
    params = cache(partial(hf.load_weights, job.net, job.net.shapes, world, job.dtype))  # loaded only if needed
    table: dict[str, Any] = {}
    for name, dataset in reversed(job.sets.items()):
        count = data.steps_per_epoch(dataset, size)
        count = min(count * data.epochs_for_all_rows(dataset), job.schedule.total_steps) if name == "train" else count
        key = hashlib.sha256(json.dumps([cache_key, job.identity[data_key(name)], name == "train"]).encode())
        path = data.cache_folder(job.config.data) / f"references/{key.hexdigest()[:32]}.json" if cache_key else None
        batches, saved_at = parallel.on_leader(world, partial(_read, path)), time.monotonic()
        numbers = range(len(batches) + 1, count + 1)
        say(f"Reference, {name}: {f'computing {len(numbers)} batch(es)' if numbers else 'cached'}")
        known = {row_key: value for batch in batches for row_key, value in batch.items()}
        for number in tqdm(numbers, "reference", delay=5, leave=False, disable=True if world.rank else None):
            rows = job.rows_at(number) if name == "train" else data.batch_at(dataset, size, None, number)
            rows = [row for row in rows if _row_key(row) not in known]  # a mixture repeats rows
            batches.append(_compute(job, params(), prepare(rows), reduce) if rows else {})
            known.update(batches[-1])
            if path and world.rank == 0 and (number == count or time.monotonic() - saved_at > _SAVE_SECONDS):
                _write(path, batches)
                saved_at = time.monotonic()
        table = known | table  # a row that is in two sets keeps its first value
    params.cache_clear()
    return lambda row: table[_row_key(row)]
