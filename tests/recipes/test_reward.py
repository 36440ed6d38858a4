"""Reward models, against TRL's trainer and transformers."""

from pathlib import Path

import datasets
import kit
import peft
import pytest
import torch
import transformers
import trl
import trl.rewards
from kit_peers import EXACT, TIGHT, assert_same_as, our_gradients, peer_options
from kit_recipes import pairs, run

import families
from puretune.job.checks import NO_CLASSIFIER


def test_a_reward_model_equals_trls(setups):
    flags, seen = [*setups["reward"], *EXACT, "--reward.center", 0.1, "--micro-tokens", 90], []
    run("reward", *flags, "--out", "start", "--optim.lr", 0)
    run("reward", *flags, hooks=[our_gradients(seen)])
    peer = trl.RewardTrainer(
        transformers.AutoModelForSequenceClassification.from_pretrained("start/export"),
        trl.RewardConfig(**peer_options(center_rewards_coefficient=0.1, train_sampling_strategy="sequential")),
        train_dataset=datasets.Dataset.from_list(pairs(8)),
        processing_class=transformers.AutoTokenizer.from_pretrained("start/export"),
    )
    assert_same_as(peer, seen, {"loss": "loss", "margin": "margin", "accuracy": "accuracy"})


@pytest.mark.parametrize(("family", "lora"), [("llama", 0), ("qwen2", 2), ("gpt2", 0)])
def test_a_reward_models_export_gives_our_scores_in_a_padded_batch(family, lora, setups, models):
    Path("tight.jinja").write_text(TIGHT)  # each chat then ends on the tokenizer's pad token
    flags = [*setups["reward"], "--model.source", models(family), "--data.template", "tight.jinja"]
    run("reward", *flags, "--lora.rank", lora, "--log.conversations", 3)
    shown = [row for row in kit.lines("run/conversations.jsonl") if row["split"] == "val"]
    ours = torch.tensor([row[side] for row in shown for side in ("chosen", "rejected")])
    chats = [pair["prompt"] + pair[side] for pair in pairs(3, seed=1) for side in ("chosen", "rejected")]
    batch = transformers.AutoTokenizer.from_pretrained("run/export").apply_chat_template(
        chats, padding=True, return_tensors="pt"
    )
    classifier = transformers.AutoModelForSequenceClassification
    model, report = classifier.from_pretrained("run/export", output_loading_info=True)
    assert not any(report.values()) and model.score.weight.shape == (1, 32)
    torch.testing.assert_close(model(**batch).logits[:, 0], ours, rtol=1e-4, atol=1e-4)
    if lora:
        base = classifier.from_pretrained(models(family), num_labels=1, pad_token_id=model.config.pad_token_id)
        scores = peft.PeftModel.from_pretrained(base, "run/adapter")(**batch).logits[:, 0]
        torch.testing.assert_close(scores, ours, rtol=1e-4, atol=1e-4)
    run("reward", *flags, "--model.source", "run/export", "--out", "again", "--val.at-start")
    assert kit.curve("again", "val/loss")[0] == pytest.approx(kit.curve("run", "val/loss")[2], rel=1e-4)


def test_a_reward_model_that_transformers_cannot_load_is_warned_of(setups, models, capsys):
    theirs = transformers.models.auto.modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    assert set(families.model_types()) - theirs.keys() == NO_CLASSIFIER
    for family, is_warned_of in {"llama": False, "granite": True}.items():
        run("reward", *setups["reward"], "--model.source", models(family), "--dryrun", "--out", family)
        assert ("will not load in AutoModelForSequenceClassification" in capsys.readouterr().err) == is_warned_of
