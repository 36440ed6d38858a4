"""Every family against transformers and PEFT. A new file in families/ needs only an entry in kit_families.py."""

import copy
import importlib
import json
import shutil
from pathlib import Path

import kit
import numpy as np
import peft
import pytest
import torch
import transformers
from kit_families import PUBLISHED
from kit_models import ROWS, TOKENS, assert_close, assert_close_logits, load, logits, one_step
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

import export
import families
import grad
import model
import pack
from puretune import decoding, hf, options
from layers import flops
from layers.attention import Attention
from layers.convolution import ShortConvolution
from layers.delta import GatedDelta
from safeio import UserError

every_family = pytest.mark.parametrize("family", kit.FAMILIES)


def gradient(net, params, batches, **settings):
    trained = [name for name in params if name not in net.buffers]
    return grad.value_and_grad(net.stages, params, trained, batches, **settings)


def tensors(folder):
    return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


def variant(source, weights=None, **changes):
    folder = Path(shutil.copytree(source, "variant"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in (config | changes).items() if v is not None}))
    if weights:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_every_family_has_an_entry():
    assert set(families.model_types()) == {kind for kind, _ in kit.FAMILIES.values()}


@every_family
def test_loss_and_gradient_equal_transformers_however_rows_are_packed(family, models):
    (net, params), theirs, expected = load(models(family)), kit.reference(models(family)), 0
    for [(ids, trained)] in (row.sequences for row in reversed(ROWS)):  # its dynamic RoPE keeps the longest length
        predicted = theirs(torch.tensor(ids[None]), use_cache=False).logits[0, :-1][trained[1:]]
        expected += torch.nn.functional.cross_entropy(predicted, torch.tensor(ids[trained]), reduction="sum")
    expected.backward()
    together = [pack.pack(ROWS, reach=net.arch.reach)]
    apart = [pack.pack([row], reach=net.arch.reach) for row in ROWS]
    assert len(together[0]["tokens"]) < sum(len(batch["tokens"]) for batch in apart)
    for batches, remat in [(together, False), (together, True), (apart, False)]:
        sums, _, grads = gradient(net, params, batches, remat=remat)
        assert_close(sums["loss"], expected)
        assert grads.keys() == {name for name, weight in theirs.named_parameters() if weight.grad is not None}
        for name in grads:
            assert_close(grads[name] / sums["count"], theirs.get_parameter(name).grad / sums["count"], name)


@every_family
def test_cached_decoding_equals_the_full_pass(family, models):
    (net, params), prompts = load(models(family)), [TOKENS[:70], TOKENS[:11], np.r_[TOKENS[:5], 7, 8], TOKENS[40:41]]
    config = decoding.SampleConfig(max_new_tokens=8, temperature=0.7)
    replies = decoding.sample(net, params, [p.tolist() for p in prompts], [[i] for i in range(4)], [], config)
    for prompt, reply in zip(prompts, replies, strict=True):
        full = logits(net, params, np.r_[prompt, reply.ids[:-1]])[len(prompt) - 1 :]
        assert_close(torch.tensor(reply.entropies), torch.distributions.Categorical(logits=full / 0.7).entropy())


@every_family
def test_bfloat16_is_near_float32(family, models):
    (net, params), batches = load(models(family)), [pack.pack(ROWS[2:])]
    sums, _, grads = gradient(net, {name: weight.bfloat16() for name, weight in params.items()}, batches)
    assert float(sums["loss"]) == pytest.approx(float(grad.value(net.stages, params, batches)[0]["loss"]), rel=0.03)
    assert all(tensor.isfinite().all() for tensor in grads.values())


@every_family
def test_the_export_is_whole_and_a_checkpoint_is_a_model(family, models):
    kit.run(*one_step(models(family)))
    export.run(Path("run/checkpoints/step_1"), Path("again"))
    before, after = tensors(models(family)), tensors("run/export")
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    torch.testing.assert_close(tensors("again"), after, rtol=0, atol=0)
    net = load(models(family))[0]
    untrained = {*net.carried, *net.buffers}
    assert {name for name in before if torch.equal(before[name], after[name])} == untrained
    exported, report = kit.reference("run/export", output_loading_info=True)
    assert not any(report.values())
    assert_close_logits(exported, "run/checkpoints/step_1")


