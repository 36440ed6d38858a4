"""The command line, the TOML config, dry runs, and the record of a launch."""

import json
import os
import re
import socket
import subprocess
import tomllib
from pathlib import Path

import kit
import pytest

import ckpt
import train
from puretune import launch, options
from puretune.options import parsing
from safeio import UserError

TOML = 'batch-size = 3\nepochs = 2\n[data]\ntrain = "é.csv"\nno_shuffle = true\n'
TOML += "[optim]\nlr = 1\nwarmup-epochs = 1\n[custom]\nmy-key.a = 1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_defaults_then_the_file_then_flags_then_overrides(encoding):
    Path("a.toml").write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    overrides = ["seed=7", "custom.my-key.b=text", "out=007", "optim.betas=[0.5, 0.6]", "remat=True"]
    config = train.parse(["--config", "a.toml", "--epochs", "5", "--seed", "6", "--", *overrides])
    assert (config.batch_size, config.epochs, config.seed, config.out, config.remat) == (3, 5, 7, "007", True)
    assert (config.optim.lr, config.optim.betas, config.optim.warmup_epochs) == (1.0, (0.5, 0.6), 1.0)
    assert (
        config.data.train == ("é.csv",)
        and not config.data.shuffle
        and config.custom == {"my-key": {"a": 1, "b": "text"}}
    )
    Path("b.toml").write_text(parsing.to_toml(config))
    assert train.parse(["--config", "b.toml"]) == config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[optim]\nwarmup_step = 1", "unknown key optim.warmup_step; did you mean optim.warmup_steps"),
        ("lr = 1", "did you mean optim.lr"),
        ("[optim]\nlr = 'fast'", "optim.lr should be"),
        ("epochs = true", "epochs should be"),
        ("dtype = 'bf16'", "dtype should be 'auto' or 'float32' or 'bfloat16', not 'bf16'"),
        ("optim = 3", "optim should be a table"),
        ("[optim]\nschedule = 'cos'", "cosine"),
        ("[optim]\nbetas = [0.9]", "optim.betas should be"),
        ("[optim]\nlr = nan", "--optim.lr"),
        ("[optim]\nwarmup_steps = 1\nwarmup_ratio = 0.1", "only one of"),
        ("[ckpt]\nmust_save_by = '4h'", "DD:HH:MM:SS"),
        ("[profile]\ntrace = [3, 2]", "--profile.trace"),
        ("batch_size = 0", "--batch-size"),
        ("\nepochs = ", "a.toml is not valid TOML"),
        ("format_version = 9", "newer puretune"),
    ],
)
def test_a_mistake_names_its_key(text, cause):
    Path("a.toml").write_text(text)
    with pytest.raises(UserError, match=cause):
        train.parse(["--config", "a.toml"])


def test_own_data_drops_the_demo_and_its_settings():
    demo, own = train.parse(["--epochs", "1"]), train.parse(["--data.train", "x.csv"])
    assert Path(demo.data.train[0]).exists() and demo.val.generate and demo.epochs == 1
    assert (own.data.val, own.val, own.optim, own.out) == ((), options.Config().val, options.Config().optim, None)


def test_help_explains_every_flag():
    text = " ".join(re.sub("[│╭╮╰╯─]", " ", kit.cli("--help", env={"COLUMNS": "80"}).stdout).split())
    for key in set(parsing._keys(options.Config)) - {"custom", "data.template_vars"}:
        assert re.search(rf"--{key.replace('_', '-')}[ ,](.(?!default:))* [A-Z][a-zA-Z']* ?[a-zA-Z]", text), key
    assert "optim options" in text and "--config" in text


def test_a_users_mistake_exits_2_with_no_traceback(flags):
    for mistake, cause in [
        (["--data.train", "gone\x1b.csv"], r"gone\x1b.csv: no such file"),
        (["--optim.lrr", 1], "--optim.lr"),
    ]:
        stderr = kit.cli(*flags, *mistake, status=2).stderr
        assert cause in stderr and "Traceback" not in stderr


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


def test_a_dry_run_loads_no_weights_and_its_config_starts_the_same_run(flags, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        rows_read, read_into = [], ckpt.read_into
        patch.setattr(ckpt, "read_into", lambda out, *rest: rows_read.append(len(out)) or read_into(out, *rest))
        for name, value in {"WORLD_SIZE": "2", "RANK": "0"}.items():  # with no peer, a process group would hang
            patch.setenv(name, value)
        kit.run(*flags, "--dryrun")
    assert not rows_read
    assert sorted(os.listdir("run")) == ["config.toml", "data.json", "launch.json", "preview.jsonl"]
    printed = capsys.readouterr().out
    assert re.search(r"assistant\n⟦[^⟧]+<\|im_end\|>⟧", printed)
    assert "Steps: 3" in printed and "GB on each device" in printed
    assert "dryrun" not in tomllib.loads(Path("run/config.toml").read_text())
    kit.run("--config", "run/config.toml")
    kit.run(*flags, "--out", "direct")
    kit.assert_identical("run", "direct")


def test_two_deterministic_runs_are_alike(flags):
    probe = "import torch\nprint(torch.are_deterministic_algorithms_enabled(), os.environ['CUBLAS_WORKSPACE_CONFIG'])"
    flags += ["--deterministic", "--compile", "--hooks", kit.write_hook(probe)]
    done = kit.cli(*flags)
    kit.cli(*flags, "--out", "again", env={"PYTHONHASHSEED": "5"})
    kit.assert_identical("run", "again")
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert config["deterministic"] and not config["compile"] and "True :4096:8" in done.stdout
    assert ("PYTHONHASHSEED" in done.stderr) == ("PYTHONHASHSEED" not in os.environ)


def test_the_launch_record_has_the_diff_and_no_secret(flags, monkeypatch):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    Path("hook.py").write_text("")
    for arguments in (["init", "-q"], ["add", "hook.py"], ["commit", "-qm", "start"]):
        subprocess.run([*git, *arguments], check=True)
    Path("hook.py").write_text(
        "eos_token = 'kept-as-it-is'\nWANDB_API_KEY = 'swordfish1'\nx = 'hf_" + "a" * 30 + "' 'swordfish2'\n"
    )
    monkeypatch.setattr(launch.provenance, "__file__", "installed/launch/provenance.py")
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
