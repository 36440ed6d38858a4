"""puretune as a wheel, as an editable install and as a checkout. Only the opt-in tests use the network."""

import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from email import message_from_bytes
from functools import partial
from pathlib import Path

import kit
import kit_installs
import pytest
import torch
from packaging.requirements import Requirement

import puretune
from puretune.importing import TOP_LEVEL
from puretune.scripts import PLAIN_NAMES, RECIPES

INSTALLS = ["wheel", "editable"]
EXTRAS = tomllib.loads((kit.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
SAVING = """
from puretune import hooks

def hook(event):
    return hooks.Request.SAVE if (event.name, event.step) == ("post_training_step", 1) else None
"""


@pytest.fixture(params=[*INSTALLS, "checkout"])
def python(request, sites):
    return partial(kit_installs.python, sites[request.param])


def contents(wheel):
    with zipfile.ZipFile(wheel) as files:
        return {name: files.read(name) for name in files.namelist()}


def about(wheel, file):
    return contents(wheel)[f"puretune-{puretune.__version__}.dist-info/{file}"]


def pins(file):
    return dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (kit.ROOT / file).read_text().replace("_", "-")))


def new_python(site, *words):
    """A real new process, where a fork would hide what happens as Python starts."""
    environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    return subprocess.check_output([sys.executable, *map(str, words)], env=environment, text=True)


# What is built


def test_each_dependency_is_bounded_on_both_sides_around_the_tested_version(wheel):
    required = list(map(Requirement, message_from_bytes(about(wheel, "METADATA")).get_all("Requires-Dist")))
    assert {one.name for one in required if not one.marker} == pins("requirements.txt").keys()
    tested = pins("requirements.txt") | pins("requirements-dev.txt")
    for one in required:
        assert {bound.operator for bound in one.specifier} == {">=", "<"} and tested[one.name] in one.specifier, one


@pytest.mark.parametrize("way", INSTALLS)
def test_an_install_adds_one_package_and_nothing_else(way, sites):
    assert {path.name for path in sites[way].iterdir()} == {"puretune", f"puretune-{puretune.__version__}.dist-info"}


def test_the_wheel_holds_all_of_the_source_and_its_data(wheel):
    folders = "puretune", "layers", "families", "recipes", "examples"
    paths = [path for name in folders for path in kit.ROOT.glob(f"{name}/**/*.*") if "__pycache__" not in path.parts]
    paths += [path for name in TOP_LEVEL for path in kit.ROOT.glob(f"{name}.py")]
    expected = {"puretune/" + path.relative_to(kit.ROOT).as_posix().removeprefix("puretune/") for path in paths}
    assert expected - contents(wheel).keys() == {"puretune/wheel.py"} and "puretune/layers/tested.json" in expected


@pytest.mark.slow
def test_a_users_files_in_the_checkout_stay_out_and_the_sdist_builds_the_same_wheel(wheel, tmp_path):
    checkout = kit_installs.copy_of_the_checkout(tmp_path / "checkout")
    for name in ("data/private.json", "model/private.py", "private.jsonl", "runs/private/config.toml"):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).touch()
    assert contents(kit_installs.build("wheel", checkout, tmp_path)) == contents(wheel)
    with tarfile.open(kit_installs.build("sdist", checkout, tmp_path)) as sdist:
        assert not [name for name in sdist.getnames() if "private" in name]
        sdist.extractall("sdist", filter="data")
    assert contents(kit_installs.build("wheel", next(Path("sdist").iterdir()), tmp_path)) == contents(wheel)


# Names


@pytest.mark.parametrize("way", INSTALLS)
@pytest.mark.slow
def test_it_takes_no_other_name_and_leaves_the_path_alone(way, sites, job):
    Path("names.py").write_text(f"""
import importlib.util, sys
from pathlib import Path

def found():
    specs = {{name: importlib.util.find_spec(name) for name in {sorted({*TOP_LEVEL, *PLAIN_NAMES})}}}
    return list(sys.path), {{name: spec and spec.origin for name, spec in specs.items()}}

before = found()
from puretune import {", ".join(TOP_LEVEL)}
from puretune.recipes import {", ".join(RECIPES)}
train.main()
assert found() == before
""")
    kit_installs.python(sites[way], "names.py", *job, "--max-steps", 1)


