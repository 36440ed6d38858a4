"""Make a program fit the machine: its precision, its micro-batch, and the flags that a dry run advises."""

import bisect
import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

import torch

import ckpt
from _internal.plan.values import Program
from capacity._need import Need
from options import Config
from safeio import UserError, say

MICRO_TOKENS = (16384, 8192, 4096, 2048, 1024, 512)
_USABLE_SHARE = 0.9  # the rest is for what no estimate sees: the libraries' own memory, and gaps between blocks

Estimate = Callable[[Program], Need]  # for the hardest step
Candidates = Iterator[tuple[str, Program]]  # each with the flags that give it


def usable(program: Program) -> float:
    return _USABLE_SHARE * program.memory


def fits(needed: Need, program: Program) -> bool:
    return needed.total <= usable(program)


def first_dtype(checkpoints: Path, device: torch.device) -> str | None:
    """What a run has computed in. One that did not record it had float32 on a CPU."""
    infos = list(ckpt.infos(checkpoints).values())
    return infos[-1].get("compute_dtype", "float32" if device.type == "cpu" else None) if infos else None


def largest_that_fits(program: Program, estimate: Estimate, most: int) -> int:
    """A micro-batch of up to `most` tokens; the smallest if none fits."""
    choices = [tokens for tokens in MICRO_TOKENS if tokens <= most] or [most]

    def does_fit(tokens: int) -> bool:
        return fits(estimate(program._replace(micro_tokens=tokens)), program)

    return choices[bisect.bisect_left(choices, True, hi=len(choices) - 1, key=does_fit)]


def micro_tokens(program: Program, estimate: Estimate, may_hold_a_model: bool) -> int | None:
    """The largest that fits. It is above the program's usual one only on a GPU, and if the estimate sees all."""
    is_all_seen = program.world.device.type == "cuda" and not may_hold_a_model and not program.net.tower
    try:
        return largest_that_fits(program, estimate, MICRO_TOKENS[0] if is_all_seen else program.micro_tokens)
    except Exception:  # a part of the user's own may need real numbers
        return None


def _exact_savings(program: Program, flags: str = "") -> Candidates:
    """More and more flags that leave the result as it is."""
    yield flags, program
    if program.world.size > 1 and not program.shard:
        flags, program = f"{flags} --shard", program._replace(shard=True)
        yield flags, program
    if not program.remat:
        yield f"{flags} --remat", program._replace(remat=True)


def _on_more_devices(program: Program) -> Candidates:
    for size in (size for size in (2, 4, 8, 16, 32, 64, 128) if size > program.world.size):
        spread = program._replace(world=program.world._replace(size=size), shard=True, shard_over=None, remat=True)
        yield f" --shard --remat on {size} devices", spread


def with_fewer_weights(config: Config, program_of: Callable[[Config], Program]) -> Candidates:
    def quietly(config: Config) -> Program:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # it has all been said once
            return program_of(config)

    flags = ""
    with suppress(UserError):  # not every model can take these
        if not config.lora.rank:
            flags, config = " --lora.rank 16", replace(config, lora=replace(config.lora, rank=16))
            yield from _exact_savings(quietly(config), flags)
        if not config.model.quantize:
            config = replace(config, model=replace(config.model, quantize="nf4"))
            yield from _exact_savings(quietly(config), f"{flags} --model.quantize nf4")


def _first_that_fits(candidates: Candidates, estimate: Estimate) -> str | None:
    for flags, program in candidates:
        most = program.micro_tokens
        if fits(estimate(program._replace(micro_tokens=min(most, MICRO_TOKENS[-1]))), program):
            tokens = largest_that_fits(program, estimate, most)
            total = estimate(program._replace(micro_tokens=tokens)).total
            return f"{f' --micro-tokens {tokens}' if tokens < most else ''}{flags} needs {total / 1e9:.2f} GB"
    return None


def summary(needed: Need, program: Program) -> str:
    weights, optimizer, step = (size / 1e9 for size in needed)
    setting = f"{program.micro_tokens:,} tokens at a time, in {program.dtype_name}"
    parts = f"weights {weights:.2f}, optimizer {optimizer:.2f}, gradients and activations {step:.2f}"
    return f"Memory: {needed.total / 1e9:.2f} GB on each device ({parts}; {setting})"


def say_remedies(program: Program, estimate: Estimate, with_other_results: Candidates) -> None:
    say(f"  It does not fit in {program.memory / 1e9:.2f} GB, a tenth of which is left to the libraries.")
    same = _first_that_fits(_exact_savings(program), estimate)
    if same:
        say(f"  With the same result:{same}.")
        return
    remedies = {
        "With the same result": _first_that_fits(_on_more_devices(program), estimate),
        "With another result": _first_that_fits(with_other_results, estimate),
    }
    lines = [f"  {kind}:{remedy}." for kind, remedy in remedies.items() if remedy]
    say("\n".join(lines) or "  No flag makes it fit, unless a lower --data.max-len does.")
