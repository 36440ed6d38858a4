"""Around a single run: comparing runs in TensorBoard, branching, and TRL's names for the options."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import kit
import peft
import pytest
import trl
from kit_recipes import run

import ckpt
from puretune import options
from hooks import Request
from puretune.options import parsing, trl_names
from recipes import dpo, grpo
from safeio import UserError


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


EVERY = ["--epochs", 2, "--ckpt.every-steps", 2, "--ckpt.keep-top-k", -1]


def same_weights(a, b):
    return all((weight == kit.weights(b)[name]).all() for name, weight in kit.weights(a).items())


@pytest.mark.parametrize("kind", ["full", "lora", "from a checkpoint", "grpo"])
def test_a_branch_with_no_other_option_ends_on_the_trunks_bits_without_the_trunk(kind, flags, setups):
    start = (lambda *a, **k: run("grpo", *a, **k)) if kind == "grpo" else kit.run
    if kind == "from a checkpoint":
        kit.run(*flags, "--out", "first")
        flags += ["--model.source", "first/checkpoints/step_3"]
    flags = [*setups["grpo"], "--grpo.beta", 0.1] if kind == "grpo" else [*flags, "--lora.rank", 2 * (kind != "full")]
    start(*flags, *EVERY, "--out", "trunk")
    shutil.rmtree("first", ignore_errors=True)
    branch, before = ["--ckpt.branch-from", "trunk/checkpoints/step_2", "--out", "branch"], kit.snapshot("trunk")
    start(*branch, hooks=[kit.at(3, Request.SUSPEND)])
    assert kit.snapshot("trunk") == before
    Path("trunk").rename("gone")
    start(*branch)
    assert same_weights("branch", "gone") and kit.curve("branch") == {
        s: x for s, x in kit.curve("gone").items() if s > 2
    }
    start(
        "--config", "branch/config.toml", "--model.source", "branch/checkpoints/step_2", "--val.only", "--out", "scored"
    )


def test_a_branch_takes_other_options_on_other_ranks_and_the_last_step_can_be_branched(flags, capsys):
    kit.run(*flags, *EVERY, "--out", "trunk")
    branch = ["--ckpt.branch-from", "trunk/checkpoints/step_4"]
    kit.cli(*branch, "--out", "two", "--shard", ranks=2)
    assert kit.curve("two") == pytest.approx({step: kit.curve("trunk")[step] for step in (5, 6)}, rel=1e-4)
    kit.run(*branch, "--out", "other", "--dryrun")
    kit.run(*branch, "--out", "other", "--optim.lr", 1e-4, "--seed", 3, "--data.val", "train.jsonl", "--epochs", 3)
    assert list(kit.curve("other")) == [5, 6, 7, 8, 9] and max(kit.curve("other", "train/lr").values()) <= 1e-4
    assert re.search("another --seed.*validation sets have changed", capsys.readouterr().out, re.S)
    kit.run("--ckpt.branch-from", "trunk/checkpoints/step_6", "--out", "same")
    assert same_weights("same", "trunk")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--out", "trunk"], "starts a new run, and trunk holds one"),
        (["--out", "None"], "needs --out"),
        (["--lora.rank", 2], r"(?s)has to train the weights.*--lora\.rank: was 0, now 2"),
        (["--ckpt.branch-from", "trunk/export"], "is no checkpoint"),
        (["--ckpt.branch-from", "gone"], "no checkpoint"),
        (["--max-steps", 1], "past the last step"),
    ],
)
def test_a_bad_branch_is_refused_and_leaves_no_checkpoint(change, cause, flags):
    kit.run(*flags, "--out", "trunk")
    before = kit.snapshot("trunk")
    with pytest.raises(UserError, match=cause):
        kit.run("--ckpt.branch-from", "trunk/checkpoints/step_3", "--out", "branch", *change)
    assert kit.snapshot("trunk") == before and not ckpt.find(Path("branch/checkpoints"))


def test_trls_names_are_its_own_and_the_page_gives_ours():
    classes = [trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments, peft.LoraConfig]
    theirs = {field.name for cls in classes for field in dataclasses.fields(cls)} | {
        "reward_funcs",
        "environment_factory",
    }
    assert trl_names.OURS.keys() | trl_names.NOT_NEEDED.keys() <= theirs
    ours, page = {*parsing._keys(dpo.Config), *parsing._keys(grpo.Config)}, (kit.ROOT / "docs/trl.md").read_text()
    for name, keys in trl_names.OURS.items():
        row = next(line for line in page.splitlines() if f"`{name}`" in line.partition(" | ")[0])
        assert all(key in ours and key.replace("_", "-") in row.replace(".no-", ".") for key in keys.split()), name


@pytest.mark.parametrize(
    ("config", "given", "advice"),
    [
        (options.Config, ["--config", "theirs.toml"], "unknown key learning_rate; here that is optim.lr"),
        (options.Config, ["--learning_rate=1e-5"], "unknown flag --learning_rate; here that is --optim.lr"),
        (options.Config, ["--warmup-steps", "3"], r"did you mean --optim.warmup-steps\?"),
        (grpo.Config, ["--", "grpo.loss_type=dapo"], r"here that is grpo.loss \("),
        (grpo.Config, ["--use-vllm"], "leave it out"),
        (options.Config, ["--", "zzz=1"], "--help lists the options"),
    ],
)
def test_an_option_of_trls_gets_our_name(config, given, advice):
    Path("theirs.toml").write_text("learning_rate = 1e-5")
    with pytest.raises(UserError, match=advice):
        options.parse(config, given)
