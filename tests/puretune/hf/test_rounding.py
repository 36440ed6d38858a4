"""The export is the model that was validated: it is rounded to the source's dtype only if that keeps the update."""

import json
import shutil
from pathlib import Path

import kit
import kit_recipes
import pytest
import torch
import transformers
from kit_adapters import edit
from kit_models import ROWS

import data
import export
import train
from puretune import hf, rollout
from puretune.folder import read_manifest

WAYS = {"full": [], "lora": ["--lora.rank", 2], "four bits": ["--lora.rank", 2, "--model.quantize", "nf4"]}


@pytest.fixture(scope="module")
def half(models, tmp_path_factory):
    """A bfloat16 model that stops at a third of all tokens."""
    folder = shutil.copytree(models(), tmp_path_factory.mktemp("half") / "model")
    kit.reference(folder).bfloat16().save_pretrained(folder)
    edit(folder / "generation_config.json", eos_token_id=[2, *range(200, 301, 2)])
    return folder


@pytest.fixture(autouse=True)
def _without_compiling():
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile its plain code for each shape
        yield


def dtype_of(folder):
    [dtype] = {weight.dtype for weight in kit.load_file(Path(folder, "model.safetensors")).values()}
    assert getattr(torch, json.loads(Path(folder, "config.json").read_text())["dtype"]) == dtype
    return dtype


def values_in_transformers(folder, rows, scores):
    """What every validation figure is made of: each target's log-probability, or each chat's score."""
    auto = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    model, values = auto.from_pretrained(folder, dtype=torch.float32).requires_grad_(False), []
    for ids, trained in (sequence for row in rows for sequence in row.sequences):
        ids, trained = torch.tensor(ids).long(), torch.tensor(trained)
        logits = model(ids[None]).logits[0]
        values.append(logits if scores else logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[trained[1:], 0])
    return torch.cat(values)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("recipe", ["dpo", "sft", "reward", "grpo", "distill"])
def test_transformers_on_the_export_gives_what_was_validated(recipe, way, half, flags, setups, monkeypatch):
    jobs, loop = [], train.loop
    monkeypatch.setattr(train, "loop", lambda job, *others: jobs.append(job) or loop(job, *others))
    given = setups.get(recipe, flags)
    rate = given.index("--optim.lr")
    given = [*given[:rate], *given[rate + 2 :], *WAYS[way], "--model.source", half, "--max-steps", 2]
    state = kit.run(*given) if recipe == "sft" else kit_recipes.run(recipe, *given)

    [job] = jobs
    rows = [data.row(held_out, i) for held_out in job.held_out.values() for i in range(len(held_out.members))]
    if recipe in ("grpo", "distill"):  # their rows are only prompts
        rows = ROWS
    first = hf.load_weights(job.net, job.net.shapes, job.world, torch.float32)
    before, after = (torch.cat(rollout.forward(job, params, rows)) for params in (first, first | state.params))
    exported = values_in_transformers("run/export", rows, scores=recipe == "reward")
    assert (exported - after).norm() <= 0.1 * (after - before).norm() > 0
    assert abs((exported - after).mean()) <= 0.1 * abs((after - before).mean())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("rate", "dtype"), [(1e-5, torch.float32), (5e-2, torch.bfloat16)])
def test_the_run_and_export_py_round_only_a_large_update(rate, dtype, way, half, flags, capsys):
    kit.run(*flags, *WAYS[way], "--model.source", half, "--optim.lr", rate, "--data.val")
    assert dtype_of("run/export") == dtype
    assert ("rounding to bfloat16 would lose" in capsys.readouterr().out) == (dtype == torch.float32)
    for model in ["checkpoints/best", *["adapter"] * (way != "full")]:
        export.run(Path("run", model), Path("again/export"))
        torch.testing.assert_close(kit.weights("again"), kit.weights("run"), rtol=0, atol=0)
    export.run(Path("run/checkpoints/best"), Path("asked"), "bfloat16")
    assert dtype_of("asked") == torch.bfloat16


