"""What a reader of the core relies on: a pure step, formulas that train as they read, and no meaning in identity."""

import sys
import weakref
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path

import kit
import kit_recipes
import pytest
import torch
import torch.nn.functional as F
from test_seams import snippets

import grad
import hooks
import optim
import sample
import train
from puretune import capacity, hf, prepare
from grad import Objective, Stage
from puretune.job import planning
from puretune.runs import checkpoints
from puretune.validation import standalone
from recipes import reward
from safeio import UserError

opened_files = []
sys.addaudithook(
    lambda event, arguments: opened_files.append(arguments[0]) if event == "open" and opened_files else None
)


def plan(*flags, **parts):
    return planning.plan(train.parse(list(map(str, flags))), **parts)


def test_the_step_opens_no_file_and_keeps_nothing_between_calls(flags):
    made = plan(*flags, "--remat", "--dtype", "bfloat16", "--micro-tokens", 40)
    optimizer, batches = optim.adamw(made.config.optim), made.deal(made.rows_at(1))
    (first, frozen, _), (second, _, _) = (checkpoints.load(made, optimizer, None) for _ in range(2))
    shown = []
    step = train.make_step(
        made, optimizer, frozen, before_update=lambda grads: shown.append(weakref.ref(grads["model.norm.weight"]))
    )
    first, metrics, _ = step(first, batches)
    assert shown[0]() is None
    opened_files.append("from here on")
    try:
        second, again, _ = step(second, batches)
        assert opened_files == ["from here on"]
    finally:
        opened_files.clear()
    assert again == metrics and all(torch.equal(first.params[name], second.params[name]) for name in first.params)


def test_a_hook_cannot_steer_the_loop_through_the_dispatcher(flags, monkeypatch):
    """What events carry is only written by the loop, and never read back."""
    update = hooks.Dispatcher.update
    kit.run(*flags, "--out", "usual")
    monkeypatch.setattr(
        hooks.Dispatcher, "update", lambda self, **fields: update(self, **fields | {"state": None, "metrics": {}})
    )
    kit.run(*flags)
    kit.assert_identical("run", "usual")


# Declared, and not known by identity


def wrapped(*given):
    return planning.decoder(*given)


def test_a_function_around_our_decoder_trains_as_that_does(flags, capsys):
    flags += ["--dtype", "bfloat16", "--memory-gb", 1]
    kit.run(*flags, "--out", "ours")
    kit.run(*flags, model=wrapped, loss=replace(grad.token_loss))
    kit.assert_identical("run", "ours")
    assert capsys.readouterr().out.count("a micro-batch has up to") == 2
    assert kit.curve("run", "val/token_accuracy") == kit.curve("ours", "val/token_accuracy") != {}
    assert "val/perplexity" in standalone.alone(
        train.parse([*map(str, flags), "--out", "e"]), loss=replace(grad.token_loss)
    )


def test_it_gets_a_reward_models_head_too(setups):
    objective = Objective("reward", partial(reward.loss, reward.RewardConfig()), "scores")
    flags = [*setups["reward"], "--optim.lr", 1e-3]
    kit_recipes.run("reward", *flags, "--out", "ours")
    kit.run(*flags, model=wrapped, encode=prepare.SCORED_PAIRS, loss=objective)
    kit.assert_identical("run", "ours")
    again = plan(*flags, "--model.source", "run/export", build=wrapped, encode=prepare.SCORED_PAIRS, loss=objective)
    assert again.net.stages[-1].names["head.weight"] == "score.weight"


@pytest.mark.parametrize("own", ["a stage", "a wrapped block", "logits"])
def test_a_chain_with_a_function_of_the_users_own_keeps_one_dtype(own, flags, capsys):
    seen = set()

    def watching(function):
        def watched(p, x, batch):
            seen.update(tensor.dtype for tensor in [x, *p.values()])
            return function(p, x, batch)

        return wraps(function)(watched)

    def build(*given):
        net = planning.decoder(*given)
        embed, first, *rest = net.stages
        if own == "logits":
            return net._replace(logits=watching(hf.logit_stage(net).fn))
        middle = (
            [first._replace(fn=watching(first.fn))]
            if own == "a wrapped block"
            else [first, Stage(watching(lambda p, x, batch: x), {})]
        )
        return net._replace(stages=[embed, *middle, *rest])

    kit.run(*flags, "--dtype", "bfloat16", "--memory-gb", 1, "--max-steps", 1, model=build)
    assert seen == {torch.bfloat16} and ("a micro-batch has up to" in capsys.readouterr().out) == (own == "logits")


def test_distillation_is_cast_and_fitted_as_any_run(setups, tmp_path, monkeypatch, capsys):
    jobs, fitted = [], capacity.fitted
    monkeypatch.setattr(capacity, "fitted", lambda made, *others: jobs.append(made) or fitted(made, *others))
    padded = kit.save_model("llama", tmp_path / "padded", vocab_size=320)
    flags = [*setups["distill"], "--model.source", padded, "--dtype", "bfloat16", "--memory-gb", 1, "--max-steps", 1]
    kit_recipes.run("distill", *flags)
    assert (
        grad.exact_names(jobs[0].net.stages)
        == grad.exact_names(plan(*flags[: len(setups["distill"]) - 4]).net.stages)
        != set()
    )
    assert "a micro-batch has up to" in capsys.readouterr().out


# Traps for a researcher's own method


def test_with_logits_the_first_values_are_log_probabilities(flags):
    gaps = []

    def loss(logits, batch):
        logprobs = -F.cross_entropy(logits, batch["labels"], reduction="none")
        if "first_values" in batch:
            gaps.append(float((logprobs.detach() - batch["first_values"]).abs().max()))
        return logprobs.square(), len(logits), {}

    objective = Objective("own", loss, "logits", is_sum=True, updates=2)
    kit.run(*flags, "--optim.lr", 0, "--batch-size", 1, "--max-steps", 2, "--log.conversations", 1, loss=objective)
    assert len(gaps) == 2 and max(gaps) < 1e-6
    shown = kit.lines("run/conversations.jsonl")[0]  # the tables keep the loss itself
    assert shown["loss"] == pytest.approx(kit.curve("run")[1])


def test_an_export_with_a_weight_of_ones_own_says_how_to_open_it(flags, capsys):
    code = snippets()["steer.py"]
    Path("steer.py").write_text(code)
    flags += ["--val.generate", 1, "--val.max-new-tokens", 4]
    assert "--build FILE.py:NAME" in kit.cli(*flags, script=Path("steer.py").resolve()).stdout
    evaluating = ["--model.source", "run/export", "--data.val", "val.jsonl", "--out", "scores"]
    assert "--build FILE.py:NAME" in kit.cli(*evaluating, script="evaluate.py", status=2).stderr
    kit.cli(*evaluating, "--build", "steer.py:steered", script="evaluate.py")
    assert kit.curve("scores", "val/loss")[0] == pytest.approx(kit.curve("run", "val/loss")[3], rel=1e-5)
    with pytest.raises(UserError, match=r"model\.steering.*--build FILE.py:NAME"):
        sample.run("run/export", "a")
    for folder in ("run/export", "run/checkpoints/best"):
        sample.run(folder, prompts="val.jsonl", out="answers.jsonl", max_new_tokens=4, build="steer.py:steered")
        assert kit.lines("answers.jsonl")[0]["reply"] == kit.lines("run/conversations.jsonl")[0]["reply"]
