"""The functions that rollout offers for writing a recipe of one's own."""

import kit
import pytest
import torch

import grad
import train
from puretune import hf, prepare, rollout
from puretune.job import planning


@pytest.mark.parametrize("needs", ["logprobs", "logits"])
def test_forward_gives_each_rows_log_probabilities_whatever_the_objective_needs(needs, flags, models):
    objective = grad.Objective("own", grad.token_loss, needs, is_sum=True)
    made = planning.plan(train.parse([*map(str, flags), "--micro-tokens", "40"]), loss=objective)
    params, rows = hf.load_weights(made.net, made.net.shapes, made.world, made.dtype), rollout.rows_at(made, 1)
    model = kit.reference(models())
    for row, ours in zip(rows, rollout.forward(made, params, rows), strict=True):
        ids, is_target = map(torch.tensor, row.sequences[0])
        logprobs = model(ids[None].long()).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None].long())[:, 0]
        torch.testing.assert_close(ours, logprobs[is_target[1:]].detach(), rtol=1e-4, atol=1e-4)
    assert rollout.forward(made, params, []) == []


def test_more_rows_follow_from_the_seed_the_step_and_the_round(setups):
    def lines(*flags, round):
        made = planning.plan(train.parse([*map(str, setups["dpo"]), *flags]), encode=prepare.PROMPTS)
        return [[row.line for row in rollout.rows_at(made, step, round)] for step in (1, 2)]

    first = lines(round=1)
    assert first == lines(round=1) and sorted(first[0] + first[1]) == list(range(1, 9))
    assert first not in (lines(round=0), lines(round=2), lines("--seed", "1", round=1))
