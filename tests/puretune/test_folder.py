"""No file of the user's in the run folder is ever written over."""

import json
import shutil
from pathlib import Path

import kit
import pytest

from puretune import files, folder
from hooks import Request
from safeio import UserError

OURS = ["data.json", "launch.json", "metrics.jsonl", "conversations.jsonl", "preview.jsonl", "wandb.json"]


# The user's files


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("after_a_dry_run", [False, True])
def test_a_file_that_we_did_not_write_is_never_written_over(name, after_a_dry_run, flags):
    if after_a_dry_run:
        kit.run(*flags, "--out", ".", "--dryrun")
    Path(name).write_text(json.dumps(kit.chat_rows(1), indent=1) if "jsonl" in name else json.dumps(kit.chat_rows(1)))
    content = Path(name).read_bytes()
    for dry in (["--dryrun"], []):
        with pytest.raises(UserError, match="is in the way"):
            kit.run(*flags, "--out", ".", *dry)
    assert Path(name).read_bytes() == content


def test_another_tools_metrics_that_look_like_ours_are_left_alone(flags):
    Path("metrics.jsonl").write_text('{"step": 1, "train/loss": 2.0}\n')
    with pytest.raises(UserError, match=r"metrics\.jsonl is in the way"):
        kit.run(*flags, "--out", ".")


@pytest.mark.parametrize("text", ["[tool]\nname = 'other'\n", "# mine\nepochs = 2\n", "format_version = 1\nseed = 0\n"])
def test_a_config_toml_of_the_users_stays_and_ours_goes_beside_it(text, flags):
    Path("config.toml").write_text(text)
    kit.run(*flags, "--out", ".", hooks=[kit.at(1, Request.SUSPEND)])
    assert kit.run("--config", "config.resolved.toml").step == 3 and Path("config.toml").read_text() == text


def test_a_run_inside_its_data_folder_resumes(flags):
    Path("D").mkdir()
    shutil.copy("train.jsonl", "D")
    flags += ["--data.train", "D", "--out", "D/run", "--log.conversations", 2]
    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    assert kit.run(*flags).step == 3


@pytest.mark.parametrize("stored", sorted(kit.ROOT.glob("tests/fixtures/**/launch.json")), ids=lambda x: x.parts[-3])
@pytest.mark.parametrize("launch", [None, b"", b"damaged", b'{\n  "format_v\0\0\0'])
def test_a_stored_run_is_known_even_with_a_damaged_launch_record(stored, launch):
    run = folder.RunFolder(shutil.copytree(stored.parent, Path("set/run"), symlinks=True))
    kit.write_rows("set/a.jsonl", 2)
    if launch is not None:
        run.launch.write_bytes(launch)
    folder.check_for_training(run)
    assert [file.name for file in files.find(["set"])] == ["set/a.jsonl"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metrics.jsonl", '{"step": 1, "loss": 2.0}\n'),
        ("preview.jsonl", '{"file": "a.txt", "line": 1, "prompt": "why"}\n'),
        ("conversations.jsonl", '{"step": 1, "messages": []}\n'),
        ("data.json", '{\n  "train": {\n    "text": "mine"\n  }\n}\n'),
        ("data.json", '{"text": "one"}\n{"text": "two"}\n'),
    ],
)
def test_a_file_that_only_resembles_a_record_is_refused_in_a_runs_folder(name, text):
    run = folder.RunFolder(shutil.copytree(kit.ROOT / "tests/fixtures/v2/run", Path("run"), symlinks=True))
    (run.root / name).write_text(text)
    with pytest.raises(UserError, match=f"{name} is in the way"):
        folder.check_for_training(run)