@pytest.mark.parametrize("way", INSTALLS)
@pytest.mark.slow
def test_a_users_own_modules_work_beside_it(way, sites, job):
    for name in ("data", "model", "evaluate", "grad", "rollout"):
        Path(f"{name}.py").write_text("OWNER = 'user'")
    own = "import data, evaluate, model\nassert data.OWNER == evaluate.OWNER == model.OWNER\n"
    Path("train.py").write_text(f"import data\nimport puretune.train\n{own}puretune.train.main()\n{own}")
    Path("watch.py").write_text(own + SAVING)
    flags = [*job, "--hooks", "watch.py:hook", "--ckpt.keep-top-k", -1]
    kit_installs.python(sites[way], "train.py", *flags)
    kit_installs.python(sites[way], "-m", "puretune", *flags, "--out", "command")
    kit.assert_identical("run", "command")
    assert Path("run/checkpoints/step_1").exists()


@pytest.mark.slow
def test_there_is_one_copy_of_each_module_and_no_formula_counts_as_edited(python, job):
    Path("thrice.py").write_text("""
import collections, json, pathlib, sys

from puretune.grad import Objective, token_loss
from puretune.layers.norm import Norm
from puretune import families, model, optim, train

steps, adamw = [], optim.adamw(optim.OptimConfig())
counting = adamw._replace(update=lambda *arguments: steps.append(1) or adamw.update(*arguments))
train.train(train.parse(sys.argv[1:]), loss=Objective("thrice", token_loss, updates=3), optimizer=counting)
assert len(steps) == 3

arch = families.from_config(json.loads(pathlib.Path("model/config.json").read_text()))
assert type(arch.blocks[0].norm) is Norm
formulas = model.formulas
pieces = {x for module in list(sys.modules.values()) if "layers." in module.__name__ for x in vars(module).values()
          if isinstance(x, type) and x.__module__.removeprefix("puretune.").startswith("layers.")}
digests = formulas.digests(formulas.whole(vars(model), pieces))
tested = json.loads(pathlib.Path(formulas.__file__).with_name("tested.json").read_text())
assert len(digests.keys() & tested.keys()) > 100 and all(tested.get(key, x) == x for key, x in digests.items())
assert model.edits(arch).fast == set(formulas.FAST_PATHS) and not model.edits(arch).functions

copies = collections.defaultdict(set)
for module in list(sys.modules.values()):
    copies[vars(module).get("__file__")].add(module)
root = sys.modules["puretune.importing"].ROOT
ours = [one for one in copies if one and one.startswith(str(root)) and ".venv" not in one and "kit_" not in one]
assert len(ours) > 50 and all(len(copies[file]) == 1 for file in ours)
""")
    assert "edited" not in python("thrice.py", *job, "--max-steps", 1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("line", ["import train", "from puretune import train"])
def test_a_hook_that_imports_train_gets_the_one_that_is_running(line, job):
    Path("watch.py").write_text(f"import sys\n{line}\nassert train is sys.modules['__main__']\n{SAVING}")
    kit.cli(*job, "--max-steps", 1, "--hooks", "watch.py:hook")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "line"), [("wheel", "import hooks"), ("editable", "from grad import Batch"), ("checkout", "import rollout")]
)
def test_a_hook_with_an_old_import_is_told_what_to_do(way, line, sites, job):
    Path("old.py").write_text(f"{line}\n{SAVING}")
    refusal = kit_installs.python(sites[way], "-m", "puretune", *job, "--hooks", "old.py:hook", status=2).stderr
    assert "old.py imports" in refusal and "puretune upgrade" in refusal and "Traceback" not in refusal


# Commands


def test_the_command_has_a_version_and_names_its_subcommands(python):
    assert python("-m", "puretune", "--version").stdout == f"puretune {puretune.__version__}\n"
    assert "the commands are dpo" in python("-m", "puretune", "ppo", status=2).stderr


