"""Signals and the deadline save the run and stop it, with real processes."""

import multiprocessing
import os
import pty
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import kit
import kit_recipes
import pytest
from kit_runs import CHECKPOINTS, saved

import ckpt
import hooks
from safeio import UserError


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_saves_and_stops(name, flags):
    before, events = signal.getsignal(getattr(signal, name)), []
    send = kit.at(2, lambda: os.kill(os.getpid(), getattr(signal, name)), "pre_training_step")
    assert kit.run(*flags, hooks=[send, events.append]).step == 2
    assert list(ckpt.find(CHECKPOINTS)) == [2] and events[-1].outcome == "stopped"
    assert signal.getsignal(getattr(signal, name)) == before


def test_a_hook_whose_program_the_signal_has_killed_costs_no_step(flags):
    def post_status():
        signal.raise_signal(signal.SIGINT)
        raise subprocess.CalledProcessError(-signal.SIGINT, "curl")

    assert kit.run(*flags, hooks=[kit.at(2, post_status)]).step == 2 and saved() == [2]


SPOILED = """
import os, random, numpy
def reward(reply, row):
    # as if the signal had killed a program that works out the reward
    return -9 if os.path.exists("signalled") else len(reply) + random.random() + numpy.random.rand()
"""
WEIGHTS = {"all": [], "lora": ["--lora.rank", 2], "4 bits": ["--lora.rank", 2, "--model.quantize", "nf4"]}


def run_with_a_signal(run, moment=None, number=None):
    """The signal comes as the `moment`-th function of ours is called. Returns their count, and the finished steps."""
    calls, steps = 0, []

    def count(frame, event, argument):
        nonlocal calls
        if frame.f_code.co_filename.startswith(ours) and (calls := calls + 1) == moment:
            Path("signalled").touch()
            signal.raise_signal(number)

    ours = tuple(str(kit.ROOT / name) for name in ("puretune", "recipes", "layers", "train.py", "ckpt.py", "grad.py"))
    tracing = hooks.on(
        pre_training=lambda event: sys.settrace(count),
        post_training_step=lambda event: steps.append(event.step),
        post_training=lambda event: sys.settrace(None),
    )
    run(hooks=[tracing])
    Path("signalled").unlink(missing_ok=True)
    return calls, steps


@pytest.mark.slow
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("recipe", ["sft", "dpo", "reward", "grpo", "distill"])
def test_a_stop_at_any_moment_costs_at_most_the_step_under_way_and_changes_no_bit(recipe, weights, setups, flags):
    Path("spoiled.py").write_text(SPOILED)
    scored = ["--val.generate", 2, "--val.max-new-tokens", 2, "--val.reward", "spoiled.py:reward"]
    flags = {"sft": [*flags, *scored], "grpo": [*setups["grpo"], "--grpo.reward", "spoiled.py:reward"]}.get(recipe)
    flags = [*(flags or setups[recipe]), *WEIGHTS[weights], "--max-steps", 3, "--val.every-steps", 2]
    run = partial(kit.run if recipe == "sft" else partial(kit_recipes.run, recipe), *flags)
    rng = random.Random(recipe + weights)

    calls, _ = run_with_a_signal(partial(run, "--out", "whole"))
    number = rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
    _, steps = run_with_a_signal(run, rng.randint(1, calls), number)
    assert saved()[-1:] == steps[-1:]
    run()
    kit.assert_identical("run", "whole")
    assert all(kit.curve("run", name) == kit.curve("whole", name) for name in ("val/loss", "val/reward"))


@pytest.mark.parametrize("kind", ["", "async "])
def test_a_signal_ends_a_hung_call_and_drops_the_last_validation_which_a_resume_repeats(kind, flags, capsys):
    wait = "await asyncio.sleep" if kind else "time.sleep"
    hung = f"import asyncio, os, signal, time\n{kind}def reward(reply, row):\n    if os.path.exists('hang'):\n"
    Path("hung.py").write_text(hung + f"        signal.raise_signal(signal.SIGTERM), {wait}(600)\n    return 1")
    flags += ["--val.generate", 2, "--val.max-new-tokens", 2, "--val.reward", "hung.py:reward"]
    Path("hang").touch()
    events = []
    assert kit.run(*flags, hooks=[events.append]).step == 3 and saved() == [3] and not kit.weights("run")
    assert (events[-1].outcome, events[-1].step) == ("stopped", 3) and "command resumes" in capsys.readouterr().out
    Path("hang").unlink()
    kit.run(*flags)
    assert kit.weights("run") and ckpt.read_info(CHECKPOINTS / "step_3")["metrics"]["val/reward"] == 1


@pytest.mark.slow
def test_a_signal_to_one_sharded_rank_drops_the_step_on_all(setups):
    hook = "if (event.name, event.step, event.rank) == ('pre_training_step', 2, 1): signal.raise_signal(15)"
    done = kit.cli(*setups["grpo"], "--shard", "--hooks", kit.write_hook(hook), script="recipes/grpo.py", ranks=2)
    assert saved() == [1] and "Stopped at step 1 of 2" in done.stdout


@pytest.mark.parametrize("console", ["closed pipe", "full disk"])
def test_a_console_that_cannot_be_written_costs_no_step(console, flags, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full, open(os.dup(writer), "w", buffering=1) as errors:
        monkeypatch.setattr(sys, "stdout", pipe if console == "closed pipe" else full)
        monkeypatch.setattr(sys, "stderr", errors)
        assert kit.run(*flags, hooks=[lambda event: print(event.name, file=sys.stderr)]).step == 3
    assert kit.weights("run")


def test_a_forked_child_does_not_keep_the_lock_and_a_refusal_names_its_holder(flags):
    orphan = multiprocessing.get_context("fork").Process(target=signal.pause)

    def fork_and_launch_again():
        orphan.start()
        with pytest.raises(UserError, match=f"another run is using run: process {os.getpid()} holds"):
            kit.run(*flags)
        return hooks.Request.SUSPEND

    try:
        kit.run(*flags, hooks=[kit.at(1, fork_and_launch_again)])
        assert kit.run(*flags).step == 3 and orphan.is_alive()
    finally:
        orphan.kill()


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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_any_signal_that_torchrun_passes_on_saves_the_step_before_a_long_one(number, flags, monkeypatch):
    def long_step():
        os.kill(os.getpid(), number)
        for _ in range(200):
            time.sleep(0 if saved() else 0.1)
        assert saved() == [1]

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "any")
    monkeypatch.setattr("puretune.runs.sigterm._GRACE_SECONDS", 0)
    kit.run(*flags, hooks=[kit.at(2, long_step, "pre_training_step")])
    assert saved() == [1, 2]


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
