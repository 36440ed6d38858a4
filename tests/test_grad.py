"""Packing, prefix sharing, micro-batches, chunks, recomputation and compiling change neither loss nor gradient."""

import math

import kit
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import grad
import optim
import pack
from puretune import hf
from model import LoraConfig


def random_rows(seed):
    """Rows that share prefixes, repeat each other, and are prefixes of each other; some have two sequences."""
    rng, sequences = np.random.RandomState(seed), []
    for _ in range(9):
        base = sequences[rng.randint(len(sequences))].ids if sequences and rng.rand() < 0.8 else np.empty(0, int)
        kept = base if rng.rand() < 0.4 else base[: rng.randint(len(base) + 1)]
        ids = np.concatenate([kept, rng.randint(0, 9, rng.choice([0, 2, 25]) + 2 * (len(kept) < 2))])
        trained = rng.rand(len(ids)) < 0.5
        trained[rng.randint(1, len(ids))], trained[0] = True, False
        sequences.append(pack.Tokens(ids, trained))
    return [pack.Row(sequences[a:b]) for a, b in [(0, 1), (1, 3), (3, 4), (4, 5), (5, 7), (7, 8), (8, 9)]]


def load(folder, **options):
    net = hf.decoder(hf.open_source(hf.ModelConfig(str(folder))), LoraConfig(), **options)
    return net, {name: net.read(name, slice(None)) for name in net.shapes}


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


def test_a_shared_prefix_is_computed_once_and_ranks_get_even_work():
    rows = [pack.Row([pack.Tokens(np.r_[[i % 2] * 100, [i + 2] * 11], np.arange(111) >= 100)]) for i in range(8)]
    assert [len(batch["tokens"]) for batch in pack.deal(rows, 10**6)] == [2 * 100 + 8 * 10]
    assert [[len(batch["tokens"]) for batch in pack.deal(rows, 99, rank, 2)] for rank in (0, 1)] == [[140], [140]]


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


@pytest.mark.parametrize("options", [[], ["--remat", "--lora.rank", 2]], ids=str)
def test_compile_makes_one_graph_for_each_half_of_the_block(options, flags):
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    flags += [*options, "--epochs", 2, "--micro-tokens", 70]
    kit.run(*flags, "--compile")
    assert counters["stats"]["unique_graphs"] == 2
    kit.run(*flags, "--out", "eager")
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert kit.curve("run", name) == pytest.approx(kit.curve("eager", name), rel=1e-4)


def test_a_non_finite_gradient_is_skipped_and_three_end_the_run(flags):
    def poisoned(steps):
        now = []
        loss = lambda logprobs, batch: (-logprobs.sum() * (math.nan if now[-1] in steps else 1), len(logprobs), {})  # noqa: E731
        return {"loss": loss, "hooks": [lambda event: now.append(event.step)]}

    state = kit.run(*flags, **poisoned({2}))
    assert kit.curve("run", "train/skipped") == {1: 0, 2: 1, 3: 1} and kit.curve("run")[2] is None
    assert state.opt_state["count"] == 2 and all(weight.isfinite().all() for weight in state.params.values())
    with pytest.raises(FloatingPointError, match=r"3 steps in a row.*train.jsonl:\d"):
        kit.run(*flags, "--out", "lost", "--epochs", 2, **poisoned({2, 3, 4}))


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine", "wsd"])
@pytest.mark.parametrize("warmup", [{"warmup_steps": 7}, {"warmup_epochs": 0.35}, {"warmup_ratio": 0.07}])
def test_schedules_peak_on_the_last_warm_up_step(schedule, warmup):
    config = optim.OptimConfig(lr=1.0, schedule=schedule, **warmup)
    rates = [optim.learning_rate(config, 100, 20, step) for step in range(1, 101)]
    assert rates[:7] == pytest.approx([i / 7 for i in range(1, 8)])
    assert rates[6:] == sorted(rates[6:], reverse=True) and rates[-1] > 0
    assert (rates[-1] == 1) if schedule == "constant" else (rates[-1] < 0.06)
    assert (rates[75] == 1) == (schedule in ("constant", "wsd"))
