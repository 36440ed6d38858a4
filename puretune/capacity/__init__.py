"""Fit a job to the machine: choose its precision and its micro-batch, and in a dry run advise flags that save memory.

The memory is estimated by taking a step on the meta device, before any weight is loaded. `held` is what a feed or a
loss declares that it keeps in memory. `holds_more` says that it may also keep things that it has not declared.
"""

import bisect
import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace

import torch

import ckpt
import parallel
from optim import Optimizer
from puretune.capacity.counting import Need
from puretune.capacity.estimator import Estimator, Held, fits, runs_on_meta
from puretune.decoding.sessions import Session
from puretune.job import Job
from puretune.options import Config
from safeio import UserError, say

_MICRO_TOKENS = (16384, 8192, 4096, 2048, 1024, 512)

_Candidates = Iterator[tuple[str, Job]]  # variants of a job, each after the flags that give it


def _first_dtype(job: Job) -> str | None:
    """The type that a resumed run has computed in. A run that did not record its type had float32 on a CPU."""
    infos = list(ckpt.infos(job.folder.checkpoints).values())
    return infos[-1].get("compute_dtype", "float32" if job.world.device.type == "cpu" else None) if infos else None


def _in_the_runs_precision(job: Job, began_in: str | None) -> Job:
    """With --dtype auto, a run keeps the precision that it began in, even if it is resumed on another machine."""
    here = parallel.dtype_name(job.dtype)
    if job.config.dtype != "auto" or began_in is None or began_in == here:
        return job
    say(f"The run began in {began_in}, and goes on in it. --dtype {here} would suit this machine.")
    dtype = getattr(torch, began_in)
    tokens = job.config.micro_tokens or parallel.usual_micro_tokens(job.world.device, dtype)
    job = job.with_options(dtype=began_in)
    return job._replace(dtype=dtype, transport=parallel.transport(job.world, dtype), micro_tokens=tokens)


def _largest_that_fits(job: Job, estimate: Estimator, most: int) -> int:
    """The largest micro-batch of up to `most` tokens that fits, or the smallest if none does."""
    choices = [tokens for tokens in _MICRO_TOKENS if tokens <= most] or [most]

    def does_fit(tokens: int) -> bool:
        return fits(estimate(job._replace(micro_tokens=tokens)), job)

    return choices[bisect.bisect_left(choices, True, hi=len(choices) - 1, key=does_fit)]


def _micro_tokens(job: Job, estimate: Estimator, holds_more: bool) -> int | None:
    """The user's choice, or else the largest size that fits a GPU or --memory-gb. None stands for the usual size."""
    is_gpu = job.world.device.type == "cuda"
    if job.config.micro_tokens or not (is_gpu or job.config.memory_gb) or not job.net.arch or not runs_on_meta(job):
        return job.config.micro_tokens
    may_exceed_the_usual = is_gpu and not holds_more and not job.net.tower  # only if the estimate counts everything
    try:
        return _largest_that_fits(job, estimate, _MICRO_TOKENS[0] if may_exceed_the_usual else job.micro_tokens)
    except Exception:  # a part of the user's own may need real numbers
        return None


def fitted(job: Job, optimizer: Optimizer, holds_more: bool, held: Held | None = None) -> Job:
    """Settle what depends on the machine: the precision, the micro-batch and the sampler's memory."""
    world, here = job.world, parallel.dtype_name(job.dtype)
    began_in = parallel.on_leader(world, lambda: _first_dtype(job) or here)
    job = _in_the_runs_precision(job, began_in)
    estimate = Estimator(job, optimizer, held or Held())
    tokens = min(filter(None, parallel.collect(world, _micro_tokens(job, estimate, holds_more))), default=None)
    if tokens != job.config.micro_tokens:
        say(f"By the memory estimate, a micro-batch has up to {tokens:,} tokens; --micro-tokens sets another.")
    job = job.with_options(micro_tokens=tokens)._replace(micro_tokens=tokens or job.micro_tokens)
    session = Session(spare_bytes=0) if holds_more else estimate.session(job)
    return job._replace(net=job.net._replace(session=session))


# The dry run's report


def _exact_savings(job: Job, flags: str = "") -> _Candidates:
    """The job, and then the job with more and more flags that save memory without changing the result."""
    yield flags, job
    if job.world.size > 1 and not job.config.shard:
        flags, job = f"{flags} --shard", job.with_options(shard=True)
        yield flags, job
    if not job.config.remat:
        yield f"{flags} --remat", job.with_options(remat=True)


