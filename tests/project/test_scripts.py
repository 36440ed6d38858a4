"""`puretune copy` and `puretune upgrade`."""

import codecs
import re
from pathlib import Path

import kit
import kit_installs
import pytest

from puretune.scripts import RECIPES, copy, upgrade
from safeio import UserError

# copy


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("train", ""),
        ("dpo", "--data.train pairs.jsonl --data.val"),
        ("reward", "--data.train pairs.jsonl --data.val"),
        ("grpo", "--data.train prompts.jsonl --data.val --grpo.reward rewards.py:length --sample.max-new-tokens 4"),
        ("distill", "--distill.teacher teacher --sample.max-new-tokens 4"),
        ("examples/muon.py", ""),
    ],
    ids=lambda value: value.partition(" ")[0],
)
@pytest.mark.slow
def test_a_copy_trains_beside_the_installed_package_and_its_edits_count(name, more, installed, job):
    installed("-m", "puretune", "copy", name, "mine.py")
    source = Path("mine.py").read_text()
    edit = r'\g<0>    open("edited", "w").close()\n'  # as the first line of every function at the top level
    Path("mine.py").write_text(re.sub(r"(?ms)^def (?!main\b).*?:\n", edit, source))
    installed("mine.py", *job, "--max-steps", 1, *more.split())
    assert Path("edited").exists() and kit.weights("run")


def test_an_edit_to_a_copy_of_train_changes_the_step(installed, job):
    copy("train", Path("train.py"))
    source = Path("train.py").read_text()
    Path("train.py").write_text(source.replace("lr = job.schedule.lr(number)", "lr = 0.125"))
    installed("train.py", *job, "--max-steps", 1)
    assert kit.curve("run", "train/lr") == {1: 0.125}


@pytest.mark.slow
def test_each_example_is_copied_as_a_file_that_imports_alone(installed):
    examples = sorted(path.name for path in kit.ROOT.glob("examples/*.py"))
    Path("each.py").write_text(f"""
import pathlib, runpy, sys
from puretune.scripts import copy

for name in ("reasoning_gym", "comet_ml", "mlflow"):  # they are not installed, or slow to import
    pathlib.Path(f"{{name}}.py").touch()
path = list(sys.path)
for name in {examples}:
    copy(f"examples/{{name}}", pathlib.Path(f"my_{{name}}"))
    runpy.run_path(f"my_{{name}}")
assert sys.path == path
""")
    installed("each.py")
    assert "best checkpoint" in installed("my_core_only.py").stdout


def test_a_checkout_and_a_wheel_give_the_same_copies(installed):
    names = ["train", *RECIPES, "kto", "examples/dpo", "examples/dapo.toml"]
    Path("each.py").write_text(
        "import pathlib\nfrom puretune.scripts import copy\n"
        f"for i, name in enumerate({names}): copy(name, pathlib.Path(f'wheel_{{i}}'))"
    )
    installed("each.py")
    for i, name in enumerate(names):
        copy(name, Path(f"checkout_{i}"))
    copies = [[Path(f"{way}_{i}").read_bytes() for i in range(len(names))] for way in ("checkout", "wheel")]
    assert copies[0] == copies[1] and len(set(copies[0])) == len(names)


def test_copy_never_overwrites():
    Path("mine.py").write_text("mine")
    Path("link.py").symlink_to("elsewhere.py")
    for file in ("mine.py", "link.py", ".", "no/folder.py"):
        with pytest.raises(UserError, match="cannot write"):
            copy("train", Path(file))
    assert Path("mine.py").read_text() == "mine" and not Path("elsewhere.py").exists()


def test_copy_lists_what_there_is(installed):
    refusal = installed("-m", "puretune", "copy", "../model", "mine.py", status=2).stderr
    assert all(name in refusal for name in ("train", "kto", *RECIPES)) and not Path("mine.py").exists()


# upgrade


