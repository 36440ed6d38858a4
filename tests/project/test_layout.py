"""The shape of the source: three floors, who imports whom, and a core that stands alone."""

import ast
import graphlib
import re
import subprocess
from functools import cache
from pathlib import Path

import kit
import kit_installs
import pytest

import ckpt
from puretune import importing
from puretune.importing import COMMANDS, CORE, TOP_LEVEL

BESIDE_THE_SOURCE = {"tests", "docs", "examples", "bench", "README.md", "CHANGELOG.md", "LICENSE", "Makefile"}
BESIDE_THE_SOURCE |= {"pyproject.toml", "requirements.txt", "requirements-dev.txt"}
# Optional libraries, and the homes that may import each
LIBRARIES = {
    "transformers": ("puretune.images", "puretune.rollout", "puretune.verifying"),
    "PIL": ("puretune.images",),
    "peft": (),
    "trl": (),
}

parsed = cache(ast.parse)


def source_files(root=kit.ROOT):
    """Ours, by module name. A user's own scripts and folders beside them are left out."""
    paths = []
    for name in ("puretune", *TOP_LEVEL):
        paths += list(root.glob(f"{name}.py")) or root.glob(f"{name}/**/*.py")
    return {".".join(p.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): p for p in paths}


def home_of(module):
    """A top-level file or folder, or one inside puretune/."""
    return ".".join(module.split(".")[: 2 if module.startswith("puretune.") else 1])


def floor_of(module):
    home = home_of(module)
    return 0 if home in CORE else 2 if home in (*COMMANDS, "puretune.__main__") else 1


def is_private(name):
    return bool(re.match("_(?!_|(replace|fields|asdict)$)", name))


def imports(path, ours):
    """(module, the name taken from it or "") for all that a file imports: inside functions, and for types, too."""
    for node in ast.walk(parsed(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield (inner, "") if inner in ours else (node.module, alias.name)


def faults_of_an_import(name, module, taken, root, ours):
    top = module.partition(".")[0]
    if top in LIBRARIES and home_of(name) not in LIBRARIES[top]:
        yield f"{name} imports the library {top}"
    if top not in ours and ((root / f"{top}.py").exists() or (root / top / "__init__.py").exists()):
        yield f"{name} imports {top}, which is on no floor"
    if top == "puretune" and (taken if module == top else module.split(".")[1]) in TOP_LEVEL:
        yield f"{name} imports {module} {taken} by its second name, which would hide it from these checks"
    if module in ours and floor_of(module) > floor_of(name):
        yield f"{name} imports {module}, from above"
    if module in ours and home_of(module) != home_of(name) and any(map(is_private, [*module.split("."), taken])):
        yield f"{name} imports {module} {taken}, which is private"


def faults(root=kit.ROOT):
    ours, found = source_files(root), []
    graph = {home_of(name): set() for name in ours}
    for name, path in ours.items():
        used = list(imports(path, ours))
        for module, taken in used:
            found += faults_of_an_import(name, module, taken, root, ours)
        others = {module for module, _ in used if module in ours and home_of(module) != home_of(name)}
        graph[home_of(name)] |= set(map(home_of, others))
        short_names = {module.rpartition(".")[2] for module in others}
        for node in ast.walk(parsed(path.read_text())):
            if isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node.value) in short_names:
                found.append(f"{name} uses {ast.unparse(node)}")
        if len(path.relative_to(root).parts) > 3:
            found.append(f"{name} lies too deep")
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        found.append(f"a circle: {error.args[1]}")
    return found


@pytest.mark.slow
def test_imports_run_one_way_and_private_names_stay_at_home():
    assert faults() == []


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("optim.py", "from puretune import hf", "from above"),
        ("layers/norm.py", "def f():\n    from puretune.hf import Model", "from above"),
        ("puretune/rollout/new.py", "import evaluate", "from above"),
        ("puretune/rollout/new.py", "from puretune import evaluate", "second name"),
        ("grad.py", "import optim", "a circle"),
        ("train.py", "from ckpt import _named", "private"),
        ("train.py", "import ckpt\nx = ckpt._named", "uses ckpt._named"),
        ("data.py", "import transformers", "the library"),
        ("puretune/hf/new.py", "from PIL import Image", "the library"),
        ("puretune/hf/deeper/new.py", "", "too deep"),
        ("train.py", "import mine", "on no floor"),
    ],
)
@pytest.mark.slow
def test_that_check_can_fail(file, line, fault, tmp_path):
    root = kit_installs.copy_of_the_checkout(tmp_path / "checkout")
    (root / "mine.py").write_text("from ckpt import _named  # a user's own script may do as it likes")
    (root / file).parent.mkdir(exist_ok=True)
    with open(root / file, "a") as edited:
        edited.write(f"{line}\n")
    found = faults(root)
    assert any(fault in one for one in found) and not any(one.startswith("mine") for one in found)


