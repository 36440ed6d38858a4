"""The command line, the TOML config, and TRL's names for the options."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

import kit
import peft
import pytest
import tomli_w
import trl

import evaluate
import train
from puretune import options
from puretune.options import parsing, trl_names
from puretune.options.helping import kinds_of
from recipes import distill, dpo, grpo, reward
from safeio import UserError

TOML = 'batch-size = 3\nepochs = 2\n[data]\ntrain = "é.csv"\nno_shuffle = true\n'
TOML += "[optim]\nlr = 1\nwarmup-epochs = 1\n[custom]\nmy-key.a = 1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_defaults_then_the_file_then_flags_then_overrides(encoding):
    Path("a.toml").write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    overrides = ["seed=7", "custom.my-key.b=text", "out=007", "optim.betas=[0.5, 0.6]", "remat=True"]
    config = train.parse(["--config", "a.toml", "--epochs", "5", "--seed", "6", "--", *overrides])
    assert (config.batch_size, config.epochs, config.seed, config.out, config.remat) == (3, 5, 7, "007", True)
    assert (config.optim.lr, config.optim.betas, config.optim.warmup_epochs) == (1.0, (0.5, 0.6), 1.0)
    assert (
        config.data.train == ("é.csv",)
        and not config.data.shuffle
        and config.custom == {"my-key": {"a": 1, "b": "text"}}
    )
    Path("b.toml").write_text(tomli_w.dumps(parsing.to_table(config)))
    assert train.parse(["--config", "b.toml"]) == config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[optim]\nwarmup_step = 1", "unknown key optim.warmup_step; did you mean optim.warmup_steps"),
        ("lr = 1", "did you mean optim.lr"),
        ("[optim]\nlr = 'fast'", "optim.lr should be"),
        ("epochs = true", "epochs should be"),
        ("epochs = '1'", "a.toml: epochs should be int, not '1'"),
        ("epochs = 1.0", "epochs should be int"),
        ("remat = 1", "remat should be bool"),
        ("[optim]\nlr = true", "optim.lr should be"),
        ("dtype = 'bf16'", "dtype should be 'auto' or 'float32' or 'bfloat16', not 'bf16'"),
        ("optim = 3", "optim should be a table"),
        ("[optim]\nschedule = 'cos'", "cosine"),
        ("[optim]\nbetas = [0.9]", "optim.betas should be"),
        ("[optim]\nlr = nan", "--optim.lr"),
        ("[optim]\nwarmup_steps = 1\nwarmup_ratio = 0.1", "only one of"),
        ("[ckpt]\nmust_save_by = '4h'", "DD:HH:MM:SS"),
        ("[profile]\ntrace = [3, 2]", "--profile.trace"),
        ("batch_size = 0", "--batch-size"),
        ("\nepochs = ", "a.toml is not valid TOML"),
        ("format_version = 9", "newer puretune"),
    ],
)
def test_a_mistake_names_its_key(text, cause):
    Path("a.toml").write_text(text)
    with pytest.raises(UserError, match=cause):
        train.parse(["--config", "a.toml"])


def test_own_data_drops_the_demo_and_its_settings():
    demo, own = train.parse(["--epochs", "1"]), train.parse(["--data.train", "x.csv"])
    assert Path(demo.data.train[0]).exists() and demo.val.generate and demo.epochs == 1
    assert (own.data.val, own.val, own.optim, own.out) == ((), options.Config().val, options.Config().optim, None)


def help_of(cls, capsys):
    """Each flag's text, in the order of the help."""
    with pytest.raises(SystemExit):
        options.parse(cls, ["--help"])
    entries = re.findall(r"(?m)^  --([\w.-]+)(.*(?:\n {9}.*)*)", capsys.readouterr().out)
    return {flag.replace("-", "_"): " ".join(text.split()) for flag, text in entries}


