"""The step and the loop of train.py."""

import math
import os
import re
import sys
import tomllib
import weakref
from pathlib import Path

import kit
import pytest
import torch
from kit_runs import plan, saved

import ckpt
import optim
import train
from puretune.runs import checkpoints


def test_a_non_finite_gradient_is_skipped_and_three_end_the_run(flags):
    def poisoned(steps):
        now = []
        loss = lambda logprobs, batch: (-logprobs.sum() * (math.nan if now[-1] in steps else 1), len(logprobs), {})  # noqa: E731
        return {"loss": loss, "hooks": [lambda event: now.append(event.step)]}

    state = kit.run(*flags, **poisoned({2}))
    assert kit.curve("run", "train/skipped") == {1: 0, 2: 1, 3: 1} and kit.curve("run")[2] is None
    assert state.opt_state["count"] == 2 and all(weight.isfinite().all() for weight in state.params.values())
    with pytest.raises(FloatingPointError, match=r"3 steps in a row.*train.jsonl:\d"):
        kit.run(*flags, "--out", "lost", "--epochs", 2, **poisoned({2, 3, 4}))


def test_a_dry_run_loads_no_weights_and_its_config_starts_the_same_run(flags, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        rows_read, read_into = [], ckpt.read_into
        patch.setattr(ckpt, "read_into", lambda out, *rest: rows_read.append(len(out)) or read_into(out, *rest))
        for name, value in {"WORLD_SIZE": "2", "RANK": "0"}.items():  # with no peer, a process group would hang
            patch.setenv(name, value)
        kit.run(*flags, "--dryrun")
    assert not rows_read
    assert sorted(os.listdir("run")) == ["config.toml", "data.json", "launch.json", "preview.jsonl"]
    printed = capsys.readouterr().out
    assert re.search(r"assistant\n⟦[^⟧]+<\|im_end\|>⟧", printed)
    assert "Steps: 3" in printed and "GB on each device" in printed
    assert "dryrun" not in tomllib.loads(Path("run/config.toml").read_text())
    kit.run("--config", "run/config.toml")
    kit.run(*flags, "--out", "direct")
    kit.assert_identical("run", "direct")


@pytest.mark.slow
def test_two_deterministic_runs_are_alike(flags):
    probe = "import torch\nprint(torch.are_deterministic_algorithms_enabled(), os.environ['CUBLAS_WORKSPACE_CONFIG'])"
    flags += ["--deterministic", "--compile", "--hooks", kit.write_hook(probe)]
    done = kit.cli(*flags)
    kit.cli(*flags, "--out", "again", env={"PYTHONHASHSEED": "5"})
    kit.assert_identical("run", "again")
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert config["deterministic"] and not config["compile"] and "True :4096:8" in done.stdout
    assert ("PYTHONHASHSEED" in done.stderr) == ("PYTHONHASHSEED" not in os.environ)


opened_files = []
sys.addaudithook(
    lambda event, arguments: opened_files.append(arguments[0]) if event == "open" and opened_files else None
)


def test_the_step_opens_no_file_and_keeps_nothing_between_calls(flags):
    made = plan(*flags, "--remat", "--dtype", "bfloat16", "--micro-tokens", 40)
    optimizer, batches = optim.adamw(made.config.optim), made.deal(made.rows_at(1))
    (first, frozen, _), (second, _, _) = (checkpoints.load(made, optimizer, None) for _ in range(2))
    shown = []
    step = train.make_step(
        made, optimizer, frozen, before_update=lambda grads: shown.append(weakref.ref(grads["model.norm.weight"]))
    )
    first, metrics, _ = step(first, batches)
    assert shown[0]() is None
    opened_files.append("from here on")
    try:
        second, again, _ = step(second, batches)
        assert opened_files == ["from here on"]
    finally:
        opened_files.clear()
    assert again == metrics and all(torch.equal(first.params[name], second.params[name]) for name in first.params)


# Weights that are not finite


def spoil(event):
    if (event.name, event.step) == ("post_training_step", 2):
        event.state.params["model.norm.weight"][0] = math.inf


def test_a_spoiled_weight_is_not_saved_and_prunes_nothing(flags):
    with pytest.raises(FloatingPointError, match=r"step 2 is not saved.*model\.norm\.weight.*step_1 are untouched"):
        kit.run(*flags, "--ckpt.every-steps", 1, "--ckpt.keep-top-k", 0, hooks=[spoil])
    assert saved() == [1] and not Path("run/export").exists()


def test_an_epsilon_of_zero_ends_with_a_message(flags, models):
    done = kit.cli(*flags, "--model.source", models("mistral"), "--optim.eps", 0, "--max-steps", 1, status=1)
    assert "not finite" in done.stderr and "Traceback" not in done.stderr and not saved()
