"""Several machines, and a real SLURM. These need root and take minutes: make test ARGS="-m machines"."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import kit
import kit_recipes
import pytest

import ckpt

pytestmark = [pytest.mark.machines, pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")]


def shell(*words):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout.strip()


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def saved():
    return max(ckpt.find(Path("run/checkpoints")), default=0)


@pytest.fixture
def machines():
    """Two network namespaces that have only a cable between them, `eth0`."""
    names = [f"puretune-{os.getpid()}-{i}" for i in (1, 2)]
    with ExitStack() as undo:
        for name in names:
            shell("ip", "netns", "add", name)
            undo.callback(shell, "ip", "netns", "delete", name)
            undo.callback(kill_all_on, name)
        shell("ip", "link", "add", "eth0", "netns", names[0], "type", "veth", "peer", "eth0", "netns", names[1])
        for i, name in enumerate(names, 1):
            shell("ip", "-n", name, "address", "add", f"192.0.2.{i}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                shell("ip", "-n", name, "link", "set", interface, "up")
        yield names


def kill_all_on(machine):
    for process in shell("ip", "netns", "pids", machine).split():
        os.kill(int(process), signal.SIGKILL)


@pytest.mark.parametrize("recipe", ["sft", "grpo"])
def test_two_machines_give_one_processs_losses_though_one_is_killed(recipe, machines, flags, setups):
    script, flags = ("train.py", flags) if recipe == "sft" else ("recipes.grpo", setups["grpo"])
    flags = [*flags, "--optim.lr", 1e-4, "--max-steps", 5, "--ckpt.every-steps", 1]
    pause = "if (event.name, event.step, event.resumed_from) == ('pre_training_step', 3, 0): time.sleep(5)"
    spread = ["--shard", "--shard-over", 2, "--hooks", kit.write_hook(pause)]
    program = [kit.ROOT / script] if recipe == "sft" else ["-m", script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": str(kit.ROOT)}

    def start(node):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
        meeting = [f"--node-rank={node}", "--master-addr=192.0.2.1", "--master-port=29500"]
        words = ["ip", "netns", "exec", machines[node], *torchrun, *meeting, *program, *flags, *spread]
        return subprocess.Popen(list(map(str, words)), env=environment)

    first, second = start(0), start(1)
    wait_until(lambda: saved() == 2 or first.poll() is not None)
    kill_all_on(machines[1])
    assert second.wait(60) == -signal.SIGKILL and first.wait(60) == 1 and saved() == 2
    assert [node.wait(300) for node in (start(0), start(1))] == [0, 0]

    kit.run(*flags, "--out", "alone") if recipe == "sft" else kit_recipes.run(recipe, *flags, "--out", "alone")
    for name in ["train/loss", "train/grad_norm", "train/tokens", *["train/reward"] * (recipe == "grpo")]:
        assert kit.curve("run", name) == pytest.approx(kit.curve("alone", name), rel=1e-4, abs=1e-6)
    assert list(kit.curve("run")) == [1, 2, 3, 4, 5]


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(monkeypatch):
    """A cluster of one node, with its own key, ports and files."""
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd"])):
        pytest.skip("it needs SLURM, as from Debian's slurm-wlm")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as undo:
        os.chmod(folder, 0o755)
        facts = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "folder": folder}
        Path(folder, "slurm.conf").write_text(SLURM_CONF.format(**facts, ports=[kit.free_port(), kit.free_port()]))
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        shell("mungekey", f"--keyfile={folder}/key")
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        for words in (["munged", "-F", f"--socket={folder}/munge", *files], ["slurmctld", "-D"], ["slurmd", "-D"]):
            undo.callback(undo.enter_context(subprocess.Popen(words)).terminate)
            wait_until(Path(folder, "munge").exists, 30)
        wait_until(lambda: shell("sinfo", "-ho", "%t") == "idle", 60)
        undo.callback(shell, "scancel", "--partition=all")
        yield


def test_the_slurm_script_through_its_time_limit_a_requeue_and_a_cancel(slurm, flags):
    Path("train.py").symlink_to(kit.ROOT / "train.py")
    script = (kit.ROOT / "examples/slurm.sh").read_text()
    Path("job.sh").write_text(script.replace("#SBATCH --gpus-per-node=8\n", ""))  # no flag takes that back
    small = [
        "--nodes=1",
        "--cpus-per-task=2",
        "--time=3",
        "--signal=B:USR1@110",
        f"--export=ALL,PORT={kit.free_port()}",
    ]
    endless = ["--epochs", 9999, "--ckpt.every-epochs", 0, "--val.every-epochs", 0]
    job = shell(
        "sbatch",
        "--parsable",
        "--output=log",
        *small,
        "job.sh",
        *flags,
        *endless,
        "--hooks",
        kit.write_hook("time.sleep(0.1)"),
    )

    def has_printed(text):
        assert "FAILED" not in shell("scontrol", "show", "job", job), Path("log").read_text()
        return Path("log").exists() and text in Path("log").read_text()

    wait_until(lambda: has_printed("Resuming from"))
    at_the_limit = saved()
    assert has_printed(f"Stopped at step {at_the_limit} ") and "Restarts=1" in shell("scontrol", "show", "job", job)
    wait_until(lambda: len(Path("run/metrics.jsonl").read_text().splitlines()) > at_the_limit + 5)
    shell("scancel", job)
    wait_until(lambda: not shell("squeue", "-h"), 60)
    assert "JobState=CANCELLED" in shell("scontrol", "show", "job", job)
    assert saved() > at_the_limit and list(kit.curve("run")) == list(range(1, saved() + 1)), Path("log").read_text()
