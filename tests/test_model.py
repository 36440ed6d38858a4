"""The decoder, the step and the export, against transformers, PEFT and torch.optim."""

import shutil
from dataclasses import replace
from pathlib import Path

import kit
import numpy as np
import peft
import pytest
import torch
import transformers
from kit_models import (
    IDS,
    PLAIN,
    assert_same_logits,
    edited,
    from_the_hub,
    load,
    our_logits,
    reference_steps,
)
from safetensors.torch import load_file, save_file

import model
from puretune import decoding
from puretune.job import planning
from safeio import UserError

FAMILIES = ["llama", "llama3", "mistral", "qwen2", "qwen3", "gpt2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_steps_and_export_equal_transformers(family, models, flags):
    source = shutil.copytree(models(family), "source")
    assert_same_logits(model := kit.reference(source), source)
    kit.run(*flags, *PLAIN, "--model.source", source, "--epochs", 2, "--batch-size", 5, "--micro-tokens", 60)
    expected = reference_steps(model, kit.lines("run/preview.jsonl") * 2, 5, 1e-2)
    got = list(zip(kit.curve("run").values(), kit.curve("run", "train/grad_norm").values(), strict=True))
    np.testing.assert_allclose(got, expected, rtol=1e-4)
    shutil.rmtree(source)
    exported, report = transformers.AutoModelForCausalLM.from_pretrained("run/export", output_loading_info=True)
    assert not any(report.values()) and len({path.stat().st_mode for path in Path("run/export").iterdir()}) == 1
    assert_same_logits(exported, "run/checkpoints/step_4")
    assert transformers.AutoTokenizer.from_pretrained("run/export").chat_template == kit.CHATML


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models_equal_transformers(name):
    folder = from_the_hub(name)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        "The lighthouse keeper counted 17 gulls, then slept."
    ).input_ids
    assert_same_logits(kit.reference(folder), folder, np.array(ids), tolerance=1e-3)


@pytest.mark.parametrize(("family", "targets"), [("llama", []), ("qwen2", ["q_proj", "down_proj"]), ("gpt2", [])])
def test_lora_adapter_and_merged_model_give_our_logits(family, targets, models, flags):
    kit.run(*flags, "--model.source", models(family), "--lora.rank", 4, "--lora.alpha", 6, "--lora.targets", *targets)
    adapted = peft.PeftModel.from_pretrained(kit.reference(models(family)), "run/adapter")
    assert_same_logits(adapted, "run/checkpoints/step_3")
    assert_same_logits(kit.reference("run/export"), "run/checkpoints/step_3")
    assert not torch.allclose(our_logits("run/export"), our_logits(models(family)), atol=1e-2)
    saved = [key for path in Path("run/checkpoints/step_3").glob("*.safetensors") for key in load_file(path)]
    assert all("lora_" in key or "count" in key for key in saved)


def test_lora_steps_equal_peft(models, flags):
    options = [*flags, *PLAIN, "--lora.rank", 4]
    kit.run(*options, "--out", "start", "--optim.lr", 0, "--max-steps", 1)
    kit.run(*options)
    model = peft.PeftModel.from_pretrained(kit.reference(models()), "start/adapter", is_trainable=True)
    got = list(zip(kit.curve("run").values(), kit.curve("run", "train/grad_norm").values(), strict=True))
    np.testing.assert_allclose(got, reference_steps(model, kit.lines("run/preview.jsonl"), 4, 1e-2), rtol=1e-4)


def test_freezing_by_pattern(models, flags):
    state = kit.run(*flags, "--model.freeze", "*embed*", "model.layers.0.*")
    before = load_file(models() / "model.safetensors")
    changed = {name for name, weight in kit.weights("run").items() if not torch.equal(weight, before[name])}
    assert (
        changed == set(state.params) == {name for name in before if "layers.1" in name or name == "model.norm.weight"}
    )
    with pytest.raises(UserError, match="matches none"):
        kit.run(*flags, "--model.freeze", "nothing*")


def test_lora_trains_the_row_of_a_stop_token_that_was_never_learned(models, flags, capsys):
    kit.run(*flags, "--lora.rank", 2, "--dryrun")
    assert "--model.add-tokens" not in capsys.readouterr().out
    weights = load_file(edited(models()) / "model.safetensors")
    weights["model.embed_tokens.weight"][2] = 0
    save_file(weights, "edited/model.safetensors")
    kit.run(*flags, "--lora.rank", 2, "--dryrun", "--model.source", "edited")
    assert "takes --model.add-tokens '<|im_end|>'" in capsys.readouterr().out


def test_bfloat16_computes_low_and_keeps_float32(flags):
    state = kit.run(*flags, "--dtype", "bfloat16", "--ckpt.export-dtype", "bfloat16")
    kit.run(*flags, "--out", "full")
    assert {tensor.dtype for tensor in [*state.params.values(), *state.opt_state.values()]} == {torch.float32}
    assert {tensor.dtype for tensor in kit.weights("run").values()} == {torch.bfloat16}
    assert kit.curve("run") != kit.curve("full") and kit.curve("run") == pytest.approx(kit.curve("full"), rel=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_greedy_tokens_equal_transformers(family, models):
    prompts, model = [IDS[:length].tolist() for length in (3, 20, 11, 1)], kit.reference(models(family))
    expected = [
        model.generate(torch.tensor([p]), attention_mask=torch.ones(1, len(p)), max_new_tokens=12, do_sample=False)
        for p in prompts
    ]
    seeds, greedy = [[0]] * len(prompts), decoding.SampleConfig(12, temperature=0)
    assert [reply.ids for reply in decoding.sample(*load(models(family)), prompts, seeds, [2], greedy)] == [
        ids[0, len(p) :].tolist() for p, ids in zip(prompts, expected, strict=True)
    ]


def test_a_buffer_is_never_trained_and_is_exported(flags):
    def build(config, source, device):
        return planning.decoder(config, source, device)._replace(buffers=("model.norm.weight",), config={"note": 1})

    assert "model.norm.weight" not in kit.run(*flags, model=build).params
    assert "model.norm.weight" in kit.weights("run") and kit.reference("run/export").config.note == 1


def test_an_arch_of_sizes_alone_is_refused_with_advice(models):
    net, _ = load(models())
    with pytest.raises(UserError, match="start from families"):
        model.stages(replace(net.arch, block=None, names={}), model.LoraConfig())
