"""Adapters that go in and out, weights that are trained beside them, and new tokens: against PEFT."""

import importlib
import shutil
from pathlib import Path

import kit
import numpy as np
import peft
import pytest
import torch
import transformers
from kit_adapters import IDS, assert_same_logits, edit, logits_of, open_net, plan, save_adapter
from safetensors.torch import load_file, save_file

import export
import hooks
import train
from puretune import hf, options, verifying
from safeio import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, of ties and resizing
TABLES = ["embed_tokens", "lm_head"]
MARKERS = ["<|turn|>", "<|done|>"]
TEMPLATE = kit.CHATML.replace("<|im_start|>", MARKERS[0]).replace("<|im_end|>", MARKERS[1])
WITH_NEW = np.append(IDS, [301, 5, 302, 7])
# The family, the size that its vocabulary is given first, and PEFT's settings. Llama is tied, and Llama 3 is not.
ADAPTERS = {
    "rslora": ("qwen3", None, {"use_rslora": True, "lora_alpha": 5, "lora_dropout": 0.1}),
    "some": ("llama", None, {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]}),
    "gpt2": ("gpt2", None, {"target_modules": r".*attn\.c_proj", "bias": "all", "modules_to_save": ["ln_f"]}),
    "saved": ("llama3", 303, {"modules_to_save": [*TABLES, "input_layernorm"]}),
    "untied": ("llama", None, {"modules_to_save": TABLES}),
    "only the embedding": ("llama", None, {"modules_to_save": ["embed_tokens"]}),
    "still tied": ("llama", 303, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized": ("llama3", 304, {}),
    "rows": ("llama", 303, {"trainable_token_indices": [302, 9]}),
    "other rows": ("llama3", None, {"trainable_token_indices": {"embed_tokens": [5, 7], "lm_head": [9]}}),
}


def base_model(folder, size=None):
    model = kit.reference(folder)
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    return model


def recipe(name, *flags, hooks=()):
    module = importlib.import_module(f"recipes.{name}")
    return module.run(options.parse(module.Config, [str(flag) for flag in flags]), hooks)


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_of_pefts_is_a_model_and_goes_on_training(case, flags, models):
    family, size, settings = ADAPTERS[case]
    theirs = save_adapter(base_model(models(family), size), **settings)
    ids = WITH_NEW if (size or 0) > 301 else IDS
    export.run(Path("theirs"), Path("merged"))
    assert_same_logits(theirs, "theirs", plan(*flags[2:], "--lora.adapter", "theirs").net, ids=ids)
    assert_same_logits(kit.reference("merged"), "theirs", ids=ids)

    kit.run(*flags[2:], "--lora.adapter", "theirs", "--max-steps", 1, "--data.val")
    assert not torch.allclose(logits_of(open_net("run/export")), logits_of(open_net("theirs")), atol=1e-3)
    shutil.rmtree("theirs")
    again = peft.PeftModel.from_pretrained(base_model(models(family), size), "run/adapter")
    assert_same_logits(again, "run/adapter", "run/export", ids=ids)
    assert_same_logits(kit.reference("run/export"), "run/checkpoints/best", ids=ids)


def test_an_adapter_may_have_cut_the_unused_rows_away(flags):
    theirs = save_adapter(base_model(kit.save_model("llama", Path("padded"), vocab_size=320), 301))
    assert_same_logits(theirs, "theirs", plan(*flags[2:], "--lora.adapter", "theirs").net)
    kit.run(*flags[2:], "--lora.adapter", "theirs", "--max-steps", 1, "--data.val")
    assert_same_logits(kit.reference("run/export"), "run/checkpoints/best")


@pytest.mark.parametrize(("family", "targets"), [("llama", TABLES), ("gpt2", ["lm_head"]), ("gemma3", ["q_proj"])])
def test_adapters_outside_the_blocks_are_merged_but_not_trained(family, targets, flags, models):
    assert_same_logits(save_adapter(kit.reference(models(family)), target_modules=targets), "theirs")
    with pytest.raises(UserError, match="only the blocks' projections"):
        plan(*flags[2:], "--lora.adapter", "theirs")


def test_an_adapter_of_the_text_model_alone_fits_the_model_with_its_tower(models):
    text = transformers.AutoModelForCausalLM.from_pretrained(models("qwen3_5"), dtype=torch.float32)
    assert_same_logits(save_adapter(text), "theirs")


