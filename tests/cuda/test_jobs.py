"""Whole jobs on the device: each recipe trains, resumes, samples and evaluates, with the CPU's float32 numbers."""

import gc
import json
import os
import runpy
import sys
from pathlib import Path

import bitsandbytes
import kit
import kit_recipes
import pytest
import torch
from kit_cuda import assert_alike, counted, on_the_cpu, standin

import export
import sample
from hooks import Request

RECIPES = ["sft", *kit_recipes.EXTRAS]


@pytest.fixture
def run(flags, setups):
    def run(recipe, *more, hooks=()):
        if recipe == "sft":
            return kit.run(*flags, "--val.generate", 2, "--val.max-new-tokens", 4, *more, hooks=hooks)
        return kit_recipes.run(recipe, *setups[recipe], *kit_recipes.EXTRAS[recipe], *more, hooks=hooks)

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_has_the_cpus_numbers_and_resumes(recipe, run):
    devices = set()

    def watch(event):
        devices.update(weight.device.type for weight in event.state.params.values())

    exact = ["--dtype", "float32", "--optim.lr", 1e-4, "--max-steps", 2, "--log.conversations", 4]
    with on_the_cpu():
        run(recipe, *exact, "--out", "cpu")
    run(recipe, *exact, hooks=[watch, kit.at(1, Request.SUSPEND)])
    run(recipe, *exact, hooks=[watch])
    assert devices == {"cuda"}
    assert_alike("run", "cpu", ["train/loss", "train/grad_norm", "train/tokens", "val/loss"], 1e-3)
    replies = [
        [(row["text"], row.get("reply")) for row in kit.lines(f"{out}/conversations.jsonl")] for out in ("run", "cpu")
    ]
    assert replies[0] == replies[1]


def test_grpos_newer_options_and_adapters_on_experts(run, models):
    flags = ["--model.source", models("mixtral"), "--lora.rank", 2, "--lora.experts", "--max-steps", 2, "--data.val"]
    flags += ["--grpo.entropy", 0.1, "--grpo.float32-logits", "--grpo.loss", "cispo", "--optim.lr", 1e-3]
    with on_the_cpu():
        run("grpo", *flags, "--dtype", "float32", "--out", "cpu")
    run("grpo", *flags, "--dtype", "float32")
    assert_alike("run", "cpu", ["train/loss", "train/grad_norm"], 1e-3)
    run("grpo", *flags, "--out", "half")
    assert 0 < kit.curve("half", "train/logprob_gap")[2] < 0.1


@pytest.mark.parametrize("recipe", RECIPES)
def test_in_bfloat16_each_recipe_resumes_bit_for_bit(recipe, run):
    flags = ["--deterministic", "--max-steps", 2]
    run(recipe, *flags, "--out", "whole")
    run(recipe, *flags, hooks=[kit.at(1, Request.SUSPEND)])
    run(recipe, *flags)
    kit.assert_identical("run", "whole")
    assert json.loads(Path("run/checkpoints/step_2/info.json").read_text())["compute_dtype"] == "bfloat16"


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_evaluates_as_on_the_cpu(recipe, run):
    flags = ["--val.only", "--dtype", "float32", *["--dpo.loss", "simpo"] * (recipe == "dpo"), "--lora.rank", 0]
    with on_the_cpu():
        run(recipe, *flags, "--out", "cpu")
    run(recipe, *flags)
    assert_alike("run", "cpu", ["val/reward" if recipe == "grpo" else "val/loss"], 1e-3)


@counted
@pytest.mark.parametrize(("recipe", "waits", "launches"), [("sft", 2, 320), ("dpo", 4, 360), ("reward", 4, 420)])
def test_a_step_has_few_waits_and_launches(recipe, waits, launches, run):
    at = {}

    def watch(event):
        at[event.name, event.step] = counts.waits.copy(), counts.launches.total()

    with standin.counting() as counts:
        run(recipe, "--max-steps", 2, "--deterministic", hooks=[watch])  # so no other thread loads the next rows
    before, after = at["pre_training_step", 2], at["post_training_step", 2]
    assert (after[0] - before[0]).total() <= waits, after[0] - before[0]
    assert after[1] - before[1] <= launches and not counts.faults


@counted
def test_an_older_card_trains_in_float32(run):
    with on_the_cpu():
        run("sft", "--out", "cpu")
    with standin.playing("V100"):
        run("sft")
    assert_alike("run", "cpu", ["train/loss", "val/loss"], 1e-3)


