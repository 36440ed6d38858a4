"""The end of a run: which step is exported, and when it is exported again."""

import json
import os
import shutil
from pathlib import Path

import kit
import pytest
import torch
from huggingface_hub import ModelCard
from kit_runs import CHECKPOINTS, RANKED, rows_of, scoring

import ckpt
from puretune import folder
from hooks import Request
from safeio import UserError


def exported_step():
    """By the weights themselves."""
    found = kit.weights("run")["model.norm.weight"]
    steps = ckpt.find(CHECKPOINTS)
    stored = {step: ckpt.read(ckpt.tensors(path)["params/model.norm.weight"]) for step, path in steps.items()}
    [step] = [step for step, weight in stored.items() if torch.equal(weight.to(found.dtype), found)]
    return step


# Which step is exported


def test_a_finished_run_exports_again_when_the_export_options_change(flags, capsys):
    flags += [*RANKED, "--ckpt.every-steps", 1]
    score = [scoring(5, 1, 3)]
    kit.run(*flags, hooks=score)
    printed = capsys.readouterr().out
    assert exported_step() == 3 and "(step 3, the last)" in printed and "For step 2 in its place" in printed
    logged = Path("run/metrics.jsonl").read_bytes()

    assert kit.run(*flags, "--ckpt.export", "best", "--optim.lr", 7, hooks=score).step == 3
    assert exported_step() == 2 and "(step 2, the best)" in capsys.readouterr().out
    card = ModelCard.load("run/export/README.md")
    assert rows_of(card)["Step"] == ["2 of 3, the best checkpoint by val:score"] and "lr = 0.01" in card.text
    before = kit.snapshot("run")
    kit.run("--config", "run/config.toml", hooks=score)
    assert kit.snapshot("run") == before

    kit.run(*flags, "--ckpt.export-dtype", "bfloat16", hooks=score)
    assert exported_step() == 3 and kit.weights("run")["model.norm.weight"].dtype == torch.bfloat16
    assert Path("run/metrics.jsonl").read_bytes() == logged
    shutil.rmtree(CHECKPOINTS)
    with pytest.raises(UserError, match="no checkpoint left to export from"):
        kit.run(*flags, hooks=score)


def test_the_best_is_exported_across_a_resume_and_a_longer_run_goes_on_from_the_last(flags):
    flags += [*RANKED, "--ckpt.export", "best", "--ckpt.keep-top-k", 1]
    score = scoring(1, 5, 3, 4, 0, 2)
    kit.run(*flags, hooks=[score, kit.at(2, Request.SUSPEND)])
    kit.run(*flags, hooks=[score])
    assert exported_step() == 1
    events = []
    kit.run(*flags, "--epochs", 2, hooks=[score, events.append])
    assert exported_step() == 5 and events[0].resumed_from == 3


def test_a_damaged_best_gives_way_to_the_next(flags, capsys):
    flags += [*RANKED, "--ckpt.every-steps", 1]
    kit.run(*flags, hooks=[scoring(1, 2, 3)])
    with open(CHECKPOINTS / "step_1/state-00000-00000.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"flip")
    kit.run(*flags, "--ckpt.export", "best", hooks=[scoring()])
    assert folder.read_manifest(Path("run/export"))["step"] == 2 and "step_1 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "cause"), [(["--data.val"], "nothing to rank by"), (["--ckpt.keep-top-k", 0], "keep-top-k 0")]
)
def test_a_best_that_cannot_be_had_is_refused_at_the_start(more, cause, flags):
    with pytest.raises(UserError, match=cause):
        kit.run(*flags, "--ckpt.export", "best", *more)
    assert not Path("run").exists()


def test_two_ranks_take_a_new_set_and_export_the_best_and_one_prints_the_table(flags):
    flags += ["--ckpt.every-steps", 1, "--optim.lr", 1.0, "--ckpt.export", "best"]
    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    printed = kit.cli(*flags, "--data.val", "val.jsonl", "more=train.jsonl", ranks=2).stdout
    losses = kit.curve("run", "val/loss")
    assert exported_step() == min([2, 3], key=losses.get) and os.readlink(CHECKPOINTS / "best_until_1") == "step_1"
    assert printed.count("First (step)") == printed.count("more is new") == 1


def test_exporting_again_keeps_edits_and_brings_the_adapter_along(flags, capsys):
    flags += ["--lora.rank", 2]
    kit.run(*flags)
    Path("run/export/chat_template.jinja").write_text("mine")
    manifest = Path("run/adapter/puretune.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"step": 2}))
    kit.run(*flags)
    assert json.loads(manifest.read_text())["step"] == 3 and "had been edited" in capsys.readouterr().err
    assert [path.read_text() for path in Path("run/export").glob("*.edited-*")] == ["mine"]