@every_family
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_lora_loads_in_peft_and_merges(family, models):
    state = kit.run(*one_step(models(family), "--lora.rank", 3, "--lora.alpha", 5))
    export.run(Path("run/checkpoints/step_1"), Path("again"))
    adapted = peft.PeftModel.from_pretrained(kit.reference(models(family)), "run/adapter")
    assert sum("lora_" in name for name, _ in adapted.named_parameters()) == len(state.params)
    assert_close_logits(adapted, "again")
    assert not torch.allclose(logits(*load("again")), logits(*load(models(family))), atol=1e-2)


@every_family
@pytest.mark.parametrize(("lora", "remat"), [(0, False), (2, True)])
def test_the_flop_count_is_that_of_the_products_done(family, lora, remat, models, monkeypatch):
    for mixer in (
        Attention,
        GatedDelta,
        ShortConvolution,
    ):  # their products are batched ones, which are left out on both sides
        monkeypatch.setattr(mixer, "flops", lambda self, batch: 0)
    (net, params), batch, aten = load(models(family), lora), pack.pack(ROWS[2:]), torch.ops.aten
    trained = [name for name in params if ("lora_" in name or not lora) and name not in net.buffers]
    monkeypatch.setattr("layers.experts._grouped_product", lambda ends, x, weight: x @ weight[0])  # as many products
    with FlopCounterMode(
        display=False, custom_mapping={aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    ) as mode:
        grad.value_and_grad(net.stages, params, trained, [batch], remat=remat and range(2))
    counted = sum(mode.get_flop_counts()["Global"].get(operator, 0) for operator in (aten.mm, aten.addmm, aten.addmm_))
    layout = model.layout(net.arch, model.LoraConfig(lora))
    assert flops.counter(net.arch, layout, trained, remat_blocks=int(remat))(batch) == counted


def run_recipe(name, source, rows, *more):
    recipe = importlib.import_module(f"recipes.{name}")
    flags = one_step(source, "--out", name, "--data.train", kit.write_rows(f"{name}.jsonl", rows), *more)
    recipe.run(options.parse(recipe.Config, [str(flag) for flag in flags]))
    [metrics] = [line for line in kit.lines(f"{name}/metrics.jsonl") if "train/loss" in line]
    return metrics


@every_family
def test_every_recipe_takes_a_step(family, models):
    source, short = models(family), ["--sample.max-new-tokens", 4]
    pairs = [{"prompt": "why", "chosen": "the cat runs", "rejected": "a dog"}] * 2
    Path("scoring.py").write_text("def spread(reply, row):\n    return float(sum(reply.encode()) % 7)\n")
    results = [
        run_recipe("dpo", source, pairs),
        run_recipe("reward", source, pairs),
        run_recipe("grpo", source, [{"prompt": "why"}] * 2, *short, "--grpo.reward", "scoring.py:spread"),
        run_recipe("distill", source, kit.chat_rows(2), *short, "--distill.teacher", "dpo/export"),
    ]
    assert results[0]["train/loss"] == pytest.approx(np.log(2), rel=1e-4)
    assert all(0 < metrics["train/grad_norm"] < np.inf for metrics in results)

    net, params = load("reward/export", score=True)
    config, ids = transformers.AutoConfig.from_pretrained("reward/export"), TOKENS[:20]
    ours = grad.forward(net.stages, params, pack.pack([pack.Row([pack.Tokens(ids, np.arange(20) == 19)])], lag=0))
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        theirs, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            "reward/export", attn_implementation="eager", experts_implementation="eager", output_loading_info=True
        )
        padded = np.r_[ids, [config.get_text_config().pad_token_id] * 3]
        assert not any(report.values()) and config.architectures == [type(theirs).__name__]
        assert_close(ours, theirs(torch.tensor(padded[None])).logits[0])


_SHARDED = """
import sys
sys.path.insert(0, {root!r})
import contextlib, parallel, train
with parallel.connect(shard=True) as world:
    parallel.connect = lambda *_, **__: contextlib.nullcontext(world)  # one group of processes serves all the runs
    for flags in {runs!r}:
        train.train(train.parse(flags))
"""


