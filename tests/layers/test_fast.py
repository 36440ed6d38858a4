"""The fast paths against their formulas. tests/cuda has those that need a device."""

from functools import partial

import kit
import pytest
import torch
import torch.nn.functional as F
from kit_models import load, random_rows

import grad
import model
import pack
import parallel
from layers.fast import head, varlen

CPU = torch.device("cpu")
BFLOAT16 = parallel.transport(parallel.World(0, 1, CPU), torch.bfloat16)


def distance(ours, exact):
    flat = [torch.cat([tensors[name].flatten() for name in exact]) for tensors in (ours, exact)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("tile", [1, 3, 8])
def test_tiles_of_any_size_give_the_plain_gradient(family, tile, models, monkeypatch):
    monkeypatch.setitem(varlen._TILE, "cpu", tile)
    (net, params), batch = load(models(family)), pack.pack(random_rows(tile))

    def plain(params):
        carry, _ = grad._take_means(grad.compose(net.stages[:-1], params, batch))
        return -net.stages[-1].fn({k: params[n] for k, n in net.stages[-1].names.items()}, carry, batch).sum()

    ours = grad.value_and_grad(net.stages, params, params, [batch])[2]
    assert distance(ours, torch.func.grad(plain)(params)) < 1e-5


def test_the_head_in_bfloat16_keeps_the_gradient_of_a_sure_target():
    torch.manual_seed(0)
    weight, labels = torch.randn(500, 64).bfloat16(), torch.arange(40)
    x = (weight[labels] * torch.linspace(0, 0.3, 40)[:, None]).bfloat16()  # from a guess to p = 0.99999
    logits = (x @ weight.T).float().requires_grad_()
    expected = -F.cross_entropy(logits, labels, reduction="none")
    dlogits = torch.autograd.grad(expected.sum(), logits)[0]
    ours, pull = torch.func.vjp(partial(head.logprobs, labels_N=labels), x, weight)
    dx, dweight = pull(torch.ones(40), create_graph=False)
    assert expected[-1] > -1e-3
    torch.testing.assert_close(ours, expected.detach(), rtol=0.03, atol=1e-6)
    assert ((dx - dlogits @ weight.float()).norm(dim=1) < 0.05 * dx.float().norm(dim=1) + 1e-6).all()
    assert distance({"": dweight.float()}, {"": dlogits.T @ x.float()}) < 0.01


def test_the_head_runs_once_for_a_weighted_sum(models):
    (net, params), batch, runs = load(models("mistral"), max_logits=301 * 7), pack.pack(random_rows(1)), []
    batch = pack.with_values(batch, "advantage", torch.linspace(-1, 1, len(batch["labels"])))

    def counted(p, x, batch):
        runs.append(len(x))
        return net.stages[-1].fn(p, x, batch)

    def loss(logprobs, batch):
        return (batch["advantage"] * logprobs).sum(), len(logprobs), {}

    stages = [*net.stages[:-1], net.stages[-1]._replace(fn=counted)]
    ours = grad.value_and_grad(stages, params, params, [batch], grad.Objective("weighted", loss, is_sum=True))[2]
    assert sum(runs) == len(batch["labels"]) and len(runs) > 1
    exact = torch.func.grad(lambda params: loss(grad.compose(net.stages, params, batch), batch)[0])(params)
    assert distance(ours, exact) < 1e-5


@pytest.mark.parametrize("family", kit.FAMILIES)
def test_full_training_in_bfloat16_has_a_float32_stream(family, models):
    (net, params), batches, streams = load(models(family)), [pack.pack(random_rows(3))], []
    trained = params.keys() - set(net.buffers)
    *body, last = model.as_under_autocast(net.stages, trained)

    def watched(p, x, batch):
        streams.append(x.dtype)
        return last.fn(p, x, batch)

    sums, _, ours = grad.value_and_grad(
        [*body, last._replace(fn=watched)], params, trained, batches, transport=BFLOAT16
    )
    exact_sums, _, exact = grad.value_and_grad(net.stages, params, trained, batches)
    assert streams == [torch.float32] and float(sums["loss"]) == pytest.approx(float(exact_sums["loss"]), rel=0.01)
    assert distance(ours, exact) < 0.3
