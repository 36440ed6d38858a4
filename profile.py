"""Profiling windows (NVTX, memory, trace) and the speed monitor. All of them are hooks."""


def __getattr__(name: str) -> object:
    """In a checkout, this file hides Python's own `profile`, which cProfile, and so torch, needs. Give them its names.

    This stands above the imports, because importing torch may call it.
    """
    import runpy
    import sysconfig

    if name not in ("run", "runctx", "_Utils", "Profile"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return runpy.run_path(f"{sysconfig.get_path('stdlib')}/profile.py")[name]


import pickle
import resource
import sys
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import nvtx
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hooks import Event, Hook, Metrics
from safeio import FloatAbove0, IntFrom1, check_types, require, warn

# Dense bfloat16 TFLOP/s. The first entry whose words are all in the device's name applies.
PEAK_TFLOPS = {
    **{"A100": 312, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "GB200": 2500, "B200": 2250},
    **{"RTX PRO 6000": 504, "L40S": 362, "MI300X": 1300},
}


@dataclass(frozen=True)
class ProfileConfig:
    """Profilers. A window is steps FIRST to LAST, both included; files go to OUT/profile."""

    nvtx: tuple[int, int] | None = None
    """Capture these steps under `nsys profile --capture-range=cudaProfilerApi`."""
    memory: tuple[int, int] | None = None
    """Record these steps' allocations, for pytorch.org/memory_viz."""
    trace: tuple[int, int] | None = None
    """Write a Chrome trace of these steps, for ui.perfetto.dev."""
    ranks: tuple[int, ...] = (0,)
    """The ranks that profile."""
    memory_entries: IntFrom1 = 100_000
    """The memory record keeps this many of the latest allocations and frees."""
    peak_tflops: FloatAbove0 | None = None
    """One device's peak TFLOP/s, for MFU. None: known for common GPUs in bfloat16."""

    def __post_init__(self) -> None:
        check_types(self, "profile.")
        for name in ("nvtx", "memory", "trace"):
            first, last = getattr(self, name) or (1, 1)
            require(1 <= first <= last, f"--profile.{name} takes steps FIRST LAST, with 1 <= FIRST <= LAST")


@contextmanager
def span(name: str) -> Iterator[None]:
    """Name a stretch of work, in Nsight and in the Chrome trace."""
    with nvtx.annotate(name), torch.profiler.record_function(name):
        yield


@contextmanager
def _nvtx(operators: bool) -> Iterator[None]:
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx() if operators else nullcontext():
        yield


def _trace(path: Path) -> torch.profiler.profile:
    return torch.profiler.profile(acc_events=True, on_trace_ready=lambda done: done.export_chrome_trace(str(path)))


@contextmanager
def _cuda_memory(path: Path, entries: int) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=entries)
    try:
        yield
    finally:
        torch.cuda.memory._dump_snapshot(str(path))
        torch.cuda.memory._record_memory_history(enabled=None)


