"""Events, requests, validation, and the loggers, read back with their own readers."""

import json
import math
import re
from pathlib import Path

import kit
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import ckpt
import export
import hooks
from hooks import Request
from safeio import UserError


def fail(error=ValueError):
    def act():
        raise error("first")

    return act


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
        list(ckpt.find(Path("run/checkpoints"))) == [2, 3, 4]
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
        patch.setattr(export, "save_file", lambda *arguments: Path("/dev/full").write_bytes(b"x"))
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


def test_validation_is_scheduled_once_and_counts_each_row_once(flags, models):
    kit.write_rows("more.jsonl", 3, seed=2)
    flags += ["--data.val", "a=val.jsonl", "b=more.jsonl", "--val.at-start"]
    kit.run(*flags, "--max-steps", 7, "--val.every-steps", 2, "--log.conversations", 99)
    assert list(kit.curve("run", "val/loss")) == [0, 2, 3, 4, 6, 7]
    kit.run(*flags, "--out", "dry", "--dryrun", "--data.train", "val.jsonl", "more.jsonl", "--data.preview", 99)
    model, rows = kit.reference(models()), {}
    for row in kit.lines("dry/preview.jsonl"):
        ids, trained = torch.tensor([row["tokens"]]), torch.tensor([row["trained"]])
        rows[row["file"], row["line"]] = (
            model(ids, labels=ids.masked_fill(trained == 0, -100)).loss.item(),
            sum(row["trained"]),
        )
    for name, names in {
        "val/loss": ("val.jsonl", "more.jsonl"),
        "val/a/loss": ("val.jsonl",),
        "val/b/loss": ("more.jsonl",),
    }.items():
        chosen = [value for (file, _), value in rows.items() if file in names]
        assert kit.curve("run", name)[0] == pytest.approx(
            sum(x * n for x, n in chosen) / sum(n for _, n in chosen), rel=1e-5
        )
    logged = {
        (row["file"], row["line"]): row["loss"] for row in kit.lines("run/conversations.jsonl") if row["step"] == 0
    }
    assert logged == pytest.approx({key: loss for key, (loss, _) in rows.items()}, rel=1e-5)
    kit.run(*flags, "--out", "capped", "--max-steps", 1, "--val.max-rows", 1, "--batch-size", 1)
    assert kit.curve("capped", "val/b/loss")[0] == pytest.approx(rows["more.jsonl", 1][0], rel=1e-5)


HOSTILE = "\x1b[2J<script>alert(1)</script>\n\n# title\n```\n![x](y) **bold**\rend"


def test_conversations_replies_and_rewards_stay_text(flags, capsys):
    kit.write_rows("val.jsonl", [{"question": HOSTILE, "answer": "cat", "bonus": i} for i in range(3)])
    Path("score.py").write_text("def reward(reply, row):\n    return row['bonus']")
    options = [
        "--log.conversations",
        3,
        "--val.generate",
        2,
        "--val.max-new-tokens",
        5,
        "--val.reward",
        "score.py:reward",
    ]
    kit.run(*flags, *options, "--log.tensorboard", "--data.train", "val.jsonl", "--ckpt.metric", "val:reward")
    logged = kit.lines("run/conversations.jsonl")
    assert [(row["split"], row.get("reward"), "reply" in row) for row in logged[3:]] == [
        ("val", 0, True),
        ("val", 1, True),
        ("val", None, False),
    ]
    assert logged[0]["text"] == f"<|im_start|>user\n{HOSTILE}<|im_end|>\n<|im_start|>assistant\ncat<|im_end|>\n"
    assert kit.curve("run", "val/reward") == {1: 0.5}
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "\r" not in printed and "**bold**" in printed
    board = EventAccumulator("run/tensorboard").Reload()
    page = markdown_to_safe_html(board.Tensors("val/conversations/1/text_summary")[0].tensor_proto.string_val[0])
    assert set(re.findall(r"<(\w+)", page)) == {"pre", "code"} and "&lt;script&gt;" in page


def crash_and_resume(flags):
    """Steps 4 and 5 are logged, lost with the crash, and run again."""
    with pytest.raises(ValueError):
        kit.run(*flags, "--epochs", 2, hooks=[kit.at(6, fail(), "pre_training_step")])
    kit.run(*flags, "--epochs", 2)


def test_tensorboard_continues_its_curves_after_a_crash(flags):
    crash_and_resume([*flags, "--log.tensorboard"])
    board = EventAccumulator("run/tensorboard").Reload()
    for name in ("train/loss", "val/loss"):
        assert [point.step for point in board.Scalars(name)] == list(kit.curve("run", name))
        assert [point.value for point in board.Scalars(name)] == pytest.approx(list(kit.curve("run", name).values()))


def wandb_records(path):
    """A .wandb file is a LevelDB log of protocol buffers: 32 KiB blocks of pieces, each with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_wandb_is_one_run_with_each_step_once_and_a_table(flags):
    import wandb

    crash_and_resume([*flags, "--log.wandb", "project", "--log.conversations", 2])
    wandb.teardown()
    records = [record for path in sorted(Path("run/wandb").glob("offline*/*.wandb")) for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1 and "batch_size" in [item.key for item in runs[0].config.update]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    history = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in r.history.item} for r in records
    ]
    for name in ("train/loss", "val/loss"):
        assert [(row["_step"], row[name]) for row in history if name in row] == list(kit.curve("run", name).items())
    table = json.loads(next(Path("run/wandb").glob("offline*/files/media/table/val/*.json")).read_text())
    assert table["columns"] == ["step", "split", "file", "line", "text", "loss"] and len(table["data"]) == 2


def test_a_logging_service_that_is_down_costs_one_warning(flags, monkeypatch, capsys):
    monkeypatch.setattr("wandb.init", lambda **options: fail(ConnectionError)())
    assert kit.run(*flags, "--log.wandb", "project").step == 3
    assert capsys.readouterr().err.count("W&B failed") == 1
    assert all(math.isfinite(loss) for loss in kit.curve("run").values())
