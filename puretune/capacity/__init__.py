"""Fit a job to the machine: choose its micro-batch and what it recomputes, or say what would help.

The memory is estimated by taking a step on the meta device, before any weight is loaded. `held` is what a feed or a
loss declares that it keeps in memory. `holds_more` says that it may also keep things that it has not declared.
"""

import bisect
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from itertools import islice

import torch

import ckpt
import parallel
from optim import Optimizer
from puretune.capacity.counting import Need
from puretune.capacity.estimator import Estimator, Held, fits, runs_on_meta
from puretune.decoding.sessions import Session
from puretune.folder import read_manifest
from puretune.job import Job
from puretune.options import Config
from safeio import UserError, say

_MICRO_TOKENS = (16384, 8192, 4096, 2048, 1024, 512)

_Plan = Callable[[Config], Job]
_Candidates = Iterator[tuple[str, Job]]  # variants of a job, each after the flags that give it


def _first_that_fits(jobs: Sequence[Job], estimate: Estimator) -> Job:
    """Of jobs that need less and less. It is the last if none fits."""
    if not fits(estimate(jobs[-1]), jobs[-1]):
        return jobs[-1]
    return jobs[bisect.bisect_left(jobs, True, key=lambda job: fits(estimate(job), job))]


def _chosen(job: Job, estimate: Estimator, holds_more: bool) -> Job | None:
    """Where the user has left them open: the fewest recomputed blocks, and then the largest micro-batch, that fit.

    None if nothing is chosen: on a CPU without --memory-gb, or if the job cannot be estimated.
    """
    config, is_gpu = job.config, job.world.device.type == "cuda"
    if not (is_gpu or config.memory_gb) or not job.net.arch or not runs_on_meta(job):
        return None
    blocks = len(job.net.arch.blocks)
    is_all_counted = is_gpu and not holds_more and not job.net.tower
    sizes = [tokens for tokens in _MICRO_TOKENS if is_all_counted or tokens <= job.micro_tokens]
    sizes = [config.micro_tokens] if config.micro_tokens else sizes
    job = job._replace(micro_tokens=sizes[-1])
    try:
        if not fits(estimate(job), job) and config.remat is None:
            job = _first_that_fits([job._replace(remat_blocks=count + 1) for count in range(blocks)], estimate)
        return _first_that_fits([job._replace(micro_tokens=tokens) for tokens in sizes], estimate)
    except Exception:  # a part of the user's own may need real numbers
        return None


# What a job needs, and what would help


def _with_the_same_result(job: Job) -> _Candidates:
    yield "", job
    job = job.with_options(remat=True)
    yield " --remat", job
    for size in (size for size in (2, 4, 8, 16, 32, 64, 128) if size >= job.world.size):
        spread = job._replace(world=job.world._replace(size=size)).with_options(shard=True, shard_over=None)
        yield f" --shard --remat on {size} devices", spread


def _with_fewer_weights(config: Config, plan: _Plan) -> _Candidates:
    def quietly(config: Config) -> Job:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # planning would repeat its messages
            return plan(config)

    flags, config = " --remat", replace(config, remat=True)
    if not config.lora.rank:
        flags, config = f"{flags} --lora.rank 16", replace(config, lora=replace(config.lora, rank=16))
        yield flags, quietly(config)
    if not config.model.quantize:
        yield f"{flags} --model.quantize nf4", quietly(replace(config, model=replace(config.model, quantize="nf4")))


def _remedies(job: Job, estimate: Estimator, plan: _Plan) -> str:
    tokens = min(job.micro_tokens, _MICRO_TOKENS[-1])

    def that_fit(kind: str, candidates: _Candidates) -> Iterator[str]:
        smaller = f" --micro-tokens {tokens}" if tokens < job.micro_tokens else ""
        try:
            for flags, candidate in candidates:
                needed = estimate(candidate._replace(micro_tokens=tokens))
                if fits(needed, job):
                    yield f"  With {kind} result:{smaller}{flags} needs {needed.total / 1e9:.2f} GB."
        except UserError as error:  # as when bitsandbytes is not installed
            yield f"  --model.quantize nf4 under LoRA needs less, but could not be counted: {error}"

    same = islice(that_fit("the same", _with_the_same_result(job)), 1)
    lines = [*same, *that_fit("another", _with_fewer_weights(job.config, plan))]
    limit = f"  It does not fit in {job.memory / 1e9:.2f} GB, a tenth of which is left to the libraries."
    nothing = "  No flag makes it fit, not even --model.quantize nf4 under LoRA, unless a lower --data.max-len does."
    return "\n".join([limit, *lines] if lines else [limit, nothing])


