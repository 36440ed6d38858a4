"""What was released keeps working: its names and arguments, its flags, its examples and the runs that it stored."""

import ast
import importlib
import inspect
import io
import json
import re
import shutil
import subprocess
import tarfile
from functools import cache, cached_property
from pathlib import Path

import kit
import pytest
import torch
from kit_recipes import EXTRAS
from kit_recipes import run as run_recipe

import ckpt
import sample
from puretune.options import parsing

FIRST, SECOND = RELEASES = "7d2a4bb", "e32cb75"
UNPACKED = ("Tokens", "Reply", "Fed", "TrainState", "Optimizer")  # released code unpacks them, so they gain no field
NOT_SOURCE = ("tests", "bench", "examples", "install")


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """releases(commit) is the folder of that release."""

    @cache
    def get(commit):
        archive = subprocess.run(["git", "archive", commit], cwd=kit.ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip("this copy has no git history")
        folder = tmp_path_factory.mktemp(commit)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        return folder

    return get


def run_in(release, program, *flags):
    """The release's own code. A script in its root puts that first on the path, also for a recipe."""
    launcher = release / "_launch.py"
    launcher.write_text("import runpy, sys\nrunpy.run_path(sys.argv.pop(1), run_name='__main__')\n")
    return kit.cli(release / program, *flags, script=launcher).stdout


def assert_takes_the_same_arguments(old, new, where):
    """The old parameters come first, in their order; any that had a default keeps one, and so does any new one."""
    positional = [argument.arg for argument in old.args.args]
    required = positional[: len(positional) - len(old.args.defaults)]
    required += [a.arg for a, default in zip(old.args.kwonlyargs, old.args.kw_defaults, strict=True) if not default]
    now = inspect.signature(new).parameters
    assert list(now)[: len(positional)] == positional and {a.arg for a in old.args.kwonlyargs} <= now.keys(), where
    needed = {
        name for name, p in now.items() if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    assert needed <= set(required), where


def assert_has_the_same_members(old, new, where):
    fields = [node for node in old.body if isinstance(node, ast.AnnAssign)]
    if fields:
        names, now = [field.target.id for field in fields], inspect.signature(new).parameters
        own = inspect.get_annotations(new)
        assert [name for name in now if name in own][: len(names)] == names, where
        had_none = {field.target.id for field in fields if not field.value}
        assert {name for name, p in now.items() if p.default is p.empty and name in own} <= had_none, where
        assert old.name not in UNPACKED or list(now) == names, where
    for node in old.body:
        if isinstance(node, ast.FunctionDef) and (node.name in ("__init__", "__call__") or node.name[0] != "_"):
            member = getattr(new, node.name)
            if not isinstance(member, property | cached_property):
                assert_takes_the_same_arguments(node, member, f"{where}.{node.name}")
        elif isinstance(node, ast.Assign):
            assert all(hasattr(new, target.id) for target in node.targets if target.id[0] != "_"), where


def offered(release, module):
    """A module's public names, each with its definition. It offers an import if it is a package, or by `x as x`."""
    stem = release.joinpath(*module.split("."))
    path, found = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py"), {}
    for node in ast.parse(path.read_text()).body:
        targets = getattr(node, "targets", [node.target] if isinstance(node, ast.AnnAssign) else [])
        found |= {name.id: node for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)}
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.ImportFrom) and list(release.glob(f"{node.module.partition('.')[0]}*")):
            for name in [alias.name for alias in node.names if stem.is_dir() or alias.asname == alias.name]:
                found[name] = offered(release, node.module).get(name)
    return {name: node for name, node in found.items() if not name.startswith("_")}


@pytest.mark.parametrize(("commit", "at_least"), [(FIRST, 190), (SECOND, 560)])
def test_every_released_name_takes_the_same_arguments(commit, at_least, releases):
    release, checked = releases(commit), 0
    for path in release.rglob("*.py"):
        parts = [part for part in path.relative_to(release).with_suffix("").parts if part != "__init__"]
        if parts[0] in NOT_SOURCE or any(part.startswith("_") for part in parts):
            continue
        module = ".".join(parts)
        for name, node in offered(release, module).items():
            new, checked = getattr(importlib.import_module(module), name), checked + 1
            if isinstance(node, ast.FunctionDef):
                assert_takes_the_same_arguments(node, new, f"{module}.{name}")
            elif isinstance(node, ast.ClassDef):
                assert_has_the_same_members(node, new, f"{module}.{name}")
    assert checked > at_least


