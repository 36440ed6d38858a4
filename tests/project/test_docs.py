"""Every command in the README and the manual, as it is written, with tiny random models in place of the hub's.

Those of bench/ take minutes even so, and run only under `make test ARGS="-m benchmarks"`.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import huggingface_hub
import kit
import pytest
from kit_docs import snippets
from kit_images import save_seeing
from kit_models import random_rows
from PIL import Image

import pack

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in kit.ROOT.glob("docs/*.md"))]
HUB = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "llama3",
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "distilbert/distilgpt2": "gpt2",
    "Qwen/Qwen3-8B": "qwen3",
    "Qwen/Qwen3.5-0.8B": "qwen3_5_text",
}
# What is added to a benchmark's command to make it small.
SMALLER = {
    "against": "--steps 2",
    "family_speed": "--steps 2 --batch-size 1 --micro-rows 1 --models gemma3",
    "learning": "--train-rows 16 --picture learning.png",
    "chain": "--picture chain.png",
    "precision": "--steps 2",
    "quantized": "--layers 1 --tokens 8",
    "recipe_speed": "--steps 2 --micro-rows 2",
    "sampler": "--rounds 1",
    "skipping": "--steps 2 --seeds 0 --val.max-rows 2",
    "speed": "--steps 2 --rounds 1 --micro-rows 1",
}


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (kit.ROOT / page).read_text(), re.DOTALL)
    return [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]


@pytest.fixture(scope="session")
def hub(models, tmp_path_factory):
    cache, revision = tmp_path_factory.mktemp("hub"), "0" * 40
    for name in [*HUB, "HuggingFaceTB/SmolVLM-256M-Instruct"]:
        folder = cache / f"models--{name.replace('/', '--')}"
        (folder / "refs").mkdir(parents=True)
        (folder / "refs/main").write_text(revision)
        if name in HUB:  # 4 bits want rows of whole blocks
            sizes = {} if HUB[name] != "llama" else {"hidden_size": 64, "intermediate_size": 64}
            kit.save_model(HUB[name], folder / "snapshots" / revision, max_position_embeddings=2048, **sizes)
        else:
            save_seeing("idefics3", models("idefics3"), folder / "snapshots" / revision)
    return cache


@pytest.fixture
def checkout(hub, monkeypatch):
    """The working directory is a checkout, with the files that the pages suppose a reader to have."""
    for path in [*kit.ROOT.glob("*.py"), *(kit.ROOT / name for name in ("Makefile", "recipes", "examples", "bench"))]:
        Path(path.name).symlink_to(path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name, value in {"HF_HUB_CACHE": hub, "HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("MAKEFLAGS", "ARGS"):  # in both, `make test ARGS=...` would pass its ARGS on to a page's `make train`
        monkeypatch.delenv(name, raising=False)

    kit.write_rows("my.jsonl", 40)
    kit.write_rows("stock_toolcall_training.jsonl", 40)
    Path("mine.toml").write_text(
        re.search("```toml\n(.*?)```", (kit.ROOT / "docs/configuration.md").read_text(), re.S)[1]
    )
    Path("watch.py").write_text(re.search("```python\n(.*?)```", (kit.ROOT / "docs/hooks.md").read_text(), re.S)[1])
    Path("pictures").mkdir()
    Image.new("RGB", (20, 12)).save("pictures/cat.png")
    shutil.copy("pictures/cat.png", ".")
    Path("train.json").write_text(re.search("```json\n(.*)", (kit.ROOT / "docs/images.md").read_text())[1])
    pairs = [{"instruction": f"Say {i}", "input": "", "output": "a", "chosen": "a", "rejected": "b"} for i in range(60)]
    Path("instruction-data-with-preference.json").write_text(json.dumps(pairs))
    Path("instruction-data.json").write_text(json.dumps([dict(list(pair.items())[:3]) for pair in pairs]))
    kit.write_rows("gsm8k_train.jsonl", [{"question": f"What is {i}?", "answer": f"#### {i}"} for i in range(60)])


def python(words, typed):
    """`python WORDS`, in a fork, which has torch loaded already."""
    Path("typed").write_text(typed)
    child = os.fork()
    if child:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 0
    try:
        with open("typed") as sys.stdin:
            is_module = words[0] == "-m"
            sys.argv = words[is_module:]
            (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as leaving:
        status = int(bool(leaving.code))
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


def run(given, variables):
    line = given
    for name, value in variables.items():
        line = line.replace(f"${name}", value)
    if loop := re.fullmatch(r"for (\w+) in (.*); do (.*); done", line):
        return max(run(loop[3], {loop[1]: value}) for value in loop[2].split())
    words, typed = shlex.split(line, comments=True), ""
    if "|" in words:
        typed = subprocess.run(words[: words.index("|")], capture_output=True, text=True, check=True).stdout
        words = words[words.index("|") + 1 :]
    if words[0] == "nsys":  # it needs a GPU, so only the command that it watches is run
        words = words[words.index("python") :]
    match words:
        case [assignment] if "=" in assignment:
            variables.update([assignment.split("=", 1)])
            return 0
        case ["tensorboard", "--logdir", folder]:  # test_loggers.py starts it
            return not list(Path(folder).rglob("events.out.*"))
        case ["make", ("test" | "quick") as target]:  # that is under way
            return subprocess.call(["make", "--dry-run", target], cwd=kit.ROOT)
        case ["make", *rest]:  # with what is installed already
            return subprocess.call(
                ["make", "-o", ".venv/requirements.txt", f"BIN={Path(sys.executable).parent}", *rest]
            )
        case ["torchrun", "--nproc-per-node", _, script, *rest]:
            return kit.cli(*rest, script=script, ranks=2).returncode
        case ["python", script, *rest] if script.startswith("bench/"):
            return subprocess.call([sys.executable, script, *rest, *SMALLER.get(Path(script).stem, "").split()])
        case ["python", *rest]:
            return python(rest + ["--max-steps", "2"] * ("$GAME" in given and "-m" in rest), typed)
    raise AssertionError(f"no test knows how to run: {line}")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any("bench/" not in line for line in commands(page))])
def test_a_pages_commands_run_in_their_order(page, checkout):
    lines, variables = [line for line in commands(page) if "bench/" not in line], {}
    needs_the_demo = page != "README.md" and any("runs/demo" in line for line in lines)
    for line in ["python train.py"] * needs_the_demo + lines:
        assert run(line, variables) == 0, line


@pytest.mark.benchmarks
@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in commands(page) if "bench/" in line}))
def test_a_benchmarks_command_runs(line, checkout):
    teaching = commands("docs/agents.md")[:2] if "runs/guess" in line else []
    for each in [*teaching, line]:
        assert run(each, {}) == 0, each


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (kit.ROOT / page).read_text()):
        path = (kit.ROOT / page).parent / target if target else kit.ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


@pytest.mark.parametrize("program", ["train", "evaluate", "sample", "export", "verify", "recipes.grpo"])
def test_each_command_has_help(program, capfd):
    assert python(["-m", program, "--help"], "") == 0
    assert len(set(re.findall(r"--[\w.-]+", capfd.readouterr().out))) > 3


@pytest.mark.slow
def test_help_ends_quietly_when_its_reader_has_left():
    command = [sys.executable, "train.py", "--help"]
    with subprocess.Popen(command, cwd=kit.ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as helping:
        helping.stdout.close()
        assert helping.stderr.read() == b""


def run_snippet(name, flags):
    code = snippets()[name]
    assert len(code.splitlines()) < 30
    Path(name).write_text(code)
    return kit.cli(*flags, script=Path(name).resolve()).stdout


def test_the_manuals_feed(flags):
    printed = run_snippet("hardest.py", flags)
    kit.run(*flags, "--out", "all")
    assert kit.curve("run", "train/all_loss")[1] < kit.curve("run")[1] and "all_loss" in printed
    assert kit.curve("run", "train/tokens")[1] < kit.curve("all", "train/tokens")[1]


def test_the_manuals_new_weight_is_trained_under_lora_exported_and_read_again(flags):
    flags += ["--lora.rank", 2, "--val.generate", 2, "--val.max-new-tokens", 3, "--val.at-start"]
    run_snippet("steer.py", flags)
    assert kit.weights("run")["model.steering"].abs().min() > 0 and not Path("run/adapter").exists()
    run_snippet("steer.py", [*flags, "--model.source", "run/export", "--out", "next"])
    assert kit.curve("next", "val/loss")[0] == pytest.approx(kit.curve("run", "val/loss")[3], rel=1e-5)


def test_the_manual_lists_every_key_of_a_batch():
    listed = set(re.findall(r"`(\w+)`", (kit.ROOT / "docs/hacking.md").read_text()))
    assert listed >= {*pack.pack(random_rows(0)), "chunk", "staged", "temperature", "first_values", "longest"}
