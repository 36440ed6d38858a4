"""Count a step at full size on the meta device, for puretune and for transformers; and from that, model an H100.

python bench/simulate.py                         # Llama-3-8B with LoRA, and the four ratios that we hold it to
python bench/simulate.py --all                   # every model, way of training and shape of rows
python bench/simulate.py --grpo                  # a GRPO step of Qwen3-1.7B: 64 replies of 1,024 tokens
python bench/simulate.py --check FILE [flags]    # the memory count against a real run on this CPU

Bytes, FLOPs and launches are counted. Seconds are a model, from the rates in counting.py: no GPU has been measured.
"""

import argparse
import itertools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import counting
import harness
import torch
import workloads
from counting import LINK_BYTES, PEAK_FLOPS, Counter, size_of

import families
import model
import optim
import pack
import train
from puretune import launch
from layers.weight_names import is_lora
from puretune.capacity.counting import count, of_step
from puretune.job import planning
from puretune.runs import checkpoints

_META, _ATEN = torch.device("meta"), torch.ops.aten
_TOKEN_KERNELS = 750


class Counts(NamedTuple):
    state: int  # bytes of weights and optimizer state
    peak: int  # bytes beyond those
    flops: int
    moved: int  # bytes, outside matrix products and attention
    launches: int
    seconds: float  # modelled: see counting.py


def _counts(state: list[torch.Tensor], counter: Counter) -> Counts:
    return Counts(size_of(state), counter.peak, counter.flops, counter.moved, len(counter.ends), counter.seconds)