@pytest.mark.parametrize(
    ("commit", "modules"), [(FIRST, ["train"]), (SECOND, ["train", *(f"recipes.{r}" for r in EXTRAS)])]
)
def test_every_released_option_has_the_same_default(commit, modules, releases):
    write = "open(f'{name}.toml', 'w').write(settings.to_toml(importlib.import_module(name).Config()))"
    (releases(commit) / "_defaults.py").write_text(f"import importlib, settings\nfor name in {modules}: {write}")
    run_in(releases(commit), "_defaults.py")
    for name in modules:
        config = importlib.import_module(name).Config
        assert parsing.parse(config, ["--config", f"{name}.toml"]) == config()


def assert_ends_as_the_release_would(release, program, flags):
    flags = [*flags, "--max-steps", 3, "--ckpt.every-steps", 1, "--ckpt.keep-top-k", -1]
    run_in(release, program, *flags, "--out", "whole")
    shutil.copytree("whole", "run", symlinks=True)
    for name in ("export", "adapter", "checkpoints/step_2", "checkpoints/step_3"):
        shutil.rmtree(Path("run", name), ignore_errors=True)
    assert "Resuming from run/checkpoints/step_1" in kit.cli(*flags, script=program).stdout
    assert len(json.loads(Path("run/launch.json").read_text())["earlier"]) == 1
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert kit.curve("run", name) == pytest.approx(kit.curve("whole", name), rel=1e-5, abs=1e-7)
    torch.testing.assert_close(kit.weights("run"), kit.weights("whole"), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("commit", "program", "options"),
    [
        (FIRST, "train.py", ["--lora.rank", 2, "--val.generate", 1, "--val.max-new-tokens", 3]),
        (FIRST, "examples/dpo.py", ["--data.train", "pairs.jsonl", "--data.val"]),
        (FIRST, "examples/any_model.py", []),
        (SECOND, "train.py", ["--lora.rank", 2, "--model.quantize", "nf4", "--model.add-tokens", "cat runs"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_that_a_release_began_ends_as_that_would_end_it(commit, program, options, releases, flags):
    pairs = [{"prompt": word, "chosen": "cat", "rejected": f"dog {word}"} for word in kit.WORDS[:10]]
    kit.write_rows("pairs.jsonl", pairs)
    assert_ends_as_the_release_would(releases(commit), program, [*flags, *options])


@pytest.mark.parametrize("recipe", EXTRAS)
def test_so_does_each_recipes(recipe, releases, setups):
    assert_ends_as_the_release_would(releases(SECOND), f"recipes/{recipe}.py", [*setups[recipe], *EXTRAS[recipe]])


@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.parametrize("name", ["any_model.py", "dpo.py", "muon.py", "row_gradients.py"])
def test_the_released_examples_run_unchanged_on_todays_code(name, commit, releases, flags):
    """They import from the folder above theirs, which here holds only them."""
    shutil.copytree(releases(commit) / "examples", "examples")
    rows = [{"prompt": word, "completion": "cat", "chosen": "cat", "rejected": "dog"} for word in kit.WORDS[:6]]
    flags += ["--data.train", kit.write_rows("rows.jsonl", rows), "--data.val"]
    flags += ["--hooks", "examples/early_stop.py:hook", "examples/tao_status.py:hook"]
    kit.cli(*flags, script=Path("examples", name).resolve())
    assert list(kit.curve("run")) == [1, 2] and kit.weights("run")


@pytest.mark.parametrize("commit", RELEASES)
def test_every_name_that_a_released_example_or_page_uses_is_still_there(commit, releases):
    """This also covers the examples that need a service or a picture, and names that a module only imports."""
    release, checked = releases(commit), 0
    texts = [path.read_text() for path in release.glob("examples/*.py")]
    texts += [
        code for page in release.glob("docs/*.md") for code in re.findall("```python\n(.*?)```", page.read_text(), re.S)
    ]
    ours = {path.stem for path in release.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
    for tree in map(ast.parse, texts):
        nodes = list(ast.walk(tree))
        modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        used = [(node.module, alias.name) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
        used += [
            (ast.unparse(n.value), n.attr)
            for n in nodes
            if isinstance(n, ast.Attribute) and ast.unparse(n.value) in modules
        ]
        for module, name in used:
            if module.partition(".")[0] in ours:
                exec(f"from {module} import {name}", {})
                checked += 1
    assert checked > 40


def test_the_released_reward_and_environment_run_unchanged(releases, setups):
    examples = releases(SECOND) / "examples"
    own = ["--grpo.reward", f"{examples}/gsm8k_reward.py:reward", "--grpo.env", f"{examples}/calculator.py:environment"]
    assert run_recipe("grpo", *setups["grpo"], *own).step == 2


@pytest.mark.parametrize("name", ["hardest.py", "steer.py"])
def test_the_released_manuals_scripts_give_the_same_losses(name, releases, flags):
    release = releases(SECOND)
    code = re.search(f"```python\n# {name}\n(.*?)```", (release / "docs/hacking.md").read_text(), re.S)[1]
    Path(name).write_text(code)
    (release / f"_{name}").write_text(code)
    run_in(release, f"_{name}", *flags, "--dtype", "bfloat16", "--out", "then")
    kit.cli(*flags, "--dtype", "bfloat16", script=Path(name).resolve())
    assert kit.curve("run") == kit.curve("then")


def test_a_loop_of_the_users_own_still_validates_and_saves(releases, flags):
    """The release's train.py is such a loop, over between.py, background.py and rescue.py, but for one private call."""
    code = (releases(SECOND) / "train.py").read_text().replace("runs._check_source(config.model)", "pass")
    Path("own.py").write_text(code)
    asking = "asked = {'post_training_step': hooks.Request.SAVE, 'checkpoint_saved': hooks.Request.VALIDATE}\n"
    asking += "return asked.get(event.name) if event.step == 1 else None"
    flags += ["--epochs", 2, "--ckpt.keep-top-k", -1, "--hooks", kit.write_hook(asking)]
    kit.cli(*flags, script=Path("own.py").resolve())
    kit.run(*flags, "--out", "ours")
    kit.assert_identical("run", "ours")
    saved = [
        {step: info["metrics"]["val/loss"] for step, info in ckpt.infos(Path(out, "checkpoints")).items()}
        for out in ("run", "ours")
    ]
    assert saved[0] == saved[1] == kit.curve("ours", "val/loss") and list(saved[0]) == [1, 3, 6]


def test_a_run_folder_of_format_version_2_resumes():
    """tests/fixtures/v2 was written by format version 2. Never write it again."""
    shutil.copytree(kit.ROOT / "tests/fixtures/v2", ".", dirs_exist_ok=True, symlinks=True)
    sample.run("run/checkpoints/best", "a", max_new_tokens=2)
    assert kit.run("--config", "run/config.toml").step == 4
    assert list(kit.curve("run").values()) == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-4)


def test_a_released_run_whose_rows_now_read_differently_is_told_so_and_can_go_on(releases, setups):
    rows = [row | {"input": "for the reward"} for row in kit.lines("prompts.jsonl")]
    flags = [*setups["grpo"], "--data.train", kit.write_rows("rows.jsonl", rows)]
    run_in(releases(SECOND), "recipes/grpo.py", *flags, "--max-steps", 1)
    refusal = kit.cli(*flags, script="recipes/grpo.py", status=2).stderr
    assert "may read some of their rows differently" in refusal and "--ckpt.accept-new-data" in refusal
    assert "scoring" not in kit.cli(*flags, "--ckpt.accept-new-data", script="recipes/grpo.py").stdout
    assert list(kit.curve("run")) == [1, 2]


def test_a_released_runs_scores_are_not_ranked_with_those_of_another_reward(releases, setups):
    Path("constants.py").write_text("def high(reply, row): return 9\ndef low(reply, row): return 1\n")
    flags = [*setups["grpo"], "--val.every-steps", 1, "--ckpt.every-steps", 1, "--grpo.reward"]
    run_in(releases(SECOND), "recipes/grpo.py", *flags, "constants.py:high", "--max-steps", 1)
    assert "The scoring has changed" in kit.cli(*flags, "constants.py:low", script="recipes/grpo.py").stdout
    assert [Path("run/checkpoints", link).resolve().name for link in ("best", "best_until_1")] == ["step_2", "step_1"]