class _CpuMemory(TorchDispatchMode):
    """The CPU allocator keeps no history, so watch the tensors that operators make, and write CUDA's snapshot form."""

    def __init__(self, path: Path, entries: int) -> None:
        super().__init__()
        self.path, self.history = path, deque[dict[str, Any]](maxlen=entries)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if not any(output.alias_info for output in operator._schema.returns):  # views and in-place results are not new
            for tensor in tree_leaves(result):
                if type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.nbytes and tensor.is_cpu:
                    self._record(str(operator), tensor.untyped_storage(), tree_leaves(args))
        return result

    def _record(self, operator: str, storage: Any, inputs: list[Any]) -> None:
        if any(
            type(x) is torch.Tensor and x.layout == torch.strided and x.untyped_storage() is storage for x in inputs
        ):
            return
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(2))]
        ours = [(code, line) for code, line in stack if "/torch/" not in code.co_filename][:8]
        frames = [{"name": code.co_name, "filename": code.co_filename, "line": line} for code, line in ours]
        frames = [{"name": operator, "filename": "", "line": 0}, *frames]
        entry = {"addr": storage.data_ptr(), "size": storage.nbytes(), "stream": 0, "frames": frames}
        self.history.append(entry | {"action": "alloc", "time_us": time.time_ns() // 1000})
        weakref.finalize(storage, self.history.append, entry | {"action": "free_completed"})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.path.write_bytes(pickle.dumps({"segments": [], "device_traces": [list(self.history)]}))


def _window(steps: tuple[int, int], flag: str, record: Callable[[], AbstractContextManager[Any]]) -> Hook:
    """Keep `record()` open from before step FIRST's data is fetched until step LAST, or the run, ends."""
    (first, last), opened, stack = steps, False, ExitStack()

    def hook(event: Event) -> None:
        nonlocal opened
        if event.name == "pre_training" and (first > event.total_steps or last <= event.step):
            steps_left = f"{event.step + 1} to {event.total_steps}"
            warn(f"{flag} {first} {last} will never open: this run has steps {steps_left}", every_rank=True)
        elif event.name == "pre_training_step" and first <= event.step <= last and not opened:
            opened = True
            stack.enter_context(record())
        elif event.name == "post_training" or (event.name == "post_training_step" and event.step == last):
            stack.close()

    return hook


def windows(config: ProfileConfig, folder: Path, rank: int, ranks: int, device: torch.device, start: int) -> list[Hook]:
    """The hooks for this rank's windows. `start` is the first step that this process will run."""

    def path(kind: str, steps: tuple[int, int], suffix: str) -> Path:
        folder.mkdir(exist_ok=True)
        return folder / f"{kind}_steps{max(steps[0], start)}-{steps[1]}_rank{rank}.{suffix}"

    if (config.nvtx or config.memory or config.trace) and not set(config.ranks) <= set(range(ranks)):
        warn(f"--profile.ranks: this run has ranks 0 to {ranks - 1}, so a window on any other will never open")
    hooks = []
    if config.nvtx and device.type != "cuda":
        warn("--profile.nvtx needs an NVIDIA GPU and `nsys profile --capture-range=cudaProfilerApi`; training goes on")
    elif config.nvtx:
        overlap = config.trace and config.trace[0] <= config.nvtx[1] and config.nvtx[0] <= config.trace[1]
        if overlap:
            warn("--profile.nvtx gets no operator ranges where a trace overlaps it")
        hooks.append(_window(config.nvtx, "--profile.nvtx", partial(_nvtx, not overlap)))
    if config.memory:
        recorder = _cuda_memory if device.type == "cuda" else _CpuMemory
        record = partial(recorder, path("memory", config.memory, "pickle"), config.memory_entries)
        hooks.append(_window(config.memory, "--profile.memory", record))
    if config.trace:
        hooks.append(_window(config.trace, "--profile.trace", partial(_trace, path("trace", config.trace, "json"))))
    return hooks if rank in config.ranks else []


def peak_tflops(device_name: str) -> float | None:
    words = set(device_name.upper().replace("-", " ").replace("GH200", "H200").split())
    return next((peak for name, peak in PEAK_TFLOPS.items() if words >= set(name.upper().split())), None)


def _peak_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def speed_monitor(config: ProfileConfig, ranks: int, device: torch.device, dtype: torch.dtype) -> Hook:
    """Add each step's speed to its metrics. A process's first step is left out: it pays for warming up."""
    known = device.type == "cuda" and dtype == torch.bfloat16
    peak = config.peak_tflops or (peak_tflops(torch.cuda.get_device_name(device)) if known else None)

    def hook(event: Event) -> Metrics | None:
        if event.name != "post_training_step" or event.step == event.resumed_from + 1:
            return None
        metrics, seconds = event.metrics, event.metrics["train/step_seconds"]
        kinds = ("tokens", "computed_tokens", "trained_tokens")
        speed = {f"{kind}_per_second": metrics[f"train/{kind}"] / seconds for kind in kinds}
        if "train/sampled_tokens" in metrics:  # most of such a step is sampling, also for rows that are not trained
            speed["tokens_per_second"] = metrics["train/sampled_tokens"] / seconds
        speed["data_wait_share"] = metrics["train/data_seconds"] / seconds
        speed["peak_memory_gb"] = _peak_memory(device) / 1e9
        if metrics["train/flops"]:
            speed["tflops_per_device"] = metrics["train/flops"] / seconds / ranks / 1e12
            speed |= {"mfu": speed["tflops_per_device"] / peak} if peak else {}
        return speed

    return hook
