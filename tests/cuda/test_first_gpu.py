"""bench/device.py, at its small size."""

import sys

import kit
import pytest
from kit_cuda import standin


def test_its_checks_pass_and_it_times_the_sampler(monkeypatch):
    monkeypatch.syspath_prepend(kit.ROOT / "bench")
    monkeypatch.setattr(sys, "argv", ["device.py", "--small"])
    device = pytest.importorskip("device")
    # The stand-in has no compiler and no profilers, and test_jobs.py has its collectives.
    left_out = ["--compile", "profiler windows", "one-rank collectives"] if standin else []
    results = [device.run_check(name) for name in device.CHECKS if name not in left_out]
    assert [result for result in results if result["result"] != "ok"] == []
    assert float(device.sampling("Qwen3-1.7B", 2, lora=True)["ms a token"]) > 0
