import json
import os
import shutil
import signal
import sys
from functools import cache
from pathlib import Path

import kit
import kit_fork
import pytest
import torch
from kit_images import save_seeing
from kit_recipes import REWARDS, pairs, prompts

from puretune import decoding, report

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # so --dtype auto means float32 on every CPU
torch.set_num_threads(1)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many processes would compile our source again
sys.dont_write_bytecode = False
# Under nohup, or in a shell's background, these are ignored, and processes that the tests signal would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--record-formulas", action="store_true", help="rewrite layers/tested.json, if the numbers agree")
    parser.addoption("--quick", action="store_true", help="run the first case of each test that is not marked slow")


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--quick"):
        return
    first_cases = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            first_cases.setdefault(item.nodeid.partition("[")[0], item)
    chosen = set(first_cases.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = first_cases.values()


def pytest_collection_finish():
    kit_fork.spare_needless_work()


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """No test writes into the checkout or the user's cache."""
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CACHE_HOME", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", kit.HF_HOME)
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path_factory.getbasetemp() / "matplotlib"))  # fonts are listed once


@cache
def _any_picture(draw=report.draw):
    return draw([report.Curve("val/loss", [[(0, 1.0)]], -1)])


@pytest.fixture(autouse=True)
def _one_picture(request, monkeypatch):
    """Drawing takes a sixth of a tiny run. So only the report's tests, and runs in other processes, draw their own."""
    if request.path.name != "test_report.py":
        monkeypatch.setattr(report, "draw", lambda curves: _any_picture())


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(family) is the folder of a tiny random model, saved by transformers."""
    made = {}

    def get(family="llama"):
        if family not in made:
            made[family] = kit.save_model(family, tmp_path_factory.mktemp(family))
        return made[family]

    return get


@pytest.fixture
def flags(models, tmp_path):
    """A small job: 10 rows, 3 steps an epoch, the last of them short."""
    train, val = kit.write_rows(tmp_path / "train.jsonl", 10), kit.write_rows(tmp_path / "val.jsonl", 5, seed=1)
    options = ["--out", "run", "--batch-size", 4, "--optim.lr", 1e-2, "--log.no-tensorboard"]
    return ["--model.source", models(), "--data.train", train, "--data.val", val, *options]


@pytest.fixture
def setups(flags, models):
    """Each recipe's flags. The model stops at a third of all tokens, so that replies have unlike lengths."""
    Path("rewards.py").write_text(REWARDS)
    source = Path(shutil.copytree(models(), "source"))
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(200, 301, 2)]}))
    files = {
        make: [
            "--data.train",
            kit.write_rows(f"{name}.jsonl", make(8)),
            "--data.val",
            kit.write_rows(f"{name}_val.jsonl", make(3, seed=1)),
        ]
        for name, make in {"pairs": pairs, "prompts": prompts}.items()
    }
    sampling = ["--sample.max-new-tokens", 6]
    return {
        "dpo": [*flags, *files[pairs]],
        "reward": [*flags, *files[pairs]],
        "grpo": [
            *flags,
            *files[prompts],
            *sampling,
            "--model.source",
            source,
            "--grpo.group-size",
            4,
            "--grpo.reward",
            "rewards.py:length",
        ],
        "distill": [*flags, *sampling, "--distill.teacher", models("qwen3")],
    }


@pytest.fixture(scope="session")
def seeing(models, tmp_path_factory):
    """seeing(family) is the folder of kit's tiny model, with tokens and a processor for pictures."""

    def get(family="idefics3"):
        folder = tmp_path_factory.getbasetemp() / f"seeing_{family}"
        if not folder.exists():
            save_seeing(family, models(family), folder)
        return folder

    return get


@pytest.fixture
def sampled(monkeypatch):
    """For each call of the sampler, its prompts and the ids that it drew."""
    calls, sample = [], decoding.sample

    def spy(net, params, prompts, *others):
        replies = sample(net, params, prompts, *others)
        calls.append((prompts, [reply.ids for reply in replies]))
        return replies

    monkeypatch.setattr(decoding, "sample", spy)
    return calls
