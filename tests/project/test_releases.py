"""What earlier releases stored, and what their manual showed, keeps working. See tests/fixtures/README.md."""

import ast
import importlib
import inspect
import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import kit
import pytest
import torch
from safetensors.torch import load_file

import sample
from puretune import scripts
from puretune.options import kept, parsing

FIXTURES = kit.ROOT / "tests/fixtures"
SCRIPTS = FIXTURES / "be7157e/scripts"
SIGNATURES = (FIXTURES / "be7157e/signatures.txt").read_text().splitlines()
HANDED_OVER = ("job.Job", "template.Chat", "rollout.Environment")  # the manual shows only functions that make these
UNPACKED = ("pack.Tokens", "optim.Optimizer")  # a new field would break `a, b = x`


def in_fixtures(pattern):
    return sorted(path.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob(pattern))


HALF_FINISHED = [name.removesuffix("/expected.json") for name in in_fixtures("???????/*/expected.json")]


# Stored runs and configs


def restore(name):
    """Copy a stored run and its inputs to the working directory. Return the program and the flags that began it."""
    for folder in ("inputs", name):
        shutil.copytree(FIXTURES / folder, ".", dirs_exist_ok=True, symlinks=True)
    program, *flags = shlex.split(Path("command.txt").read_text())
    return program, flags


def assert_is_the_curve(name, stored):
    expected = {int(step): value for step, value in stored.items()}
    assert kit.curve("run", name) == pytest.approx(expected, rel=1e-4, abs=1e-6), name


def test_no_stored_run_is_missing():
    later = [f"{commit}/{name}" for commit in ("e32cb75", "be7157e") for name in ("sft", "lora", *scripts.RECIPES)]
    assert {"7d2a4bb/sft", "7d2a4bb/lora", *later} <= set(HALF_FINISHED)


@pytest.mark.parametrize("name", HALF_FINISHED)
def test_a_run_that_a_release_began_ends_as_that_release_would_end_it(name):
    program, flags = restore(name)
    (checkpoint,) = Path("run/checkpoints").glob("step_*")
    assert f"Resuming from {checkpoint}" in kit.cli(*flags, script=program).stdout
    assert len(json.loads(Path("run/launch.json").read_text())["earlier"]) == 1
    for metric, stored in json.loads(Path("expected.json").read_text()).items():
        assert_is_the_curve(metric, stored)
    torch.testing.assert_close(kit.weights("run"), load_file("expected.safetensors"), rtol=0, atol=2e-3)


def test_a_run_folder_of_format_version_2_resumes():
    shutil.copytree(FIXTURES / "v2", ".", dirs_exist_ok=True, symlinks=True)
    sample.run("run/checkpoints/best", "a", max_new_tokens=2)
    assert kit.run("--config", "run/config.toml").step == 4
    assert list(kit.curve("run").values()) == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-4)


@pytest.mark.slow
def test_a_released_run_whose_rows_now_read_differently_is_told_so_and_can_go_on():
    program, flags = restore("e32cb75/grpo_with_an_input_column")
    refusal = kit.cli(*flags, script=program, status=2).stderr
    assert "may read some of their rows differently" in refusal and "--ckpt.accept-new-data" in refusal
    assert "scoring" not in kit.cli(*flags, "--ckpt.accept-new-data", script=program).stdout
    assert list(kit.curve("run")) == [1, 2]


@pytest.mark.slow
def test_a_released_runs_scores_are_not_ranked_with_those_of_another_reward():
    program, flags = restore("e32cb75/grpo_with_a_high_reward")
    assert "The scoring has changed" in kit.cli(*flags, "--grpo.reward", "rewards.py:low", script=program).stdout
    assert [Path("run/checkpoints", link).resolve().name for link in ("best", "best_until_1")] == ["step_2", "step_1"]


@pytest.mark.parametrize("name", in_fixtures("*/defaults/*.toml"))
def test_every_released_option_has_the_same_default_unless_it_is_now_left_open(name):
    config = importlib.import_module(Path(name).stem).Config
    released, today = parsing.parse(config, ["--config", str(FIXTURES / name)]), config()
    assert (released.optim.lr, released.log.conversations) == (today.rates[0], today.conversations)
    today = replace(today, log=replace(today.log, conversations=today.conversations))
    if hasattr(today, "grpo"):
        sample, grpo = replace(today.sample, max_new_tokens=today.reply_tokens), today.grpo
        today = replace(today, sample=sample, grpo=replace(grpo, max_turns=grpo.turns))
    today = replace(today, remat=False)  # it is chosen at each launch, and changes no result
    assert kept.as_settled(released, {}) == kept.as_settled(today, parsing.to_table(released))


# Documented names


