"""The shape of the project: who imports whom, and what a wheel holds."""

import ast
import graphlib
import os
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import kit

MATHEMATICS = {"grad", "model", "pack", "optim", "parallel", "layers", "families"}
DATA = {"files", "rows", "template", "vocab", "chat", "data", "prepare"}


def source_files():
    """Ours, by module name. A user's own script beside them is left out, until one of ours imports it."""
    paths = [*kit.ROOT.glob("*.py"), *(p for init in kit.ROOT.glob("*/__init__.py") for p in init.parent.glob("*.py"))]
    return {".".join(p.relative_to(kit.ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in paths}


def imports(path, ours):
    """All that a file imports: inside functions, and for types, too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in ours else node.module for name in inner}
    return found


def test_imports_run_one_way():
    ours, graph = source_files(), {}
    waiting = ["train", "sample", "export", *(name for name in ours if "." in name)]
    while waiting:
        name = waiting.pop()
        graph[name] = imports(ours[name], ours)
        waiting += graph[name] & ours.keys() - graph.keys()
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle
    assert len([name for name in graph if ours[name].parent == kit.ROOT]) <= 30
    for name, used in graph.items():
        home, homes = name.split(".")[0], {module.split(".")[0] for module in used}
        assert not homes & ({"peft", "trl"} if home == "vision" else {"transformers", "PIL", "peft", "trl"}), name
        if name == "vision._picture":  # plain data that a row holds, so it lies below everything
            assert not homes & ours.keys()
        homes = {module.split(".")[0] for module in used - {"vision._picture"}}
        if home in MATHEMATICS:
            assert homes & ours.keys() <= MATHEMATICS | {"safeio"}, name
        if home in DATA:
            assert homes & ours.keys() <= DATA | {"safeio", "pack"}, name


def test_the_wheel_holds_one_package_that_runs_outside_the_checkout(flags):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=kit.ROOT, check=True
    )
    wheel = zipfile.ZipFile(next(Path().glob("*.whl")))
    assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"puretune"}
    assert (
        "Requires-Dist: torch<2.15,>=2.11" in wheel.read(next(n for n in wheel.namelist() if "METADATA" in n)).decode()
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
