"""Frozen weights in four bits, against bitsandbytes, transformers and PEFT."""

import json
import shutil
import sys
from pathlib import Path

import kit
import peft
import pytest
import torch
from bitsandbytes import functional
from kit_adapters import (
    WORLD,
    assert_same_logits,
    edit,
    in_four_bits,
    logits_of,
    open_net,
    plan,
    save_adapter,
    save_in_four_bits,
    without_option,
)
from safetensors.torch import load_file, save_file

import export
import hooks
import train
from puretune import hf, quantized, verifying
from puretune.capacity.counting import placeholders, weight_bytes
from puretune.folder import read_manifest
from safeio import UserError

QLORA = ["--model.quantize", "nf4", "--lora.rank", 2]
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def _without_compiling():
    """On a CPU, bitsandbytes would compile its plain code anew for each of these many shapes."""
    with torch.compiler.set_stance("force_eager"):
        yield


def round_trip(weight):
    return kit.dequantized(*functional.quantize_4bit(weight, quant_type="nf4"))


@pytest.mark.parametrize("shape", [(7, 50), (9, 128), (3, 5, 22)])
def test_packing_in_pieces_gives_the_numbers_of_bitsandbytes(shape, monkeypatch):
    monkeypatch.setattr(quantized, "_PIECE", 120)
    weight, sizes = torch.randn(shape), []

    def read(rows):
        sizes.append(len(weight[rows]))
        return weight[rows]

    packable = quantized.rounding(read, shape, transposed=False)
    packed = quantized.load(packable, WORLD.device)
    assert torch.equal(packed.to(torch.float32), round_trip(weight)) and packed.nbytes == packable.nbytes
    assert min(sizes) < shape[0] and len(sizes) > 2
    for rows in (slice(1, 2), slice(2, None), slice(2, 2)):
        assert torch.equal(packable.read(rows), round_trip(weight)[rows])


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5"])
def test_loss_and_gradient_agree_with_transformers(family, flags, models, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # a layer would then repack itself
    flags += [*QLORA, "--model.source", models(family), "--lora.also-train", "*ln_*" if family == "gpt2" else "*norm*"]
    checks = verifying.compare(train.parse([str(flag) for flag in flags]))
    assert all(check.difference <= check.limit for check in checks), checks


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_adapter_the_export_and_the_checkpoint_are_one_model(family, flags, models, capsys):
    kit.run(*flags, *QLORA, "--model.source", models(family), "--max-steps", 1, "--data.val")
    theirs = peft.PeftModel.from_pretrained(in_four_bits(models(family)), "run/adapter")
    beneath = open_net("run/adapter", quantize="nf4")
    assert_same_logits(theirs, "run/export", "run/checkpoints/best", beneath)
    assert_same_logits(kit.reference("run/export"), beneath)
    assert beneath.packed and open_net("run/checkpoints/best").packed.keys() == beneath.packed.keys()
    export.run(Path("run/checkpoints/best"), Path("run2/export"))
    assert all(torch.equal(tensor, kit.weights("run2")[name]) for name, tensor in kit.weights("run").items())

    export.run(Path("run/adapter"), Path("merged"))
    assert_same_logits(theirs, "run/adapter", "merged", plan(*flags[2:], "--lora.adapter", "run/adapter").net)
    assert "its base is rounded" in capsys.readouterr().out
    export.run(Path("run/adapter"), Path("merged"), ignore_history=True)
    assert_same_logits(peft.PeftModel.from_pretrained(kit.reference(models(family)), "run/adapter"), "merged")


def test_a_later_stage_stays_on_the_four_bits_of_the_first(flags):
    flags += ["--max-steps", 1, "--val.at-start"]
    kit.run(*flags, *QLORA, "--out", "first")
    stages = {
        "second": ["--lora.adapter", "first/adapter"],
        "third": ["--lora.adapter", "second/adapter"],
        "stacked": ["--model.source", "third/adapter", "--lora.rank", 2],
        "whole": ["--model.source", "stacked/checkpoints/best"],
    }
    for earlier, (out, more) in zip(["first", *stages], stages.items(), strict=False):
        kit.run(*flags, *more, "--out", out)
        assert kit.curve(out, "val/loss")[0] == pytest.approx(kit.curve(earlier, "val/loss")[1], rel=1e-5), out
    for again in ("first/export", "first/checkpoints/best"):
        with pytest.raises(UserError, match=r"--lora\.adapter"):
            kit.run(*flags, *QLORA, "--model.source", again)
    assert not Path("run").exists()


@pytest.mark.parametrize("start", [["--lora.adapter", "first/adapter"], [*QLORA, "--model.source", "first/export"]])
def test_a_run_that_an_earlier_release_began_on_other_weights_goes_on_as_it_was(start, flags):
    kit.run(*flags, *QLORA, "--max-steps", 1, "--out", "first")
    kit.run(*flags, *start, "--model.ignore-history", "--out", "whole")
    kit.run(*flags, *start, "--model.ignore-history", hooks=[kit.at(1, hooks.Request.SUSPEND)])
    without_option("run", "ignore_history")
    kit.run(*flags, *start)
    kit.assert_identical("run", "whole")
    assert_same_logits(kit.reference("run/export"), "run/checkpoints/best", "run/adapter")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"bnb_4bit_use_double_quant": True}),
        ("gpt2", {"bnb_4bit_quant_type": "fp4"}),
        ("qwen2", {"bnb_4bit_quant_storage": "float32", "llm_int8_skip_modules": ["lm_head", "down_proj"]}),
    ],
)
def test_a_quantized_checkpoint_loads_as_it_is(family, settings, flags, models):
    folder = save_in_four_bits(models(family), **settings)
    net = open_net(folder)
    assert_same_logits(kit.reference(folder), net, open_net(folder, quantize="nf4"))
    assert len(net.packed) == sum("quant_state" in name for name in load_file(folder / "model.safetensors"))
    kit.run(*flags, "--model.source", folder, "--lora.rank", 2, "--max-steps", 1)
    assert_same_logits(
        peft.PeftModel.from_pretrained(kit.reference(folder), "run/adapter"), "run/adapter", "run/export"
    )
    assert read_manifest(Path("run/export"))["was_in_four_bits"]
    assert "quantization_config" not in json.loads(Path("run/export/config.json").read_text())


