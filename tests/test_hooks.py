"""Events, and what a hook may ask for."""

from pathlib import Path

import kit
import pytest
import torch
from kit_runs import CHECKPOINTS, fail

import ckpt
import hooks
from hooks import Request
from safeio import UserError


def test_events_come_in_order_and_carry_what_a_monitor_needs(flags):
    events, on_disk = [], []
    watch = hooks.on(post_training=lambda event: on_disk.append((event.path / "model.safetensors").exists()))
    kit.run(*flags, "--batch-size", 5, hooks=[events.append, watch])
    step, batch = (
        ["pre_training_step", "post_training_step", "metrics"],
        ["pre_validation_step", "post_validation_step"],
    )
    ending = ["epoch_end", "pre_validation", *batch, "post_validation", "metrics", "checkpoint_saved", "post_training"]
    assert [(e.name, e.step) for e in events] == [
        ("pre_training", 0),
        *((n, 1) for n in step),
        *((n, 2) for n in step + ending),
    ]
    last = {event.name: event for event in events}
    assert {(e.total_steps, e.total_epochs, e.epoch, e.rank, e.config.batch_size) for e in events} == {(2, 1, 1, 0, 5)}
    assert [e.is_last for e in events if e.name == "post_training_step"] == [False, True]
    assert (last["post_validation_step"].batch_index, last["post_validation_step"].batch_count) == (1, 1)
    assert last["checkpoint_saved"].path == Path("run/checkpoints/step_2") and on_disk == [True]
    assert last["post_training"].outcome == "completed" and last["post_training"].state.step == 2
    assert last["post_training"].metrics["val/loss"] == kit.curve("run", "val/loss")[2]
    assert all(type(value) is float for event in events for value in event.metrics.values())


def test_requests_and_added_metrics(flags):
    events = []
    added = hooks.on(post_training_step=lambda e: {"mine": e.step}, post_validation=lambda e: {"val/a:b": -e.step})
    asks = [kit.at(1, Request.VALIDATE), kit.at(2, Request.SAVE, "pre_training_step"), kit.at(4, Request.STOP)]
    kit.run(
        *flags, "--epochs", 9, "--ckpt.keep-top-k", -1, "--ckpt.metric", "val:a:b", hooks=[*asks, added, events.append]
    )
    assert kit.curve("run", "val/a:b") == {1: -1, 3: -3, 4: -4} and kit.curve("run", "train/mine") == {
        i: i for i in (1, 2, 3, 4)
    }
    assert (
        list(ckpt.find(Path("run/checkpoints"))) == [1, 2, 3, 4]  # step 1 set a record
        and Path("run/checkpoints/best").resolve().name == "step_4"
    )
    assert events[-1].outcome == "stopped" and kit.weights("run")


@pytest.mark.parametrize(
    ("name", "step"), [("pre_training", 0), ("post_training_step", 2), ("post_validation", 3), ("post_training", 3)]
)
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_each_started_hook_ends_once_in_reverse_and_the_first_error_is_raised(name, step, error, flags):
    ended = []

    def listener(label):
        return hooks.on(post_training=lambda event: ended.append((label, event.outcome)))

    also_fails = hooks.on(post_training=lambda event: 1 / 0)
    with pytest.raises(error, match="first"):
        kit.run(*flags, hooks=[listener("a"), also_fails, kit.at(step, fail(error), name), listener("b")])
    later = {"pre_training": [], "post_training": [("b", "completed")]}.get(name, [("b", "failed")])
    assert ended == [*later, ("a", "failed")]


def test_a_failed_export_is_heard_as_failed_and_is_made_by_the_next_start(flags, monkeypatch):
    events = []
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("puretune.hf.exports.save_file", lambda *arguments: Path("/dev/full").write_bytes(b"x"))
        kit.run(*flags, hooks=[events.append])
    assert events[-1].outcome == "failed" and not list(Path("run").glob("*export*"))
    kit.run(*flags, hooks=[events.append])
    assert events[-1].outcome == "completed" and kit.weights("run") and list(kit.curve("run")) == [1, 2, 3]


def test_helpers_and_hook_files(flags):
    with pytest.raises(UserError, match="no event epoch_ended"):
        hooks.on(epoch_ended=print)
    logged, from_file = [], kit.write_hook("return {'answer': event.config.custom['answer']}")
    logger = hooks.from_logger(lambda metrics, step: logged.append((step, metrics.get("train/answer"))))
    kit.run(*flags, "--log.every-steps", 2, "--hooks", from_file, "--", "custom.answer=42", hooks=[logger])
    assert logged == [(2, 42), (3, 42), (3, None)]
    for address, cause in [
        ("hook.py:other", "no function other"),
        ("gone.py:hook", "no file"),
        ("hook", "FILE.py:NAME"),
    ]:
        with pytest.raises(UserError, match=cause):
            kit.run(*flags, "--hooks", address)


def test_a_hook_cannot_steer_the_loop_through_the_dispatcher(flags, monkeypatch):
    """What events carry is only written by the loop, and never read back."""
    update = hooks.Dispatcher.update
    kit.run(*flags, "--out", "usual")
    monkeypatch.setattr(
        hooks.Dispatcher, "update", lambda self, **fields: update(self, **fields | {"state": None, "metrics": {}})
    )
    kit.run(*flags)
    kit.assert_identical("run", "usual")


@pytest.mark.parametrize("asked", [Request.VALIDATE, Request.STOP])
def test_a_request_at_checkpoint_saved_is_served_at_that_step(asked, flags):
    kit.run(*flags, hooks=[kit.at(1, Request.SAVE), kit.at(1, asked, "checkpoint_saved")])
    scores = kit.curve("run", "val/loss")
    assert list(scores) == ([1] if asked is Request.STOP else [1, 3])
    assert ckpt.read_info(CHECKPOINTS / "step_1")["metrics"]["val/loss"] == scores[1]


def test_hooks_see_the_gradient_that_is_applied_and_their_metrics_reach_the_console(flags, capsys):
    events = []

    def norm(event):
        events.append(event)
        if event.name == "post_training_step":
            return {"my_norm": torch.stack([gradient.norm() for gradient in event.grads.values()]).norm()}

    kit.run(*flags, "--optim.clip", 0, hooks=[norm])
    assert kit.curve("run", "train/my_norm") == pytest.approx(kit.curve("run", "train/grad_norm"), rel=1e-4)
    assert not any(event.grads for event in events) and capsys.readouterr().out.count("  my_norm") == 3
