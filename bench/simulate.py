"""Count a step's memory at full size on the meta device, for puretune and for transformers. nullcuda/ models the time.

python bench/simulate.py                         # Llama-3-8B with LoRA, and the three ratios that we hold it to
python bench/simulate.py --all                   # every model, way of training and shape of rows
python bench/simulate.py --check FILE [flags]    # the memory count against a real run on this CPU
"""

import argparse
import itertools
import re
from pathlib import Path
from typing import Any

import harness
import torch
import workloads

import families
import grad
import model
import optim
import pack
import parallel
import train
from puretune import launch
from layers.weight_names import is_lora
from puretune.capacity.counting import META, LiveBytes, of_step
from puretune.job import planning
from puretune.runs import checkpoints


def ours(config: dict[str, Any], shape: str, lora: bool, remat: bool) -> int:
    """The peak in bytes, beyond the weights and the optimizer's state."""
    decoder, adapters = families.from_config(config), model.LoraConfig(16 * lora)
    stages, shapes = model.stages(decoder, adapters, max_logits=2**28), model.layout(decoder, adapters)[1]
    trained = [name for name in shapes if not lora or is_lora(name)]
    weights = {name: torch.empty(size, device=META, dtype=torch.bfloat16) for name, size in shapes.items()}
    weights |= {name: weights[name].float() for name in trained}
    stages = model.as_under_autocast(stages, trained)
    batch = pack.to_device(pack.pack(workloads.rows(shape, decoder.vocab)), META)
    casting = parallel.transport(parallel.World(0, 1, META), torch.bfloat16)
    with LiveBytes() as counter:
        grad.value_and_grad(stages, weights, trained, [batch], remat=remat, transport=casting)
    return counter.peak


def theirs(config: dict[str, Any], shape: str, lora: bool, remat: bool) -> int:
    net = workloads.peer(config, lora, remat, META, torch.bfloat16)
    batches = workloads.peer_batches(workloads.rows(shape, config["vocab_size"]), 4096, META)
    with LiveBytes() as counter:
        for batch in batches:
            workloads.peer_loss(net, batch).backward()
    return counter.peak


def compare(name: str, shape: str, lora: bool, remat: bool) -> harness.Result:
    """transformers packs rows for the delta rule only with Triton kernels, which cannot be counted here."""
    config = workloads.MODELS[name]
    row = {"model": name, "training": ("LoRA" if lora else "full") + ", remat" * remat, "rows": shape}
    row["peak GB"] = f"{ours(config, shape, lora, remat) / 1e9:.1f}"
    has_peer = config["model_type"] != "qwen3_5_text"
    return row | {"transformers'": f"{theirs(config, shape, lora, remat) / 1e9:.1f}" if has_peer else ""}


def ratios(config: dict[str, Any]) -> dict[str, float]:
    """For LoRA without --remat."""
    even, *shared = (ours(config, shape, lora=True, remat=False) for shape in ["even", "tool calls", "GRPO"])
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        deterministic = ours(config, "even", lora=True, remat=False)
    finally:
        torch.use_deterministic_algorithms(False)
    return {
        "Peak of shared rows over even rows'": max(shared) / even,
        "Peak under --deterministic over even rows'": deterministic / even,
        "Peak over transformers'": even / theirs(config, "even", lora=True, remat=False),
    }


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
    args = parser.parse_args()
    if args.check:
        return check(args.check)
    print("Counted on the meta device: the peak beyond the weights and the optimizer's state.\n")
    cases = [("Llama-3-8B", shape, True, False) for shape in workloads.SHAPES]
    if args.all:
        cases = list(itertools.product(workloads.MODELS, ["even", "tool calls", "GRPO"], [True, False], [False, True]))
    harness.table([compare(*case) for case in cases])
    print("".join(f"\n{name}: {ratio:.2f}x" for name, ratio in ratios(workloads.MODELS["Llama-3-8B"]).items()))


if __name__ == "__main__":
    main()
