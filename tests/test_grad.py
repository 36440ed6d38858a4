"""Packing, prefix sharing, micro-batches, chunks, recomputation and compiling change neither loss nor gradient."""

import weakref

import kit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit_models import load, random_rows
from torch.utils._python_dispatch import TorchDispatchMode

import grad
import pack
from puretune import hf
from grad import Objective, Stage


@pytest.mark.parametrize("seed", range(24))
def test_any_packing_gives_the_gradient_of_separate_sequences(seed, models, monkeypatch):
    monkeypatch.setattr("layers.fast.head._VOCABULARY_BLOCK", [7, 128, 2048][seed % 3])
    folder, rows = models(["llama", "mistral", "gpt2", "qwen2"][seed % 4]), random_rows(seed)
    model, expected = kit.reference(folder), 0
    for ids, trained in (sequence for row in rows for sequence in row.sequences):
        labels = torch.tensor(np.where(trained, ids, -100))[None]
        expected += model(torch.tensor(ids)[None], labels=labels, num_items_in_batch=1).loss
    expected.backward()
    net, params = load(folder, max_logits=301 * [5, 999][seed % 2])
    ranks, budget = 1 + seed % 3, [1, 30, 60, 10**6, 45][seed % 5]
    batches = [batch for rank in range(ranks) for batch in pack.deal(rows, budget, rank, ranks, lockstep=True)]
    sums, _, grads = grad.value_and_grad(net.stages, params, params, batches, remat=seed % 7 < 3)
    assert sums["count"] == sum(sequence.trained.sum() for row in rows for sequence in row.sequences)
    assert float(sums["loss"]) == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(grads[name], weight.grad, rtol=1e-3, atol=1e-4 * weight.grad.abs().max() + 1e-4)


def row_loss(logprobs, batch):
    by_row = torch.zeros(len(batch["rows"])).index_add(0, batch["target_row"], logprobs)
    return (by_row**2).sum() / 100, len(by_row), {}


@pytest.mark.parametrize("loss", [grad.token_loss, row_loss])
@pytest.mark.parametrize("remat", [False, True])
def test_the_staged_gradient_equals_torch_func_grad(loss, remat, models):
    (net, params), batch = load(models("qwen3"), max_logits=301 * 7), pack.pack(random_rows(1))

    def composed(params):
        carry = None
        for stage in net.stages:
            carry = stage.fn(
                {k: params[name] for k, name in stage.names.items()}, carry, batch | {"chunk": slice(None)}
            )
        return loss(carry, batch)[0]

    expected = {name: gradient.to_dense() for name, gradient in torch.func.grad(composed)(params).items()}
    got = grad.value_and_grad(net.stages, params, params, [batch], loss, remat=remat)[2]
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-3)


def test_attention_cost_follows_each_sequences_own_length():
    rows = [pack.Row([pack.Tokens(np.full(n, i), np.arange(n) > 0)]) for i, n in enumerate([2000] + [20] * 50)]
    assert sum(s * q * k for s, q, k, _ in pack.pack(rows)["groups"]) == 1999**2 + 50 * 19**2


@pytest.mark.parametrize("loss", [grad.token_loss, row_loss])
def test_nothing_holds_tokens_by_vocabulary_or_tokens_squared(loss, tmp_path):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    net, params = load(kit.save_model("llama", tmp_path / "wide", vocab_size=20_000), max_logits=32 * 20_000)
    batch = pack.pack([pack.Row([pack.Tokens(np.arange(1500), np.arange(1500) > 0)])])
    with Largest() as largest:
        grad.value_and_grad(net.stages, params, params, [batch], loss)
    assert largest.size == 20_000 * 32  # the head's own gradient


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--remat", "--lora.rank", 2]], ids=str)
def test_compile_makes_one_graph_for_each_half_of_the_block(options, flags):
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    flags += [*options, "--epochs", 2, "--micro-tokens", 70]
    kit.run(*flags, "--compile")
    assert counters["stats"]["unique_graphs"] == 3  # the last block has a second half of its own, for the targets
    kit.run(*flags, "--out", "eager")
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert kit.curve("run", name) == pytest.approx(kit.curve("eager", name), rel=1e-4)


