"""The kernels in C, against transformers and torch; and the sampler where they cannot be had."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit_models import load
from kit_sampling import assert_as_the_full_pass, tree_of_prompts
from transformers.models.llama import modeling_llama

from puretune import decoding
from layers.attention import Attention
from layers.fast import elementwise, fusing, on_cpu, projections
from puretune.decoding import attention, drawing

pytestmark = pytest.mark.skipif(not on_cpu.MAY_BUILD, reason="the kernels are built only on Linux")
KERNELS = {"attend", "draw_by_temperature", "rms_norm", "silu_gate", "turn"}


@pytest.fixture(autouse=True)
def called(monkeypatch):
    """The names of the kernels that have been called. All are checked anew, and then again for the next test."""
    names = set()

    def library(build=on_cpu.library, **constants):
        def kernel(name):
            return lambda *given: names.add(name) or getattr(build(**constants), name)(*given)

        return SimpleNamespace(**{name: kernel(name) for name in KERNELS})

    library.cache_clear = on_cpu.library.cache_clear
    monkeypatch.setattr(on_cpu, "library", library)
    monkeypatch.setattr(fusing, "_verdicts", {})
    attention.choose.cache_clear()
    torch.manual_seed(0)
    yield names
    attention.choose.cache_clear()


@pytest.mark.parametrize(("rows", "heads", "size"), [(1, 1, 2), (5, 3, 26), (33, 4, 128)])
def test_norm_rope_and_gate_read_slices_and_give_the_numbers_of_transformers(rows, heads, size, called):
    x, other = (8 * torch.randn(rows, heads + 1, 2 * size))[:, 1:].chunk(2, -1)
    norm = modeling_llama.LlamaRMSNorm(size, 0.1).requires_grad_(False)
    norm.weight.normal_()
    for one in (x, x[:, 0]):
        torch.testing.assert_close(elementwise.rms_norm(one, norm.weight, 0.1), norm(one))
    cos, sin = torch.randn(2, rows, size)
    signed_sin = sin * torch.tensor([-1, 1]).repeat_interleave(size // 2)
    expected, _ = modeling_llama.apply_rotary_pos_emb(x, x, cos, sin)
    torch.testing.assert_close(elementwise.turn(x, cos[:, None], signed_sin[:, None]), expected)
    gate, up = 10 * x[:, 0], other[:, 0]
    torch.testing.assert_close(projections.silu_gate(gate, up), F.silu(gate) * up)
    assert called == {"rms_norm", "turn", "silu_gate"} and all(fusing._verdicts.values())


@pytest.mark.parametrize(
    "x",
    [torch.ones(3, 4).bfloat16(), torch.ones(3, 4).double(), torch.ones(4, 3).T, torch.ones(4), torch.ones([4] * 4)],
)
def test_a_tensor_that_a_kernel_cannot_read_goes_to_torch(x, called):
    torch.testing.assert_close(elementwise.rms_norm(x, torch.full((4,), 2.0), 0.0), 2 * x)
    assert not called


@pytest.mark.parametrize(
    "mixer",
    [
        Attention(9, 3, 64),
        Attention(3, 3, 5, window=70, scale=3.0),
        Attention(9, 3, 64, window=1, sinks=True),
        Attention(9, 3, 64, cap=0.5),
    ],
)
def test_attention_gives_the_numbers_of_the_kernel_in_torch(mixer, called):
    assert attention.difference(mixer, attention.in_c, torch.device("cpu"), torch.float32) < 1e-5 and called


@pytest.mark.parametrize("vocab", [1, 255, 256, 257, 50257])
def test_a_draw_is_where_the_distribution_reaches_the_random_number_and_never_a_masked_token(vocab, called):
    logits, uniforms, settings = 5 * torch.randn(64, vocab), 1 - torch.rand(64, 1), torch.ones(64, 3)
    is_masked = torch.rand(64, vocab) < torch.rand(64, 1)
    logits.masked_fill_(is_masked & (logits < logits.amax(1, True)), -torch.inf)
    uniforms[:16], uniforms[16:32], settings[:, 0] = 1, 2.0**-53, torch.tensor([1, 0.7, 1e-5, 30]).repeat(16)
    ids, entropies, logprobs = drawing.draw_by_temperature(settings, logits, uniforms).double().T
    exact, ids = torch.distributions.Categorical(logits=logits.double() / settings[:, :1]), ids.long()
    reached, own = (x.gather(1, ids[:, None]) for x in (exact.probs.cumsum(1), exact.probs))
    assert called and (own > 0).all() and (reached - own - 1e-6 < uniforms).all() and (uniforms < reached + 1e-6).all()
    torch.testing.assert_close([entropies, logprobs], [exact.entropy(), exact.log_prob(ids)], atol=1e-5, rtol=1e-5)


def sampled(net, params):
    prompts, config = tree_of_prompts(0), decoding.SampleConfig(8)
    return prompts, decoding.sample(net, params, prompts, [[i] for i in range(len(prompts))], [], config)


def test_the_sampler_uses_every_kernel(models, called, capsys):
    net, params = load(models())
    prompts, replies = sampled(net, params)
    assert called == KERNELS and "warning" not in capsys.readouterr().err
    assert_as_the_full_pass(net, params, prompts, replies)


def test_one_nan_fails_a_check_but_a_masked_logit_does_not():
    exact = torch.ones(10_000).index_fill(0, torch.tensor([0]), -torch.inf)
    assert fusing.agrees(lambda: fusing.gap(exact, exact), "not used")
    assert not fusing.agrees(lambda: fusing.gap(exact, exact.index_fill(0, torch.tensor([1]), torch.nan)), "not used")


def test_plain_uses_none(models, called):
    sampled(*load(models(), plain=True))
    assert not called


def test_a_model_that_gives_nan_is_not_hidden(models, called, capsys):
    net, params = load(models())
    params["model.layers.0.self_attn.k_proj.weight"][0, 0] = torch.nan
    assert np.isnan([reply.logprobs for reply in sampled(net, params)[1]]).all()
    assert called == KERNELS and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gcc", "said"),
    [
        (None, "No such file or directory: 'gcc'"),
        ("echo 'gcc: error: no OpenMP' >&2; exit 1", "gcc: error: no OpenMP"),
        ('PATH="{path}" exec gcc "$@" -Dexpf=exp2f', "differs from the reference"),
    ],
    ids=["missing", "failing", "wrong"],
)
def test_without_a_good_compiler_the_sampler_says_so_once_and_goes_on(gcc, said, models, tmp_path, monkeypatch, capsys):
    net, params = load(models("qwen2"))
    if gcc:
        (tmp_path / "gcc").write_text("#!/bin/sh\n" + gcc.format(path=os.environ["PATH"]))
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    on_cpu.library.cache_clear()
    try:
        assert_as_the_full_pass(net, params, *sampled(net, params))
    finally:
        on_cpu.library.cache_clear()
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert "kernels are not fused" in warning and said in warning
