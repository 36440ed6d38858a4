"""The functions that rollout offers for writing a recipe of one's own."""

import asyncio
import threading

import kit
import kit_agents
import pytest
import torch

import grad
import train
from puretune import hf, prepare, rollout
from puretune.job import planning
from puretune.rollout.calls import try_all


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


def test_async_calls_work_inside_a_running_loop_again_and_again_and_leave_nothing_behind():
    turnstile, limits = asyncio.Semaphore(1), rollout.Limits(timeout=60)

    async def call():
        async with turnstile:  # which binds it to the loop
            await asyncio.to_thread(int)
        return threading.current_thread().name

    async def interrupted():
        await asyncio.to_thread(int)
        raise KeyboardInterrupt

    async def cell():
        before = kit_agents.held()
        for _ in range(2):
            assert try_all([call, call, lambda: asyncio.run(asyncio.sleep(0, 1))], limits) == [*["MainThread"] * 2, 1]
            with pytest.raises(KeyboardInterrupt):
                try_all([interrupted, lambda: asyncio.sleep(600)], limits)
        await asyncio.sleep(0)
        kit_agents.assert_holds_only(before)

    asyncio.run(cell())