@pytest.mark.parametrize("needs", ["logprobs", "logits"])
def test_a_sum_sees_a_chunk_at_a_time_with_its_rows_numbers_and_the_head_runs_once(needs, models):
    (net, params), rng, calls = load(models(), max_logits=301 * 7), np.random.RandomState(0), []
    rows = [
        row._replace(numbers={"a": rng.rand(), "b": rng.rand(sum(s.trained.sum() for s in row.sequences))})
        for row in random_rows(2)
    ]
    last = hf.logit_stage(net) if needs == "logits" else net.stages[-1]
    stages = [*net.stages[:-1], last._replace(fn=lambda *given: calls.append(1) or last.fn(*given))]

    def loss(values, batch):
        logprobs = values.log_softmax(-1).gather(1, batch["labels"][:, None])[:, 0] if values.ndim == 2 else values
        return -logprobs * batch["a"][batch["target_row"]] * batch["b"], len(values), {}

    batch = pack.pack(rows)
    sums, _, grads = grad.value_and_grad(stages, params, params, [batch], Objective("mine", loss, needs, is_sum=True))
    assert len(calls) == -(-len(batch["labels"]) // 7) > 2
    expected, total = torch.func.grad_and_value(lambda p: loss(grad.compose(net.stages, p, batch), batch)[0].sum())(
        params
    )
    torch.testing.assert_close(grads, expected, rtol=1e-3, atol=1e-3)
    assert float(sums["loss"]) == pytest.approx(float(total), rel=1e-5)


@pytest.mark.parametrize("remat", [False, True])
def test_a_carry_is_a_pytree_and_can_bring_a_loss_of_its_own(remat, models):
    (net, params), batch = load(models(), max_logits=301 * 7), pack.pack(random_rows(1))
    embed, first, second, head = net.stages

    def with_extras(p, x, batch):
        return {"x": first.fn(p, x, batch), "skip": (x, 2 * x)}

    def using_extras(p, carry, batch):
        x = second.fn(p, carry["x"] + carry["skip"][1], batch)
        return {"x": x, "means": {"loss": carry["skip"][0].square().mean(), "size": x.abs().mean()}}

    stages = [embed, Stage(with_extras, first.names), Stage(using_extras, second.names), head]

    def whole(params):
        own = grad.compose(stages[:-1], params, batch)["means"]["loss"]
        return len(batch["labels"]) * own - grad.compose(stages, params, batch).sum()

    expected, total = torch.func.grad_and_value(whole)(params)
    sums, _, grads = grad.value_and_grad(stages, params, params, [batch], remat=remat)
    torch.testing.assert_close(grads, expected, rtol=1e-3, atol=2e-3)
    assert float(sums["loss"]) == pytest.approx(float(total), rel=1e-5) and sums["size"] > 0
    torch.testing.assert_close(grad.value(stages, params, [batch])[0], sums)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_stages_compose_under_vmap_and_grad(family, models):
    (net, params), ids = load(models(family)), torch.randint(3, 300, (3, 9), generator=torch.Generator().manual_seed(0))
    batch = pack.pack([pack.Row([pack.Tokens(np.arange(9), np.arange(9) > 0)])])

    def loss(params, ids):
        return -grad.compose(net.stages, params, batch | {"tokens": ids[:-1], "labels": ids[1:]}).mean()

    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(params, ids)
    reference = kit.reference(models(family))
    reference(ids[1:2], labels=ids[1:2]).loss.backward()
    for name, weight in reference.named_parameters():
        torch.testing.assert_close(each[name][1], weight.grad, rtol=1e-3, atol=1e-4)


def test_frozen_stages_below_the_lowest_trained_keep_nothing(models):
    (net, params), outputs, alive = load(models()), [], []

    def watched(stage):
        def fn(p, x, batch):
            alive.append([output() is not None for output in outputs])
            x = stage.fn(p, x, batch)
            outputs.append(weakref.ref(x))
            return x

        return stage._replace(fn=fn)

    stages = list(map(watched, net.stages))
    grad.value_and_grad(stages, params, ["model.norm.weight"], [pack.pack(random_rows(0))])
    assert alive[3] == [False, False, True]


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


def test_second_derivatives_are_right_or_raise(models):
    (net, params), ids = load(models()), np.arange(3, 12)
    batch, name = pack.pack([pack.Row([pack.Tokens(ids, np.arange(9) > 0)])]), "model.norm.weight"

    def curvature(loss):
        return torch.func.grad(lambda weight: torch.func.grad(loss)(weight).square().sum())(params[name])

    def ours(weight, keys={}):  # noqa: B006
        return -grad.compose(net.stages, params | {name: weight}, batch | keys).mean()

    def theirs(weight, model=kit.reference(models()), ids=torch.tensor(ids)[None]):  # noqa: B008
        return torch.func.functional_call(model, {name: weight}, ids, {"labels": ids}).loss

    torch.testing.assert_close(curvature(ours), curvature(theirs), rtol=1e-3, atol=1e-5)
    with pytest.raises(RuntimeError, match="no second derivative"):
        curvature(lambda weight: ours(weight, {"staged": True}))
