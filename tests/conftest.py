import os
import signal

import kit
import pytest
import torch

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # so --dtype auto means float32 on every CPU
torch.set_num_threads(1)
# Under nohup, or in a shell's background, these are ignored, and processes that the tests signal would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    """No test writes into the checkout or the user's cache."""
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CACHE_HOME", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", kit.HF_HOME)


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
