"""The loggers, read back with their own readers."""

import json
import math
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import kit
import pytest
from kit_recipes import run
from kit_runs import fail
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from hooks import Request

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


@pytest.mark.slow
def test_no_secret_is_logged_and_no_row_is_sent_to_wandb_unasked(setups):
    kit.write_rows("private.jsonl", [{"prompt": "my confidential question", "n": 1}] * 2)
    flags = [*setups["grpo"], "--data.train", "private.jsonl", "--data.val", "private.jsonl", "--max-steps", 1]
    secrets = ["--", "custom.api_key=sword fish", "custom.judge.headers.Authorization=swordfish2"]
    done = kit.cli(*flags, "--log.tensorboard", "--log.wandb", "project", *secrets, script="recipes/grpo.py")
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert [path for path, content in files.items() if b"sword" in content] == [Path("run/config.toml")]
    assert "sword" not in done.stdout + done.stderr and Path("run/config.toml").stat().st_mode & 0o077 == 0
    sent = b"".join(content for path, content in files.items() if "wandb" in path.parts)
    assert b"api_key" in sent and b"confidential" not in sent
    assert b"confidential" in files[Path("run/conversations.jsonl")]


def test_a_logging_service_that_is_down_costs_one_warning(flags, monkeypatch, capsys):
    monkeypatch.setattr("wandb.init", lambda **options: fail(ConnectionError)())
    assert kit.run(*flags, "--log.wandb", "project").step == 3
    assert capsys.readouterr().err.count("W&B failed") == 1
    assert all(math.isfinite(loss) for loss in kit.curve("run").values())


@pytest.mark.slow
def test_tensorboard_sorts_a_sweep_of_unlike_recipes_by_their_last_launch(setups, flags):
    for rate in (0.3, 1e-2):
        sweep = [*flags, "--log.tensorboard", "--epochs", 2, "--out", f"runs/{rate}"]
        kit.run(*sweep, "--optim.lr", 1e-5, hooks=[kit.at(1, Request.SUSPEND)])
        kit.run(*sweep, "--optim.lr", rate, "--", "custom.note=\x1b[2J")
    run("dpo", *setups["dpo"], "--log.tensorboard", "--out", "runs/dpo", "--optim.lr", 0)
    address, groups = f"http://127.0.0.1:{(port := kit.free_port())}/data/plugin/hparams/session_groups", []
    order = [{"metric": {"tag": "best/val/loss"}, "order": "ORDER_ASC"}]
    asked = {"colParams": order, "sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"]}
    request = urllib.request.Request(address, json.dumps(asked).encode(), {"Content-Type": "application/json"})
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", "runs", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with suppress(OSError):
                    groups = json.load(urllib.request.urlopen(request))["sessionGroups"]
                if sum("best/val/loss" in str(group) for group in groups) == 3:
                    break
                time.sleep(0.2)
        finally:
            server.terminate()
    losses = [kit.curve(group["hparams"]["out"], "val/loss") for group in groups]
    rates = {group["hparams"]["out"]: group["hparams"]["optim.lr"] for group in groups}
    assert rates == {"runs/dpo": 0, "runs/0.01": 1e-2, "runs/0.3": 0.3} and groups[0]["hparams"]["dpo.beta"] == 0.1
    assert losses == sorted(losses, key=lambda curve: min(curve.values()))
    for group, curve in zip(groups, losses, strict=True):
        values = {metric["name"]["tag"]: metric["value"] for metric in group["metricValues"]}
        assert (values["best/val/loss"], values["val/loss"]) == pytest.approx((min(curve.values()), curve[max(curve)]))