@pytest.mark.slow
def test_every_family_shards(models):
    flags = {family: one_step(models(family), "--max-steps", 2) for family in kit.FAMILIES}
    runs = [[*map(str, flags[family]), "--shard", "--out", f"two/{family}"] for family in flags]
    Path("all.py").write_text(_SHARDED.format(root=str(kit.ROOT), runs=runs))
    kit.cli(script=Path("all.py").resolve(), ranks=2)
    for family in flags:
        kit.run(*flags[family], "--out", f"one/{family}")
        for metric in ("train/loss", "train/grad_norm"):
            assert kit.curve(f"two/{family}", metric) == pytest.approx(kit.curve(f"one/{family}", metric), rel=1e-3), (
                family
            )
        assert kit.weights(f"two/{family}").keys() == tensors(models(family)).keys()


@pytest.mark.parametrize("name", [*PUBLISHED, *sorted({kind for kind, _ in kit.FAMILIES.values()})])
def test_names_and_shapes_at_full_size(name):
    """Of real checkpoints, and of each family at transformers' default sizes. No weight is made."""
    settings, listed = PUBLISHED.get(name) or (transformers.AutoConfig.for_model(name).to_dict(), {})
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    with torch.device("meta"):
        theirs = kit.auto_class(config).from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in theirs.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    source = hf.Source(
        name, None, {"config.json": json.dumps(settings).encode()}, None, shapes | listed, None, "bfloat16"
    )
    net = hf.decoder(source, model.LoraConfig())
    assert net.shapes.keys() | set(net.carried) == source.shapes.keys()


@pytest.mark.parametrize("family", ["gemma2", "gemma4", "phi3", "gpt_oss", "qwen3_5_moe"])
def test_no_piece_reads_a_value_back_from_the_device(family, models):
    (net, params), meta = load(models(family)), torch.device("meta")
    params = {name: weight.to(meta, torch.bfloat16) for name, weight in params.items()}
    grads = gradient(net, params, [pack.to_device(pack.pack(ROWS[2:], reach=net.arch.reach), meta)])[2]
    assert all(tensor.shape == params[name].shape for name, tensor in grads.items())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "gemma3_text",
            {
                "rope_theta": 80.0,
                "rope_local_base_freq": 20.0,
                "rope_scaling": {"rope_type": "linear", "factor": 2.0},
                "layer_types": None,
                "sliding_window_pattern": 3,
            },
        ),
        ("gemma4_text", {"per_layer_config": None, "global_head_dim": 12, "num_global_key_value_heads": 3}),
        ("olmo3", {"rope_theta": 80.0, "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2}}),
        (
            "phi3",
            {
                "partial_rotary_factor": 0.34,
                "rope_scaling": {"type": "longrope", "short_factor": [2.0], "long_factor": [3.0]},
            },
        ),
        ("lfm2", {"layer_types": None, "block_ff_dim": 50, "intermediate_size": 9, "tie_embedding": True}),
        ("qwen3_moe", {"num_local_experts": None, "num_experts": 5, "norm_topk_prob": True}),
        ("qwen3_5_text", {"layer_types": None, "full_attention_interval": 2, "partial_rotary_factor": 0.34}),
    ],
)
def test_older_layouts_of_the_config_are_read(family, changes, models):
    source = variant(models(family), rope_parameters=None, **changes)
    assert_close_logits(kit.reference(source), source)


def test_the_balancing_loss_is_off_unless_asked_for(tmp_path):
    source, ids = kit.save_model("mixtral", tmp_path / "one", num_hidden_layers=1), TOKENS[:40]
    batch = pack.pack([pack.Row([pack.Tokens(TOKENS[:41], np.arange(41) > 0)])])
    (off, _, plain), (on, _, grads) = (gradient(*load(source, balance=weight), [batch]) for weight in (0.0, 0.5))
    theirs, router = kit.reference(source), "model.layers.0.mlp.gate.weight"
    expected = theirs(torch.tensor(ids[None]), output_router_logits=True).aux_loss / 3  # theirs counts each choice
    expected.backward()
    assert_close((on["loss"] - off["loss"]) / 40, 0.5 * expected)
    assert_close((grads[router] - plain[router]) / 40, 0.5 * theirs.get_parameter(router).grad)
    kit.run(*one_step(source, "--model.balance-loss", 0.5))
    assert 1 <= kit.curve("run", "train/expert_load")[1] <= 5 / 3 and kit.curve("run", "train/balance_loss")[1] > 0


