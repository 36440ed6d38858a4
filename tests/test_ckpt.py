"""Ranking, atomic saves, exact resume and stopping, with real processes and signals."""

import json
import math
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch

import ckpt
import export
import hooks
import sample
from hooks import Request
from safeio import UserError

CHECKPOINTS = Path("run/checkpoints")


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


@pytest.mark.parametrize("options", [[], ["--lora.rank", 2]], ids=str)
def test_a_resumed_run_ends_bit_identical(options, flags, capsys):
    flags += [*options, "--epochs", 3, "--optim.warmup-epochs", 0.5, "--val.at-start"]
    kit.run(*flags, "--out", "whole")
    events = []
    for step in (2, 3, 7, 99):
        kit.run(*flags, hooks=[kit.at(step, Request.SUSPEND), events.append])
    kit.assert_identical("run", "whole")
    assert kit.curve("run", "val/loss") == kit.curve("whole", "val/loss")
    assert [(e.step, e.resumed_from) for e in events if e.name == "checkpoint_loaded"] == [(2, 2), (3, 3), (7, 7)]
    before = kit.snapshot("run")
    assert kit.run(*flags) is None and kit.snapshot("run") == before and "already finished" in capsys.readouterr().out
    assert kit.run(*flags, "--epochs", 4).step == 12 and "new schedule" in capsys.readouterr().out


def test_another_run_in_the_same_folder_is_refused_untouched(flags, models):
    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    before, other = kit.snapshot("run"), kit.write_rows("other.jsonl", 10, seed=9)
    changes = {"model": ["--model.source", models("qwen3")], r"data \(train\)": ["--data.train", other]}
    for what, change in (changes | {"--batch-size": ["--batch-size", 3], "--lora.rank": ["--lora.rank", 1]}).items():
        with pytest.raises(UserError, match=f"{what}: was"):
            kit.run(*flags, *change)
    kit.run(*flags, "--dryrun")
    assert kit.snapshot("run") == before
    Path("mine/export").mkdir(parents=True)
    Path("mine/export/thesis.txt").touch()
    with pytest.raises(UserError, match="did not write it"):
        kit.run(*flags, "--out", "mine")


def test_a_second_live_run_is_refused(flags):
    seen = []
    kit.run(*flags, hooks=[kit.at(1, lambda: seen.append(kit.cli(*flags, status=2).stderr))])
    assert "another run is using run" in seen[0]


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
    nearly_full = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    kit.run(*flags)
    assert "GB free" in capsys.readouterr().err
    kit.run(*flags, "--out", "whole")
    kit.assert_identical("run", "whole")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_saves_and_stops(name, flags):
    before, events = signal.getsignal(getattr(signal, name)), []
    send = kit.at(2, lambda: os.kill(os.getpid(), getattr(signal, name)), "pre_training_step")
    assert kit.run(*flags, hooks=[send, events.append]).step == 2
    assert list(ckpt.find(CHECKPOINTS)) == [2] and events[-1].outcome == "stopped"
    assert signal.getsignal(getattr(signal, name)) == before


def test_a_second_ctrl_c_leaves_at_once(flags):
    twice = "if event.name == 'pre_training_step':\n    for _ in 'ab': os.kill(os.getpid(), signal.SIGINT)"
    twice += "\n    time.sleep(600)"
    done = kit.cli(*flags, "--hooks", kit.write_hook(twice + "\nprint(event.outcome)"), status=-signal.SIGINT)
    assert "failed" in done.stdout and not CHECKPOINTS.exists()


def test_the_deadline_leaves_room_for_a_step_and_a_save(flags):
    clock, step = [30.0], 0
    with hooks.running([hooks.stop_by(100, save_seconds=8, age=lambda: clock[0])], hooks.Event("", 0, 1)) as emit:
        while not emit.requests:
            emit("pre_training_step", step=(step := step + 1))
            clock[0] += 10
            emit("post_training_step", step=step)
    assert 100 - 3 * (10 + 8) < clock[0] <= 100 - 8
    assert kit.run(*flags, "--ckpt.must-save-by", "00:00:00:01").step == 1  # this process is older than that
    assert kit.run(*flags, "--ckpt.must-save-by", "01:00:00:00").step == 3


def test_sigkill_at_seeded_moments_ends_bit_identical():
    done = subprocess.run([sys.executable, kit.ROOT / "bench/kills.py", "--kills", "6"], capture_output=True, text=True)
    assert done.returncode == 0 and "6 of 6" in done.stdout, done.stdout + done.stderr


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


def test_a_run_folder_of_format_version_1_resumes():
    """tests/fixtures/v1 was written by format version 1. Never write it again."""
    shutil.copytree(kit.ROOT / "tests/fixtures/v1", ".", dirs_exist_ok=True, symlinks=True)
    expected = json.loads(Path("expected.json").read_text())
    sample.run("run/checkpoints/best", "a", max_new_tokens=2)
    assert kit.run("--config", "run/config.toml").step == 4
    assert list(kit.curve("run").values()) == pytest.approx(expected, rel=1e-4)
    info = CHECKPOINTS / "step_4/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="newer puretune"):
        kit.run("--config", "run/config.toml")


def test_a_long_epoch_is_saved_by_the_clock(flags):
    kit.run(*flags, "--ckpt.every-minutes", 1e-9, "--ckpt.keep-top-k", "None")
    assert list(ckpt.find(CHECKPOINTS)) == [1, 2, 3] and list(kit.curve("run", "val/loss")) == [3]


def test_an_export_without_its_checkpoints_is_not_trained_over(flags):
    kit.run(*flags)
    shutil.rmtree(CHECKPOINTS)
    assert kit.run(*flags) is None
    with pytest.raises(UserError, match="no checkpoint to go on from"):
        kit.run(*flags, "--epochs", 2)


def test_extending_a_run_keeps_the_users_files_in_the_export_and_says_what_changed(flags, capsys):
    kit.run(*flags)
    Path("run/export/card.md").write_text("mine")
    kit.run(*flags, "--epochs", 3, "--optim.lr", 0.5, hooks=[kit.at(5, Request.SUSPEND)])
    assert "--epochs was 1, and is now 3; --optim.lr was 0.01, and is now 0.5" in capsys.readouterr().out
    with pytest.raises(UserError, match="already past"):
        kit.run(*flags, "--max-steps", 4)
    kit.run(*flags, "--epochs", 3)
    assert Path("run/export/card.md").read_text() == "mine"


def test_randomness_in_a_users_loss_follows_from_seed_and_step(flags):
    def noisy(logprobs, batch):
        return -(logprobs * torch.rand_like(logprobs)).sum(), len(logprobs), {}

    kit.run(*flags, "--out", "whole", loss=noisy)
    for step in (1, 99):
        kit.run(*flags, loss=noisy, hooks=[kit.at(step, Request.SUSPEND)])
    kit.assert_identical("run", "whole")