def test_the_top_level_has_at_most_30_entries_of_ours():
    """Where git knows the checkout, whatever it tracks counts too. A user's own script or runs/ does not."""
    ours = {path.relative_to(kit.ROOT).parts[0] for path in source_files().values()} | BESIDE_THE_SOURCE
    if (kit.ROOT / ".git").exists():
        tracked = subprocess.check_output(["git", "ls-files"], cwd=kit.ROOT, text=True).splitlines()
        ours |= {path.partition("/")[0] for path in tracked if not path.startswith(".")}
    assert len(ours) <= 30, sorted(ours)


@pytest.mark.slow
def test_training_on_text_imports_neither_transformers_nor_pillow(job):
    """Only matplotlib, which draws the curves, imports Pillow for itself."""
    Path("watched.py").write_text("""
import builtins, sys

def watching(name, namespace=None, *others, usual=builtins.__import__, **named):
    if name.partition(".")[0] == "PIL":
        importers.add(namespace["__name__"].partition(".")[0])
    return usual(name, namespace, *others, **named)

importers, builtins.__import__ = set(), watching
from puretune import train
train.main()
assert "transformers" not in sys.modules and importers <= {"matplotlib", "PIL"}, importers
""")
    kit_installs.python(kit.ROOT, "watched.py", *job, "--val.generate", 1, "--val.max-new-tokens", 2)
    assert kit.weights("run")


def test_a_caches_key_follows_the_code_in_a_checkout_and_in_a_wheel(installed):
    below_the_commands = {path for name, path in source_files().items() if home_of(name) not in COMMANDS}
    assert set(importing.source_files(CORE)) == below_the_commands
    Path("behind.py").write_text(
        "from puretune.importing import CORE, ROOT, source_files\n"
        "print([str(path.relative_to(ROOT)) for path in source_files(CORE)])"
    )
    found = {name for name in ast.literal_eval(installed("behind.py").stdout) if not name.startswith("examples/")}
    expected = {str(path.relative_to(kit.ROOT)).removeprefix("puretune/") for path in below_the_commands}
    assert found == expected - {"wheel.py"}  # which only builds the wheel


@pytest.mark.slow
def test_the_core_trains_alone_in_an_empty_folder(tmp_path):
    folder = kit_installs.copy_of([*CORE, "examples/core_only"], tmp_path / "alone")
    (folder / "puretune.py").write_text("raise SystemExit('the core has imported puretune')")
    printed = kit_installs.python(folder, folder / "core_only.py", "run").stdout
    losses = {int(step): float(loss) for step, loss in re.findall(r"(?m)^step (\d+)  loss (\S+)", printed)}  # a hook's
    assert list(losses) == list(range(1, 41)) and losses[40] < losses[1] / 5
    first, second, *_ = sorted([10, 20, 30, 40], key=losses.get)
    assert set(ckpt.find(Path("run"))) == {first, second, 40}
    assert f"that of step {first}, with a loss of {losses[first]:.4f}" in printed

    Path("run/step_40").rename("lost")
    again = kit_installs.python(folder, folder / "core_only.py", "run").stdout
    assert printed.endswith(again) and "step 1 " not in again and "step 40 " in again

    modules = [name for name in source_files() if home_of(name) in CORE]
    (folder / "every.py").write_text(f"import {', '.join(modules)}")
    kit_installs.python(folder, folder / "every.py")
