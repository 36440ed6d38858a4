"""A feed's state: in a checkpoint, on a resume and a branch, on any number of ranks. And a prompt's ids."""

import json
import runpy
import shutil
from pathlib import Path

import kit
import kit_runs
import pytest
import torch
from safetensors.torch import load_file

import data
from puretune import feeds, prepare, rollout
from hooks import Request
from safeio import UserError

SCRIPT = kit.ROOT / "tests/fixtures/v3/remembering.py.txt"
make_feed = runpy.run_path(str(SCRIPT))["make_feed"]


def assert_same_state(a, b):
    assert repr(a["notes"]) == repr(b["notes"])
    torch.testing.assert_close([a["average"], a["others"]], [b["average"], b["others"]], rtol=0, atol=0)


def test_a_resume_and_a_branch_go_on_from_the_state_of_their_step(flags):
    flags += ["--ckpt.every-steps", 1, "--ckpt.keep-top-k", -1, "--val.at-start"]
    straight = kit.run(*flags, "--out", "straight", feed=make_feed).feed_state
    assert straight["notes"]["steps"] == [1, 2, 3] and kit.curve("straight", "val/calls") == {0: 1, 1: 2, 2: 3, 3: 4}

    def failing(job):
        """It fails after it has written into its state."""
        inner = make_feed(job)

        def feed(params, rows, step, split, state):
            fed = inner(params, rows, step, split, state)
            assert step < 3
            return fed

        return feed

    kit.run(*flags, feed=make_feed, hooks=[kit.at(1, Request.SUSPEND)])
    with pytest.raises(AssertionError):
        kit.run(*flags, "--ckpt.every-steps", 0, feed=failing)
    assert kit_runs.saved() == [1, 2]
    with pytest.raises(UserError, match="step_2 holds the state of a feed"):
        kit.run(*flags)
    for _ in ("resumed", "finished already"):
        assert_same_state(kit.run(*flags, feed=make_feed).feed_state, straight)
    kit.assert_identical("run", "straight")

    branch = ["--ckpt.branch-from", "run/checkpoints/step_1", "--out"]
    assert_same_state(kit.run(*branch, "branch", feed=make_feed).feed_state, straight)
    assert kit.run(*branch, "forgetful").feed_state is None
    assert kit_runs.evaluated(*flags[:6], feed=make_feed)["val/calls"] == 1


@pytest.mark.slow
def test_it_comes_back_on_other_numbers_of_ranks(flags):
    flags += ["--lora.rank", 3]
    straight = kit.run(*flags, "--out", "straight", feed=make_feed).feed_state
    kit.run(*flags, feed=make_feed, hooks=[kit.at(1, Request.SUSPEND)])
    pause = kit.write_hook("return hooks.Request.SUSPEND if event.step == 2 else None")
    kit.cli(*flags, "--shard", "--hooks", pause, script=Path(shutil.copy(SCRIPT, "mine.py")).resolve(), ranks=2)
    state = kit.run(*flags, feed=make_feed).feed_state
    assert repr(state["notes"]) == repr(straight["notes"])
    torch.testing.assert_close(state["average"], straight["average"], rtol=1e-3, atol=1e-4)
    assert kit.curve("run", "train/lag") == pytest.approx(kit.curve("straight", "train/lag"), rel=1e-4)


def test_a_run_folder_of_format_version_3_resumes():
    shutil.copytree(SCRIPT.parent, ".", dirs_exist_ok=True, symlinks=True)
    stored = load_file("run/checkpoints/step_2/state-00000-00000.safetensors")
    assert json.loads(stored["feed/json@0"].numpy().tobytes())["values"]["notes"]["steps"] == [1, 2]
    assert kit.run("--config", "run/config.toml", feed=make_feed).feed_state["notes"]["steps"] == [1, 2, 3, 4]
    for name, expected in json.loads(Path("expected.json").read_text()).items():
        assert list(kit.curve("run", name).values()) == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        (lambda params, rows, step, split: feeds.Fed(rows, {}, state=1), "needs a parameter `state`"),
        (lambda params, rows, step, split, state: feeds.Fed(rows, {}, state=[{1: 2}]), r"text for keys, and not \{1"),
        (lambda params, rows, step, split, state: feeds.Fed(rows, {}, state={"a": {2}}), r"and not \{2\}"),
    ],
)
def test_a_state_that_could_not_come_back_is_refused_at_once(feed, cause, flags):
    with pytest.raises(UserError, match=cause):
        kit.run(*flags, feed=lambda job: feed)


def test_a_prompts_ids_are_those_of_its_row_and_of_transformers(flags):
    Path("tools.jinja").write_text("{{ tools | tojson if tools }}" + kit.CHATML)
    tools = [{"type": "function", "function": {"name": "cat", "parameters": {"type": "object", "properties": {}}}}]
    messages = kit.chat_rows(2)[1]["messages"][:-1]
    rows = kit.write_rows("prompts.jsonl", [{"prompt": messages, "tools": tools}])
    job = kit_runs.plan(*flags, "--data.train", rows, "--data.template", "tools.jinja", encode=prepare.PROMPTS)
    theirs = kit.make_tokenizer(template=Path("tools.jinja").read_text()).apply_chat_template
    for given in (None, tools):
        ids = rollout.encode_prompt(job, messages, given)
        assert ids == theirs(messages, tools=given, add_generation_prompt=True)["input_ids"]
    assert ids == feeds.prompt_ids(data.row(job.sets["train"], 0))
