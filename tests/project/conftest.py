import shutil
from functools import partial

import kit
import kit_installs
import pytest


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return kit_installs.build("wheel", kit.ROOT, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def sites(wheel, tmp_path_factory):
    """For each way to have puretune, the folder from which Python imports it."""
    editable = kit_installs.build("editable", kit.ROOT, tmp_path_factory.mktemp("editable"))
    return {"wheel": kit_installs.unpacked(wheel), "editable": kit_installs.unpacked(editable), "checkout": kit.ROOT}


@pytest.fixture
def installed(sites):
    """installed(WORDS) is `python WORDS` for a user who has the wheel, and no checkout."""
    return partial(kit_installs.python, sites["wheel"])


@pytest.fixture
def job():
    """The flags of a small job on tests/fixtures/inputs, which is copied to the working directory."""
    shutil.copytree(kit.ROOT / "tests/fixtures/inputs", ".", dirs_exist_ok=True)
    data = ["--data.train", "chats.jsonl", "--data.val", "chats_val.jsonl"]
    options = ["--out", "run", "--batch-size", "4", "--optim.lr", "1e-2", "--log.no-tensorboard"]
    return ["--model.source", "model", *data, *options]
