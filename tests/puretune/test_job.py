"""Planning a job around a model that the user assembles."""

from dataclasses import replace
from functools import partial, wraps

import kit
import kit_recipes
import pytest
import torch
from kit_runs import plan

import grad
import train
from puretune import capacity, hf, prepare
from grad import Objective, Stage
from puretune.job import planning
from puretune.validation import standalone
from recipes import reward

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
