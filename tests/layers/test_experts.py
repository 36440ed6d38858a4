"""LoRA on routed experts, against PEFT's `target_parameters`."""

from pathlib import Path

import kit
import peft
import pytest
import torch
from kit_models import ROWS, TOKENS, assert_close, assert_close_logits, load, logits, one_step

import grad
import model
import pack
import parallel
from puretune import decoding, hf
from puretune.capacity.counting import LiveBytes
from safeio import UserError

BOTH = ["experts.down_proj", "experts.gate_up_proj"]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_5_moe", "gemma4_text", "qwen3_next"])
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_ours_loads_in_peft_and_merges(family, models):
    state = kit.run(*one_step(models(family), "--lora.rank", 3, "--lora.alpha", 5, "--lora.experts", "--max-steps", 2))
    assert all(weight.any() for name, weight in state.params.items() if ".experts." in name)
    adapted = peft.PeftModel.from_pretrained(kit.reference(models(family)), "run/adapter")
    assert sum("lora_" in name for name, _ in adapted.named_parameters()) == len(state.params)
    for source in ("run/export", "run/adapter"):
        assert_close_logits(adapted, source)
    assert sum(".experts." in name for name in state.params) >= 8


@pytest.mark.parametrize(
    ("family", "targets", "modules"),
    [("qwen3_moe", BOTH, ["q_proj"]), ("gpt_oss", BOTH, []), ("mixtral", ["1.mlp.experts.gate_up_proj"], [])],
)
def test_pefts_load_here_and_go_on_with_its_gradient(family, targets, modules, models):
    torch.manual_seed(0)
    settings = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=modules, target_parameters=targets, init_lora_weights=False
    )
    theirs = peft.get_peft_model(kit.reference(models(family)), settings)
    theirs.save_pretrained("adapter")
    assert_close_logits(theirs, "adapter")

    lora = model.LoraConfig(2, 3, adapter="adapter", experts=True)
    net = hf.decoder(hf.open_source(hf.ModelConfig(str(models(family))), lora=lora), lora)
    params, ids = {name: net.read(name, slice(None)) for name in net.shapes}, torch.tensor(TOKENS[None, :30])
    trained, batch = (
        [name for name in params if "lora_" in name],
        pack.pack([pack.Row([pack.Tokens(TOKENS[:30], TOKENS[:30] >= 0)])]),
    )
    grads = grad.value_and_grad(net.stages, params, trained, [batch])[2]
    torch.nn.functional.cross_entropy(theirs(ids).logits[0, :-1], ids[0, 1:], reduction="sum").backward()
    expected = [weight for weight in theirs.parameters() if weight.requires_grad]
    assert len(expected) == len(trained)
    for name in trained:
        [weight] = [x for x in expected if x.shape == params[name].shape and torch.equal(x, params[name])]
        assert_close(grads[name], weight.grad, name)
    [reply] = decoding.sample(net, params, [TOKENS[:9].tolist()], [[0]], [], decoding.SampleConfig(5, 0))
    assert reply.ids == theirs(torch.tensor([[*TOKENS[:9], *reply.ids]])).logits[0, 8:-1].argmax(-1).tolist()

    kit.run(*one_step(models(family), "--lora.adapter", "adapter"))
    assert_close_logits(peft.PeftModel.from_pretrained(kit.reference(models(family)), "run/adapter"), "run/export")


def test_no_merged_copy_is_kept_for_the_backward_pass(tmp_path):
    source, peaks = kit.save_model("mixtral", tmp_path / "wide", intermediate_size=512, hidden_size=96), []
    for experts in (False, True):
        net = hf.decoder(hf.open_source(hf.ModelConfig(str(source))), model.LoraConfig(8, experts=experts))
        params = {name: net.read(name, slice(None)) for name in net.shapes}
        with LiveBytes() as counter:
            grad.value_and_grad(net.stages, params, [name for name in params if "lora_" in name], [pack.pack(ROWS[5:])])
        peaks.append(counter.peak)
    one_block = sum(weight.nbytes for name, weight in params.items() if ".0.mlp.experts" in name and weight.ndim == 3)
    assert peaks[1] - peaks[0] < one_block / 2


@pytest.mark.slow
def test_over_four_bits_and_on_sharded_ranks(tmp_path):
    source = kit.save_model("mixtral", tmp_path / "even", hidden_size=48, intermediate_size=64)
    flags = one_step(source, "--lora.rank", 2, "--lora.experts", "--model.quantize", "nf4", "--max-steps", 2)
    kit.run(*flags)
    kit.cli(*flags, "--shard", "--out", "two", ranks=2)
    assert kit.curve("two") == pytest.approx(kit.curve("run"), rel=1e-4)
    net = load(Path("run/checkpoints/step_2"))[0]
    packed = hf.load_weights(net, net.shapes, parallel.find_world(), torch.float32)
    assert sum(".experts." in name for name in net.packed) == 6
    assert_close(
        logits(net, {name: weight.to(torch.float32) for name, weight in packed.items()}), logits(*load("run/export"))
    )


def test_a_model_without_experts_refuses_the_flag(models):
    with pytest.raises(UserError, match=r"--lora\.experts is for a model with experts"):
        kit.run(*one_step(models(), "--lora.rank", 2, "--lora.experts"))