def _summary(needed: Need, job: Job) -> str:
    weights, optimizer, step = (size / 1e9 for size in needed)
    setting = f"{job.micro_tokens:,} tokens at a time, in {parallel.dtype_name(job.dtype)}"
    setting += f", recomputing {job.remat_blocks} blocks" if job.remat_blocks else ""
    parts = f"weights {weights:.2f}, optimizer {optimizer:.2f}, gradients and activations {step:.2f}"
    return f"Memory: {needed.total / 1e9:.2f} GB on each device ({parts}; {setting})"


def _has_finished(job: Job) -> bool:
    steps = [read_manifest(job.folder.export).get("run_step", 0), *ckpt.find(job.folder.checkpoints)]
    return max(steps) >= job.schedule.total_steps


def fitted(job: Job, optimizer: Optimizer, holds_more: bool, plan: _Plan, held: Held | None = None) -> Job:
    """Settle what depends on the machine, or refuse a job that cannot fit. `plan` makes a job of a config."""
    job = job._replace(memory=min(parallel.collect(job.world, job.memory)))  # so that all ranks choose alike
    estimate = Estimator(job, optimizer, held or Held())
    if chosen := _chosen(job, estimate, holds_more):
        if not fits(estimate(chosen), chosen) and not parallel.on_leader(job.world, lambda: _has_finished(job)):
            problem = "the hardest step would run out of memory. To try anyway, give --remat and a higher --memory-gb."
            raise UserError(f"{problem}\n{_summary(estimate(chosen), chosen)}\n{_remedies(chosen, estimate, plan)}")
        if chosen.remat_blocks:
            say(f"By the memory estimate, the first {chosen.remat_blocks} blocks are recomputed, as under --remat.")
        if not job.config.micro_tokens:
            say(f"By the memory estimate, a micro-batch has up to {chosen.micro_tokens:,} tokens.")
        job = chosen.with_options(micro_tokens=chosen.micro_tokens)
    if not job.remat():
        job = job.with_options(remat=False)
    session = Session(spare_bytes=0) if holds_more else estimate.session(job)
    return job._replace(net=job.net._replace(session=session))


def describe(job: Job, optimizer: Optimizer, holds_more: bool, plan: _Plan, held: Held | None = None) -> None:
    """For a dry run: say how much memory the job needs, and what would help if that is too much."""
    estimate = Estimator(job, optimizer, held or Held())
    job = _chosen(job, estimate, holds_more) or job
    try:
        needed = estimate(job)
    except Exception as error:  # a stage of the user's own may need real numbers
        say(f"Memory: not counted, because this model does not run on the meta device: {error!r:.200}")
        return
    say(_summary(needed, job))
    parts = estimate.parts(job)
    sizes = parts.others | {"the sampler": sum(parts.sampler)}
    if counted := [f"{name} {size / 1e9:.2f}" for name, size in sizes.items() if size]:
        say(f"  That allows for: {', '.join(counted)}.")
    if holds_more:
        say("  Not counted: what your feed or loss holds. Declare it with `train(..., held=capacity.Held(...))`.")
    if held and held.turns > 1:
        say(f"  An episode is taken to reach {estimate.episode_tokens:,} tokens; --data.max-len sets a limit.")
    if job.net.tower:
        say("  Not counted: a frozen tower's work on one picture, and the tower of a teacher or a reward model.")
    say(f"  It fits in {job.memory / 1e9:.2f} GB." if fits(needed, job) else _remedies(job, estimate, plan))
