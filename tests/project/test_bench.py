"""The tools in bench/ that count a full-sized model on the meta device, or check a first GPU."""

import os
import subprocess
import sys

import kit
import pytest
import torch

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(kit.ROOT / "bench")
    yield
    for name in ("harness", "workloads", "simulate"):
        sys.modules.pop(name, None)


@pytest.mark.slow
def test_half_of_llama_3_8b_on_the_meta_device_stays_within_its_counts(bench):
    import simulate
    import workloads

    config = workloads.MODELS["Llama-3-8B"] | {"num_hidden_layers": 16}
    ratios = simulate.ratios(config)
    assert all(ratio <= most for ratio, most in zip(ratios.values(), [1.15, 1.15, 0.56], strict=True))


def test_the_activations_of_qwen3_5_4b_stay_under_25_gb(bench):
    import simulate
    import workloads

    config = workloads.MODELS["Qwen3.5-4B"]
    four, eight = (simulate.ours(config | {"num_hidden_layers": n}, "even", lora=True, remat=False) for n in (4, 8))
    assert four + 7 * (eight - four) < 25e9


def test_the_peers_adapters_are_counted_in_the_dtype_of_ours(bench):
    import workloads

    peer = workloads.peer(workloads.SMALL, True, False, torch.device("meta"), torch.bfloat16)
    assert {weight.dtype for weight in peer.parameters()} == {torch.bfloat16}


@pytest.mark.slow
def test_the_check_for_a_first_gpu_passes_here_without_our_smaller_dependencies():
    program = "import runpy, sys; sys.modules.update(tyro=None, tomli_w=None, nvtx=None); "
    program += "runpy.run_module('device', run_name='__main__')"
    command = [sys.executable, "-c", program, "--no-compile"]
    done = subprocess.run(command, cwd=kit.ROOT / "bench", capture_output=True, text=True, env=os.environ | ONE_THREAD)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| ok |") >= 8 and done.stdout.count("x |") >= 3