@pytest.mark.parametrize("cls", [options.Config, dpo.Config, reward.Config, grpo.Config, distill.Config])
def test_help_begins_with_a_first_run_and_explains_every_flag_and_choice_that_has_an_effect(cls, capsys):
    listed, keys = help_of(cls, capsys), set(kinds_of(cls)) - {"custom", "data.template_vars"}
    assert listed.keys() == keys - set(cls.unlisted) and keys >= {*cls.unlisted, *cls.first_flags}
    assert {"model.source", "data.train", "out", "optim.lr", "dryrun", *cls.first_flags} <= set(list(listed)[:12])
    own = keys - set(kinds_of(options.Config))
    assert own <= set(list(listed)[: 12 + len(own)])
    for key, text in listed.items():
        assert re.search(r"[a-z].* .*\.", text), key
        choices = re.match(r"\{(\S+,\S+)\}(.*?)(\(default: \w+\))?$", text)
        if choices and "dtype" not in key:
            assert set(choices[1].split(",")) <= set(re.findall(r"\w+", choices[2])), key

    # An option that is listed, and that the defaults ignore, has an effect once other flags are given.
    others = ["--data.val", "a", "--model.source", "scratch", "--val.only", "--val.generate", "1"]
    others += {"dpo": ["--dpo.loss", "simpo"], "grpo": ["--grpo.loss", "cispo"]}.get(cls.recipe, [])
    others += ["--distill.on-policy", "0.5"] * (cls.recipe == "distill")
    assert not listed.keys() & cls().ignored().keys() & options.parse(cls, others).ignored().keys()


def test_an_evaluations_help_has_no_flag_for_training(capsys):
    for cls in (evaluate._Config, evaluate._EpisodesConfig):
        listed = help_of(cls, capsys)
        assert "data.val" in listed and not re.search(r"optim|ckpt|epochs|grpo\.(beta|group)", " ".join(listed))


def test_trls_names_are_its_own_and_the_page_gives_ours():
    classes = [trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments, peft.LoraConfig]
    theirs = {field.name for cls in classes for field in dataclasses.fields(cls)} | {
        "reward_funcs",
        "environment_factory",
    }
    assert trl_names.OURS.keys() | trl_names.NOT_NEEDED.keys() <= theirs
    ours, page = {*kinds_of(dpo.Config), *kinds_of(grpo.Config)}, (kit.ROOT / "docs/trl.md").read_text()
    for name, keys in trl_names.OURS.items():
        row = next(line for line in page.splitlines() if f"`{name}`" in line.partition(" | ")[0])
        assert all(key in ours and key.replace("_", "-") in row.replace(".no-", ".") for key in keys.split()), name


@pytest.mark.parametrize(
    ("config", "given", "advice"),
    [
        (options.Config, ["--config", "theirs.toml"], "unknown key learning_rate; here that is optim.lr"),
        (options.Config, ["--learning_rate=1e-5"], "unknown flag --learning_rate; here that is --optim.lr"),
        (options.Config, ["--warmup-steps", "3"], r"did you mean --optim.warmup-steps\?"),
        (grpo.Config, ["--", "grpo.loss_type=dapo"], r"here that is grpo.loss \("),
        (grpo.Config, ["--use-vllm"], "leave it out"),
        (options.Config, ["--", "zzz=1"], "--help lists the options"),
    ],
)
def test_an_option_of_trls_gets_our_name(config, given, advice):
    Path("theirs.toml").write_text("learning_rate = 1e-5")
    with pytest.raises(UserError, match=advice):
        options.parse(config, given)


def test_a_subclass_takes_its_own_options_from_a_file():
    @dataclass(frozen=True)
    class Mine(options.Config):
        weights: tuple[float, ...] = ()
        limit: int | None = 3
        day: str = ""

    Path("a.toml").write_text('weights = 2\nlimit = "None"\nday = 2001-02-03\n[val]\nreward = "None"\n')
    config = parsing.parse(Mine, ["--config", "a.toml"])
    assert (repr(config.weights), config.limit, config.day, config.val.reward) == ("(2.0,)", None, "2001-02-03", ())