@pytest.mark.slow
def test_the_help_names_the_subcommands_and_the_flags(installed, wheel):
    assert b"puretune = puretune.__main__:main" in about(wheel, "entry_points.txt")
    printed = installed("-m", "puretune", "--help").stdout
    assert "commands are dpo" in printed and "upgrade" in printed and "--data.train" in printed


@pytest.mark.slow
def test_torchrun_trains_the_demo_and_the_other_commands_use_its_run(installed, sites, job):
    Path("watch.py").write_text(SAVING)
    torchrun = kit.command(ranks=2)[1:-1]
    demo = ["--model.source", "model", "--max-steps", 1, "--val.generate", 0, "--hooks", "watch.py:hook"]
    assert "-m puretune sample" in new_python(sites["wheel"], *torchrun, "-m", "puretune", *demo)
    assert kit.weights("runs/demo") and "site/puretune/examples" in kit.lines("runs/demo/preview.jsonl")[0]["file"]

    command, export = partial(installed, "-m", "puretune"), "runs/demo/export"
    command("sample", "--model", export, "--prompt", "why", "--max-new-tokens", 2)
    assert "loss" in command("evaluate", "--model.source", export, "--data.val", "chats_val.jsonl").stdout
    command("export", "--model", "runs/demo/checkpoints/best", "--out", "again/export")
    assert kit.weights("again").keys() == kit.weights("runs/demo").keys()
    assert "puretune verify" in command("verify", "--help").stdout


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_each_recipe_trains_on_its_demo(recipe, installed, job):
    small = {"grpo": "--sample.max-new-tokens 4", "distill": "--sample.max-new-tokens 4 --distill.teacher teacher"}
    flags = "--model.source model --max-steps 1 --val.max-rows 1 --log.no-tensorboard --out run"
    installed("-m", "puretune", recipe, *flags.split(), *small.get(recipe, "").split())
    assert list(kit.curve("run")) == [1] and kit.weights("run")


@pytest.mark.parametrize("folder", [".", kit.ROOT], ids=["from elsewhere", "in the checkout"])
@pytest.mark.slow
def test_train_runs_under_cprofile_though_it_has_a_profile_py(folder, job, tmp_path):
    paths = ["--model.source", "model", "--data.train", "chats.jsonl", "--out", "run"]
    flags = [word if word.startswith("--") else tmp_path / word for word in paths]
    script = os.path.relpath(kit.ROOT / "train.py", folder)
    command = [sys.executable, "-m", "cProfile", "-o", tmp_path / "stats", script, *flags, "--max-steps", "1"]
    subprocess.run([*command, "--log.no-tensorboard"], cwd=folder, check=True)
    assert kit.weights("run") and b"make_step" in Path("stats").read_bytes()


# pip install -e .


@pytest.fixture
def edited(tmp_path):
    """(a clone named puretune in the working directory, an editable install of it)"""
    checkout = kit_installs.copy_of_the_checkout(tmp_path / "puretune")
    (tmp_path / "built").mkdir()
    return checkout, kit_installs.unpacked(kit_installs.build("editable", checkout, tmp_path / "built"))


@pytest.mark.slow
def test_an_editable_install_sees_edits_even_from_the_folder_that_holds_the_clone(edited, job):
    checkout, site = edited
    with open(checkout / "model.py", "a") as file:
        file.write("\n\n_whole = logits\n\n\ndef logits(*arguments):\n    return 0 * _whole(*arguments)\n")
    assert "model.logits" in kit_installs.python(site, "-m", "puretune", *job, "--max-steps", 1).stderr
    assert kit.curve("run")[1] == pytest.approx(torch.tensor(301.0).log().item())


@pytest.mark.slow
def test_a_hook_in_an_editable_checkout_gets_the_same_modules_by_their_plain_names(edited, job):
    checkout, site = edited
    same = "import layers.norm, puretune.layers.norm as norm\nassert layers.norm is norm\n"
    (checkout / "watch.py").write_text(same + SAVING.replace("from puretune ", ""))
    kit_installs.python(site, "-m", "puretune", *job, "--hooks", "puretune/watch.py:hook", "--ckpt.keep-top-k", -1)
    assert Path("run/checkpoints/step_1").exists()


