"""The shape of the project: who imports whom, and what a wheel holds."""

import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import kit

# docs/hacking.md draws this graph. Any file may import safeio, and train.py any file.
MAY_IMPORT = {
    "safeio": "",
    "grad": "",
    "optim": "grad",
    "pack": "grad",
    "ckpt": "",
    "hooks": "",
    "files": "",
    "launch": "",
    "settings": "",
    "model": "grad",
    "parallel": "grad",
    "data": "pack",
    "rows": "files template",
    "loggers": "hooks",
    "profile": "hooks",
    "arch": "model",
    "template": "",
    "chat": "pack rows template",
    "hf": "arch ckpt grad model template",
    "export": "arch ckpt hf",
    "prepare": "chat data files pack rows template",
    "sample": "grad hf model parallel template",
    "job": "arch ckpt data grad hf pack parallel prepare settings template",
    "states": "ckpt export grad job optim parallel",
    "runs": "ckpt export job launch parallel prepare settings",
    "evaluate": "data grad hooks job launch pack parallel rows sample template",
}


def imports(path):
    code = path.read_text().replace("if TYPE_CHECKING:\n    from train import Config\n", "")  # for annotations only
    nodes = list(ast.walk(ast.parse(code)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.split(".")[0] for name in names + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]}


def test_the_import_graph():
    # A user's own script beside the core is left out, until a core file imports it.
    beside = {path.stem for path in kit.ROOT.glob("*.py")}
    found = {name: imports(kit.ROOT / f"{name}.py") for name in [*MAY_IMPORT, "train"]}
    assert not set().union(*found.values()) & {"transformers", "peft", "trl", "train"}
    assert found.pop("train") & beside <= MAY_IMPORT.keys()
    ours = {name: " ".join(sorted(used & beside - {"safeio"})) for name, used in found.items()}
    assert ours == MAY_IMPORT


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
