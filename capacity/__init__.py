"""Does a job fit? Its memory is estimated by taking a step on the meta device, before any weight is loaded.

`held` is what a feed or a loss declares that it keeps. `holds_more` says that it may keep what it has not declared.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import parallel
from _internal.memory import free_host_bytes
from _internal.plan.values import Program
from _internal.sampling.session import Session
from capacity import _fitting
from capacity._counting import LiveBytes
from capacity._estimator import Estimator
from capacity._held import Held
from capacity._need import Need, count, of_step
from grad import Batch, Params
from job import Job
from optim import Optimizer
from options import Config
from safeio.terminal import say


def need(job: Job, optimizer: Optimizer, batches: list[Batch] | None = None, held: Held | None = None) -> Need:
    """For a step of these micro-batches alone; or else at most for the whole job."""
    if batches:
        return of_step(job.program, optimizer, batches)
    return Estimator(job.config, job.sets["train"], job.program, optimizer, held or Held())(job.program)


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


def fitted(job: Job, optimizer: Optimizer, holds_more: bool, is_our_model: bool, held: Held | None = None) -> Job:
    """The job with what was left to the machine filled in, alike on all ranks: its precision and its micro-batch.

    Its sampler is told what memory it has. Those two are estimated only if `is_our_model`, since a stage of the
    user's own might keep a meta tensor.
    """
    world, here = job.world, job.program.dtype_name
    first = parallel.on_leader(world, lambda: _fitting.first_dtype(job.folder.checkpoints, world.device) or here)
    job = job._replace(config=_with_precision(job.config, here, first))
    if not is_our_model:
        return job._replace(net=job.net._replace(session=Session(spare_bytes=0)))
    estimate = Estimator(job.config, job.sets["train"], job.program, optimizer, held or Held())
    mine = _micro_tokens(job.config, job.program, estimate, holds_more)
    tokens = min(filter(None, parallel.collect(world, mine)), default=None)
    if tokens != job.config.micro_tokens:
        say(f"By the memory estimate, a micro-batch has up to {tokens:,} tokens; --micro-tokens sets another.")
    job = job._replace(config=replace(job.config, micro_tokens=tokens))
    session = Session(spare_bytes=0) if holds_more else estimate.session(job.program)
    return job._replace(net=job.net._replace(session=session))


def describe(
    job: Job, optimizer: Optimizer, holds_more: bool, plan: Callable[[Config], Job], held: Held | None = None
) -> None:
    """Say how much memory the job needs, and what would help if that is too much. `plan` makes a config's job."""
    first = _fitting.first_dtype(job.folder.checkpoints, job.world.device)
    job = job._replace(config=_with_precision(job.config, job.program.dtype_name, first))
    program, estimate = job.program, Estimator(job.config, job.sets["train"], job.program, optimizer, held or Held())
    chosen = _micro_tokens(job.config, program, estimate, holds_more) if program.runs_on_meta else None
    as_run = program._replace(micro_tokens=chosen or program.micro_tokens)
    try:
        needed = estimate(as_run)
    except Exception as error:  # a stage of the user's own may need real numbers
        say(f"Memory: not counted, because this model does not run on the meta device: {error!r:.200}")
        return
    say(_fitting.summary(needed, as_run))
    found = estimate.apart(as_run)[1]
    if counted := [
        f"{name} {size / 1e9:.2f}"
        for name, size in (found.weights | {"the sampler": sum(found.sampler)}).items()
        if size
    ]:
        say(f"  That allows for: {', '.join(counted)}.")
    if holds_more:
        say("  Not counted: what your feed or loss holds. Declare it with `train(..., held=capacity.Held(...))`.")
    if job.net.tower:
        say("  Not counted: a tower's activations, and the tower of a teacher or a reward model.")
    if _fitting.fits(needed, program):
        say(f"  It fits in {program.memory / 1e9:.2f} GB.")
    else:
        smaller_models = _fitting.with_fewer_weights(job.config, lambda config: plan(config).program)
        _fitting.say_remedies(program, estimate, smaller_models)