# With the real pip


@pytest.mark.newest
def test_the_newest_allowed_versions_train(wheel, job, tmp_path):
    """torch stays at the version that runs the tests, since another may be a download of several gigabytes."""

    def run(line):
        return subprocess.check_output(shlex.split(f"venv/bin/{line}"), text=True)

    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    same_torch, flags = f"torch=={torch.__version__.partition('+')[0]}", shlex.join(job).replace("log.no-", "log.")
    run(f"pip install --no-compile {same_torch} {shlex.quote(str(wheel))}")
    run(f"puretune {flags} --log.wandb test --val.generate 1 --val.max-new-tokens 2")
    kit.run(*job, "--out", "pinned")
    assert kit.curve("run") == pytest.approx(kit.curve("pinned"), rel=1e-4)
    run("puretune sample --model run/export --prompt why --max-new-tokens 2")

    run(f"pip install --no-compile {same_torch} {shlex.quote(str(wheel))}[{','.join(EXTRAS)}]")
    print(run("pip freeze"))
    run("python -c 'import bitsandbytes, datasets, debugpy, PIL.Image'")
    run("""python -c 'import datasets; datasets.Dataset.from_json("chats.jsonl").to_parquet("chats.parquet")'""")
    run(f"puretune {flags} --data.train chats.parquet --lora.rank 2 --model.quantize nf4 --out four_bits")
    run(f"puretune verify {flags}")
    assert kit.weights("four_bits")

    checkout = kit_installs.copy_of_the_checkout(tmp_path / "puretune")
    run("pip install -e ./puretune")
    with open(checkout / "train.py", "a") as file:
        file.write("print('An edit')\n")
    assert "An edit" in run(f"puretune {flags} --out editable")
    kit.assert_identical("run", "editable")


@pytest.mark.notebook
def test_the_notebook_runs_in_a_real_kernel(wheel):
    """As it is written, on the real model. The last cells interrupt a run, resume it, and ask for it once more."""
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    packages = [f"torch=={torch.__version__.partition('+')[0]}", wheel, "ipykernel", "nbclient"]
    subprocess.run(["venv/bin/pip", "install", "--quiet", "--no-compile", *packages], check=True)
    subprocess.run(["venv/bin/puretune", "copy", "examples/notebook.ipynb", "mine.ipynb"], check=True)
    notebook = json.loads(Path("mine.ipynb").read_text())
    again = """
import os, signal, threading
async def slow(reply, row): return len(reply)
def interrupt(event):
    if (event.name, event.step) == ("post_training_step", 1): os.kill(os.getpid(), signal.SIGINT)
config = grpo.Config(out="again", max_steps=2, model=hf.ModelConfig("scratch"), data=DataConfig(rows), hooks=interrupt,
                     grpo=grpo.GrpoConfig(slow), sample=grpo.Sampling(4))
before = set(threading.enumerate()), signal.getsignal(signal.SIGINT)
assert [grpo.run(config).step for _ in range(3)] == [1, 2, 2]
assert (set(threading.enumerate()), signal.getsignal(signal.SIGINT)) == before and "site-packages" in train.__file__
"""
    notebook["cells"].append(notebook["cells"][-1] | {"id": "again", "source": again})
    Path("mine.ipynb").write_text(json.dumps(notebook))
    path = f"{Path('venv/bin').resolve()}:{os.environ['PATH']}"
    subprocess.run(["jupyter", "execute", "--inplace", "mine.ipynb"], check=True, env=os.environ | {"PATH": path})

    *_, sft, grpo, reply, _ = (
        x["outputs"] for x in json.loads(Path("mine.ipynb").read_text())["cells"] if "outputs" in x
    )
    for outputs in (sft, grpo):
        assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
        assert re.search(r"\rstep (\d+)/\1 █", "".join(text for output in outputs for text in output.get("text", [])))
    assert "".join(text for output in reply for text in output["text"]).startswith("Answer: ")
    losses = kit.curve("runs/notebook/sft", "val/loss")
    assert losses[max(losses)] < losses[0] / 2
