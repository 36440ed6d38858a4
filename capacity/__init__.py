"""Does a job fit? Its memory is estimated by taking a step on the meta device, before any weight is loaded.

`holds_more` says that a feed or a loss may hold a model of its own, such as a teacher, which the estimate does not see.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import parallel
from _internal.memory import free_host_bytes
from _internal.plan.values import Program
from capacity import _fitting, _hardest
from capacity._counting import LiveBytes
from capacity._need import Need, count, of_step
from grad import Batch, Params
from job import Job
from optim import Optimizer
from options import Config
from safeio.terminal import say


def _estimating(job: Job, optimizer: Optimizer) -> _fitting.Estimate:
    """For the job's rows, under its own program or any other. They are looked through once, if at all."""
    extremes = cache(partial(_hardest.extremes, job.sets["train"], job.config.batch_size, job.program.objective))

    def estimate(program: Program) -> Need:
        return of_step(program, optimizer, _hardest.batches(extremes(), program))

    return estimate


def need(job: Job, optimizer: Optimizer, batches: list[Batch] | None = None) -> Need:
    """For a step of these micro-batches, or else at most for any step that the job can have."""
    return of_step(job.program, optimizer, batches) if batches else _estimating(job, optimizer)(job.program)


def cast_once(job: Job, params: Params, micro_batches: int) -> Params:
    """The trained weights in the compute type, if memory allows. Otherwise each stage casts its own, each time."""
    return job.program.cast(params, micro_batches)


def _with_precision(config: Config, here: str, first: Any) -> Config:
    """With --dtype auto, a run keeps the precision that it had `first`."""
    if config.dtype != "auto" or first in (None, here):
        return config
    say(f"The run began in {first}, and goes on in it. --dtype {here} would suit this machine.")
    return replace(config, dtype=first)


def _micro_tokens(config: Config, program: Program, estimate: _fitting.Estimate, holds_more: bool) -> int | None:
    """The user's choice, or else ours where the memory is known to be limited; or else None, for the usual size."""
    is_limited = program.world.device.type == "cuda" or config.memory_gb
    if config.micro_tokens or not is_limited or not program.net.arch:
        return config.micro_tokens
    return _fitting.micro_tokens(program, estimate, holds_more)


def fitted(job: Job, optimizer: Optimizer, holds_more: bool, is_our_model: bool) -> Job:
    """The job with what was left to the machine filled in, alike on all ranks: its precision and its micro-batch.

    The latter is estimated only if `is_our_model`, since a stage of the user's own might keep a meta tensor.
    """
    world, here = job.world, job.program.dtype_name
    first = parallel.on_leader(world, lambda: _fitting.first_dtype(job.folder.checkpoints, world.device) or here)
    job = job._replace(config=_with_precision(job.config, here, first))
    if not is_our_model:
        return job
    mine = _micro_tokens(job.config, job.program, _estimating(job, optimizer), holds_more)
    tokens = min(filter(None, parallel.collect(world, mine)), default=None)
    if tokens != job.config.micro_tokens:
        say(f"By the memory estimate, a micro-batch has up to {tokens:,} tokens; --micro-tokens sets another.")
    return job._replace(config=replace(job.config, micro_tokens=tokens))


def describe(job: Job, optimizer: Optimizer, holds_more: bool, plan: Callable[[Config], Job]) -> None:
    """Say how much memory the job needs, and what would help if that is too much. `plan` makes a config's job."""
    first = _fitting.first_dtype(job.folder.checkpoints, job.world.device)
    job = job._replace(config=_with_precision(job.config, job.program.dtype_name, first))
    program, estimate = job.program, _estimating(job, optimizer)
    chosen = _micro_tokens(job.config, program, estimate, holds_more) if program.runs_on_meta else None
    as_run = program._replace(micro_tokens=chosen or program.micro_tokens)
    try:
        needed = estimate(as_run)
    except Exception as error:  # a stage of the user's own may need real numbers
        say(f"Memory: not counted, because this model does not run on the meta device: {error!r:.200}")
        return
    say(_fitting.summary(needed, as_run))
    if holds_more or job.net.tower:
        say("  Not counted: a teacher, reward or reference model, the sampler's cache, and a tower's activations.")
    if _fitting.fits(needed, program):
        say(f"  It fits in {program.memory / 1e9:.2f} GB.")
    else:
        smaller_models = _fitting.with_fewer_weights(job.config, lambda config: plan(config).program)
        _fitting.say_remedies(program, estimate, smaller_models)
