"""Profiling windows and the speed monitor."""

import json
import pickle
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import kit
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hooks
import profile
from layers.fast import varlen


def spans(out="run"):
    [path] = Path(out, "profile").glob("trace*.json")
    events = json.loads(path.read_text())["traceEvents"]
    assert any(event["name"] == "aten::mm" for event in events)
    return Counter(event["name"] for event in events if event.get("cat") == "user_annotation")


def allocations():
    [path] = Path("run/profile").glob("memory*.pickle")
    return pickle.loads(path.read_bytes())


@pytest.mark.slow
def test_our_profile_py_breaks_neither_cprofile_nor_compile(flags):
    check = "import profile, cProfile, torch; cProfile.run('1'); "
    check += "print(torch.compile(torch.neg, backend='eager')(torch.ones(())))"
    done = subprocess.run([sys.executable, "-c", check], cwd=kit.ROOT, capture_output=True, text=True)
    assert "function calls" in done.stdout and "tensor(-1.)" in done.stdout, done.stderr
    for folder in (kit.ROOT, Path.cwd()):  # from elsewhere, Python's own `profile` is imported first
        out = Path(f"from_{folder.name}").resolve()
        command = [sys.executable, "-m", "cProfile", "-o", f"{out}.prof", *kit.command(*flags, "--out", out)[1:]]
        subprocess.run(command, cwd=folder, check=True)
        assert kit.weights(out) and Path(f"{out}.prof").stat().st_size


def test_overlapping_windows_hold_exactly_their_steps(flags, capsys):
    windows = [
        "--profile.trace",
        3,
        4,
        "--profile.memory",
        4,
        4,
        "--profile.nvtx",
        1,
        4,
        "--profile.memory-entries",
        300,
    ]
    kit.run(*flags, "--epochs", 2, *windows)
    once, twice = ["step 3", "step 4", "validation", "saving"], ["data", "forward", "backward", "update"]
    assert spans() == Counter(once + 2 * twice)
    [history] = allocations()["device_traces"]
    assert len(history) == 300 and {entry["action"] for entry in history} == {"alloc", "free_completed"}
    assert any("/layers/" in frame["filename"] for entry in history for frame in entry["frames"])
    assert any(entry["size"] == 50 * 32 * 4 for entry in history if entry["action"] == "alloc")  # an MLP's gradient
    assert "--profile.nvtx needs an NVIDIA GPU" in capsys.readouterr().err
    kit.run(*flags, "--epochs", 2, "--out", "plain")
    kit.assert_identical("run", "plain")


def test_running_out_of_memory_closes_the_windows_and_names_the_flags(flags):
    with pytest.raises(RuntimeError) as caught:
        kit.run(
            *flags, "--profile.trace", 2, 9, "--profile.memory", 1, 9, hooks=[kit.at(2, lambda: torch.empty(2**50))]
        )
    assert "--micro-tokens" in caught.value.__notes__[0] and "--remat" in caught.value.__notes__[0]
    assert spans()["step 2"] == 1 and allocations()["device_traces"][0]


def test_resuming_inside_a_window_and_windows_that_never_open(flags, capsys):
    kit.run(*flags, hooks=[kit.at(1, hooks.Request.SUSPEND)])
    kit.run(*flags, "--profile.trace", 1, 2, "--profile.memory", 7, 8)
    assert [name for name in spans() if name.startswith("step")] == ["step 2"]
    assert "--profile.memory 7 8 will never open" in capsys.readouterr().err


def test_the_order_of_the_cuda_calls(monkeypatch):
    calls = []

    @contextmanager
    def emit_nvtx():
        calls.append("ranges on")
        yield
        calls.append("ranges off")

    monkeypatch.setattr(torch.autograd.profiler, "emit_nvtx", emit_nvtx)
    for path in ("synchronize", "profiler.start", "profiler.stop", "memory._dump_snapshot"):
        monkeypatch.setattr(f"torch.cuda.{path}", lambda *arguments, path=path: calls.append(path))
    monkeypatch.setattr(torch.cuda.memory, "_record_memory_history", lambda **options: calls.append(options))
    config = profile.ProfileConfig(nvtx=(2, 2), memory=(2, 9), ranks=(1,), memory_entries=5)
    assert not profile.windows(config, Path("profile"), 0, 2, torch.device("cuda"), 1)
    windows = profile.windows(config, Path("profile"), 1, 2, torch.device("cuda"), 1)
    with hooks.running(windows, hooks.Event("pre_training", 0, 1, total_steps=3)) as emit:
        for step in (1, 2, 3):
            emit("pre_training_step", step=step)
            calls.append(step)
            emit("post_training_step", step=step)
    opening = ["synchronize", "profiler.start", "ranges on", {"max_entries": 5}]
    assert calls == [1, *opening, 2, "ranges off", "profiler.stop", 3, "memory._dump_snapshot", {"enabled": None}]


@pytest.mark.parametrize(
    "options", [[], ["--remat"], ["--lora.rank", 4], ["--model.freeze", "*.0.*", "*embed*"]], ids=str
)
def test_the_speed_monitor_counts_the_work_really_done(options, flags, models, monkeypatch):
    """torch counts the matrix products. For attention, count the query and key pairs that each call leaves unmasked."""
    flags += ["--model.source", models("qwen2"), "--batch-size", 1, "--max-steps", 2]  # one of its layers has a window
    attention, attend = [], varlen._fused_tile

    def counting(scoring, mask, q, *others):
        product = 2 * q.shape[1] * q.shape[3] * int(mask.isfinite().sum())
        attention.append(2 * product)
        out, pullback = attend(scoring, mask, q, *others)
        return out, lambda *given: attention.append(4 * product) or pullback(*given)  # each product has two gradients

    monkeypatch.setattr(varlen, "_fused_tile", counting)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **options: 2 * a[0] * a[1] * b[1]}
    counter = FlopCounterMode(display=False, custom_mapping=in_place)
    count = [
        kit.at(2, lambda: counter.__enter__() and attention.clear(), "pre_training_step"),
        kit.at(2, lambda: counter.__exit__(None, None, None)),
    ]
    kit.run(*flags, *options, "--profile.peak-tflops", 2, "--data.val", hooks=count)
    first, second = kit.lines("run/metrics.jsonl")[:2]
    counted = sum(n for operator, n in counter.get_flop_counts()["Global"].items() if "mm" in str(operator))
    assert second["train/flops"] == counted + sum(attention) and len(set(attention)) > 1
    assert second["train/mfu"] == pytest.approx(second["train/flops"] / second["train/step_seconds"] / 2e12)
    assert second["train/tokens"] > second["train/computed_tokens"] > second["train/trained_tokens"]
    assert "train/tokens_per_second" not in first and 0 < second["train/data_wait_share"] < 1


def test_peaks_by_device_name():
    peaks = {
        "NVIDIA A100-SXM4-80GB": 312,
        "NVIDIA H100 80GB HBM3": 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA H100 NVL": 835,
    }
    peaks |= {"NVIDIA GB200": 2500, "NVIDIA B200": 2250, "AMD Instinct MI300X": 1300, "NVIDIA RTX A1000": None}
    peaks |= {"NVIDIA RTX PRO 6000 Blackwell Server Edition": 504, "NVIDIA L40S": 362, "NVIDIA L40": None}
    assert {name: profile.peak_tflops(name) for name in peaks} == peaks