def test_sample_py_answers_as_on_the_cpu(models, capsys):
    options = {"prompt": "why", "temperature": 0, "max_new_tokens": 20, "dtype": "float32"}
    with on_the_cpu():
        sample.run(str(models()), **options)
    expected = capsys.readouterr().out
    sample.run(str(models()), **options)
    assert capsys.readouterr().out == expected


def test_a_4_bit_export_is_merged_into_the_weights_that_were_trained(flags, monkeypatch):
    def rounding_otherwise_on_a_cpu(x, quantize=bitsandbytes.functional.quantize_4bit, **options):
        return quantize(x if x.is_cuda else 1.01 * x, **options)

    flags += ["--model.quantize", "nf4", "--lora.rank", 2, "--dtype", "float32", "--max-steps", 1]
    kit.run(*flags, "--out", "plain")
    monkeypatch.setattr(bitsandbytes.functional, "quantize_4bit", rounding_otherwise_on_a_cpu)
    kit.run(*flags)
    export.run(Path("run/checkpoints/step_1"), Path("again/export"))
    torch.testing.assert_close(kit.weights("run"), kit.weights("plain"))
    torch.testing.assert_close(kit.weights("again"), kit.weights("plain"))


@pytest.mark.parametrize("own", [{}, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, {"PYTORCH_CUDA_ALLOC_CONF": ""}])
def test_segments_expand_unless_the_user_has_set_the_allocator(own, flags, monkeypatch):
    others = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    monkeypatch.setattr(os, "environ", others | own)
    kit.run(*flags, "--dryrun")
    found = {name: value for name, value in os.environ.items() if "ALLOC_CONF" in name}
    assert found == (own or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def test_segments_do_not_expand_under_wsl2(flags, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name})
    monkeypatch.setattr("platform.release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    kit.run(*flags, "--dryrun")
    assert not any("ALLOC_CONF" in name for name in os.environ)


@counted
@pytest.mark.parametrize(
    ("ranks", "options"), [(2, []), (2, ["--shard"]), (4, ["--shard", "--shard-over", 2])], ids=str
)
def test_several_ranks_give_the_cpus_run(ranks, options, flags):
    flags += [
        "--dtype",
        "float32",
        "--optim.lr",
        1e-3,
        "--micro-tokens",
        60,
        "--val.generate",
        3,
        "--val.max-new-tokens",
        3,
    ]
    kit.cli(kit.ROOT / "train.py", *flags, *options, ranks=ranks, script=kit.ROOT / "tests/standin/__main__.py")
    with on_the_cpu():
        kit.run(*flags, "--out", "cpu")
    assert_alike("run", "cpu", ["train/loss", "train/grad_norm", "val/loss"], 1e-3)


@pytest.mark.skipif("standin" in sys.modules, reason="the stand-in has neither a compiler nor profilers")
def test_compile_and_the_profilers(flags):
    with on_the_cpu():
        kit.run(*flags, "--out", "cpu")
    kit.run(*flags, "--compile", "--profile.memory", 2, 2, "--profile.trace", 2, 2)
    assert_alike("run", "cpu", ["train/loss"], 0.03)
    assert len(list(Path("run/profile").iterdir())) == 2


@pytest.mark.parametrize("recipe", ["sft", "grpo", "distill"])
def test_a_run_leaves_no_tensor_on_the_device_however_it_ends(recipe, run, monkeypatch):
    def on_the_device():
        return {id(x): x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cuda}

    def left_over():
        return sum(x.numel() for key, x in on_the_device().items() if key not in before)

    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    before, flags, frequencies = on_the_device(), ["--max-steps", 2, "--lora.rank", 2], 128  # RoPE's stay cached
    with pytest.raises(ZeroDivisionError) as kept:  # as a notebook keeps the last error
        run(recipe, *flags, hooks=[kit.at(1, lambda: 1 / 0)])
    assert "1 / 0" in kept.value.__notes__[0] and left_over() < frequencies
    state = run(recipe, *flags)
    assert 0 <= left_over() - sum(x.numel() for x in (state.params | state.opt_state).values()) < frequencies
    del state
    assert left_over() < frequencies


def test_a_feeds_copy_of_the_weights_follows_them_to_the_device_and_its_other_tensors_stay(flags):
    feed = runpy.run_path(str(kit.ROOT / "tests/fixtures/v3/remembering.py.txt"))["make_feed"]
    with on_the_cpu():
        kit.run(*flags, feed=feed, hooks=kit.at(1, Request.SUSPEND))
    state = kit.run(*flags, feed=feed).feed_state
    assert all(x.is_cuda for x in state["average"].values()) and not any(x.is_cuda for x in state["others"])
    assert state["notes"]["steps"] == [1, 2, 3]
