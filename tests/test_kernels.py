"""What only a GPU runs: on the meta device for its shapes and counts, and with a stand-in kernel for its numbers."""

import os
import subprocess
import sys
from functools import partial, wraps

import kit
import pytest
import torch
import torch.nn.functional as F
from test_grad import load, random_rows
from torch.nn.attention.bias import causal_lower_right

import grad
import model
import optim
import pack
import parallel
from layers import head, varlen

CPU = torch.device("cpu")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
BFLOAT16 = parallel.transport(parallel.World(0, 1, CPU), torch.bfloat16)


def flash_by_its_docs(q, k, v, q_offsets, k_offsets, most_q, most_k, dropout, causal, *, scale, **window):
    assert q_offsets.dtype == k_offsets.dtype == torch.int32 and q.dtype == torch.bfloat16 and causal and not dropout
    assert (q_offsets[-1], k_offsets[-1]) == (len(q), len(k))
    outputs, q_sizes, k_sizes = [], q_offsets.diff().tolist(), k_offsets.diff().tolist()
    for its_q, its_k, its_v in zip(q.split(q_sizes), k.split(k_sizes), v.split(k_sizes), strict=True):
        assert len(its_q) <= most_q and len(its_k) <= most_k
        seen = causal_lower_right(len(its_q), len(its_k))._materialize(CPU)
        if window:
            seen = seen.triu(len(its_k) - len(its_q) - window["window_size_left"])
        heads_first = (x.float().transpose(0, 1) for x in (its_q, its_k, its_v))
        outputs.append(F.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


@pytest.fixture
def a_gpu(monkeypatch):
    """The CPU gets the two flash operators. `calls` has whether determinism was strict at each backward call."""
    card = {"calls": [], "error": 1.0}

    def forward(*arguments, **options):
        out = card["error"] * flash_by_its_docs(*arguments[:-1], **options)
        return out, *(torch.empty(0) for _ in range(4))

    def backward(dout, q, k, v, out, logsumexp, *plan, **options):
        card["calls"].append(not torch.is_deterministic_algorithms_warn_only_enabled())
        pull = torch.func.vjp(lambda *inputs: flash_by_its_docs(*inputs, *plan[:-2], **options), q, k, v)[1]
        return pull(dout)

    for name, stand_in in [("_flash_attention_forward", forward), ("_flash_attention_backward", backward)]:
        monkeypatch.setattr(torch.ops.aten, name, stand_in)
    monkeypatch.setattr(varlen, "_has_flash", lambda device: True)
    varlen.choose.cache_clear()
    yield card
    varlen.choose.cache_clear()


def distance(ours, exact):
    flat = [torch.cat([tensors[name].flatten() for name in exact]) for tensors in (ours, exact)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_flash_is_one_call_for_each_layer_and_gives_the_gradient(family, models, a_gpu):
    (net, params), batches = load(models(family)), [pack.pack(random_rows(3))]
    exact = grad.value_and_grad(net.stages, params, params, batches)[2]
    assert not a_gpu["calls"]  # float32 takes the reference
    for _ in range(2):
        a_gpu["calls"].clear()
        ours = grad.value_and_grad(net.stages, params, params, batches, transport=BFLOAT16)[2]
    assert len(a_gpu["calls"]) == 2 and distance(ours, exact) < 0.05


def test_a_flash_kernel_that_is_wrong_is_not_used(models, a_gpu, capsys):
    a_gpu["error"] = 1.1
    (net, params), batches = load(models()), [pack.pack(random_rows(3))]
    ours = grad.value_and_grad(net.stages, params, params, batches, transport=BFLOAT16)[2]
    assert capsys.readouterr().err.count("flash attention is not used") == 1 and len(a_gpu["calls"]) == 1
    assert distance(ours, grad.value_and_grad(net.stages, params, params, batches)[2]) < 0.05


def test_deterministic_is_strict_for_flash_alone(flags, a_gpu):
    try:
        kit.run(*flags, "--deterministic", "--dtype", "bfloat16", "--max-steps", 1)
        assert a_gpu["calls"] and all(a_gpu["calls"]) and torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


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
    for name in ("harness", "workloads", "simulate"):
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
