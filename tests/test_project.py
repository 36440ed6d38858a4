"""The shape of the project: who imports whom, and what a wheel holds."""

import ast
import graphlib
import math
import os
import re
import subprocess
import sys
import zipfile
from functools import cache, partial
from pathlib import Path

import kit
import pytest

from puretune.code import code_behind


def source_files(root=kit.ROOT):
    """Ours, by module name. A user's own script beside them is left out, unless one of ours imports it."""
    paths = [*root.glob("*.py"), *(p for init in root.glob("*/__init__.py") for p in init.parent.rglob("*.py"))]
    return {".".join(p.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): p for p in paths}


def home_of(module):
    """A top-level file or folder, or one inside _internal/."""
    return ".".join(module.split(".")[: 1 + module.startswith("_internal")])


def levels():
    """Each home's level, from the manual's table, which starts at the lowest."""
    page = (kit.ROOT / "docs/hacking.md").read_text().partition("## How the files depend on each other")[2]
    rows = re.findall(r"^\| (\d+)\. [^|]*\|([^|]*)\|([^|]*)\|$", page, re.MULTILINE)
    found = {"_internal": 0}
    for level, public, internal in rows:
        found |= {name: int(level) for name in re.findall(r"`(\w+)", public)}
        found |= {f"_internal.{name}": int(level) for name in re.findall(r"`(\w+)", internal)}
    return found


parsed = cache(ast.parse)


def imports(path, ours):
    """(module, the name taken from it or None) for all that a file imports: inside functions, and for types, too."""
    for node in ast.walk(parsed(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield (inner, None) if inner in ours else (node.module, alias.name)


def private_attributes(path, modules):
    names = {module.rpartition(".")[2] for module in modules}
    for node in ast.walk(parsed(path.read_text())):
        if (
            isinstance(node, ast.Attribute)
            and re.match("_(?!_|replace$)", node.attr)
            and ast.unparse(node.value) in names
        ):
            yield ast.unparse(node)


def faults(root=kit.ROOT):
    ours, level_of, found = source_files(root), levels(), []
    graph = {home: set() for home in level_of}
    for name, path in ours.items():
        home, used = home_of(name), list(imports(path, ours))
        if home not in level_of:
            found += [f"{home} has no level"] * (path.parent != root)
            continue
        for module, taken in used:
            other = home_of(module)
            if other in ("peft", "trl") or (
                other in ("transformers", "PIL") and home not in ("_internal.images", "rollout", "verify")
            ):
                found.append(f"{name} imports the library {other}")
            if module not in ours:
                continue
            if level_of.get(other, math.inf) > level_of[home]:
                found.append(f"{name} imports {other}, from above")
            if level_of[home] == 4 and level_of.get(other) in (2, 3) and other != "pack":
                found.append(f"{name} imports {other}, though the text pipeline knows nothing of models")
            if (other != home and "._" in module) or (taken or "").startswith("_"):
                found.append(f"{name} imports {module} {taken}, which is private")
            graph[home] |= {other} - {home}
        found += [f"{name} uses {one}" for one in private_attributes(path, {m for m, _ in used if m in ours})]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        found.append(f"a circle: {error.args[1]}")
    return found + [f"{home} is in the table, and not there" for home in level_of if home not in ours]


def test_imports_run_one_way_and_private_names_stay_at_home():
    assert faults() == []
    assert len([home for home in levels() if (kit.ROOT / f"{home}.py").exists()]) <= 30


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("optim.py", "import arch", "from above"),
        ("settings.py", "def f():\n    from hf import Model", "from above"),
        ("_internal/hub.py", "import rows", "from above"),
        ("rollout/_models.py", "import evaluate", "from above"),
        ("hooks.py", "import loggers", "a circle"),
        ("train.py", "from hf import _hub", "private"),
        ("train.py", "x = states._named", "uses states._named"),
        ("data.py", "import transformers", "the library"),
        ("_internal/new.py", "", "no level"),
    ],
)
def test_that_check_can_fail(file, line, fault, tmp_path):
    for path in source_files().values():
        copy = tmp_path / path.relative_to(kit.ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(path.read_text())
    with open(tmp_path / file, "a") as edited:
        edited.write(f"{line}\n")
    assert any(fault in found for found in faults(tmp_path))


def test_a_caches_key_follows_the_code_wherever_it_lies():
    ours = source_files()
    for start in ("prepare", "model", "_internal.images.marking"):
        reached, waiting = set(), [start]
        while waiting:
            reached.add(name := waiting.pop())
            waiting += {module for module, _ in imports(ours[name], ours)} & ours.keys() - reached
        assert {ours[name] for name in reached} <= set(code_behind(start))


def test_the_wheel_holds_one_package_that_runs_outside_the_checkout(flags):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=kit.ROOT, check=True
    )
    wheel = zipfile.ZipFile(next(Path().glob("*.whl")))
    assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"puretune"}
    assert (
        "Requires-Dist: torch<2.15,>=2.11" in wheel.read(next(n for n in wheel.namelist() if "METADATA" in n)).decode()
    )
    assert {f"puretune/{path.relative_to(kit.ROOT)}" for name, path in source_files().items() if "." in name} <= set(
        wheel.namelist()
    )
    wheel.extractall("site")
    Path("model.py").write_text("raise SystemExit('the user has a file of this name too')")
    torchrun = kit.command(ranks=2)[:-1]
    demo = [
        "-m",
        "puretune",
        "--model.source",
        flags[1],
        "--max-steps",
        "1",
        "--hooks",
        kit.write_hook("return hooks.Request.SAVE"),
    ]
    subprocess.run([*torchrun, *map(str, demo)], env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert kit.weights("runs/demo") and "site/puretune/examples" in kit.lines("runs/demo/preview.jsonl")[0]["file"]
    installed = partial(subprocess.run, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True)
    grpo = ["grpo", "--model.source", "runs/demo/export", "--max-steps", "1", "--val.max-rows", "1"]
    assert "val/reward" in installed([sys.executable, "-m", "puretune", *grpo]).stdout
    assert "the commands are dpo" in installed([sys.executable, "-m", "puretune", "ppo"]).stderr
    assert "commands are dpo" in installed([sys.executable, "-m", "puretune", "--help"]).stdout
