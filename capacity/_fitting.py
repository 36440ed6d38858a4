"""The choices that follow the machine: the precision and the micro-batch."""

import bisect
from dataclasses import replace
from typing import Any

import ckpt
import parallel
from capacity._need import need
from capacity._room import device_bytes, fits
from job import Job
from optim import Optimizer
from safeio.terminal import say

MICRO_TOKENS = (16384, 8192, 4096, 2048, 1024, 512)


def with_options(job: Job, **options: Any) -> Job:
    return job._replace(config=replace(job.config, **options))


def _first_dtype(job: Job) -> str | None:
    """What the run in the job's folder has computed in. A run that did not record it had float32 on a CPU."""
    infos = list(ckpt.infos(job.out / "checkpoints").values())
    if not infos:
        return None
    return infos[-1].get("compute_dtype", "float32" if job.world.device.type == "cpu" else None)


def with_precision(job: Job) -> Job:
    """With --dtype auto, a resumed run keeps its precision, and machines that differ take rank 0's."""
    if job.config.dtype != "auto":
        return job
    here = str(job.dtype).removeprefix("torch.")
    dtype = parallel.on_leader(job.world, lambda: _first_dtype(job) or here)
    if dtype == here:
        return job
    say(f"The run began in {dtype}, and goes on in it. --dtype {here} would suit this machine.")
    return with_options(job, dtype=dtype)


def largest_that_fits(job: Job, optimizer: Optimizer, most: int) -> int:
    """A micro-batch of up to `most` tokens; the smallest if none fits."""
    room = device_bytes(job.world.device, job.config.memory_gb)
    choices = [tokens for tokens in MICRO_TOKENS if tokens <= most] or [most]

    def does_fit(tokens: int) -> bool:
        return fits(need(with_options(job, micro_tokens=tokens), optimizer).total, room)

    return choices[bisect.bisect_left(choices, True, hi=len(choices) - 1, key=does_fit)]


def with_micro_tokens(job: Job, optimizer: Optimizer, holds_more: bool) -> Job:
    """On a GPU, the largest micro-batch that fits. `holds_more`: a feed or a loss may hold a model of its own."""
    is_countable = job.net.arch and (job.world.device.type == "cuda" or job.config.memory_gb)
    if job.config.micro_tokens or not is_countable:
        return job
    is_all_seen = job.world.device.type == "cuda" and not holds_more and not job.net.tower
    most = MICRO_TOKENS[0] if is_all_seen else parallel.usual_micro_tokens(job.world.device, job.dtype)
    try:
        return with_options(job, micro_tokens=largest_that_fits(job, optimizer, most))
    except Exception:  # a part of the user's own may need real numbers
        return job


def fitted(job: Job, optimizer: Optimizer, holds_more: bool, is_our_model: bool) -> Job:
    """The job with what was left to the machine filled in, alike on all ranks."""
    job = with_precision(job)
    if not is_our_model:  # a user's stage might keep a meta tensor from the count
        return job
    choices = parallel.collect(job.world, with_micro_tokens(job, optimizer, holds_more).config.micro_tokens)
    tokens = min(filter(None, choices), default=None)
    if tokens != job.config.micro_tokens:
        say(f"By the count of memory, a micro-batch has up to {tokens:,} tokens; --micro-tokens sets another.")
    return with_options(job, micro_tokens=tokens)