@pytest.mark.parametrize(
    ("family", "patterns"),
    [
        ("llama", ["*norm*", "*embed*"]),
        ("llama3", ["lm_head*", "*.bias", "*0.mlp.up_proj.weight"]),
        ("gpt_oss", ["*0.self_attn.sinks", "*router*"]),
    ],
)
def test_whole_weights_are_trained_beside_the_adapters(family, patterns, flags, models):
    flags += ["--max-steps", 1, "--data.val"]
    state = kit.run(*flags, "--model.source", models(family), "--lora.rank", 2, "--lora.also-train", *patterns)
    before, after = open_net(models(family)), open_net("run/export")
    moved = {
        name for name in before.shapes if not torch.equal(*(net.read(name, slice(None)) for net in (before, after)))
    }
    assert moved == {name.replace(".lora_A", "").replace(".lora_B", "") for name in state.params}
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter"), "run/export", "run/adapter")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", ["--lora.rank", 2]),
        ("llama3", ["--lora.rank", 2, "--lora.also-train", "lm_head*"]),
        ("gemma3", ["--lora.rank", 2]),
        ("gpt2", []),
    ],
)
def test_new_tokens(family, options, flags, models, capsys):
    Path("chat.jinja").write_text(TEMPLATE)
    flags += ["--model.source", models(family), "--data.template", "chat.jinja", *options]
    flags += ["--model.add-tokens", *MARKERS, "<s>", "--max-steps", 1, "--data.val"]
    old, job = kit.reference(models(family)), plan(*flags)
    pieces = [kit.make_tokenizer().encode(text) for text in MARKERS]
    for local, stage, table in [("embed", 0, old.get_input_embeddings()), ("head", -1, old.get_output_embeddings())]:
        expected = torch.stack([table.weight[0], *(table.weight[ids].mean(0) for ids in pieces)])
        name = job.net.stages[stage].names[f"{local}.weight"]
        torch.testing.assert_close(job.net.read(name, slice(None))[[0, 301, 302]], expected)

    kit.run(*flags)
    assert capsys.readouterr().err.count("warning") == 2  # in both plans, that no row has <s>
    tokenizer, new = transformers.AutoTokenizer.from_pretrained("run/export"), kit.reference("run/export")
    assert tokenizer.encode("".join(MARKERS)) == [301, 302] and new.generation_config.eos_token_id[0] == 302
    assert tokenizer.decode([301], skip_special_tokens=True) == ""
    assert_same_logits(new, "run/checkpoints/best", ids=WITH_NEW)
    if options:
        embeddings = [model.get_input_embeddings().weight for model in (old, new)]
        assert torch.equal(embeddings[0][1:], embeddings[1][1:301])
        assert not torch.equal(embeddings[1][301], embeddings[0][pieces[0]].mean(0))
        theirs = peft.PeftModel.from_pretrained(base_model(models(family), 303), "run/adapter")
        assert_same_logits(theirs, "run/export", "run/adapter", ids=WITH_NEW)


def test_the_rows_of_new_tokens_have_pefts_gradient(flags, models):
    flags += ["--lora.rank", 2, "--model.add-tokens", "cat runs", "--data.no-shuffle", "--optim.clip", 0]
    flags += ["--optim.schedule", "constant", "--batch-size", 10]
    kit.run(*flags, "--max-steps", 1)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter", is_trainable=True)
    rows, seen = plan(*flags).rows_at(1), {}
    count = sum(int(row.sequences[0].trained.sum()) for row in rows)
    for ids, trained in (row.sequences[0] for row in rows):
        ids = torch.tensor(ids).long()[None]
        theirs(ids, labels=ids.masked_fill(~torch.tensor(trained), -100), num_items_in_batch=count).loss.backward()

    def keep(event):
        seen.update({name: gradient.clone() for name, gradient in event.grads.items()})

    kit.run(*flags, "--max-steps", 2, hooks=[lambda event: keep(event) if event.name == "post_training_step" else None])
    [expected] = [weight.grad for name, weight in theirs.named_parameters() if "trainable_tokens" in name]
    torch.testing.assert_close(seen["model.embed_tokens.rows"], expected, rtol=1e-3, atol=1e-6)


def test_a_run_that_began_with_lora_options_and_no_rank_goes_on(flags):
    kit.run(*flags, hooks=[kit.at(1, hooks.Request.SUSPEND)])
    assert kit.run(*flags, "--lora.alpha", 32).step == 3


def test_new_tokens_fill_unused_rows_first(flags, capsys):
    source = kit.save_model("llama", Path("padded"), vocab_size=320, eos_token_id=0)
    capsys.readouterr()
    job = plan(*flags, "--model.source", source, "--lora.rank", 2, "--model.add-tokens", "<|im_end|>", "cat runs")
    assert (job.net.arch.vocab, job.net.arch.trained_tokens) == (320, (2, 301)) and not capsys.readouterr().err


@pytest.fixture
def pairs(flags):
    rows = [{"prompt": word, "chosen": "cat runs", "rejected": f"dog {word}"} for word in kit.WORDS[:4]]
    return [*flags[2:], "--data.train", kit.write_rows("pairs.jsonl", rows), "--data.val", "--epochs", 2]