def upgraded(content, name="script.py"):
    """Twice is the same as once."""
    path, results = Path(name), []
    path.write_bytes(content)
    for _ in range(2):
        upgrade((path,))
        results.append(path.read_bytes())
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import rollout", "from puretune import rollout"),
        ("import train as t  # why", "from puretune import train as t  # why"),
        ("import os, hf, grad as g", "import os; from puretune import hf; from puretune import grad as g"),
        ("import layers.norm as norm", "import puretune.layers.norm as norm"),
        ("import layers.norm", "import puretune.layers.norm; from puretune import layers"),
        ("from recipes.grpo import run", "from puretune.recipes.grpo import run"),
        (
            "from job import (\n    Job,  # a\n    plan as p,\n)",
            "from puretune.job import (\n    Job,  # a\n    plan as p,\n)",
        ),
        ("def f():\n\timport chat\n\treturn chat", "def f():\n\tfrom puretune import chat\n\treturn chat"),
        ("if '猫': import hf; import job", "if '猫': from puretune import hf; from puretune import job"),
        (
            "x = 1; import os, \\\n  hf; import job\nimport rows",
            "x = 1; import os; from puretune import hf; from puretune import job\nfrom puretune import rows",
        ),
    ],
)
def test_upgrade_rewrites_an_import(old, new):
    assert upgraded(old.encode()) == new.encode()


@pytest.mark.parametrize(
    "code",
    [
        "import os,sys  ,  torch.optim",
        "import evaluate, datasets, training",
        "from torch import optim\nfrom . import data\nfrom .model import x",
        "from puretune import train\nfrom puretune.grad import Batch",
        '"""\nimport train\n"""\n# import train\nx = "from grad import y"\n\f\n',
        "",
    ],
)
def test_upgrade_leaves_all_else_alone(code):
    assert upgraded(code.encode()) == code.encode()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("start", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"# coding: latin-1\n", "latin-1")]
)
def test_upgrade_keeps_the_encoding_and_the_line_endings(start, encoding, ending):
    def file(*lines):
        return start + "".join(line + ending for line in lines).encode(encoding)

    old = file("import hf", "", "x = 'é'; from grad import Batch")
    assert upgraded(old) == file("from puretune import hf", "", "x = 'é'; from puretune.grad import Batch")


def test_upgrade_keeps_a_files_mode_and_a_link_to_it(installed):
    script, link = Path("script.py"), Path("link.py")
    script.write_text("import train\n")
    script.chmod(0o750)
    link.symlink_to(script)
    assert "Rewrote" in installed("-m", "puretune", "upgrade", link).stdout
    assert script.read_text() == "from puretune import train\n" and script.stat().st_mode & 0o777 == 0o750
    assert link.is_symlink() and not list(Path().glob(".*.py*"))
    before = kit.snapshot(".")
    upgrade((script,))
    assert kit.snapshot(".") == before


def test_upgrade_leaves_the_users_own_neighbours_their_names():
    for name in ("data.py", "model/__init__.py", "files/rows.jsonl"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    own = b"import data\nfrom model.net import x\n"
    assert upgraded(own + b"import files") == own + b"from puretune import files"
    assert upgraded(b"import hooks", "hooks.py") == b"from puretune import hooks"  # no file imports itself


def test_upgrade_in_a_checkout_tells_our_files_from_the_users(tmp_path):
    checkout = kit_installs.copy_of_the_checkout(tmp_path / "checkout")
    (checkout / "chat.py").touch()
    new = upgraded(b"import train\nimport rollout\nimport chat", checkout / "mine.py")
    assert new == b"from puretune import train\nfrom puretune import rollout\nimport chat"
    before = kit.snapshot(checkout)
    upgrade(tuple(checkout.glob("*.py")))
    assert kit.snapshot(checkout) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"import train\ndef (", r"bad\.py:2: "),
        (b"import train\n\n\n'\xff'", r"bad\.py"),
        (b"import train\0", r"bad\.py"),
        (None, r"cannot read bad\.py"),
    ],
)
def test_upgrade_changes_no_file_if_one_cannot_be_read(content, message):
    Path("good.py").write_text("import train")
    if content:
        Path("bad.py").write_bytes(content)
    before = kit.snapshot(".")
    with pytest.raises(UserError, match=message):
        upgrade((Path("good.py"), Path("bad.py")))
    assert kit.snapshot(".") == before


def test_upgrade_needs_a_file(installed):
    assert "Traceback" not in installed("-m", "puretune", "upgrade", status=2).stderr
