"""Checkpoints are ranked only by scores that can be compared."""

import os
import sys
from functools import partial
from pathlib import Path

import kit
import pytest
from kit_recipes import run
from kit_runs import CHECKPOINTS, RANKED, scoring, table_in

import ckpt
import hooks
from puretune import launch
from hooks import Request
from puretune.scores import comparable_steps, measured_on
from safeio import UserError


def accuracies(*values):
    return hooks.on(post_validation=lambda event: {"accuracy": values[event.step - 1]})


BY_ACCURACY = ["--ckpt.metric", "val:accuracy", "--ckpt.every-steps", 1, "--ckpt.keep-top-k", 1]


@pytest.mark.parametrize(
    ("metric", "direction"),
    [("val:token_accuracy", 1), ("val:gsm/pass@8/right", 1), ("train:reward/f", 1), ("val:a/loss", -1), ("val:x", -1)],
)
def test_a_known_metric_has_its_own_direction(metric, direction):
    assert ckpt.score(ckpt.CkptConfig(metric=metric), {ckpt.metric_name(metric): 1.0}) == direction


def test_the_highest_accuracy_ranks_first_unless_the_run_began_the_other_way(flags, capsys):
    kit.run(*flags, *BY_ACCURACY, "--out", "right", hooks=[accuracies(0.3, 1.0, 0.5)])
    assert os.readlink("right/checkpoints/best") == "step_2" and "lowest" not in capsys.readouterr().err
    stop = kit.at(1, Request.SUSPEND)
    kit.run(*flags, *BY_ACCURACY, "--ckpt.no-higher-is-better", hooks=[accuracies(0.3), stop])
    capsys.readouterr()
    kit.run(*flags, *BY_ACCURACY, hooks=[accuracies(0.3, 1.0, 0.5)])
    assert os.readlink(CHECKPOINTS / "best") == "step_1" and "add --ckpt.higher-is-better" in capsys.readouterr().err


def test_a_record_is_saved_and_a_resume_remembers_the_one_to_beat(flags):
    flags += [*RANKED, "--max-steps", 7, "--ckpt.every-epochs", 0, "--ckpt.keep-top-k", -1]
    score = scoring(5, 3, 4, 6, 4, 2, 9)
    kit.run(*flags, hooks=[score, kit.at(4, Request.SUSPEND)])
    kit.run(*flags, hooks=[score])
    assert list(ckpt.find(CHECKPOINTS)) == [1, 2, 4, 6, 7] and os.readlink(CHECKPOINTS / "best") == "step_6"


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
    common = ["--max-steps", 2, "--ckpt.every-steps", 1, *before, "constants.py:high"]
    start(*common, hooks=[kit.at(1, Request.SUSPEND)])
    start(*common, *change)
    assert f"The scoring has changed: {change[0]}." in capsys.readouterr().out
    assert Path("run/checkpoints/best_until_1").exists() == starts_anew
    assert not starts_anew or Path("run/checkpoints/best").resolve().name == "step_2"


def test_an_edit_to_a_rewards_code_counts_and_a_comment_does_not(setups, capsys):
    flags = [*setups["grpo"], "--grpo.reward", "edited.py:f", "--max-steps", 1]
    Path("edited.py").write_text("import its_neighbour\ndef f(reply, row): return its_neighbour.N")
    Path("its_neighbour.py").write_text("N = 9")
    run("grpo", *flags)
    Path("its_neighbour.py").write_text("N = 9  # nine")
    assert run("grpo", *flags).step == 1
    Path("its_neighbour.py").write_text("N = 1")
    sys.modules["its_neighbour"].N = 1  # as in a new process
    with pytest.raises(UserError, match=r"The scoring has changed: --grpo.reward \(its content\)"):
        run("grpo", *flags)
    run("grpo", *flags, "--max-steps", 2)
    assert os.readlink(CHECKPOINTS / "best") == "step_2" and os.readlink(CHECKPOINTS / "best_until_1") == "step_1"


@pytest.mark.parametrize(("package", "statement"), [("near", "from . import part"), ("far", "from far import part")])
def test_a_module_that_is_imported_out_of_a_package_is_among_a_rewards_code(package, statement):
    Path(package).mkdir()
    Path(package, "__init__.py").touch()
    reward = Path(package if package == "near" else "", "with_a_part.py")
    reward.write_text(f"{statement}\ndef f(reply, row): return part.N")
    codes = []
    for number in (9, 1):
        Path(package, "part.py").write_text(f"N = {number}")
        codes.append(launch.code_at(f"{reward}:f", "test"))
    assert codes[0] != codes[1]


def test_a_checkpoint_that_recorded_no_content_ranks_on(setups, capsys):
    flags = [*setups["grpo"], "--ckpt.every-steps", 1]
    run("grpo", *flags, hooks=[kit.at(1, Request.SUSPEND)])
    info = ckpt.read_info(CHECKPOINTS / "step_1")
    del info["identity"]["scoring"]["--grpo.reward (its content)"]
    ckpt.write_info(CHECKPOINTS / "step_1", info)
    run("grpo", *flags)
    assert "has changed" not in capsys.readouterr().out
    assert comparable_steps("val/reward", ckpt.infos(CHECKPOINTS)) == [1, 2]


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
