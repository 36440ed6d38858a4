"""Starting a command: its errors, the record of the launch, and the debugger."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import kit
import pytest

from puretune import records
from hooks import Request


def test_a_users_mistake_exits_2_with_no_traceback(flags):
    for mistake, cause in [
        (["--data.train", "gone\x1b.csv"], r"gone\x1b.csv: no such file"),
        (["--optim.lrr", 1], "--optim.lr"),
    ]:
        stderr = kit.cli(*flags, *mistake, status=2).stderr
        assert cause in stderr and "Traceback" not in stderr


@pytest.mark.slow
def test_with_no_network_the_default_job_points_to_one_that_works():
    offline = {"HF_HOME": "empty", "HF_ENDPOINT": f"http://127.0.0.1:{kit.free_port()}"}
    assert "examples/scratch.toml" in kit.cli(status=2, env=offline).stderr
    Path("a.txt").write_text("the cat sat on the mat. " * 300)
    options = [
        "--data.train",
        "a.txt",
        "--max-steps",
        120,
        "--model.scratch-width",
        32,
        "--model.scratch-layers",
        1,
        "--optim.lr",
        0.01,
    ]
    kit.cli("--config", kit.ROOT / "examples/scratch.toml", *options, env=offline)
    said = kit.cli("--model", "runs/scratch/export", "--prompt", "the cat sat", script="sample.py", env=offline).stdout
    assert said.startswith(" on the") and kit.reference("runs/scratch/export").config.vocab_size == 257


def test_the_launch_record_has_the_diff_and_no_secret(flags, monkeypatch):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    Path("hook.py").write_text("")
    for arguments in (["init", "-q"], ["add", "hook.py"], ["commit", "-qm", "start"]):
        subprocess.run([*git, *arguments], check=True)
    Path("hook.py").write_text(
        "eos_token = 'kept-as-it-is'\nWANDB_API_KEY = 'swordfish1'\nx = 'hf_" + "a" * 30 + "' 'swordfish2'\n"
    )
    monkeypatch.setattr(records, "ROOT", Path("installed"))
    monkeypatch.setattr(
        "sys.orig_argv", ["python", "train.py", "--", "custom.token=swordfish3", "custom.url=http://me:swordfish4@host"]
    )
    for name, value in {"HF_TOKEN": "swordfish2", "SLURM_JOB_ID": "77"}.items():
        monkeypatch.setenv(name, value)
    kit.run(*flags, "--dryrun")
    record = json.loads(text := Path("run/launch.json").read_text())
    assert "swordfish" not in text and "hf_aaa" not in text and "+eos_token = 'kept-as-it-is'" in record["git"]["diff"]
    assert len(record["git"]["commit"]) == 40 and record["slurm"] == {"job_id": "77"} and record["versions"]["torch"]


def test_the_debugger_waits_on_loopback(flags):
    with subprocess.Popen(kit.command(*flags, "--debugger"), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "127.0.0.1:3002" in process.stdout.readline()
            socket.create_connection(("127.0.0.1", 3002), timeout=30).close()
            assert process.poll() is None and not Path("run").exists()
        finally:
            process.kill()


@pytest.mark.slow
def test_a_long_diff_is_redacted_and_stored_once(flags, monkeypatch):
    diff = "+" + "a.b-" * 60_000 + "\n+--" + "-" * 60_000 + "\n+my.token = 'swordfish1'"
    monkeypatch.setattr(records, "_git", lambda *arguments: diff if "diff" in arguments else "")
    for step in (1, 2, 3):
        kit.run(*flags, hooks=[kit.at(step, Request.SUSPEND)])
    text = Path("run/launch.json").read_text()
    assert len(json.loads(text)["earlier"]) == 2 and len(text) < 1.1 * len(diff) and "swordfish" not in text


@pytest.mark.slow
def test_once_installed_a_hook_imports_its_own_data_and_model():
    for folder in ("site", "mine"):
        Path(folder).mkdir()
    Path("site/puretune").symlink_to(kit.ROOT / "puretune")  # the package alone is on the path, as after pip install
    Path("mine/data.py").write_text("from model import NAME")
    Path("mine/model.py").write_text("NAME = 'mine'")
    Path("mine/hook.py").write_text("import data\nfrom puretune.data import DataConfig\ndef hook(): return data.NAME")
    program = "from puretune import launch; print(launch.load_function('mine/hook.py:hook', '--hooks')())"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": "site"}, capture_output=True)
    assert done.stdout == b"mine\n", done.stderr