def _on_more_devices(job: Job) -> _Candidates:
    for size in (size for size in (2, 4, 8, 16, 32, 64, 128) if size > job.world.size):
        spread = job._replace(world=job.world._replace(size=size)).with_options(shard=True, shard_over=None, remat=True)
        yield f" --shard --remat on {size} devices", spread


def _with_fewer_weights(config: Config, plan: Callable[[Config], Job]) -> _Candidates:
    def quietly(config: Config) -> Job:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # planning would repeat its messages
            return plan(config)

    flags = ""
    with suppress(UserError):  # not every model can take LoRA or four bits
        if not config.lora.rank:
            flags, config = " --lora.rank 16", replace(config, lora=replace(config.lora, rank=16))
            yield from _exact_savings(quietly(config), flags)
        if not config.model.quantize:
            config = replace(config, model=replace(config.model, quantize="nf4"))
            yield from _exact_savings(quietly(config), f"{flags} --model.quantize nf4")


def _first_that_fits(candidates: _Candidates, estimate: Estimator) -> str | None:
    for flags, job in candidates:
        most = job.micro_tokens
        if fits(estimate(job._replace(micro_tokens=min(most, _MICRO_TOKENS[-1]))), job):
            tokens = _largest_that_fits(job, estimate, most)
            total = estimate(job._replace(micro_tokens=tokens)).total
            return f"{f' --micro-tokens {tokens}' if tokens < most else ''}{flags} needs {total / 1e9:.2f} GB"
    return None


def _summary(needed: Need, job: Job) -> str:
    weights, optimizer, step = (size / 1e9 for size in needed)
    setting = f"{job.micro_tokens:,} tokens at a time, in {parallel.dtype_name(job.dtype)}"
    parts = f"weights {weights:.2f}, optimizer {optimizer:.2f}, gradients and activations {step:.2f}"
    return f"Memory: {needed.total / 1e9:.2f} GB on each device ({parts}; {setting})"


def _say_remedies(job: Job, estimate: Estimator, plan: Callable[[Config], Job]) -> None:
    say(f"  It does not fit in {job.memory / 1e9:.2f} GB, a tenth of which is left to the libraries.")
    same = _first_that_fits(_exact_savings(job), estimate)
    if same:
        say(f"  With the same result:{same}.")
        return
    remedies = {
        "With the same result": _first_that_fits(_on_more_devices(job), estimate),
        "With another result": _first_that_fits(_with_fewer_weights(job.config, plan), estimate),
    }
    lines = [f"  {kind}:{remedy}." for kind, remedy in remedies.items() if remedy]
    say("\n".join(lines) or "  No flag makes it fit, unless a lower --data.max-len does.")


def describe(
    job: Job, optimizer: Optimizer, holds_more: bool, plan: Callable[[Config], Job], held: Held | None = None
) -> None:
    """Say how much memory the job needs, and what would help if that is too much. `plan` makes a job of a config."""
    job = _in_the_runs_precision(job, _first_dtype(job))
    estimate = Estimator(job, optimizer, held or Held())
    as_run = job._replace(micro_tokens=_micro_tokens(job, estimate, holds_more) or job.micro_tokens)
    try:
        needed = estimate(as_run)
    except Exception as error:  # a stage of the user's own may need real numbers
        say(f"Memory: not counted, because this model does not run on the meta device: {error!r:.200}")
        return
    say(_summary(needed, as_run))
    parts = estimate.parts(as_run)
    sizes = parts.others | {"the sampler": sum(parts.sampler)}
    if counted := [f"{name} {size / 1e9:.2f}" for name, size in sizes.items() if size]:
        say(f"  That allows for: {', '.join(counted)}.")
    if holds_more:
        say("  Not counted: what your feed or loss holds. Declare it with `train(..., held=capacity.Held(...))`.")
    if held and held.turns > 1:
        say(f"  An episode is taken to reach {estimate.episode_tokens:,} tokens; --data.max-len sets a limit.")
    if job.net.tower:
        say("  Not counted: a tower's activations, and the tower of a teacher or a reward model.")
    if fits(needed, job):
        say(f"  It fits in {job.memory / 1e9:.2f} GB.")
    else:
        _say_remedies(job, estimate, plan)
