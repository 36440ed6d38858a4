"""Each kind of layer on the device: the CPU's float32 gradient, with no more launches or waits than it needs."""

from functools import partial

import numpy as np
import pytest
import torch
from kit_cuda import CUDA, KINDS, counted, distance, fresh, gradient, moved, standin
from kit_models import random_rows
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import grad
import pack
from layers.fast import fusing, varlen
from layers.scoring import Scoring
from layers.weight_names import is_lora

GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_local_experts": 8, "sliding_window": 6}


def rows_of(count, length):
    ids = np.random.RandomState(0).randint(301, size=(count, length + 1))
    return [pack.Row([pack.Tokens(row, np.arange(length + 1) > length // 2)]) for row in ids]


@pytest.mark.parametrize("family", KINDS)
def test_each_kind_of_layer_gives_the_cpus_gradient(family, aligned):
    (net, params), rows = aligned(family), random_rows(3)
    loss, exact = gradient(net, params, rows)
    our_loss, ours = gradient(net, moved(params), rows, remat=family in KINDS[::2])
    assert float(our_loss) == pytest.approx(float(loss), rel=1e-5) and distance(ours, exact) < 1e-4
    # These weights are large, so bfloat16 is far from float32 on a CPU too.
    rounding = distance(gradient(net, params, rows, torch.bfloat16)[1], exact)
    assert distance(gradient(net, moved(params), rows, torch.bfloat16)[1], exact) < 2 * rounding


@counted
@pytest.mark.parametrize("family", KINDS)
def test_a_micro_batch_never_waits_and_needs_no_triton(family, aligned):
    net, params = aligned(family)
    params, rows = moved(params), [*random_rows(3), *rows_of(1, 1)]
    gradient(net, params, rows, torch.bfloat16)  # the first checks its kernels
    with standin.counting() as counts:
        gradient(net, params, rows, torch.bfloat16)
    assert not counts.waits and not counts.faults


@counted
def test_every_layer_of_gpt_oss_is_one_flash_call_with_its_sinks():
    (net, params), rows = fresh(GPT_OSS), rows_of(32, 20)
    sinks = [name for name in params if name.endswith("sinks")]
    exact, params = gradient(net, params, rows)[1], moved(params)
    gradient(net, params, rows, torch.bfloat16)
    with standin.counting() as counts:
        ours = gradient(net, params, rows, torch.bfloat16)[1]
    assert counts.launches["_flash_attention_forward"] == counts.launches["_flash_attention_backward"] == 4
    assert counts.launches.total() < 1000 and distance(ours, {name: exact[name] for name in sinks}) < 0.05


@pytest.mark.parametrize("window", [None, 5])
def test_flash_with_sinks_agrees_with_the_formula(window):
    assert varlen.difference(Scoring(1.0, window), 4, 2, 16, CUDA, torch.bfloat16, sinks=True) < 0.01


@counted
def test_a_flash_kernel_that_is_wrong_is_not_used(aligned, monkeypatch, capsys):
    flash, (net, params) = varlen.flash, aligned("llama")
    monkeypatch.setattr(varlen, "flash", lambda *given: (1.1 * flash(*given)[0], flash(*given)[1]))
    ours = gradient(net, moved(params), random_rows(3), torch.bfloat16)[1]
    assert capsys.readouterr().err.count("flash attention is not used") == 1
    assert distance(ours, gradient(net, params, random_rows(3))[1]) < 0.05


@pytest.mark.parametrize("targets", [(), ("q_proj", "v_proj", "up_proj")])
def test_joined_adapters_give_the_cpus_gradient(targets):
    net, params = fresh({"model_type": "qwen2", "num_hidden_layers": 2}, rank=2, targets=targets)
    params, rows = {name: 0.1 * torch.randn_like(x) + x for name, x in params.items()}, random_rows(3)
    for trained in (list(filter(is_lora, params)), None):
        exact = gradient(net, params, rows, trained=trained)[1]
        ours = gradient(net, moved(params), rows, trained=trained)[1]
        assert all(distance(ours, {name: exact[name]}) < 1e-4 for name in exact)


def with_a_compiler(monkeypatch, compiled):
    """The gradient in bfloat16, if `compiled(function, *arguments)` is what torch.compile makes."""
    monkeypatch.setattr(torch, "compile", lambda function, **options: partial(compiled, function))
    net, params = fresh({"model_type": "llama", "num_hidden_layers": 2})
    ours = gradient(net, moved(params), random_rows(3), torch.bfloat16)[1]
    return distance(ours, gradient(net, params, random_rows(3))[1])


def raising(error):
    def call(*arguments):
        raise error

    return call


def test_the_gate_rope_and_the_head_are_fused_outside_every_transform(monkeypatch, capsys):
    used = set()

    def watched(function, *arguments):
        assert torch._C._functorch.peek_interpreter_stack() is None  # or a real compiler would do nothing
        used.update([function.__name__] * (len(arguments[-1]) != fusing._ROWS))
        return function(*arguments)

    assert with_a_compiler(monkeypatch, watched) < 0.05 and not capsys.readouterr().err
    assert used == {"_gate", "_pull_gate", "_turn", "_exponentials"}


def doubling_its_last_argument(function, *arguments):
    result = function(*arguments)
    arguments[-1].mul_(2)
    return result


@pytest.mark.parametrize(
    "compiled",
    [
        raising(RuntimeError("Failed to find C compiler")),
        lambda function, *arguments: tree_map_only(torch.Tensor, lambda x: 1.1 * x, function(*arguments)),
        doubling_its_last_argument,
    ],
)
def test_a_compiler_that_is_missing_or_wrong_is_not_used(compiled, monkeypatch, capsys):
    assert with_a_compiler(monkeypatch, compiled) < 0.05
    assert capsys.readouterr().err.count("kernels are not fused") == 1


def test_a_sticky_error_and_running_out_of_memory_are_no_reason_to_fall_back(monkeypatch, capsys):
    with pytest.raises(torch.OutOfMemoryError):
        fusing.agrees(raising(torch.OutOfMemoryError("CUDA out of memory")), "not used")
    sticky = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))
    monkeypatch.setattr(torch.cuda, "synchronize", sticky)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        fusing.agrees(sticky, "not used")
    assert not capsys.readouterr().err


@counted
def test_a_step_of_qwen3_5_has_few_launches():
    config = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "linear_num_key_heads": 1}
    config |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    net, params = fresh(config | {"num_attention_heads": 2, "num_key_value_heads": 1}, rank=2)
    trained = list(filter(is_lora, params))
    params = {
        name: weight.to(CUDA, torch.float32 if name in trained else torch.bfloat16) for name, weight in params.items()
    }
    gradient(net, params, rows_of(1, 9), torch.bfloat16, trained)
    with standin.counting() as counts:
        gradient(net, params, rows_of(2, 2048), torch.bfloat16, trained)
    assert counts.launches.total() < 2500 and not counts.waits


@pytest.mark.parametrize(("cap", "size"), [(50.0, 16), (None, 512)])
def test_what_flash_cannot_do_still_skips_what_its_window_hides(cap, size):
    batch, x = pack.to_device(pack.pack(rows_of(1, 4096)), CUDA), torch.zeros(4096, 1, size, device=CUDA)

    def flops(window):
        scoring = Scoring(1.0, window, cap)
        with FlopCounterMode(display=False) as counter:
            varlen.attend(varlen.choose(scoring, 1, 1, size, CUDA, torch.bfloat16, False), scoring, batch, x, x, x)
        return counter.get_total_flops()

    assert 0 < flops(128) < 0.3 * flops(None)


@counted
@pytest.mark.parametrize("card", ["V100", "A100", "B200"])
def test_other_cards_give_the_gradient_and_zeros_for_an_idle_expert(card):
    (net, params), rows = fresh(GPT_OSS | {"num_local_experts": 32, "num_experts_per_tok": 1}), rows_of(2, 5)
    exact, name = gradient(net, params, rows)[1], "model.layers.0.mlp.experts.down_proj"
    with standin.playing(card):
        on_device, batch = moved(params), pack.to_device(pack.pack(rows), CUDA)
        ours = gradient(net, on_device, rows, torch.bfloat16)[1]
        rounded = {name: weight.bfloat16() for name, weight in on_device.items()}
        plain = torch.func.grad(lambda p: grad.compose(net.stages[:2], p, batch)["x"].square().sum())(rounded)
    assert distance(ours, exact) < 0.3 and plain[name].isfinite().all()
    assert (ours[name].flatten(1) == 0).all(1).sum() >= 22
