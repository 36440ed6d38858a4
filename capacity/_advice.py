"""What a dry run says about memory: how much, whether it fits, and which flags would make it."""

import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace

import parallel
from capacity._fitting import MICRO_TOKENS, largest_that_fits, with_micro_tokens, with_options, with_precision
from capacity._need import Need, need
from capacity._room import device_bytes, fits
from job import Job
from optim import Optimizer
from options import Config
from safeio.errors import UserError
from safeio.terminal import say

Plan = Callable[[Config], Job]


def _quietly(plan: Plan, config: Config) -> Job:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # it has all been said once
        return plan(config)


def _exact_savings(job: Job) -> Iterator[tuple[str, Job]]:
    """More and more flags that leave the result as it is."""
    flags = ""
    yield flags, job
    if job.world.size > 1 and not job.config.shard:
        flags, job = " --shard", with_options(job, shard=True)
        yield flags, job
    if not job.config.remat:
        yield f"{flags} --remat", with_options(job, remat=True)


def _on_more_devices(job: Job) -> Iterator[tuple[str, Job]]:
    for size in (size for size in (2, 4, 8, 16, 32, 64, 128) if size > job.world.size):
        spread = job._replace(world=job.world._replace(size=size))
        yield f" --shard --remat on {size} devices", with_options(spread, shard=True, remat=True)


def _with_fewer_weights(job: Job, plan: Plan) -> Iterator[tuple[str, Job]]:
    flags, config = "", job.config
    with suppress(UserError):  # not every model can take these
        if not config.lora.rank:
            flags, config = " --lora.rank 16", replace(config, lora=replace(config.lora, rank=16))
            yield from ((flags + more, it) for more, it in _exact_savings(_quietly(plan, config)))
        if not config.model.quantize:
            flags, config = (
                f"{flags} --model.quantize nf4",
                replace(config, model=replace(config.model, quantize="nf4")),
            )
            yield from ((flags + more, it) for more, it in _exact_savings(_quietly(plan, config)))


def _first_that_fits(candidates: Iterator[tuple[str, Job]], optimizer: Optimizer, room: float) -> str | None:
    for flags, job in candidates:
        most = job.config.micro_tokens or 1
        if fits(need(with_options(job, micro_tokens=min(most, MICRO_TOKENS[-1])), optimizer).total, room):
            tokens = largest_that_fits(job, optimizer, most)
            total = need(with_options(job, micro_tokens=tokens), optimizer).total
            return f"{f' --micro-tokens {tokens}' if tokens < most else ''}{flags} needs {total / 1e9:.2f} GB"
    return None


def _summary(needed: Need, job: Job) -> str:
    weights, optimizer, step = (size / 1e9 for size in needed)
    setting = f"{job.config.micro_tokens:,} tokens at a time, in {str(job.dtype).removeprefix('torch.')}"
    parts = f"weights {weights:.2f}, optimizer {optimizer:.2f}, gradients and activations {step:.2f}"
    return f"Memory: {needed.total / 1e9:.2f} GB on each device ({parts}; {setting})"


def describe(job: Job, optimizer: Optimizer, holds_more: bool, plan: Plan) -> None:
    """`plan` makes the job of another config."""
    config, room = job.config, device_bytes(job.world.device, job.config.memory_gb)
    if config.dtype == "auto":
        job = with_precision(job._replace(world=job.world._replace(size=1)))._replace(world=job.world)
    job = with_micro_tokens(job, optimizer, holds_more)
    usual = parallel.usual_micro_tokens(job.world.device, job.dtype)
    job = with_options(job, micro_tokens=job.config.micro_tokens or usual)
    try:
        needed = need(job, optimizer)
    except Exception as error:  # a stage of the user's own may need real numbers
        say(f"Memory: not counted, because this model does not run on the meta device: {error!r:.200}")
        return
    say(_summary(needed, job))
    if holds_more or job.net.tower:
        say("  Not counted: a teacher, reward or reference model, the sampler's cache, and a tower's activations.")
    if fits(needed.total, room):
        say(f"  It fits in {room / 1e9:.2f} GB.")
        return
    say(f"  It does not fit in {room / 1e9:.2f} GB, a tenth of which is left to the libraries.")
    roomy = with_options(job, micro_tokens=config.micro_tokens or usual)
    same = _first_that_fits(_exact_savings(roomy), optimizer, room)
    if same:
        say(f"  With the same result:{same}.")
        return
    remedies = {
        "With the same result": _first_that_fits(_on_more_devices(roomy), optimizer, room),
        "With another result": _first_that_fits(_with_fewer_weights(roomy, plan), optimizer, room),
    }
    lines = [f"  {kind}:{remedy}." for kind, remedy in remedies.items() if remedy]
    say("\n".join(lines) or "  No flag makes it fit, unless a lower --data.max-len does.")
