"""What all four recipes inherit from the loop: resuming, sharding, checks of the input and a demo."""

import importlib
from pathlib import Path

import kit
import pytest
import tomli_w
from kit_recipes import EXTRAS, run

import ckpt
from puretune import options
from hooks import Request
from puretune.options import parsing
from recipes import grpo
from safeio import UserError


@pytest.mark.slow
@pytest.mark.parametrize("recipe", EXTRAS)
def test_a_recipe_resumes_bit_for_bit_and_ranks_by_its_own_metric(recipe, setups):
    flags = [*setups[recipe], *EXTRAS[recipe], "--max-steps", 4, "--ckpt.every-steps", 1, "--remat"]
    run(recipe, *flags, "--dryrun")
    run(recipe, *flags, "--out", "whole")
    for step in (1, 3, 99):
        run(recipe, "--config", "run/config.toml", hooks=[kit.at(step, Request.SUSPEND)])
    kit.assert_identical("run", "whole")
    name, best = {"reward": ("accuracy", max), "grpo": ("reward", max)}.get(recipe, ("loss", min))
    scores = kit.curve("run", f"val/{name}")
    assert ckpt.read_info(Path("run/checkpoints/best"))["metrics"][f"val/{name}"] == best(scores.values())
    assert scores == kit.curve("whole", f"val/{name}")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", EXTRAS)
def test_a_recipe_is_the_same_run_on_three_sharded_ranks(recipe, setups):
    """Three ranks share four prompts, or three in validation, and a named set's one row leaves two with none."""
    source = setups[recipe][setups[recipe].index("--data.val", 6) + 1] if recipe != "distill" else "val.jsonl"
    kit.write_rows("one.jsonl", kit.lines(source)[:1])
    flags = [*setups[recipe], *EXTRAS[recipe], "--optim.lr", 1e-3, "--data.val", source, "one=one.jsonl"]
    flags += ["--log.conversations", 4, "--micro-tokens", 60, "--data.no-cache"]
    kit.cli(*flags, "--shard", script=f"recipes/{recipe}.py", ranks=3)
    run(recipe, *flags, "--out", "alone")
    for ours, alone in zip(kit.lines("run/metrics.jsonl"), kit.lines("alone/metrics.jsonl"), strict=True):
        names = [name for name in alone if name.split("/")[-1] in ("loss", "grad_norm", "reward", "margin", "kl")]
        assert [ours[name] for name in names] == pytest.approx([alone[name] for name in names], rel=2e-3, abs=1e-5)
    texts = [[row["text"] for row in kit.lines(f"{out}/conversations.jsonl")] for out in ("run", "alone")]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("recipe", "change", "cause"),
    [
        ("dpo", ["--data.train", "train.jsonl"], r"train\.py"),
        ("reward", ["--data.train", "prompts.jsonl"], r"recipes\.grpo"),
        ("reward", ["--val.generate", 1], "writes no replies"),
        ("dpo", ["--ckpt.metric", "val:reward"], "cannot appear.*val:accuracy"),
        ("grpo", ["--grpo.reward"], "--grpo.reward FILE.py:NAME"),
        ("grpo", ["--grpo.reward", "rewards.py:gone"], "no function gone"),
        ("grpo", ["--grpo.reward", "source"], r"not a reward model.*recipes\.reward"),
        ("grpo", ["--grpo.reward-weights", 1, 2], "one for each"),
        ("grpo", ["--grpo.reward-weights", "nan"], "--grpo.reward-weights should be a finite"),
        ("grpo", ["--grpo.entropy", "inf"], "--grpo.entropy should be a finite"),
        ("grpo", ["--grpo.reward", "rewards.py:lonely"], r"must take \(reply, row\)"),
        ("grpo", ["--ckpt.metric", "val:rewrd"], "cannot appear.*val:reward/length"),
        ("distill", ["--distill.teacher", "./gone"], "--distill.teacher gone: no such folder"),
        ("distill", ["--distill.teacher", "None"], "--distill.teacher"),
        ("distill", ["--distill.teacher", "scratch"], "another tokenizer"),
    ],
)
def test_bad_input_is_refused_before_training(recipe, change, cause, setups):
    with pytest.raises(UserError, match=cause):
        run(recipe, *setups[recipe], *change)
    assert not Path("run").exists()


IGNORED = [
    ("dpo", "", "dpo.margin", 1),
    ("dpo", "", "data.train_on", '"all"'),
    ("reward", "", "data.train_on", '"last"'),
    ("grpo", "", "val.max_new_tokens", 2),
    ("grpo", "", "grpo.cap", 2),
    ("grpo", "grpo.loss='cispo'", "grpo.clip", [0.1, 0.3]),
    ("distill", "", "data.train_on", '"last"'),
    ("distill", "distill.on_policy=0", "sample.temperature", 2),
    ("reward", "", "val.worst", 3),
    ("reward", "", "model.scratch_layers", 2),
]


@pytest.mark.parametrize(("recipe", "setting", "option", "value"), IGNORED)
def test_an_option_that_would_be_ignored_is_refused_unless_a_run_has_stored_it(recipe, setting, option, value):
    cls, given = importlib.import_module(f"recipes.{recipe}").Config, [*setting.split(), f"{option}={value}"]
    Path("mine.toml").write_text("\n".join(given))
    for argv in (["--", *given], ["--config", "mine.toml"]):
        with pytest.raises(UserError, match=f"--{option.replace('_', '-')} would have no effect"):
            options.parse(cls, ["--data.train", "a", *argv])
    stored = parsing.parse(cls, ["--data.train", "a", "--", *given])  # as an earlier release took it
    Path("config.toml").write_text(tomli_w.dumps(parsing.to_table(stored)))
    Path("metrics.jsonl").touch()
    assert options.parse(cls, ["--config", "config.toml"]) == stored


def test_a_flag_may_set_aside_what_a_config_file_gives():
    flags = ["--config", str(kit.ROOT / "examples/dapo.toml"), "--data.train", "a", "--grpo.loss", "cispo"]
    assert options.parse(grpo.Config, flags).grpo.loss == "cispo"
    with pytest.raises(UserError, match=r"--grpo\.clip would have no effect"):
        options.parse(grpo.Config, [*flags, "--grpo.clip", "0.2", "0.2"])


@pytest.mark.parametrize("recipe", EXTRAS)
def test_the_demo_runs_and_lora_has_a_rate_of_its_own(recipe, models):
    teacher = ["--distill.teacher", models()] * (recipe == "distill")
    short = ["--max-steps", 1, "--val.max-rows", 1, "--log.no-tensorboard"]
    run(recipe, "--model.source", models(), *teacher, *short, "--lora.rank", 2)
    cls = importlib.import_module(f"recipes.{recipe}").Config
    in_full, with_lora = cls.rates
    assert kit.weights(f"runs/{recipe}") and kit.curve(f"runs/{recipe}", "train/lr") == {1: with_lora}
    assert with_lora >= 9 * in_full < 9 * options.parse(cls, []).optim.lr  # the demo is short, so it takes larger steps
    Path("a.toml").write_text("[optim]\nclip = 2\n[data]\ntrain = 'my.jsonl'")
    config = options.parse(cls, ["--config", "a.toml"])
    assert config.optim.lr is None and options.run_folder(config) == Path(f"runs/my-{recipe}")