@pytest.mark.slow
def test_the_reference_is_the_model_with_the_adapter_that_it_started_from(pairs, models):
    save_adapter(kit.reference(models()))
    Path("rewards.py").write_text("def length(reply, row):\n    return len(reply)\n")
    grpo = ["--grpo.reward", "rewards.py:length", "--grpo.beta", 0.1, "--grpo.group-size", 2]
    variants = [[], ["--model.quantize", "nf4"], ["--model.add-tokens", "cat runs"]]
    recipe("dpo", *pairs, "--model.source", models(), "--lora.rank", 2, "--out", "fills the cache")
    for i, variant in enumerate(variants):
        recipe("dpo", *pairs, "--lora.adapter", "theirs", *variant, "--out", f"dpo{i}")
        assert kit.curve(f"dpo{i}")[1] == pytest.approx(np.log(2), abs=1e-5) != kit.curve(f"dpo{i}")[2]

    flags = [*pairs, *grpo, "--sample.max-new-tokens", 3, "--lora.adapter", "theirs", *variants[1], *variants[2]]
    recipe("grpo", *flags, "--out", "whole")
    assert kit.curve("whole", "train/kl")[1] < 1e-8 < kit.curve("whole", "train/kl")[2]
    recipe("grpo", *flags, hooks=[kit.at(1, hooks.Request.STOP)])
    recipe("grpo", *flags)
    kit.assert_identical("run", "whole")


def test_a_reward_models_adapter_goes_out_and_in(pairs, models):
    flags = [*pairs, "--model.source", models("llama3"), "--lora.rank", 2, "--model.add-tokens", "cat runs"]
    recipe("reward", *flags, "--lora.also-train", "*norm*")
    export.run(Path("run/adapter"), Path("merged"))
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained("run/adapter", num_labels=1)
    ids = torch.tensor([[5, 301, 9]])
    for folder in ("run/export", "merged"):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        torch.testing.assert_close(model(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)
        assert model.config.pad_token_id == transformers.AutoTokenizer.from_pretrained(folder).pad_token_id

    recipe("reward", *pairs, "--lora.adapter", "run/adapter", "--out", "further")
    recipe("reward", *pairs, "--model.source", "run/export", "--out", "anew")
    assert kit.curve("further")[1] == pytest.approx(kit.curve("anew")[1], abs=1e-4)


@pytest.mark.slow
def test_a_teacher_and_a_reward_model_may_be_adapters_over_four_bits(pairs, models):
    flags = [*pairs, "--model.source", models(), "--epochs", 1]
    packed, few = ["--lora.rank", 2, "--model.quantize", "nf4"], ["--sample.max-new-tokens", 3]
    recipe("reward", *flags, *packed, "--out", "judge")
    for name in ("export", "checkpoints/best"):
        recipe("grpo", *flags, *few, "--grpo.reward", f"judge/{name}", "--grpo.group-size", 2, "--out", f"by/{name}")
    rewards = [kit.curve(f"by/{name}", "train/reward") for name in ("export", "checkpoints/best")]
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-4)

    save_adapter(kit.reference(models()))
    teacher = ["--distill.teacher", "theirs", "--distill.quantize", "nf4"]
    recipe("distill", *flags, *few, *teacher, "--lora.adapter", "theirs", "--model.quantize", "nf4", "--out", "same")
    recipe("distill", *flags, *few, *teacher, "--lora.adapter", "theirs", "--out", "other")
    assert abs(kit.curve("same")[1]) < 1e-6 < 1e-3 < kit.curve("other")[1]

    brought = [*flags, *few, "--distill.teacher", "same/adapter", "--lora.adapter", "same/adapter", "--out", "brought"]
    recipe("distill", *brought, "--model.ignore-history")
    assert abs(kit.curve("brought")[1]) < 1e-6
    with pytest.raises(UserError, match=r"objective: was .* now .* in nf4"):
        recipe("distill", *brought)


