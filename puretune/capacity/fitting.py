"""Make a job fit the machine: its precision, its micro-batch, and the flags that a dry run advises."""

import bisect
import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

import torch

import ckpt
import parallel
from layers.traits import traits_of
from puretune.capacity.steps import Need
from puretune.job import Job
from puretune.options import Config
from safeio import UserError, say

MICRO_TOKENS = (16384, 8192, 4096, 2048, 1024, 512)
_USABLE_SHARE = 0.9  # the rest is for what no estimate sees: the libraries' own memory, and gaps between blocks

Estimate = Callable[[Job], Need]  # for the hardest step
Candidates = Iterator[tuple[str, Job]]  # each with the flags that give it


def runs_on_meta(job: Job) -> bool:
    """A stage of the user's own may need real numbers, or keep a meta tensor that it was given."""
    return all(traits_of(stage.fn).runs_on_meta for stage in job.net.stages)


def usable(job: Job) -> float:
    return _USABLE_SHARE * job.memory


def fits(needed: Need, job: Job) -> bool:
    return needed.total <= usable(job)


def first_dtype(checkpoints: Path, device: torch.device) -> str | None:
    """What a run has computed in. One that did not record it had float32 on a CPU."""
    infos = list(ckpt.infos(checkpoints).values())
    return infos[-1].get("compute_dtype", "float32" if device.type == "cpu" else None) if infos else None


def largest_that_fits(job: Job, estimate: Estimate, most: int) -> int:
    """A micro-batch of up to `most` tokens; the smallest if none fits."""
    choices = [tokens for tokens in MICRO_TOKENS if tokens <= most] or [most]

    def does_fit(tokens: int) -> bool:
        return fits(estimate(job._replace(micro_tokens=tokens)), job)

    return choices[bisect.bisect_left(choices, True, hi=len(choices) - 1, key=does_fit)]


def micro_tokens(job: Job, estimate: Estimate, may_hold_a_model: bool) -> int | None:
    """The largest that fits. It is above the job's usual one only on a GPU, and if the estimate sees all."""
    is_all_seen = job.world.device.type == "cuda" and not may_hold_a_model and not job.net.tower
    try:
        return largest_that_fits(job, estimate, MICRO_TOKENS[0] if is_all_seen else job.micro_tokens)
    except Exception:  # a part of the user's own may need real numbers
        return None


def _exact_savings(job: Job, flags: str = "") -> Candidates:
    """More and more flags that leave the result as it is."""
    yield flags, job
    if job.world.size > 1 and not job.config.shard:
        flags, job = f"{flags} --shard", job.with_options(shard=True)
        yield flags, job
    if not job.config.remat:
        yield f"{flags} --remat", job.with_options(remat=True)


def _on_more_devices(job: Job) -> Candidates:
    for size in (size for size in (2, 4, 8, 16, 32, 64, 128) if size > job.world.size):
        spread = job._replace(world=job.world._replace(size=size)).with_options(shard=True, shard_over=None, remat=True)
        yield f" --shard --remat on {size} devices", spread


def with_fewer_weights(config: Config, plan: Callable[[Config], Job]) -> Candidates:
    def quietly(config: Config) -> Job:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # it has all been said once
            return plan(config)

    flags = ""
    with suppress(UserError):  # not every model can take these
        if not config.lora.rank:
            flags, config = " --lora.rank 16", replace(config, lora=replace(config.lora, rank=16))
            yield from _exact_savings(quietly(config), flags)
        if not config.model.quantize:
            config = replace(config, model=replace(config.model, quantize="nf4"))
            yield from _exact_savings(quietly(config), f"{flags} --model.quantize nf4")


def _first_that_fits(candidates: Candidates, estimate: Estimate) -> str | None:
    for flags, job in candidates:
        most = job.micro_tokens
        if fits(estimate(job._replace(micro_tokens=min(most, MICRO_TOKENS[-1]))), job):
            tokens = largest_that_fits(job, estimate, most)
            total = estimate(job._replace(micro_tokens=tokens)).total
            return f"{f' --micro-tokens {tokens}' if tokens < most else ''}{flags} needs {total / 1e9:.2f} GB"
    return None


def summary(needed: Need, job: Job) -> str:
    weights, optimizer, step = (size / 1e9 for size in needed)
    setting = f"{job.micro_tokens:,} tokens at a time, in {parallel.dtype_name(job.dtype)}"
    parts = f"weights {weights:.2f}, optimizer {optimizer:.2f}, gradients and activations {step:.2f}"
    return f"Memory: {needed.total / 1e9:.2f} GB on each device ({parts}; {setting})"


def say_remedies(job: Job, estimate: Estimate, with_other_results: Candidates) -> None:
    say(f"  It does not fit in {job.memory / 1e9:.2f} GB, a tenth of which is left to the libraries.")
    same = _first_that_fits(_exact_savings(job), estimate)
    if same:
        say(f"  With the same result:{same}.")
        return
    remedies = {
        "With the same result": _first_that_fits(_on_more_devices(job), estimate),
        "With another result": _first_that_fits(with_other_results, estimate),
    }
    lines = [f"  {kind}:{remedy}." for kind, remedy in remedies.items() if remedy]
    say("\n".join(lines) or "  No flag makes it fit, unless a lower --data.max-len does.")
