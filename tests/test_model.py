"""The decoder, the step and the export, against transformers, PEFT and torch.optim."""

import json
import shutil
from pathlib import Path

import kit
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import grad
import pack
from puretune import decoding, hf
from model import LoraConfig
from safeio import UserError

FAMILIES = ["llama", "llama3", "mistral", "qwen2", "qwen3", "gpt2"]
IDS = np.random.RandomState(0).randint(0, 300, 70)


def load(source):
    net = hf.decoder(hf.open_source(hf.ModelConfig(str(source))), LoraConfig())
    return net, {name: net.read(name, slice(None)) for name in net.shapes}


def our_logits(source, ids=IDS):
    net, params = load(source)
    batch = pack.pack([pack.Row([pack.Tokens(np.append(ids, 0), np.arange(len(ids) + 1) > 0)])])
    return grad.forward([*net.stages[:-1], hf.logit_stage(net)], params, batch)


def assert_same_logits(model, source, ids=IDS, tolerance=2e-4):
    with torch.no_grad():
        expected = model(torch.tensor(ids)[None]).logits[0]
    torch.testing.assert_close(our_logits(source, ids), expected, rtol=1e-4, atol=tolerance)


def edited(source, **changes):
    folder = Path(shutil.copytree(source, "edited"))
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
    return folder


def reference_steps(model, rows, batch_size, lr):
    """transformers and AdamW, a row at a time."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim > 1) == wide], "weight_decay": 0.1 * wide} for wide in (1, 0)]
    optimizer, history = torch.optim.AdamW(groups, lr), []
    for start in range(0, len(rows), batch_size):
        step, total = rows[start : start + batch_size], 0
        for row in step:
            ids = torch.tensor([row["tokens"]])
            labels = ids.masked_fill(torch.tensor([row["trained"]]) == 0, -100)
            loss = model(ids, labels=labels, num_items_in_batch=sum(sum(r["trained"]) for r in step)).loss
            loss.backward()
            total += loss.item()
        history.append((total, torch.nn.utils.clip_grad_norm_(trained, 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history


PLAIN = ["--data.no-shuffle", "--data.preview", 99, "--optim.schedule", "constant", "--optim.weight-decay", 0.1]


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


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models_equal_transformers(name):
    try:
        folder = hf.open_source(hf.ModelConfig(name)).folder
    except UserError as error:
        pytest.skip(str(error))
    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        "The lighthouse keeper counted 17 gulls, then slept."
    ).input_ids
    assert_same_logits(kit.reference(folder), folder, np.array(ids), tolerance=1e-3)


def test_both_rope_layouts_are_read_and_exported(models, flags):
    rope = json.loads((models("llama3") / "config.json").read_text())["rope_parameters"]
    old = edited(models("llama3"), rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    assert_same_logits(kit.reference(models("llama3")), old)
    kit.run(*flags, "--model.source", models("llama3"), "--max-steps", 1)
    config = json.loads(Path("run/export/config.json").read_text())
    assert (config["rope_theta"], config["rope_parameters"]["rope_theta"], config["rope_scaling"]) == (500, 500, rope)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "starcoder2"}, "starcoder2.*any_model.py"),
        ({"rope_parameters": {"rope_type": "spiral", "factor": 2.0}}, "spiral"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "mish"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"num_hidden_layers": 1}, "model.layers.1.*no use for"),
        ({"intermediate_size": 51}, "has the shape"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_is_not_implemented_is_refused(changes, cause, models):
    with pytest.raises(UserError, match=cause):
        load(edited(models(), **changes))


def test_pickled_or_truncated_weights_are_refused(models):
    weights = edited(models()) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="cannot read the weights"):
        load("edited")
    weights.rename("edited/pytorch_model.bin")
    with pytest.raises(UserError, match="only safetensors"):
        load("edited")


def test_dropout_is_off_with_a_notice(models, flags, capsys):
    kit.run(*flags, "--model.source", edited(models(), attention_dropout=0.5), "--dryrun")
    assert "without it" in capsys.readouterr().out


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


def test_lora_warns_of_a_stop_token_that_was_never_learned(models, flags, capsys):
    kit.run(*flags, "--lora.rank", 2, "--dryrun")
    assert "stop token" not in capsys.readouterr().err
    weights = load_file(edited(models()) / "model.safetensors")
    weights["model.embed_tokens.weight"][2] = 0
    save_file(weights, "edited/model.safetensors")
    kit.run(*flags, "--lora.rank", 2, "--dryrun", "--model.source", "edited")
    assert "stop token <|im_end|>" in capsys.readouterr().err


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