def test_anyones_adapter_goes_on_over_a_quantized_checkpoint(flags, models):
    folder = save_in_four_bits(models(), bnb_4bit_use_double_quant=True)
    theirs = save_adapter(kit.reference(folder))
    job = plan(*flags[2:], "--lora.adapter", "theirs")
    assert_same_logits(theirs, job.net)
    assert len(job.net.packed) == 14
    checks = verifying.compare(
        train.parse([str(flag) for flag in [*flags, "--model.source", folder, "--lora.rank", 2]])
    )
    assert all(check.difference <= check.limit for check in checks), checks


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_are_packed_too(family, flags):
    source = kit.save_model(family, Path("experts"), hidden_size=32, intermediate_size=16, num_hidden_layers=2)
    theirs, net = kit.reference(source), open_net(source, quantize="nf4")
    for name in net.packed:
        theirs.get_parameter(name).data = round_trip(theirs.get_parameter(name).data)
    assert sum(".experts." in name for name in net.packed) == 4
    assert_same_logits(theirs, net)
    kit.run(*flags, *QLORA, "--model.source", source, "--max-steps", 1)
    assert_same_logits(peft.PeftModel.from_pretrained(theirs, "run/adapter"), "run/export")


def test_blocks_take_under_three_tenths_of_their_bfloat16_bytes_and_one_is_unpacked_at_a_time(flags, monkeypatch):
    source = kit.save_model("qwen3", Path("wide"), hidden_size=128, intermediate_size=256, num_hidden_layers=6)
    job = plan(*flags, *QLORA, "--model.source", source)
    names = [name for name in job.net.shapes if ".layers." in name and name not in job.trained]
    held = hf.load_weights(job.net, names, WORLD, torch.bfloat16)
    assert sum(weight.nbytes for weight in held.values()) < 0.3 * 2 * job.size(names)
    empty = placeholders(job.net, names, torch.bfloat16)
    assert [(w.shape, w.nbytes) for w in empty.values()] == [(w.shape, w.nbytes) for w in held.values()]
    assert empty[UP].to(torch.bfloat16).is_meta

    storages, most, unpack = [], [], quantized.Packed.to

    def watched(packed, dtype):
        weight = unpack(packed, dtype)
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage()))
        alive = [torch.UntypedStorage._new_with_weak_ptr(ref.cdata) for ref in storages if not ref.expired()]
        most.append(sum(storage.size() > 0 for storage in alive))
        return weight

    monkeypatch.setattr(quantized.Packed, "to", watched)
    kit.run(*flags, *QLORA, "--model.source", source, "--max-steps", 1, "--val.generate", 1, "--val.max-new-tokens", 2)
    assert 7 <= max(most) <= 3 * 7  # of the 6 blocks: this one, the one that is fetched ahead, and the last


