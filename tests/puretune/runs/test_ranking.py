"""Checkpoints are ranked only by scores that can be compared."""

import os
from functools import partial
from pathlib import Path

import kit
import pytest
from kit_recipes import run
from kit_runs import CHECKPOINTS, RANKED, scoring, table_in

import ckpt
import hooks
from hooks import Request
from puretune.scores import comparable_steps, measured_on


def test_ranking_an_accuracy_upside_down_is_warned_of(flags, capsys):
    kit.run(*flags, "--ckpt.metric", "val:accuracy", "--dryrun", hooks=[lambda event: None])
    assert "the lowest val:accuracy will count as the best" in capsys.readouterr().err


def test_a_sets_reward_does_not_compare_once_another_set_takes_some_of_the_replies():
    one, two = {"sums": "a"}, {"sums": "a", "more": "b"}
    assert measured_on("val/sums/loss", one) == measured_on("val/sums/loss", two)
    assert measured_on("val/sums/reward", one) != measured_on("val/sums/reward", two)


CONSTANTS = "def high(reply, row): return 9\ndef low(reply, row): return 1\n"
GENERATING = ["--val.generate", 1, "--val.max-new-tokens", 2, "--val.reward"]
BY_REWARD = ["--ckpt.metric", "val:reward", "--ckpt.higher-is-better"]


@pytest.mark.parametrize(
    ("recipe", "before", "change", "starts_anew"),
    [
        (None, [*BY_REWARD, *GENERATING], ["--val.reward", "constants.py:low"], True),
        (None, [*BY_REWARD, *GENERATING], ["--val.generate", 2], True),
        (None, GENERATING, ["--val.reward", "constants.py:low"], False),
        ("grpo", ["--grpo.reward"], ["--grpo.reward", "constants.py:low"], True),
        ("grpo", ["--grpo.reward"], ["--grpo.reward-weights", 0.1], True),
        (
            "grpo",
            ["--data.val", "--ckpt.metric", "train:reward", "--grpo.reward"],
            ["--grpo.reward-weights", 0.1],
            True,
        ),
    ],
)
def test_scores_from_before_a_change_of_the_scoring_are_not_ranked(
    recipe, before, change, starts_anew, setups, flags, capsys
):
    Path("constants.py").write_text(CONSTANTS)
    start = partial(run, recipe, *setups[recipe]) if recipe else partial(kit.run, *flags)
    common = ["--max-steps", 2, "--val.every-steps", 1, "--ckpt.every-steps", 1, *before, "constants.py:high"]
    start(*common, hooks=[kit.at(1, Request.SUSPEND)])
    start(*common, *change)
    assert f"The scoring has changed: {change[0]}." in capsys.readouterr().out
    assert Path("run/checkpoints/best_until_1").exists() == starts_anew
    assert not starts_anew or Path("run/checkpoints/best").resolve().name == "step_2"


# Other validation sets


@pytest.mark.parametrize("sets", [["val.jsonl", "more=train.jsonl"], []], ids=str)
def test_other_validation_data_is_the_same_run_and_the_best_so_far_is_kept(sets, flags, capsys):
    flags += ["--epochs", 2, "--ckpt.every-steps", 1, "--ckpt.keep-top-k", 1]
    score = hooks.on(post_validation=lambda event: {"loss": [1, 2, 3, 9, 8, 9][event.step - 1]})
    kit.run(*flags, "--out", "whole")
    kit.run(*flags, hooks=[score, kit.at(3, Request.SUSPEND)])
    capsys.readouterr()
    kit.run(*flags, "--data.val", *sets, hooks=[score])
    kit.assert_identical("run", "whole")
    printed = capsys.readouterr().out
    assert "The best so far, step_1, is kept" in printed and os.readlink(CHECKPOINTS / "best_until_3") == "step_1"
    assert list(ckpt.find(CHECKPOINTS)) == ([1, 5, 6] if sets else [1, 6])
    if sets:
        assert os.readlink(CHECKPOINTS / "best") == "step_5" and "do not compare, and are left out" in printed
        assert table_in(printed)["val/loss"] == ["9.0000 (4)", "8.0000 (5)", "9.0000 (6)"]
    (CHECKPOINTS / "best_until_3").unlink()
    ckpt.prune(CHECKPOINTS, ckpt.CkptConfig(metric="val:loss" if sets else None, keep_top_k=1), comparable_steps)
    assert 1 not in ckpt.find(CHECKPOINTS)


def test_the_ranking_by_a_named_set_goes_on_when_another_is_added(flags):
    flags += ["--ckpt.every-steps", 1, "--ckpt.keep-top-k", 1, "--ckpt.metric", "val:a/score"]
    score = hooks.on(post_validation=lambda event: {"a/score": event.step})
    kit.run(*flags, "--data.val", "a=val.jsonl", hooks=[score, kit.at(2, Request.SUSPEND)])
    kit.run(*flags, "--data.val", "a=val.jsonl", "b=train.jsonl", hooks=[score])
    assert os.readlink(CHECKPOINTS / "best") == "step_1" and not list(CHECKPOINTS.glob("best_until*"))


def test_a_checkpoint_that_is_first_scored_on_the_new_sets_ranks_among_theirs(flags):
    kit.run(*flags, "--data.val", hooks=[kit.at(1, Request.SUSPEND)])
    kit.run(*flags, *RANKED, "--ckpt.every-steps", 1, "--ckpt.keep-top-k", 1, hooks=[scoring(1, 2, 3)])
    assert os.readlink(CHECKPOINTS / "best") == "step_1"
