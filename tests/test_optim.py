"""The optimizer and its schedules."""

from functools import wraps

import pytest
import torch

import optim


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine", "wsd"])
@pytest.mark.parametrize("warmup", [{"warmup_steps": 7}, {"warmup_epochs": 0.35}, {"warmup_ratio": 0.07}])
def test_schedules_peak_on_the_last_warm_up_step(schedule, warmup):
    config = optim.OptimConfig(lr=1.0, schedule=schedule, **warmup)
    rates = [optim.learning_rate(config, 100, 20, step) for step in range(1, 101)]
    assert rates[:7] == pytest.approx([i / 7 for i in range(1, 8)])
    assert rates[6:] == sorted(rates[6:], reverse=True) and rates[-1] > 0
    assert (rates[-1] == 1) if schedule == "constant" else (rates[-1] < 0.06)
    assert (rates[75] == 1) == (schedule in ("constant", "wsd"))


def test_adamw_scales_the_gradient_as_it_applies_it():
    weight = torch.nn.Parameter(torch.ones(3, 5))
    theirs, ours = torch.optim.AdamW([weight], 0.1, eps=1.0, weight_decay=0), optim.adamw(optim.OptimConfig(eps=1.0))
    params, grads = {"w": torch.ones(3, 5)}, {"w": torch.arange(15.0).view(3, 5)}
    weight.grad = 0.25 * grads["w"]
    theirs.step()
    params, _ = optim.scaled_update(ours, 0.25, grads, ours.init(params), params, 0.1)
    torch.testing.assert_close((params["w"], grads["w"]), (weight.data, weight.grad))


def test_an_optimizer_that_wraps_ours_gets_scaled_gradients():
    base, params, seen = optim.adamw(optim.OptimConfig()), {"w": torch.ones(3)}, []

    @wraps(base.update)
    def update(grads, state, params, lr):
        seen.append(grads["w"].tolist())
        return base.update(grads, state, params, lr)

    optim.scaled_update(optim.Optimizer(base.init, update), 0.5, {"w": torch.ones(3)}, base.init(params), params, 0.1)
    assert seen == [[0.5] * 3]