def test_a_run_from_an_adapter_notices_a_change_to_it_or_to_its_base(flags, models, capsys):
    base = Path(shutil.copytree(models(), "base")).resolve()
    kit.run(*flags, "--model.source", base, "--lora.rank", 2, "--out", "first", "--max-steps", 1)
    stacked = [*flags, "--model.source", "first/adapter", "--lora.rank", 2, "--out", "stacked", "--max-steps", 1]
    further = [*flags[2:], "--lora.adapter", "first/adapter", "--max-steps", 1]
    kit.run(*stacked)
    kit.run(*further)
    assert not Path("stacked/adapter").exists() and "adapter on an adapter" in capsys.readouterr().out
    assert kit.curve("stacked")[1] == pytest.approx(kit.curve("run")[1], rel=1e-5)
    assert_same_logits(kit.reference("stacked/export"), "stacked/checkpoints/best")

    edit("first/adapter/adapter_config.json", lora_alpha=1)
    for command in (stacked, further):
        with pytest.raises(UserError, match="holds a different run"):
            kit.run(*command)
    edit(base / "config.json", rms_norm_eps=0.1)
    for command in (stacked, further):
        with pytest.raises(UserError, match=r"trained on another model.*--model\.ignore-history"):
            kit.run(*command, "--out", "new")
    with pytest.raises(UserError, match="trained on another model"):
        export.run(Path("first/adapter"), Path("merged"))
    base.rename("moved")
    with pytest.raises(UserError, match="base_model_name_or_path"):
        open_net("first/adapter")
    assert plan(*further, "--model.source", "moved", "--model.ignore-history").config.lora.rank == 2


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"rank_pattern": {"q_proj": 8}},
        {"alpha_pattern": {"q_proj": 8}},
        {"lora_bias": True},
        {"target_parameters": "mlp.experts.down_proj"},
        {"a_setting_of_the_future": 1},
        {"r": "3"},
        {"r": 4},
        {"lora_alpha": None},
    ],
    ids=str,
)
def test_a_setting_that_we_lack_is_refused_by_name(setting, models):
    save_adapter(kit.reference(models()))
    edit("theirs/adapter_config.json", **setting)
    with pytest.raises(UserError, match=rf"\b{next(iter(setting))}\b"):
        hf.open_source(hf.ModelConfig("theirs"))


@pytest.mark.parametrize(
    "label", [{"task_type": "SEQ_2_SEQ_LM"}, {"unsloth_training_method": "lora"}, {"made_by": "a tool"}], ids=str
)
def test_a_label_that_changes_no_number_is_no_setting(label, models):
    save_adapter(kit.reference(models()))
    before = hf.fingerprint(hf.open_source(hf.ModelConfig("theirs")))
    edit("theirs/adapter_config.json", **label)
    assert hf.fingerprint(hf.open_source(hf.ModelConfig("theirs"))) == before


def test_an_adapter_comes_from_the_hubs_cache_by_name(flags, models, monkeypatch):
    repo = Path("cache/models--owner--adapter").resolve()
    theirs = save_adapter(kit.reference(models()), repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same_logits(theirs, "owner/adapter", plan(*flags, "--lora.adapter", "owner/adapter").net)


def test_mistakes_are_named(flags, models):
    save_adapter(kit.reference(models()))
    further = [*flags, "--lora.adapter", "theirs"]
    for options_given, message in [
        ([*further, "--lora.rank", 8], "its own --lora.rank 3"),
        ([*further, "--model.source", models("qwen3")], "does not fit"),
        ([*further, "--model.source", models("gpt2")], "which has no"),
        ([*further, "--model.source", "theirs"], "not an adapter"),
        ([*further, "--model.freeze", "*layers.0*"], "cannot freeze"),
        ([*flags, "--lora.adapter", models()], "not a PEFT adapter"),
        ([*flags, "--lora.adapter", "./nowhere"], "--lora.adapter nowhere: no such folder"),
        ([*flags, "--lora.also-train", "*norm*"], "needs --lora.rank"),
        ([*flags, "--lora.alpha", 32], "--lora.alpha needs --lora.rank"),
        ([*flags, "--lora.targets", "q_proj"], "--lora.targets needs --lora.rank"),
        ([*flags, "--model.source", models("mixtral"), "--lora.experts"], "--lora.experts needs --lora.rank"),
        ([*flags, "--lora.rank", 2, "--lora.also-train", "lm_head*"], "head is its embedding"),
        ([*flags, "--model.add-tokens", ""], "cannot be a token"),
        ([*flags, "--model.add-tokens", "é"], "its name for other text"),
        ([*flags, "--model.source", models("gemma4_text"), "--model.add-tokens", "<x>"], "per-layer inputs"),
    ]:
        with pytest.raises(UserError, match=message):
            plan(*options_given)
    for options_given in (further, [*flags, "--model.source", "theirs"], [*flags, "--model.add-tokens", "<x>"]):
        with pytest.raises(UserError, match="export"):
            verifying.compare(train.parse([str(flag) for flag in options_given]))
    with pytest.raises(UserError, match="would replace"):
        export.run(Path("theirs"), Path("theirs"))

    path = Path("theirs/adapter_model.safetensors")
    save_file(dict(list(load_file(path).items())[1:]), path)
    with pytest.raises(UserError, match="only half"):
        plan(*further)
    path.rename(path.with_suffix(".bin"))
    with pytest.raises(UserError, match="never read"):
        plan(*further)