def test_a_dry_run_knows_what_is_packed_before_the_weights_are_there(flags, models, monkeypatch):
    folder = save_in_four_bits(models())

    def frozen_bytes(job):
        return weight_bytes(job.net, job.net.shapes.keys() - job.trained, job.dtype, 1)

    expected = frozen_bytes(plan(*flags, "--model.source", folder, "--lora.rank", 2))
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr("puretune.hf.opening.download", lambda *given: folder)
    assert frozen_bytes(plan(*flags, "--model.source", "a/b", "--lora.rank", 2, "--dryrun")) == expected


def test_full_training_unpacks_a_quantized_checkpoint(flags, models, capsys):
    folder = save_in_four_bits(models())
    kit.run(*flags, "--model.source", folder, "--max-steps", 1, "--optim.lr", 1e-6)
    assert "unpacked to be trained" in capsys.readouterr().out
    torch.testing.assert_close(logits_of(open_net("run/export")), logits_of(open_net(folder)), atol=1e-2, rtol=0)


def test_mistakes_are_named(flags, models, monkeypatch):
    with pytest.raises(UserError, match=r"needs --lora\.rank"):
        plan(*flags, "--model.quantize", "nf4")
    with pytest.raises(UserError, match="experts in 4 bits"):
        verifying.compare(train.parse([str(flag) for flag in [*flags, *QLORA, "--model.source", models("mixtral")]]))

    folder = save_in_four_bits(models(), bnb_4bit_use_double_quant=True)
    whole, state = load_file(folder / "model.safetensors"), f"{UP}.quant_state.bitsandbytes__nf4"
    for name in (UP, f"{UP}.absmax", f"{UP}.nested_absmax", f"{UP}.nested_quant_map", state):
        for damaged in ({**whole, name: whole[name][:-1]}, {key: whole[key] for key in whole.keys() - {name}}):
            save_file(damaged, folder / "model.safetensors")
            with pytest.raises(UserError, match="up_proj"):
                open_net(folder)
    edit(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})
    with pytest.raises(UserError, match="load_in_8bit"):
        open_net(folder)

    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match="pip install 'bitsandbytes"):
        plan(*flags, *QLORA)


@pytest.mark.slow
def test_everything_at_once_resumes_and_is_the_same_when_sharded(flags, models):
    save_adapter(kit.reference(models("llama3")), layers_to_transform=[1], target_modules=["q_proj", "up_proj"])
    flags += ["--model.source", models("llama3"), "--model.quantize", "nf4", "--lora.adapter", "theirs"]
    flags += ["--model.add-tokens", "cat runs", "--lora.also-train", "*norm*", "--ckpt.every-steps", 1]
    kit.run(*flags, "--out", "whole")
    kit.run(*flags, hooks=[kit.at(1, hooks.Request.STOP)])
    shutil.copytree("run", "sharded", symlinks=True)
    kit.run("--config", "run/config.toml")
    kit.assert_identical("run", "whole")
    kit.cli(*flags, "--out", "sharded", "--shard", ranks=2)
    assert kit.curve("sharded") == pytest.approx(kit.curve("whole"), rel=1e-4)
    torch.testing.assert_close(kit.weights("sharded"), kit.weights("whole"), atol=1e-4, rtol=0)
    with pytest.raises(UserError, match=r"--model\.quantize: was nf4"):
        kit.run(*flags, "--model.quantize", "None")
