"""Does a job fit? Its memory is estimated by taking a step on the meta device, before any weight is loaded.

`held` is what a feed or a loss declares that it keeps. `holds_more` says that it may keep what it has not declared.
"""

from collections.abc import Callable

import torch

import parallel
from optim import Optimizer
from puretune.capacity import fitting
from puretune.capacity.estimator import Estimator
from puretune.capacity.held import Held
from puretune.decoding.sessions import Session
from puretune.job import Job
from puretune.options import Config
from safeio import say


def _in_the_runs_precision(job: Job, began_in: str | None) -> Job:
    """With --dtype auto, a run keeps the precision that it began in, whatever machine it goes on on."""
    here = parallel.dtype_name(job.dtype)
    if job.config.dtype != "auto" or began_in is None or began_in == here:
        return job
    say(f"The run began in {began_in}, and goes on in it. --dtype {here} would suit this machine.")
    dtype = getattr(torch, began_in)
    tokens = job.config.micro_tokens or parallel.usual_micro_tokens(job.world.device, dtype)
    job = job.with_options(dtype=began_in)
    return job._replace(dtype=dtype, transport=parallel.transport(job.world, dtype), micro_tokens=tokens)


def _micro_tokens(job: Job, estimate: Estimator, holds_more: bool) -> int | None:
    """The user's choice; or ours, where the memory is known to be limited; or else None, for the usual size."""
    is_limited = job.world.device.type == "cuda" or job.config.memory_gb
    if job.config.micro_tokens or not is_limited or not job.net.arch or not fitting.runs_on_meta(job):
        return job.config.micro_tokens
    return fitting.micro_tokens(job, estimate, holds_more)


def fitted(job: Job, optimizer: Optimizer, holds_more: bool, held: Held | None = None) -> Job:
    """Fill in what was left to the machine, alike on all ranks: precision, micro-batch and the sampler's memory."""
    world, here = job.world, parallel.dtype_name(job.dtype)
    began_in = parallel.on_leader(world, lambda: fitting.first_dtype(job.folder.checkpoints, world.device) or here)
    job = _in_the_runs_precision(job, began_in)
    estimate = Estimator(job, optimizer, held or Held())
    tokens = min(filter(None, parallel.collect(world, _micro_tokens(job, estimate, holds_more))), default=None)
    if tokens != job.config.micro_tokens:
        say(f"By the memory estimate, a micro-batch has up to {tokens:,} tokens; --micro-tokens sets another.")
    job = job.with_options(micro_tokens=tokens)._replace(micro_tokens=tokens or job.micro_tokens)
    session = Session(spare_bytes=0) if holds_more else estimate.session(job)
    return job._replace(net=job.net._replace(session=session))


def describe(
    job: Job, optimizer: Optimizer, holds_more: bool, plan: Callable[[Config], Job], held: Held | None = None
) -> None:
    """Say how much memory the job needs, and what would help if that is too much. `plan` makes a config's job."""
    job = _in_the_runs_precision(job, fitting.first_dtype(job.folder.checkpoints, job.world.device))
    estimate = Estimator(job, optimizer, held or Held())
    as_run = job._replace(micro_tokens=_micro_tokens(job, estimate, holds_more) or job.micro_tokens)
    try:
        needed = estimate(as_run)
    except Exception as error:  # a stage of the user's own may need real numbers
        say(f"Memory: not counted, because this model does not run on the meta device: {error!r:.200}")
        return
    say(fitting.summary(needed, as_run))
    found = estimate.apart(as_run)[1]
    sizes = found.weights | {"the sampler": sum(found.sampler)}
    if counted := [f"{name} {size / 1e9:.2f}" for name, size in sizes.items() if size]:
        say(f"  That allows for: {', '.join(counted)}.")
    if holds_more:
        say("  Not counted: what your feed or loss holds. Declare it with `train(..., held=capacity.Held(...))`.")
    if job.net.tower:
        say("  Not counted: a tower's activations, and the tower of a teacher or a reward model.")
    if fitting.fits(needed, job):
        say(f"  It fits in {job.memory / 1e9:.2f} GB.")
    else:
        fitting.say_remedies(job, estimate, fitting.with_fewer_weights(job.config, plan))
