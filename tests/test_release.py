"""What was released keeps working: its names and arguments, its flags, its examples and the runs that it stored."""

import ast
import importlib
import inspect
import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import kit
import pytest

import sample
import settings
import train

RELEASE = "7d2a4bb"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=kit.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def assert_takes_the_same_arguments(old, new, where):
    """The old parameters come first, in their order; any that had a default keeps one, and so does any new one."""
    positional = [argument.arg for argument in old.args.args]
    required = positional[: len(positional) - len(old.args.defaults)]
    now = inspect.signature(new).parameters
    assert list(now)[: len(positional)] == positional and {a.arg for a in old.args.kwonlyargs} <= now.keys(), where
    needed = {
        name for name, p in now.items() if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    assert needed <= set(required), where


def assert_has_the_same_members(old, new, where):
    fields = [node.target.id for node in old.body if isinstance(node, ast.AnnAssign)]
    if fields:
        now = [name for name in inspect.signature(new).parameters if name in inspect.get_annotations(new)]
        assert now[: len(fields)] == fields, where
    for node in old.body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            member = getattr(new, node.name)
            if not isinstance(member, property):
                assert_takes_the_same_arguments(node, member, f"{where}.{node.name}")


def test_every_released_name_takes_the_same_arguments(release):
    checked = 0
    for path in release.glob("*.py"):
        module = importlib.import_module(path.stem)
        for node in ast.parse(path.read_text()).body:
            targets = getattr(node, "targets", [node.target] if isinstance(node, ast.AnnAssign) else [])
            names = [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
            names += [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []
            for name in [name for name in names if not name.startswith("_")]:
                new, checked = getattr(module, name), checked + 1
                if isinstance(node, ast.FunctionDef):
                    assert_takes_the_same_arguments(node, new, f"{path.stem}.{name}")
                elif isinstance(node, ast.ClassDef):
                    assert_has_the_same_members(node, new, f"{path.stem}.{name}")
    assert checked > 190


def test_every_released_option_has_the_same_default(release):
    code = "import settings, train; print(settings.to_toml(train.Config()))"
    Path("old.toml").write_text(subprocess.check_output([sys.executable, "-c", code], cwd=release, text=True))
    assert settings.parse(train.Config, ["--config", "old.toml"]) == train.Config()


def run_script(script, *flags):
    done = subprocess.run([sys.executable, script, *map(str, flags)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("train.py", ["--lora.rank", 2, "--val.generate", 1, "--val.max-new-tokens", 3]),
        ("examples/dpo.py", ["--data.train", "pairs.jsonl", "--data.val"]),
        ("examples/any_model.py", []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_that_the_release_began_ends_as_the_release_would_end_it(script, options, release, flags):
    pairs = [{"prompt": word, "chosen": "cat", "rejected": f"dog {word}"} for word in kit.WORDS[:10]]
    kit.write_rows("pairs.jsonl", pairs)
    flags += [*options, "--ckpt.every-steps", 1, "--ckpt.keep-top-k", -1]
    run_script(release / script, *flags, "--out", "whole")
    shutil.copytree("whole", "run", symlinks=True)
    for name in ("export", "adapter", "checkpoints/step_2", "checkpoints/step_3"):
        shutil.rmtree(Path("run", name), ignore_errors=True)
    run_script(kit.ROOT / script, *flags)
    assert len(json.loads(Path("run/launch.json").read_text())["earlier"]) == 1
    assert kit.curve("run") == pytest.approx(kit.curve("whole"), rel=1e-5) and kit.weights("run")


@pytest.mark.parametrize("name", ["any_model.py", "dpo.py", "muon.py", "row_gradients.py"])
def test_the_released_examples_run_unchanged_on_todays_code(name, release, flags):
    """They import from the folder above theirs, which here holds only them."""
    shutil.copytree(release / "examples", "examples")
    rows = [{"prompt": word, "completion": "cat", "chosen": "cat", "rejected": "dog"} for word in kit.WORDS[:6]]
    flags += ["--data.train", kit.write_rows("rows.jsonl", rows), "--data.val"]
    flags += ["--hooks", "examples/early_stop.py:hook", "examples/tao_status.py:hook"]
    kit.cli(*flags, script=Path("examples", name).resolve())
    assert list(kit.curve("run")) == [1, 2] and kit.weights("run")


def test_a_run_folder_of_format_version_2_resumes():
    """tests/fixtures/v2 was written by format version 2. Never write it again."""
    shutil.copytree(kit.ROOT / "tests/fixtures/v2", ".", dirs_exist_ok=True, symlinks=True)
    sample.main("run/checkpoints/best", "a", max_new_tokens=2)
    assert kit.run("--config", "run/config.toml").step == 4
    assert list(kit.curve("run").values()) == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-4)