def test_an_idle_expert_has_a_gradient_of_zeros(models):
    batch = pack.pack([pack.Row([pack.Tokens(TOKENS[:2], np.arange(2) > 0)])])
    grads = gradient(*load(models("gpt_oss")), [batch])[2]
    assert grads["model.layers.0.mlp.experts.down_proj"].flatten(1).any(1).sum() == 2


def test_fused_experts_extra_heads_and_float32_tensors_stay_as_they_were(models):
    held = kit.reference(models("qwen3_5_moe")).state_dict() | {"mtp.fc.weight": torch.randn(3, 4)}
    before = {name: weight if name.endswith("A_log") else weight.bfloat16() for name, weight in held.items()}
    kit.run(*one_step(variant(models("qwen3_5_moe"), before)))
    kit.run(*one_step("run/checkpoints/step_1", "--out", "next", "--lora.rank", 2, "--ckpt.export-dtype", "bfloat16"))
    for after in (kit.weights("run"), kit.weights("next")):
        assert {name: x.dtype for name, x in after.items()} == {name: x.dtype for name, x in before.items()}
        assert torch.equal(after["mtp.fc.weight"], before["mtp.fc.weight"])


def test_mxfp4_is_unpacked_as_transformers_does(models):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weights, expected = tensors(models("gpt_oss")), {}
    torch.manual_seed(0)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 126, blocks.shape[:3], dtype=torch.uint8)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    kit.run(
        *one_step(variant(models("gpt_oss"), weights, quantization_config={"quant_method": "mxfp4"}), "--lora.rank", 2)
    )
    assert expected and all(torch.equal(kit.weights("run")[name], expected[name]) for name in expected)
    assert_close_logits(kit.reference("run/export"), "run/checkpoints/step_1")


@pytest.mark.parametrize(("family", "block"), [("qwen3_moe", [5, 8]), ("qwen3_5_moe", [4, 4]), ("mistral3", None)])
def test_fp8_is_unpacked_as_transformers_does(family, block, models):
    """It needs whole blocks, so it is given the numbers with padding. Qwen3.5's experts are stored fused."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weights = kit.reference(models(family)).state_dict() if family == "qwen3_5_moe" else tensors(models(family))
    expected, names = {}, [name for name in weights if name.endswith(("_proj", "_proj.weight"))]
    torch.manual_seed(0)
    for name in names:
        *experts, rows, columns = weights[name].shape
        high, wide = block or (rows, columns)
        numbers = (100 * weights[name]).to(torch.float8_e4m3fn)
        scales = torch.rand([*experts, -(-rows // high), -(-columns // wide)] if block else []) / 50
        padded = torch.nn.functional.pad(numbers.float(), (0, -columns % wide, 0, -rows % high))
        expected[name] = Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)[..., :rows, :columns]
        weights |= {name: numbers, f"{name}_scale_inv": scales}
        weights |= {} if block else {name.replace("weight", "activation_scale"): torch.ones(())}
    source = variant(models(family), weights, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert torch.equal(hf.open_source(hf.ModelConfig(str(source))).read(names[0], slice(3, 7)), expected[names[0]][3:7])
    kit.run(*one_step(source, "--lora.rank", 2, "--optim.lr", 0))
    assert all(torch.equal(kit.weights("run")[name], expected[name]) for name in names)
    assert_close_logits(kit.reference("run/export"), source)
    del weights[f"{names[0]}_scale_inv"]
    save_file(weights, source / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks the tensor .*_scale_inv"):
        load(source)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 9.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 9.0}}, "rope_theta"),
        ("gemma3", {"text_config": {"model_type": "llama"}}, "llama"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4_text", {"per_layer_config": {"2": {"sliding_window": 3}}}, "per_layer_config"),
        ("granite", {"logits_scaling": "8"}, "logits_scaling should be"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}}, "short_factor"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("mixtral", {"num_local_experts": 6}, "has the shape"),
        ("qwen3_moe", {"moe_intermediate_size": 12}, r"experts\.0\.gate_proj\.weight has the shape"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"layer_types": ["mamba"] * 3}, "mamba"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ("qwen3", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "quantized to NVFP4"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [0]}}, "weight_block_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, cause, models):
    with pytest.raises(UserError, match=cause):
        load(variant(models(family), **changes))
