"""A new run that starts from a checkpoint of another."""

import re
import shutil
from pathlib import Path

import kit
import pytest
from kit_recipes import run

import ckpt
from hooks import Request
from safeio import UserError

EVERY = ["--epochs", 2, "--ckpt.every-steps", 2, "--ckpt.keep-top-k", -1]


def same_weights(a, b):
    return all((weight == kit.weights(b)[name]).all() for name, weight in kit.weights(a).items())


@pytest.mark.parametrize("kind", ["full", "lora", "from a checkpoint", "grpo"])
def test_a_branch_with_no_other_option_ends_on_the_trunks_bits_without_the_trunk(kind, flags, setups):
    start = (lambda *a, **k: run("grpo", *a, **k)) if kind == "grpo" else kit.run
    if kind == "from a checkpoint":
        kit.run(*flags, "--out", "first")
        flags += ["--model.source", "first/checkpoints/step_3"]
    flags = [*setups["grpo"], "--grpo.beta", 0.1] if kind == "grpo" else [*flags, "--lora.rank", 2 * (kind != "full")]
    start(*flags, *EVERY, "--out", "trunk")
    shutil.rmtree("first", ignore_errors=True)
    branch, before = ["--ckpt.branch-from", "trunk/checkpoints/step_2", "--out", "branch"], kit.snapshot("trunk")
    start(*branch, hooks=[kit.at(3, Request.SUSPEND)])
    assert kit.snapshot("trunk") == before
    Path("trunk").rename("gone")
    start(*branch)
    assert same_weights("branch", "gone") and kit.curve("branch") == {
        s: x for s, x in kit.curve("gone").items() if s > 2
    }
    start(
        "--config", "branch/config.toml", "--model.source", "branch/checkpoints/step_2", "--val.only", "--out", "scored"
    )


@pytest.mark.slow
def test_a_branch_takes_other_options_on_other_ranks_and_the_last_step_can_be_branched(flags, capsys):
    kit.run(*flags, *EVERY, "--out", "trunk")
    branch = ["--ckpt.branch-from", "trunk/checkpoints/step_4"]
    kit.cli(*branch, "--out", "two", "--shard", ranks=2)
    assert kit.curve("two") == pytest.approx({step: kit.curve("trunk")[step] for step in (5, 6)}, rel=1e-4)
    kit.run(*branch, "--out", "other", "--dryrun")
    kit.run(*branch, "--out", "other", "--optim.lr", 1e-4, "--seed", 3, "--data.val", "train.jsonl", "--epochs", 3)
    assert list(kit.curve("other")) == [5, 6, 7, 8, 9] and max(kit.curve("other", "train/lr").values()) <= 1e-4
    assert re.search("another --seed.*validation sets have changed", capsys.readouterr().out, re.S)
    kit.run("--ckpt.branch-from", "trunk/checkpoints/step_6", "--out", "same")
    assert same_weights("same", "trunk")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--out", "trunk"], "starts a new run, and trunk holds one"),
        (["--out", "None"], "needs --out"),
        (["--lora.rank", 2], r"(?s)has to train the weights.*--lora\.rank: was 0, now 2"),
        (["--ckpt.branch-from", "trunk/export"], "is no checkpoint"),
        (["--ckpt.branch-from", "gone"], "no checkpoint"),
        (["--max-steps", 1], "past the last step"),
    ],
)
def test_a_bad_branch_is_refused_and_leaves_no_checkpoint(change, cause, flags):
    kit.run(*flags, "--out", "trunk")
    before = kit.snapshot("trunk")
    with pytest.raises(UserError, match=cause):
        kit.run("--ckpt.branch-from", "trunk/checkpoints/step_3", "--out", "branch", *change)
    assert kit.snapshot("trunk") == before and not ckpt.find(Path("branch/checkpoints"))


def test_a_branch_whose_only_checkpoint_is_damaged_takes_the_trunks_again_or_is_refused(flags):
    def damage():
        (path,) = Path("branch/checkpoints").glob("step_*/state-*")
        path.write_bytes(b"")

    kit.run(*flags, *EVERY, "--out", "trunk")
    branch = ["--ckpt.branch-from", "trunk/checkpoints/step_2", "--out", "branch", "--ckpt.keep-top-k", 0]
    kit.run(*branch, hooks=[kit.at(3, Request.SUSPEND)])
    damage()
    kit.run(*branch, "--ckpt.branch-from", "./trunk/checkpoints/step_2/", hooks=[kit.at(4, Request.SUSPEND)])
    assert kit.curve("branch") == {step: kit.curve("trunk")[step] for step in (3, 4)}
    damage()
    shutil.rmtree("trunk")
    with pytest.raises(UserError, match="is no checkpoint, and branch has no whole one"):
        kit.run(*flags, *EVERY, "--out", "branch")


def test_a_branch_does_not_copy_its_trunks_base_over_a_folder_of_the_users(flags):
    kit.run(*flags, "--out", "first", "--max-steps", 1)
    kit.run(*flags, "--model.source", "first/checkpoints/step_1", "--out", "trunk", "--max-steps", 1)
    Path("branch/base").mkdir(parents=True)
    Path("branch/base/thesis.txt").write_text("mine")
    with pytest.raises(UserError, match="base is in the way"):
        kit.run("--ckpt.branch-from", "trunk/checkpoints/step_1", "--out", "branch")
    assert Path("branch/base/thesis.txt").read_text() == "mine"


def test_another_recipes_run_is_not_branched(setups):
    run("grpo", *setups["grpo"], "--max-steps", 1)
    with pytest.raises(UserError, match=r"another recipe; branch it with python -m recipes\.grpo"):
        kit.run("--ckpt.branch-from", "run/checkpoints/step_1", "--out", "branch")
