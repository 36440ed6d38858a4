"""Signals and the deadline save the run and stop it, with real processes."""

import multiprocessing
import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import kit
import pytest
from kit_runs import CHECKPOINTS, saved

import ckpt
import hooks


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_saves_and_stops(name, flags):
    before, events = signal.getsignal(getattr(signal, name)), []
    send = kit.at(2, lambda: os.kill(os.getpid(), getattr(signal, name)), "pre_training_step")
    assert kit.run(*flags, hooks=[send, events.append]).step == 2
    assert list(ckpt.find(CHECKPOINTS)) == [2] and events[-1].outcome == "stopped"
    assert signal.getsignal(getattr(signal, name)) == before


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once(flags):
    twice = "if event.name == 'pre_training_step':\n    for _ in 'ab': os.kill(os.getpid(), signal.SIGINT)"
    twice += "\n    time.sleep(600)"
    done = kit.cli(*flags, "--hooks", kit.write_hook(twice + "\nprint(event.outcome)"), status=-signal.SIGINT)
    assert "failed" in done.stdout and not CHECKPOINTS.exists()


def test_the_deadline_leaves_room_for_a_step_and_a_save(flags):
    clock, step = [30.0], 0
    with hooks.running([hooks.stop_by(100, save_seconds=8, age=lambda: clock[0])], hooks.Event("", 0, 1)) as emit:
        while not emit.requests:
            emit("pre_training_step", step=(step := step + 1))
            clock[0] += 10
            emit("post_training_step", step=step)
    assert 100 - 3 * (10 + 8) < clock[0] <= 100 - 8
    assert kit.run(*flags, "--ckpt.must-save-by", "00:00:00:01").step == 1  # this process is older than that
    assert kit.run(*flags, "--ckpt.must-save-by", "01:00:00:00").step == 3


# Signals


def start(*flags, hook, ranks=1, **how):
    """A run, once its hook has made the file `ready`."""
    command = kit.command(*flags, "--epochs", 9999, "--ckpt.every-epochs", 0, "--data.val", ranks=ranks)
    process = subprocess.Popen([*command, "--hooks", kit.write_hook(hook)], **how)
    wait_until(lambda: Path("ready").exists() or process.poll() is not None)
    return process


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


READY = "if event.step == 3: pathlib.Path('ready').touch()\n"
ENDING = "if event.name == 'post_training': pathlib.Path(f'rank{event.rank}').write_text(event.outcome)\n"


@pytest.mark.slow
def test_sigterm_in_a_long_step_saves_the_one_before_in_time_for_torchruns_kill(flags):
    flags += ["--shard", "--optim.schedule", "constant"]
    stuck = "if (event.name, event.step, event.rank) == ('pre_training_step', 3, 1):\n"
    stuck += "    pathlib.Path('ready').touch(), time.sleep(200)"
    with start(*flags, hook=stuck, ranks=2, env=os.environ | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "10"}) as torchrun:
        torchrun.terminate()
    assert saved() == [2] and not ckpt.damage(CHECKPOINTS / "step_2")
    for out in ("run", "alone"):
        kit.run(*flags, "--data.val", "--out", out)
    assert kit.curve("run") == pytest.approx(kit.curve("alone"), rel=1e-4)


@pytest.mark.slow
def test_workers_save_and_leave_when_sigusr1_kills_torchrun(flags):
    with start(*flags, hook=READY + ENDING, ranks=2, stdout=subprocess.PIPE, text=True) as torchrun:
        torchrun.send_signal(signal.SIGUSR1)
        printed = torchrun.communicate(timeout=200)[0]  # the workers hold the pipe until they end
    assert "the same command resumes" in printed and saved() == [max(kit.curve("run"))]
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["stopped"] * 2


@pytest.mark.slow
def test_a_terminal_that_hangs_up_saves(flags):
    ours, theirs = pty.openpty()
    with start(*flags, hook=READY, stdout=theirs, stderr=theirs) as run:
        os.close(ours)
        run.send_signal(signal.SIGHUP)
    assert run.returncode == 0 and saved() == [max(kit.curve("run"))]


def test_terminating_a_forked_child_ends_the_child_alone(flags, monkeypatch):
    def with_a_time_limit():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
        child.start()
        time.sleep(0.5)
        child.terminate()
        child.join()
        time.sleep(1)
        assert child.exitcode == -signal.SIGTERM

    monkeypatch.setattr("puretune.runs.sigterm._GRACE_SECONDS", 0)
    assert kit.run(*flags, hooks=[kit.at(1, with_a_time_limit)]).step == 3 and saved() == [3]


def test_sighup_stays_ignored_under_nohup(flags):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert kit.run(*flags, hooks=[kit.at(1, lambda: os.kill(os.getpid(), signal.SIGHUP))]).step == 3
    finally:
        signal.signal(signal.SIGHUP, before)