def ours(config: dict[str, Any], shape: workloads.Shape, lora: bool, remat: bool, shards: int = 1) -> Counts:
    """With `shards`, one card's part of a step in which each card has these rows."""
    decoder, adapters = families.from_config(config), model.LoraConfig(16 * lora)
    stages, shapes = model.stages(decoder, adapters, max_logits=2**28), model.layout(decoder, adapters)[1]
    trained = [name for name in shapes if not lora or is_lora(name)]
    weights = {name: torch.empty(size, device=_META, dtype=torch.bfloat16) for name, size in shapes.items()}
    weights |= {name: weights[name].float() for name in trained}
    own = {name: weight.new_empty(weight.numel() // shards) for name, weight in weights.items()}
    params = {name: own[name] for name in trained}
    optimizer = optim.adamw(optim.OptimConfig())
    moments = optimizer.init(params)
    batch = pack.to_device(pack.pack(workloads.rows(shape, decoder.vocab)), _META)
    with Counter() as counter:
        counter.run_sizes = batch["run_sizes"]
        options: dict[str, Any] = {"dtype": torch.bfloat16, "remat": remat, "shards": shards}
        grads = count(model.as_under_autocast(stages, trained), weights, trained, [batch], counter, **options)
        torch._foreach_norm(list(grads.values()))
        optim.scaled_update(optimizer, 0.5, {name: grads[name].view(-1) for name in params}, moments, params, 1e-5)
    return _counts([*own.values(), *moments.values()], counter)


def theirs(config: dict[str, Any], shape: str, lora: bool, remat: bool) -> Counts:
    net = workloads.peer(config, lora, remat, _META, torch.bfloat16)
    params = [weight for name, weight in net.named_parameters() if weight.requires_grad and "sinks" not in name]
    moments = [[torch.empty_like(weight) for weight in params] for _ in "mv"]
    steps = [torch.empty((), device=_META) for _ in params]
    batches = workloads.peer_batches(workloads.rows(shape, config["vocab_size"]), 4096, _META)
    with Counter() as counter:
        for batch in batches:
            counter.run_sizes = [(length, length) for length in batch["lengths"]]
            workloads.peer_loss(net, batch).backward()
        grads = [weight.grad for weight in params]
        torch._foreach_norm(grads)
        torch._foreach_mul_(grads, 0.5)
        settings = {"lr": 1e-5, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
        _ATEN._fused_adamw_(params, grads, *moments, [], steps, **settings, amsgrad=False, maximize=False)
    return _counts([*net.parameters(), *moments[0], *moments[1]], counter)


def _on_a_node(config: dict[str, Any], lora: bool, counts: Counts) -> harness.Result:
    """8 cards, by docs/scaling.md's traffic: LoRA replicated, and all weights under --shard."""
    shapes = model.layout(families.from_config(config), model.LoraConfig(16 * lora))[1]
    trained = sum(torch.Size(size).numel() for name, size in shapes.items() if not lora or is_lora(name))
    talking = 8 * trained * 7 / 8 / LINK_BYTES
    hidden, exposed = max(counts.seconds, talking), counts.seconds + talking
    return {
        "8 cards: GB each": f"{(counts.state + counts.peak) / 1e9:.0f}",
        "8 cards: ms (model)": f"{1e3 * hidden:.0f} to {1e3 * exposed:.0f}",
    }


def compare(name: str, shape: str, lora: bool, remat: bool) -> tuple[harness.Result, Counts, Counts]:
    """transformers packs rows for the delta rule only with Triton kernels, which cannot be counted here."""
    config, unknown = workloads.MODELS[name], Counts(0, 0, 0, 0, 0, 0.0)
    us = ours(config, shape, lora, remat)
    them = unknown if config["model_type"] == "qwen3_5_text" else theirs(config, shape, lora, remat)
    row = {"model": name, "training": ("LoRA" if lora else "full") + ", remat" * remat, "rows": shape}
    units = {"state GB": 1e9, "peak GB beyond": 1e9, "TFLOP": 1e12, "GB moved": 1e9, "launches": 1, "ms (model)": 1e-3}
    for (heading, unit), a, b in zip(units.items(), us, them, strict=True):
        digits = int(heading.startswith("peak"))
        row[heading] = " / ".join(f"{count / unit:,.{digits}f}" for count in (a, b) if count)
    row["MFU (model)"] = f"{us.flops / us.seconds / PEAK_FLOPS:.0%}"
    return row | _on_a_node(config, lora, us if lora else ours(config, shape, lora, remat, shards=8)), us, them


def ratios(config: dict[str, Any], us: dict[str, Counts], peer: Counts) -> dict[str, float]:
    """For LoRA without --remat. `us` has each shape of rows, and `peer` the even ones."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        deterministic = ours(config, "even", lora=True, remat=False)
    finally:
        torch.use_deterministic_algorithms(False)
    even = us["even"]
    return {
        "Peak of shared rows over even rows'": max(us["tool calls"].peak, us["GRPO"].peak) / even.peak,
        "Peak under --deterministic over even rows'": deterministic.peak / even.peak,
        "Peak over transformers'": even.peak / peer.peak,
        "Bytes moved over transformers'": even.moved / peer.moved,
        "Launches for mixed rows over even rows'": us["mixed"].launches / even.launches,
    }


def grpo_step(prompts: int = 8, group: int = 8, prompt_tokens: int = 256, reply_tokens: int = 1024) -> harness.Result:
    """Full training, with replies that all have the greatest length.

    The meta device has no graphs and no cache, so a token is put together by hand. It has the kernels that the tests
    allow it, each of at least KERNEL_SECONDS; and beside those it reads the weights, the cache and the logits.
    """
    config, rows = workloads.QWEN3_1_7B, prompts * group
    decoder = families.from_config(config)
    weight_bytes = 2 * sum(map(math.prod, model.layout(decoder, model.LoraConfig())[1].values()))
    key_bytes = 4 * len(decoder.blocks) * decoder.kv_heads * decoder.head_size
    cache_bytes = key_bytes * (prompts * prompt_tokens + rows * reply_tokens / 2)  # on average
    read = weight_bytes + cache_bytes + 12 * 4 * rows * decoder.vocab  # drawing passes over the logits 12 times
    token = _TOKEN_KERNELS * counting.KERNEL_SECONDS + read / counting.MEMORY_BYTES

    # Two groups are about the largest micro-batch. Each is counted with an update of its own.
    micro_batch = ours(config, [(prompt_tokens, [reply_tokens] * group)] * 2, lora=False, remat=False)
    seconds = {"sampling": reply_tokens * token, "training": prompts / 2 * micro_batch.seconds}
    seconds["prompts, and copying the weights"] = weight_bytes * (
        prompts * prompt_tokens / counting.PRODUCT_FLOPS + 5 / counting.MEMORY_BYTES
    )
    times = {f"s: {name}": f"{value:.2f}" for name, value in (seconds | {"all": sum(seconds.values())}).items()}
    return {"ms a token": f"{1e3 * token:.1f}", **times}


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def check(flags: list[str]) -> None:
    """The growth of this process over three real steps, against the estimate for the same micro-batches."""
    config = train.parse(["--data.train", *flags])
    launch.configure_process(config)
    job, optimizer = planning.plan(config), optim.adamw(config.optim)
    steps = [job.deal(job.rows_at(number)) for number in (1, 2, 3)]
    counted = max(of_step(job, optimizer, batches).total for batches in steps)
    before = _resident("VmRSS")
    state, frozen, _ = checkpoints.load(job, optimizer, None)
    step = train.make_step(job, optimizer, frozen)
    for batches in steps:
        state = step(state, batches)[0]
    measured = _resident("VmHWM") - before
    print(f"counted {counted / 1e9:.2f} GB, measured {measured / 1e9:.2f} GB: {counted / measured - 1:+.0%}")
    if abs(counted / measured - 1) > 0.15:
        raise SystemExit("they differ by more than 15%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--check", nargs=argparse.REMAINDER)
    parser.add_argument("--grpo", action="store_true")
    args = parser.parse_args()
    if args.grpo:
        print("A model of an H100, not a measurement.\n")
        return harness.table([grpo_step()])
    if args.check:
        return check(args.check)
    print("Counted on the meta device: puretune / transformers. Times and MFU are a model of an H100.\n")
    first = {shape: compare("Llama-3-8B", shape, lora=True, remat=False) for shape in workloads.SHAPES}
    rows = [row for row, _, _ in first.values()]
    ways = [(True, False), (False, False), (False, True), (True, True)]
    for name, way, shape in itertools.product(workloads.MODELS, ways, ["even", "tool calls", "GRPO"]):
        if args.all and (name, way) != ("Llama-3-8B", (True, False)):
            rows.append(compare(name, shape, *way)[0])
    harness.table(rows)
    found = ratios(workloads.MODELS["Llama-3-8B"], {shape: first[shape][1] for shape in first}, first["even"][2])
    print("".join(f"\n{name}: {ratio:.2f}x" for name, ratio in found.items()))


if __name__ == "__main__":
    main()
