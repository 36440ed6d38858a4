"""The first thing to run on a GPU. It needs no network, and ends within eight minutes.

python bench/device.py [--no-compile] [--small]

It checks each CUDA path against its reference. Then it times the sampler, and a step against a transformers loop, on
random weights at real shapes. On a CPU, or with --small, the shapes are tiny. The exit status is 1 if a check fails.
"""

import gc
import itertools
import json
import math
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for the check of determinism; read when CUDA starts

import bare  # noqa: F401
import harness
import numpy as np
import simulate
import torch
import torch.distributed as dist
import workloads
from torch import Tensor

import families
import grad
import model
import optim
import pack
import parallel
import profile
from puretune import decoding, hf
from grad import Params
from hooks import Event
from layers import flops
from layers.attention import Attention
from layers.fast import fusing, head, varlen
from layers.scoring import Scoring
from puretune.decoding import attention
from puretune.decoding.sessions import Session

DEVICE = parallel.find_world().device
ON_GPU = DEVICE.type == "cuda"
IS_FULL = ON_GPU and "--small" not in sys.argv
DTYPE = parallel.compute_dtype("auto", DEVICE) if ON_GPU else torch.float32
FULL_SIZE = workloads.MODELS["Qwen3-8B"] if IS_FULL else workloads.SMALL
TWO_BLOCKS = FULL_SIZE | {"num_hidden_layers": 2}
EXPERTS = TWO_BLOCKS | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4}
EXPERTS["moe_intermediate_size"] = 768 if IS_FULL else 32
SINKS = TWO_BLOCKS | {"model_type": "gpt_oss", "num_local_experts": 4, "sliding_window": 32}
SINKS["intermediate_size"] = EXPERTS["moe_intermediate_size"]  # every token takes all four, whatever the rounding
DELTA = TWO_BLOCKS | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {} if IS_FULL else {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
CAPPED = TWO_BLOCKS | {"model_type": "gemma2", "sliding_window": 32, "query_pre_attn_scalar": 128}
SAMPLED = {"Qwen3-1.7B": workloads.QWEN3_1_7B if IS_FULL else workloads.SMALL}
SAMPLED |= {"two blocks, one with the delta rule": DELTA, "two blocks, without flash": CAPPED}
SHRINK = 1 if IS_FULL else 16  # of the rows
ROUNDING = 0.03  # how far bfloat16 may be from float32, as a share of a result's norm
_BEGAN, _SECONDS = time.monotonic(), 8 * 60


def random_model(config: dict[str, Any], lora: bool = False, **options: Any) -> tuple[hf.Model, Params, list[str]]:
    """The model, its weights on the device, and the names of those that are trained."""
    decoder, adapters = families.from_config(config), model.LoraConfig(16 * lora)
    shapes = model.layout(decoder, adapters)[1]
    trained = [name for name in shapes if not lora or ".lora_" in name]
    torch.manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        weight = torch.empty(shape, device=DEVICE, dtype=torch.float32 if name in trained else DTYPE)
        weights[name] = weight.normal_(1.0 if len(shape) == 1 else 0.0, 0.02)
    stages = model.as_under_autocast(model.stages(decoder, adapters, max_logits=2**28, **options), trained)
    return hf.Model(stages, shapes, lambda name, rows: weights[name][rows], decoder), weights, trained


def batch_of(shape: str, shrink: int = SHRINK) -> grad.Batch:
    return pack.to_device(pack.pack(workloads.rows(shape, FULL_SIZE["vocab_size"], shrink)), DEVICE)


def casting(dtype: torch.dtype) -> grad.Transport:
    return parallel.transport(parallel.World(0, 1, DEVICE), dtype)


def gradients(net: hf.Model, weights: Params, dtype: torch.dtype = DTYPE, **options: Any) -> Params:
    options.setdefault("transport", casting(dtype))
    return grad.value_and_grad(net.stages, weights, weights, [batch_of("GRPO", 2 * SHRINK)], **options)[2]


def distance(ours: Params, exact: Params) -> float:
    """The norm of all the differences, over the norm of all of `exact`."""
    apart = sum(float((ours[name].float() - exact[name]).norm()) ** 2 for name in exact)
    return (apart / sum(float(tensor.norm()) ** 2 for tensor in exact.values())) ** 0.5


def plain_gradients(net: hf.Model, weights: Params) -> Params:
    """By autograd alone, in float32: no hand-written pullback, and no flash."""
    batch, weights = batch_of("GRPO", 2 * SHRINK), {name: weight.float() for name, weight in weights.items()}
    return torch.func.grad(lambda weights: -grad.compose(net.stages, weights, batch).sum())(weights)


# Each check returns how far a path is from its reference, or None if this device has no such path.


def flash_attention() -> float | None:
    if not ON_GPU or torch.bfloat16 != DTYPE:
        return None
    shapes = [(32, 8, 128), (32, 8, 64), (8, 8, 96), (8, 4, 256)]
    scorings = [Scoring(1.0), Scoring(1.0, window=32)]
    cases = itertools.product(scorings, shapes, [False, True])
    return max(varlen.difference(scoring, *shape, DEVICE, DTYPE, sinks) for scoring, shape, sinks in cases)


def flash_decoding() -> float | None:
    if not ON_GPU or torch.bfloat16 != DTYPE:
        return None
    mixers = Attention(32, 8, 128), Attention(8, 8, 64, window=128, sinks=True), Attention(16, 4, 256)
    return max(attention.difference(mixer, attention.flash, DEVICE, DTYPE) for mixer in mixers)


def idle_experts() -> float:
    """The largest gradient of an expert that has had no token."""
    net, weights, _ = random_model(EXPERTS | {"num_experts_per_tok": 1})
    batch = pack.to_device(pack.pack([pack.Row([pack.marked_at_the_end([1, 2, 3])])]), DEVICE)
    grads = grad.value_and_grad(net.stages, weights, weights, [batch], transport=casting(torch.bfloat16))[2]
    sizes = grads["model.layers.0.mlp.experts.down_proj"].flatten(1).norm(dim=1).nan_to_num(1)
    return float(sizes.sort().values[-3])  # two tokens are computed


def the_head() -> float:
    vocab, width = FULL_SIZE["vocab_size"], FULL_SIZE["hidden_size"]
    inputs = {"x": torch.randn(256, width, device=DEVICE), "weight": 0.02 * torch.randn(vocab, width, device=DEVICE)}
    labels = torch.randint(vocab, (256,), device=DEVICE)

    def results(function: Callable[..., Tensor], dtype: torch.dtype) -> Params:
        out, pull = torch.func.vjp(function, *(tensor.bfloat16().to(dtype) for tensor in inputs.values()))[:2]
        return dict(zip(["out", *inputs], [out, *pull(torch.ones_like(out), create_graph=False)], strict=True))

    ours = results(lambda x, weight: head.logprobs(x, weight, labels), torch.bfloat16)
    exact = results(lambda x, weight: (x @ weight.T).log_softmax(1).gather(1, labels[:, None])[:, 0], torch.float32)
    return max(distance({name: ours[name]}, {name: exact[name]}) for name in exact)


def whole_step(config: dict[str, Any], dtype: torch.dtype, **options: Any) -> float:
    net, weights, _ = random_model(config, **options)
    return distance(gradients(net, weights, dtype), plain_gradients(net, weights))


def fused_kernels() -> float | None:
    """With each activation. It is infinite if a kernel has failed its first-use check, as it does with no compiler."""
    if not ON_GPU:
        return None
    configs = [TWO_BLOCKS | {"hidden_act": name} for name in ("silu", "gelu", "gelu_pytorch_tanh")]
    gap = max(whole_step(config, DTYPE) for config in configs)
    return gap if fusing._verdicts and all(fusing._verdicts.values()) else math.inf


def recomputation() -> float:
    net, weights, _ = random_model(TWO_BLOCKS)
    return distance(gradients(net, weights, remat=range(2)), gradients(net, weights))


def determinism() -> float:
    net, weights, _ = random_model(TWO_BLOCKS)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return distance(gradients(net, weights), gradients(net, weights))
    finally:
        torch.use_deterministic_algorithms(False)


def the_sampler(config: dict[str, Any], lora: bool = False, tokens: int = 20, cache_gb: float | None = None) -> float:
    """Log-probabilities from two turns on the cache, and again after an update, against passes over the finished rows.

    It is infinite if a graph or a fused kernel was refused.
    """
    net, weights, trained = random_model(config, lora)
    net, ours, exact = net._replace(session=Session(lasting_bytes=math.inf)), [], []
    for _ in range(2):
        prompts = [[*range(1, 100), *range(own, 2 * own)] for own in (3, 80, 80, 80)]
        with decoding.session(net, has_turns=True) as within:
            for _ in range(2):
                seeds = [[i] for i in range(len(prompts))]
                ways = [(1, 1, 0), (0, 1, 0), (1, 0.9, 0), (1, 1, 50)]  # temperature, top-p and top-k
                settings = [decoding.SampleConfig(tokens, *way, cache_gb) for way in ways]
                replies = decoding.sample(within, weights, prompts, seeds, [], settings, casting(DTYPE))
                prompts = [prompt + reply.ids for prompt, reply in zip(prompts, replies, strict=True)]
                rows = [pack.Row([pack.Tokens(np.array(x), np.arange(len(x)) >= len(x) - tokens)]) for x in prompts]
                batch = pack.to_device(pack.pack(rows), DEVICE)
                exact += grad.forward(net.stages, weights, batch, casting(torch.float32)).tolist()
                ours += [logprob for reply in replies for logprob in reply.logprobs]
        torch._foreach_mul_([weights[name] for name in trained], 1.1)
    was_refused = net.session.graphs_failed or not all(fusing._verdicts.values())
    return math.inf if was_refused else float(np.abs(np.subtract(ours, exact)).mean())


def profiler_windows() -> float:
    """How many of the windows' files are missing or have no events. NVTX leaves none: it must only not raise."""
    net, weights, _ = random_model(TWO_BLOCKS)
    config = profile.ProfileConfig(nvtx=(1, 1) if ON_GPU else None, memory=(2, 2), trace=(3, 3))
    with tempfile.TemporaryDirectory() as folder:
        windows = profile.windows(config, Path(folder), 0, 1, DEVICE, 1)
        for step in (1, 2, 3):
            for window in windows:
                window(Event("pre_training_step", step, 1))
            gradients(net, weights, span=profile.span)
            for window in windows:
                window(Event("post_training_step", step, 1))
        has_trace = any(json.loads(path.read_text())["traceEvents"] for path in Path(folder).glob("trace*"))
        has_memory = any(b"alloc" in path.read_bytes() for path in Path(folder).glob("memory*"))
    return 2 - has_trace - has_memory


def collectives() -> float:
    """One rank's all-reduce, and its all-gather and reduce-scatter under --shard."""
    net, weights, _ = random_model(TWO_BLOCKS)
    exact = gradients(net, weights)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        world = parallel.World(0, 1, DEVICE, dist.device_mesh.init_device_mesh(DEVICE.type, (1,)))
        shards = {name: parallel.from_rows(world, weight, weight.shape) for name, weight in weights.items()}
        sharded = distance(gradients(net, shards, transport=parallel.transport(world, DTYPE)), exact)
        replicated = parallel.transport(parallel.World(0, 2, DEVICE), DTYPE)
        return max(sharded, distance(gradients(net, weights, transport=replicated), exact))
    finally:
        dist.destroy_process_group()


CHECKS: dict[str, tuple[Callable[[], float | None], float]] = {
    "flash attention": (flash_attention, 0.02),
    "head in bfloat16": (the_head, 0.02),
    "step in float32, by the reference attention": (partial(whole_step, TWO_BLOCKS, torch.float32), 1e-4),
    "step in bfloat16": (partial(whole_step, TWO_BLOCKS, torch.bfloat16), ROUNDING),
    "fused kernels": (fused_kernels, ROUNDING),
    "step with joined adapters": (partial(whole_step, TWO_BLOCKS, DTYPE, lora=True), ROUNDING),
    "recomputing one block of two": (recomputation, ROUNDING),
    "experts in bfloat16": (partial(whole_step, EXPERTS, torch.bfloat16), 0.2),  # rounding sends a few tokens elsewhere
    "idle experts": (idle_experts, 0),
    "sinks in bfloat16": (partial(whole_step, SINKS, torch.bfloat16), 2 * ROUNDING),
    "delta rule in float32": (partial(whole_step, DELTA, torch.float32), 1e-3),
    "flash decoding": (flash_decoding, 0.02),
    # For these, the distance is the mean between log-probabilities.
    "sampler": (partial(the_sampler, TWO_BLOCKS), 0.1),
    "sampler with LoRA": (partial(the_sampler, TWO_BLOCKS, lora=True), 0.1),
    "sampler whose cache runs out": (partial(the_sampler, TWO_BLOCKS, tokens=600 // SHRINK, cache_gb=0.02), 0.1),
    "sampler with the delta rule": (partial(the_sampler, DELTA), 0.1),
    "sampler with sinks and a window": (partial(the_sampler, SINKS), 0.1),
    "sampler with capped scores": (partial(the_sampler, CAPPED), 0.1),
    "determinism": (determinism, 0),
    "profiler windows": (profiler_windows, 0),
    "one-rank collectives": (collectives, ROUNDING),
    "--compile": (partial(whole_step, TWO_BLOCKS, DTYPE, compile=True), ROUNDING),
}


def _clean_up() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def run_check(name: str) -> harness.Result:
    check, limit = CHECKS[name]
    try:
        gap = check()
        verdict = "not on this device" if gap is None else "ok" if gap <= limit else "FAILED"
    except Exception:
        traceback.print_exc()
        gap, verdict = None, "FAILED"
    print(f"{name}: {verdict}", flush=True)  # after some errors a GPU is of no more use, and no table would follow
    _clean_up()
    return {"check": name, "distance": "" if gap is None else f"{gap:.1e}", "limit": limit, "result": verdict}


# Timing


def our_step(config: dict[str, Any], lora: bool, shape: str) -> tuple[Callable[[], object], float]:
    """A step, and the FLOPs in it."""
    net, weights, trained = random_model(config, lora)
    params, optimizer, batch = (
        {name: weights[name] for name in trained},
        optim.adamw(optim.OptimConfig()),
        batch_of(shape),
    )
    moments = optimizer.init(params)

    def step() -> None:
        grads = grad.value_and_grad(net.stages, weights, trained, [batch], transport=casting(DTYPE))[2]
        norm = parallel.global_norm(parallel.World(0, 1, DEVICE), grads)
        optim.scaled_update(optimizer, 1 / norm, grads, moments, params, 1e-5)

    assert net.arch
    return step, flops.counter(net.arch, model.layout(net.arch, model.LoraConfig(16 * lora)), trained, remat_blocks=0)(
        batch
    )


def their_step(config: dict[str, Any], lora: bool, shape: str) -> Callable[[], object]:
    """Under LoRA all weights have the compute type. In full, they are float32 under autocast, as ours are."""
    net = workloads.peer(config, lora, False, DEVICE, DTYPE if lora else torch.float32)
    params = [weight for weight in net.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(params, 1e-5, fused=True)
    batches = workloads.peer_batches(workloads.rows(shape, config["vocab_size"], SHRINK), 4096 // SHRINK, DEVICE)

    def step() -> None:
        for batch in batches:
            with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
                loss = workloads.peer_loss(net, batch)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _timed(step: Callable[[], object]) -> tuple[float, float]:
    """The median seconds of three steps after the first, and the peak in GB."""
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        step()
        if ON_GPU:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return sorted(seconds[1:])[1], harness.peak_gb()


def compare(name: str, config: dict[str, Any], lora: bool, shape: str) -> harness.Result:
    row = {"model": name, "training": "LoRA" if lora else "full", "rows": shape}
    row |= dict.fromkeys(["ms", "unfused ms", "TFLOP/s", "MFU", "peak GB", "step's GB", "counted"], "")
    row |= dict.fromkeys(["peer's ms", "peer's GB", "ratio"], "")
    peak = profile.peak_tflops(torch.cuda.get_device_name()) if ON_GPU else None
    try:
        step, flops = our_step(config, lora, shape)
        state_gb = torch.cuda.memory_allocated() / 1e9
        seconds, gb = _timed(step)
        with mock.patch.dict(fusing._verdicts, dict.fromkeys(fusing._verdicts, False)):
            row["unfused ms"] = f"{1e3 * _timed(step)[0]:.0f}"
        if IS_FULL:  # a job is fitted into the card by this count
            row["step's GB"] = f"{gb - state_gb:.1f}"
            row["counted"] = f"{simulate.ours(config, shape, lora, remat=False) / 1e9:.1f}"
        del step
        _clean_up()
        rate = flops / seconds / 1e12
        row |= {"ms": f"{1e3 * seconds:.0f}", "TFLOP/s": f"{rate:.3g}", "peak GB": f"{gb:.1f}"}
        row["MFU"] = f"{rate / peak:.0%}" if peak else "unknown"
        their_seconds, gb = _timed(their_step(config, lora, shape))
        row |= {"peer's ms": f"{1e3 * their_seconds:.0f}", "peer's GB": f"{gb:.1f}"}
        row["ratio"] = f"{their_seconds / seconds:.2f}x"
    except torch.OutOfMemoryError:
        row["ratio"] = "out of memory"
    except Exception:
        traceback.print_exc()
        row["ratio"] = "FAILED"
    return row


def sampling(name: str, rows: int, lora: bool) -> harness.Result:
    """Groups of up to 8 on prompts of 256 tokens, as in GRPO. The first call, which captures, is not timed."""
    net, weights, _ = random_model(SAMPLED[name], lora)
    net, config = net._replace(session=Session(lasting_bytes=math.inf)), decoding.SampleConfig(1024 // SHRINK)
    prompts, seeds = [[1 + i // 8] * (256 // SHRINK) for i in range(rows)], [[i] for i in range(rows)]
    decoding.sample(net, weights, prompts, seeds, [], config, casting(DTYPE))
    began = time.perf_counter()
    decoding.sample(net, weights, prompts, seeds, [], config, casting(DTYPE))
    token = (time.perf_counter() - began) / config.max_new_tokens
    row = {"sampling": name if IS_FULL else "small", "LoRA": lora, "rows": rows}
    return row | {"ms a token": f"{1e3 * token:.2f}", "tokens/s": f"{rows / token:,.0f}"}


def _seconds_left() -> float:
    return _SECONDS - (time.monotonic() - _BEGAN)


def main() -> None:
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU, at a small size'}; torch {torch.__version__}\n")
    results = [run_check(name) for name in CHECKS if name != "--compile" or "--no-compile" not in sys.argv]
    harness.table(results)
    print()
    timings = [(name, 64, False) for name in SAMPLED] + [("Qwen3-1.7B", 64, True), ("Qwen3-1.7B", 1, False)]
    harness.table([sampling(*timing) for timing in timings])
    _clean_up()
    cases = [("Qwen3-8B", True, "even"), ("Llama-3.2-1B", False, "even"), ("Qwen3-8B", True, "GRPO")]
    cases += [("Llama-3.2-1B", True, "even"), ("Llama-3.2-1B", False, "tool calls"), ("Qwen3-8B", True, "mixed")]
    rows = []
    for name, lora, shape in cases if IS_FULL else [("small", *case[1:]) for case in cases[:3]]:
        if _seconds_left() > 60:
            rows.append(compare(name, workloads.MODELS.get(name, workloads.SMALL), lora, shape))
            _clean_up()
    print(f"\n{len(rows)} timing(s) fitted into the time; 4,096 computed tokens a step on a GPU.\n")
    if rows:
        harness.table(rows)
    sys.exit(any("FAILED" in row.values() for row in results + rows))


if __name__ == "__main__":
    main()