def changes(old, new):
    """Each way in which a call that suited the parameters `old`, such as "a, b=...", may not suit the function."""
    before = inspect.signature(eval(f"lambda {old}: None")).parameters
    now = inspect.signature(new).parameters

    def by_position(parameters):
        return [name for name, p in parameters.items() if p.kind <= p.VAR_POSITIONAL]

    def required(parameters):
        return {name for name, p in parameters.items() if p.default is p.empty and not p.kind.name.startswith("VAR_")}

    found = [f"{name} is gone" for name in before if name not in now]
    found += [f"{name} is now required" for name in required(now) - required(before)]
    is_in_order = by_position(now)[: len(by_position(before))] == by_position(before)
    return found if is_in_order else [*found, f"the order is now {by_position(now)}"]


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_a_documented_name_keeps_its_module_and_its_arguments(line):
    dotted, is_called, parameters = line.removesuffix(")").partition("(")
    module, _, name = dotted.rpartition(".")
    value = getattr(importlib.import_module(f"puretune.{module}"), name)
    if is_called and dotted not in HANDED_OVER:
        assert changes(parameters, value) == []
    assert dotted not in UNPACKED or len(value._fields) == len(parameters.split(","))


def test_that_check_can_fail():
    assert changes("a, b=..., *, c=...", lambda a, b=1, more=2, *, c=3: None) == []
    for broken in (lambda b=1, a=2, *, c=3: 0, lambda a, b, *, c=3: 0, lambda a, b=1: 0, lambda a, *, b=1, c=3: 0):
        assert changes("a, b=..., *, c=...", broken)


# Released scripts


@pytest.fixture
def upgraded(job):
    """The last release's scripts, in examples/ and manual/, after `puretune upgrade`."""
    paths = []
    for stored in SCRIPTS.glob("*/*.py.txt"):
        paths.append(stored.relative_to(SCRIPTS).with_suffix(""))
        paths[-1].parent.mkdir(exist_ok=True)
        shutil.copy(stored, paths[-1])
    scripts.upgrade(tuple(paths))
    return paths


def test_every_name_that_a_released_script_uses_is_still_there(upgraded):
    """This also covers the examples that need a service or a library that is not installed."""
    used = set()
    for path in upgraded:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        taken = [(node.module, one.name) for node in nodes if isinstance(node, ast.ImportFrom) for one in node.names]
        attributes = [(ast.unparse(node.value), node.attr) for node in nodes if isinstance(node, ast.Attribute)]
        used |= {(module, name) for module, name in taken if module.startswith("puretune")}
        used |= {(f"puretune.{module}", name) for module, name in attributes if ("puretune", module) in taken}
    for module, name in used:
        exec(f"from {module} import {name}", {})
    assert len(used) > 70


PROMPTS = "--data.train prompts.jsonl --data.val --sample.max-new-tokens 4"


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("any_model", ""),
        ("dpo", "--data.train pairs.jsonl --data.val"),
        ("kto", f"--data.train {shlex.quote(str(kit.ROOT))}/examples/demo/labels.jsonl --data.val"),
        ("muon", "--hooks examples/early_stop.py:hook examples/tao_status.py:hook manual/watch.py:hook"),
        ("ppo", f"{PROMPTS} --reward rewards.py:length"),
        ("row_gradients", ""),
    ],
    ids=lambda value: value.partition(" ")[0],
)
@pytest.mark.slow
def test_a_released_example_trains(name, more, upgraded, installed, job):
    installed(f"examples/{name}.py", *job, "--max-steps", 2, *shlex.split(more))
    assert list(kit.curve("run")) == [1, 2] and kit.weights("run")


@pytest.mark.slow
def test_the_released_minimal_example_trains(upgraded, installed):
    installed("examples/minimal.py", "--rows", "chats.jsonl", "--model", "model", "--epochs", 1, "--out", "run/export")
    assert kit.weights("run")


@pytest.mark.slow
def test_the_released_example_for_pictures_starts(upgraded, installed):
    assert "--data.train" in installed("examples/images.py", "--help").stdout


@pytest.mark.slow
def test_the_released_reward_and_environment_train(upgraded, installed, job):
    rows = kit.write_rows("sums.jsonl", [{"prompt": f"why {i}", "answer": f"#### {i}"} for i in range(4)])
    own = ["--grpo.reward", "examples/gsm8k_reward.py:reward", "--grpo.env", "examples/calculator.py:environment"]
    installed("-m", "puretune", "grpo", *job, *PROMPTS.split(), "--data.train", rows, "--grpo.group-size", 2, *own)
    assert kit.weights("run")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hardest", "steer"])
def test_the_released_manuals_scripts_give_the_same_losses(name, upgraded, installed, job):
    installed(f"manual/{name}.py", *job)
    assert_is_the_curve("train/loss", json.loads((SCRIPTS / "manual/expected.json").read_text())[name])


def test_the_released_manuals_family_describes_a_model(upgraded):
    namespace = {}
    exec(Path("manual/family.py").read_text(), namespace)
    arch = namespace["describe"](json.loads(Path("model/config.json").read_text()))
    assert [parts.mlp.gated for parts in arch.blocks] == [False, False]
