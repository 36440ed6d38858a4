"""Checkpoints are written whole, ranked and pruned."""

import math
import os
import random
import resource
import shutil
from pathlib import Path

import kit
import pytest
import torch
from kit_runs import CHECKPOINTS

import ckpt
import export
import hooks
import sample
from hooks import Request
from safeio import UserError


@pytest.mark.parametrize("seed", range(40))
def test_pruning_as_we_go_keeps_the_best_k_and_the_latest(seed):
    rng, k = random.Random(seed), [0, 1, 2, 5, None][seed % 5]
    config, values, kept = ckpt.CkptConfig(metric="val:x", higher_is_better=seed % 2 == 0), {}, set()
    for step in range(1, 30):
        values[step] = rng.choice([1, 2, 3, rng.random(), math.nan, math.inf])
        kept = ckpt.to_keep({s: ckpt.score(config, {"val/x": values[s]}) for s in kept | {step}}, k)
        sign = -1 if config.higher_is_better else 1
        best = sorted((s for s in values if math.isfinite(values[s])), key=lambda s: (sign * values[s], -s))[:k]
        assert kept >= {*best, step} and (len(kept) == step if k is None else len(kept) <= k + 1)


def test_ranking_holds_across_a_resume_and_only_our_files_are_deleted(flags, capsys):
    scores = hooks.on(post_validation=lambda event: {"score": [0, 1, 9, 3, 9, 2, 4][event.step]})
    flags += ["--epochs", 2, "--ckpt.every-steps", 1, "--ckpt.metric", "val:score", "--ckpt.higher-is-better"]
    note = kit.at(1, lambda: (CHECKPOINTS / "step_1/notes.txt").touch(), "checkpoint_saved")
    kit.run(*flags, hooks=[scores, note, kit.at(3, Request.SUSPEND)])
    assert os.readlink(CHECKPOINTS / "epoch_1") == "step_3"
    kit.run(*flags, hooks=[scores])
    assert sorted(os.listdir(CHECKPOINTS)) == ["best", "epoch_2", "step_1", "step_2", "step_4", "step_6"]
    assert os.readlink(CHECKPOINTS / "best") == "step_4" and "step_4 (val:score 9" in capsys.readouterr().out


def test_a_missing_metric_leaves_a_checkpoint_unranked(flags, capsys):
    kit.run(
        *flags,
        "--ckpt.every-steps",
        1,
        "--ckpt.keep-top-k",
        1,
        "--ckpt.metric",
        "train:rare",
        hooks=[kit.at(1, {"rare": 5})],
    )
    assert list(ckpt.find(CHECKPOINTS)) == [1, 3] and capsys.readouterr().err.count("unranked") == 2


def test_with_no_validation_set_the_newest_are_kept(flags):
    kit.run(*flags, "--data.val", "--ckpt.every-steps", 1)
    assert list(ckpt.find(CHECKPOINTS)) == [2, 3]


@pytest.mark.parametrize("metric", ["loss", "test:loss", "val:los", "val:reward", "val:other/loss"])
def test_a_metric_that_cannot_appear_is_refused(metric, flags):
    with pytest.raises(UserError, match=r"cannot appear.*val:loss.*train:loss"):
        kit.run(*flags, "--ckpt.metric", metric)


def test_files_are_bounded_and_any_rows_read_back(tmp_path):
    matrix = torch.randn(50, 8)
    written = ckpt.write(tmp_path, 0, {"m": (matrix[:31], 0), "n": (torch.tensor(3.0), 0)}, limit=256)
    written |= ckpt.write(tmp_path, 1, {"m": (matrix[31:], 31)}, limit=256)
    stored = ckpt.index(tmp_path / name for name in written)
    assert len(written) == 7 and ckpt.read(stored["n"]) == 3
    assert torch.equal(ckpt.read(stored["m"]), matrix) and torch.equal(
        ckpt.read(stored["m"], slice(5, 40)), matrix[5:40]
    )


@pytest.mark.parametrize("harm", ["truncate", "flip", "info", "delete"])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(harm, flags, capsys):
    flags += ["--ckpt.every-steps", 1]
    kit.run(*flags, "--out", "whole")
    kit.run(*flags, hooks=[kit.at(2, Request.SUSPEND)])
    path = CHECKPOINTS / "step_2" / ("info.json" if harm == "info" else "state-00000-00000.safetensors")
    content = path.read_bytes()
    path.unlink() if harm == "delete" else path.write_bytes(content[:-4] + b"flip" * (harm == "flip"))
    kit.run(*flags)
    assert "step_2 is damaged" in capsys.readouterr().err and len(list(CHECKPOINTS.glob("damaged_step_2*"))) == 1
    kit.assert_identical("run", "whole")


def test_a_save_that_finds_no_room_loses_nothing(flags, monkeypatch, capsys):
    """The kernel refuses the write, as it does on a full disk; bench/kills.py fills a real one."""
    flags += ["--ckpt.every-steps", 1, "--ckpt.keep-top-k", 0]
    limit, events = resource.getrlimit(resource.RLIMIT_FSIZE), []
    fill = kit.at(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limit[1])))
    free = hooks.on(post_training=lambda event: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    with pytest.raises(Exception, match="too large"):
        kit.run(*flags, hooks=[events.append, fill, free])
    assert events[-1].outcome == "failed" and sorted(os.listdir(CHECKPOINTS)) == ["best", "step_1"]
    usage, size = shutil.disk_usage("."), sum(path.stat().st_size for path in (CHECKPOINTS / "step_1").iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=size // 2))
    with pytest.raises(UserError, match=r"a checkpoint takes .* GB free; make room"):
        kit.run(*flags)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=size))
    kit.run(*flags)
    assert "GB free" in capsys.readouterr().err
    kit.run(*flags, "--out", "whole")
    kit.assert_identical("run", "whole")


@pytest.mark.parametrize("options", [[], ["--lora.rank", 2]], ids=str)
def test_a_checkpoint_can_be_sampled_exported_and_trained_on(options, flags, capsys):
    kit.run(*flags, *options)
    export.run(CHECKPOINTS / "step_3", Path("again/export"))
    assert all(torch.equal(weight, kit.weights("again")[name]) for name, weight in kit.weights("run").items())
    capsys.readouterr()
    for folder in ("run/export", "run/checkpoints/best"):
        sample.run(folder, "the cat", max_new_tokens=8)
    printed = capsys.readouterr().out
    assert printed.strip() and printed == 2 * printed[: len(printed) // 2]
    kit.run(*flags, "--model.source", CHECKPOINTS / "best", "--out", "next", "--val.at-start")
    assert kit.curve("next", "val/loss")[0] == pytest.approx(kit.curve("run", "val/loss")[3], rel=1e-5)


def test_a_long_epoch_is_saved_by_the_clock(flags):
    kit.run(*flags, "--ckpt.every-minutes", 1e-9, "--ckpt.keep-top-k", "None")
    assert list(ckpt.find(CHECKPOINTS)) == [1, 2, 3] and list(kit.curve("run", "val/loss")) == [3]
