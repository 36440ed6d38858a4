"""Where the features meet: adapters, 4 bits, evaluation, ranking and exporting again."""

import json
from functools import partial
from pathlib import Path

import kit
import pytest
from kit_recipes import run

import train
from puretune import rollout
from hooks import Request
from puretune.job import planning
from puretune.scores import measured_on
from puretune.validation import standalone
from safeio import UserError


@pytest.fixture
def in_four_bits(flags):
    base = kit.save_model("llama", Path("base").resolve(), hidden_size=64, intermediate_size=64)
    return [*flags, "--model.source", base, "--model.quantize", "nf4", "--lora.rank", 2]


def test_a_runs_config_scores_its_own_results_as_the_run_did(in_four_bits):
    kit.run(*in_four_bits, "--out", "first")
    kit.run(*in_four_bits, "--lora.adapter", "first/adapter")
    for result in ("export", "adapter", "checkpoints/best"):
        config = train.parse(["--config", "run/config.toml", "--model.source", f"run/{result}", "--out", "scores"])
        assert standalone.alone(config)["val/loss"] == pytest.approx(kit.curve("run", "val/loss")[3], rel=1e-5)
    with pytest.raises(UserError, match=r"give its adapter to --lora\.adapter"):
        kit.run(*in_four_bits, "--model.source", "run/checkpoints/best", "--out", "next")
    assert not Path("next").exists()


def test_ranking_an_accuracy_upside_down_is_warned_of(flags, capsys):
    kit.run(*flags, "--ckpt.metric", "val:accuracy", "--dryrun", hooks=[lambda event: None])
    assert "the lowest val:accuracy will count as the best" in capsys.readouterr().err


def test_a_sets_reward_does_not_compare_once_another_set_takes_some_of_the_replies():
    one, two = {"sums": "a"}, {"sums": "a", "more": "b"}
    assert measured_on("val/sums/loss", one) == measured_on("val/sums/loss", two)
    assert measured_on("val/sums/reward", one) != measured_on("val/sums/reward", two)


def test_a_model_with_our_head_and_no_arch_validates(flags):
    kit.run(*flags, model=lambda *given: planning.decoder(*given)._replace(arch=None))
    assert kit.curve("run", "val/loss") and not kit.curve("run", "val/token_accuracy")


def test_exporting_again_keeps_edits_and_brings_the_adapter_along(flags, capsys):
    flags += ["--lora.rank", 2]
    kit.run(*flags)
    Path("run/export/chat_template.jinja").write_text("mine")
    stamp = Path("run/adapter/puretune.json")
    stamp.write_text(json.dumps(json.loads(stamp.read_text()) | {"step": 2}))
    kit.run(*flags)
    assert json.loads(stamp.read_text())["step"] == 3 and "had been edited" in capsys.readouterr().err
    assert [path.read_text() for path in Path("run/export").glob("*.edited-*")] == ["mine"]


def test_an_evaluation_in_a_data_folder_hides_only_its_own_files(flags):
    Path("rows").mkdir()
    Path("rows/data.json").write_text(json.dumps(kit.chat_rows(3)))
    standalone.alone(train.parse(list(map(str, [*flags, "--out", "rows"]))))
    assert len(planning.plan(train.parse(list(map(str, [*flags, "--data.train", "rows"])))).sets["train"].members) == 3


def test_copies_of_a_row_in_one_step_sample_differently(flags):
    row = planning.plan(train.parse(list(map(str, flags)))).rows_at(1)[0]
    seeds = rollout.seeds(0, 1, "train", [row] * 3)
    assert len(set(map(tuple, seeds))) == 3 and seeds[0] == rollout.seeds(0, 1, "train", [row])[0]


def test_a_sweep_with_no_folder_of_its_own_is_told_that_nothing_was_trained(flags, capsys):
    kit.run(*flags)
    kit.run(*flags)
    assert "nothing was trained" not in capsys.readouterr().err
    kit.run(*flags, "--optim.lr", 0.5)
    printed = capsys.readouterr().err
    assert "nothing was trained" in printed and "Another --out starts a new run" in printed
    assert printed.endswith("\n  --optim.lr was 0.01, and is now 0.5\n")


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


def test_a_templates_variables_stay_out_of_the_model_card(flags):
    kit.run(*flags, "--", "data.template_vars.password=sesame")
    assert "sesame" in Path("run/config.toml").read_text() and "sesame" not in Path("run/export/README.md").read_text()
