"""A checkpoint is written while training goes on, and is the same as one that was waited for."""

import errno
import threading
from pathlib import Path

import kit
import pytest
import torch
from kit_runs import CHECKPOINTS

import ckpt
from safeio import WriteError


@pytest.fixture
def slow_disk(monkeypatch):
    """Nothing is written in the background until the event is set."""
    ready, write = threading.Event(), ckpt.write

    def wait_and_write(*arguments):
        assert threading.current_thread() is threading.main_thread() or ready.wait(30)
        return write(*arguments)

    monkeypatch.setattr(ckpt, "write", wait_and_write)
    monkeypatch.setattr("puretune.runs.saver._SMALL_BYTES", 0)
    return ready


def stored(folder):
    return {name: ckpt.read(where) for name, where in ckpt.tensors(folder).items()}


def test_steps_go_on_during_a_save_which_holds_its_own_step(flags, slow_disk):
    flags += ["--epochs", 2, "--ckpt.keep-top-k", -1]
    seen = []

    def watch(event):
        if event.name == "checkpoint_saved":
            weights = {f"params/{name}": weight for name, weight in event.state.params.items()}
            assert all(torch.equal(weight, stored(event.path)[name]) for name, weight in weights.items())
            assert ckpt.read_info(event.path)["metrics"]["val/loss"] == event.metrics["val/loss"]
        if event.name in ("post_training_step", "checkpoint_saved"):
            seen.append((event.name[0], event.step, (CHECKPOINTS / "step_3").exists()))

    kit.run(*flags, hooks=[watch, kit.at(5, slow_disk.set)])
    assert seen[3:5] == [("p", 4, False), ("p", 5, False)]
    assert [step for kind, step, _ in seen if kind == "c"] == [3, 6]
    kit.run(*flags, "--ckpt.no-background", "--out", "waited")
    torch.testing.assert_close(
        stored(CHECKPOINTS / "step_3"), stored(Path("waited/checkpoints/step_3")), rtol=0, atol=0
    )
    assert (CHECKPOINTS / "best").readlink() == Path("waited/checkpoints/best").readlink()


def test_an_error_in_a_later_step_waits_for_the_save(flags, slow_disk):
    def fail():
        threading.Timer(0.2, slow_disk.set).start()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        kit.run(*flags, "--epochs", 2, hooks=[kit.at(4, fail)])
    assert ckpt.damage(CHECKPOINTS / "step_3") is None


def test_a_failed_write_ends_the_run_and_leaves_no_draft(flags, monkeypatch):
    def full(folder, *arguments):
        raise OSError(errno.ENOSPC, "No space left on device", str(folder))

    monkeypatch.setattr(ckpt, "write", full)
    monkeypatch.setattr("puretune.runs.saver._SMALL_BYTES", 0)
    with pytest.raises(WriteError, match="No space left"):
        kit.run(*flags, "--epochs", 2)
    assert not list(CHECKPOINTS.iterdir())


def test_with_no_room_for_a_copy_the_loop_waits(flags, slow_disk, monkeypatch):
    monkeypatch.setattr("puretune.runs.saver.free_host_bytes", lambda: 10**5)
    on_disk = []
    kit.run(
        *flags, "--epochs", 2, hooks=[kit.at(4, lambda: on_disk.extend(ckpt.find(CHECKPOINTS)), "pre_training_step")]
    )
    assert on_disk == [3]


@pytest.mark.slow
def test_sharded_ranks_train_while_one_is_still_writing(flags):
    hook = kit.write_hook(
        """
import ckpt
from puretune.runs import saver
go = pathlib.Path("go")
if event.name == "pre_training":
    saver._SMALL_BYTES, write = 0, ckpt.write
    def late(*arguments):
        while event.rank == 1 and not go.exists():
            time.sleep(0.02)
        return write(*arguments)
    ckpt.write = late
if (event.name, event.step, event.rank) == ("post_training_step", 5, 0):
    assert not pathlib.Path("run/checkpoints/step_3").exists()
    go.touch()
if event.name == "checkpoint_saved":
    assert not ckpt.damage(event.path)
    pathlib.Path(f"saved_{event.step}_{event.rank}").touch()
"""
    )
    flags += ["--epochs", 2, "--ckpt.keep-top-k", -1]
    kit.cli(*flags, "--shard", "--hooks", hook, ranks=2)
    assert sorted(path.name for path in Path().glob("saved_*")) == ["saved_3_0", "saved_3_1", "saved_6_0", "saved_6_1"]
    kit.run(*flags, "--out", "one")
    torch.testing.assert_close(
        stored(CHECKPOINTS / "step_3"), stored(Path("one/checkpoints/step_3")), rtol=0.02, atol=2e-3
    )