def test_a_later_stage_is_measured_from_its_own_start(half, flags):
    flags += ["--data.val", "--max-steps", 1, "--optim.schedule", "constant"]
    large, small = ["--optim.lr", 5e-2], ["--optim.lr", 1e-5]
    kit.run(*flags, *large, "--model.source", half, "--lora.rank", 2, "--out", "first")
    stages = {
        "on the adapter": (["--model.source", half, "--lora.adapter", "first/adapter", *small], torch.float32),
        "further": (["--model.source", half, "--lora.adapter", "first/adapter", *large], torch.bfloat16),
        "on a checkpoint": (["--model.source", "first/checkpoints/best", *small], torch.float32),
        "on float32": (["--model.source", "on a checkpoint/export", *large], torch.float32),
    }
    for out, (more, dtype) in stages.items():
        kit.run(*flags, *more, "--out", out)
        export.run(Path(out, "checkpoints/best"), Path("again"))
        assert dtype_of(f"{out}/export") == dtype_of("again") == dtype, out
    export.run(Path("on the adapter/adapter"), Path("again"))
    assert dtype_of("again") == torch.float32


def test_without_the_model_that_a_run_began_from_nothing_is_rounded(half, flags, capsys):
    kit.run(*flags, "--model.source", shutil.copytree(half, "base"), "--optim.lr", 5e-2, "--data.val")
    edit("base/config.json", rms_norm_eps=0.1)
    for _ in ("changed", "gone"):
        export.run(Path("run/checkpoints/best"), Path("again"))
        assert dtype_of("again") == torch.float32 and "not at hand" in capsys.readouterr().out
        shutil.rmtree("base", ignore_errors=True)


def test_a_finished_run_keeps_its_export_even_one_that_an_earlier_release_rounded(half, flags, capsys):
    flags += ["--model.source", half, "--optim.lr", 1e-5, "--data.val"]
    kit.run(*flags, "--ckpt.export-dtype", "bfloat16")
    shutil.copytree("run", "old", symlinks=True)
    kit.run(*flags)
    before = kit.snapshot("run/export")
    kit.run(*flags)
    assert dtype_of("run/export") == torch.float32 and kit.snapshot("run/export") == before

    manifest = read_manifest(Path("old/export"))
    del manifest["asked_dtype"]
    Path("old/export/puretune.json").write_text(json.dumps(manifest))
    kit.run(*flags, "--out", "old")  # later stages may have begun from that export
    assert dtype_of("old/export") == torch.bfloat16 and "--ckpt.export-dtype float32" in capsys.readouterr().out


@pytest.mark.parametrize("deleted", ["base", "first"])
def test_what_a_run_began_from_may_be_deleted_while_it_trains(deleted, half, flags, capsys):
    flags += ["--model.source", shutil.copytree(half, "base"), "--data.val"]
    if deleted == "first":
        kit.run(*flags, "--lora.rank", 2, "--out", "first", "--max-steps", 1)
        flags += ["--lora.adapter", "first/adapter"]

    def delete(event):
        if event.name == "post_training_step":
            shutil.rmtree(deleted, ignore_errors=True)

    kit.run(*flags, hooks=[delete])
    assert dtype_of("run/export") == torch.float32 and "not at hand" in capsys.readouterr().out


def test_a_weight_that_the_start_holds_in_another_shape_is_not_compared(half, flags):
    kit.run(*flags, "--model.source", half, "--optim.lr", 1e-5, "--data.val", "--max-steps", 1)
    source, name = hf.open_source(hf.ModelConfig(str(half))), "model.layers.0.mlp.up_proj.weight"
    turned = source.read(name, slice(None)).T  # as transformers turns the experts of some families on loading
    start = source._replace(
        shapes=source.shapes | {name: tuple(turned.shape)},
        read=lambda asked, rows: turned[rows] if asked == name else source.read(asked, rows),
    )
    export.export(Path("run/checkpoints/best"), Path("again"), Path("no adapter"), start=start)
    assert dtype_of("again") == torch.float32
