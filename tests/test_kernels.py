"""The faster kernels against their formulas, and full sizes on the meta device. cuda/ has what needs a device."""

import os
import subprocess
import sys
from functools import partial, wraps

import kit
import pytest
import torch
import torch.nn.functional as F
from test_grad import load, random_rows

import grad
import model
import optim
import pack
import parallel
from layers.fast import head, varlen

CPU = torch.device("cpu")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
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
    ours, pull = torch.func.vjp(partial(head.logprobs, labels_N=labels, block_size=7), x, weight)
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


def test_adamw_scales_the_gradient_as_it_applies_it():
    weight = torch.nn.Parameter(torch.ones(3, 5))
    theirs, ours = torch.optim.AdamW([weight], 0.1, eps=1.0, weight_decay=0), optim.adamw(optim.OptimConfig(eps=1.0))
    params, grads = {"w": torch.ones(3, 5)}, {"w": torch.arange(15.0).view(3, 5)}
    weight.grad = 0.25 * grads["w"]
    theirs.step()
    params, _ = optim.scaled_update(ours, 0.25, grads, ours.init(params), params, 0.1)
    torch.testing.assert_close((params["w"], grads["w"]), (weight.data, weight.grad))


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(kit.ROOT / "bench")
    yield
    for name in ("harness", "workloads", "counting", "simulate"):
        sys.modules.pop(name, None)


def test_half_of_llama_3_8b_on_the_meta_device_stays_within_its_counts(bench):
    import simulate
    import workloads

    config = workloads.MODELS["Llama-3-8B"] | {"num_hidden_layers": 16}
    ours = {shape: simulate.ours(config, shape, lora=True, remat=False) for shape in workloads.SHAPES}
    theirs = simulate.theirs(config, "even", lora=True, remat=False)
    assert 0.97 < ours["even"].flops / theirs.flops < 1  # our last block works on the targets alone
    ratios = simulate.ratios(config, ours, theirs)
    assert all(ratio <= most for ratio, most in zip(ratios.values(), [1.15, 1.15, 0.56, 0.35, 1.02], strict=True))


def test_the_activations_of_qwen3_5_4b_stay_under_25_gb(bench):
    import simulate
    import workloads

    config = workloads.MODELS["Qwen3.5-4B"]
    four, eight = (
        simulate.ours(config | {"num_hidden_layers": n}, "even", lora=True, remat=False).peak for n in (4, 8)
    )
    assert four + 7 * (eight - four) < 25e9


def test_the_peers_adapters_are_counted_in_the_dtype_of_ours(bench):
    import workloads

    peer = workloads.peer(workloads.SMALL, True, False, torch.device("meta"), torch.bfloat16)
    assert {weight.dtype for weight in peer.parameters()} == {torch.bfloat16}


def test_the_check_for_a_first_gpu_passes_here_without_our_smaller_dependencies():
    program = "import runpy, sys; sys.modules.update(tyro=None, tomli_w=None, nvtx=None); "
    program += "runpy.run_module('device', run_name='__main__')"
    command = [sys.executable, "-c", program, "--no-compile"]
    done = subprocess.run(command, cwd=kit.ROOT / "bench", capture_output=True, text=True, env=os.environ | ONE_THREAD)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| ok |") >= 8 and done.stdout.count("x |") >= 3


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


def test_an_optimizer_that_wraps_ours_gets_scaled_gradients():
    base, params, seen = optim.adamw(optim.OptimConfig()), {"w": torch.ones(3)}, []

    @wraps(base.update)
    def update(grads, state, params, lr):
        seen.append(grads["w"].tolist())
        return base.update(grads, state, params, lr)

    optim.scaled_update(optim.Optimizer(base.init, update), 0.5, {"w": torch.ones(3)}, base.init(params), params, 0.1)
    assert seen == [[0.5] * 3]
