"""For the tests in cuda/, which run on a GPU or on the stand-in."""

import sys
from contextlib import contextmanager
from unittest import mock

import kit
import pytest
import torch

import families
import grad
import model
import pack
import parallel
from puretune import hf

CUDA = torch.device("cuda", 0)
standin = sys.modules.get("standin")
counted = pytest.mark.skipif(not standin, reason="only the stand-in counts, and plays other cards")
# Heads that flash attention takes, and experts that the grouped product takes as they are.
ALIGNED = {"hidden_size": 48, "head_dim": 16}
# Between them, these have each kind of layer.
KINDS = ["llama", "mistral", "gpt2", "phi3", "gemma2", "gemma4_text", "gpt_oss", "qwen3_moe", "qwen3_5_moe_text"]
KINDS += ["lfm2", "ministral3"]


@contextmanager
def on_the_cpu():
    with mock.patch("torch.cuda.device_count", lambda: 0):
        yield


def casting(dtype):
    return parallel.transport(parallel.World(0, 1, CUDA), dtype)


def moved(params):
    return {name: weight.to(CUDA) for name, weight in params.items()}


def gradient(net, params, rows, dtype=torch.float32, trained=None, **options):
    """Where the weights are. Returns the loss and the gradients, which have not been waited for."""
    device = next(iter(params.values())).device
    batch, trained = (
        pack.to_device(pack.pack(rows, reach=net.arch.reach), device),
        trained or params.keys() - net.buffers,
    )
    sums, _, grads = grad.value_and_grad(net.stages, params, trained, [batch], transport=casting(dtype), **options)
    return sums["loss"], grads


def distance(ours, exact):
    flat = [torch.cat([tensors[name].flatten().float().cpu() for name in exact]) for tensors in (ours, exact)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


def fresh(config, rank=0, targets=()):
    """A small model of these settings with new weights, on the CPU."""
    sizes = {"vocab_size": 301, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 16}
    decoder = families.from_config(sizes | {"num_key_value_heads": 2} | config)
    lora = model.LoraConfig(rank, targets=targets)
    shapes = model.layout(decoder, lora)[1]
    params = {name: model.initial(name, shape, 0) for name, shape in shapes.items()}
    return hf.Model(model.stages(decoder, lora), shapes, lambda name, rows: params[name][rows], decoder), params


def assert_alike(out, other, names, rel):
    for name in names:
        assert kit.curve(out, name) == pytest.approx(kit.curve(other, name), rel=rel, abs=rel / 10) != {}, name
