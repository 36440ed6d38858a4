"""Opening a model's folder: what is read, and what is refused."""

import json
import os
import time
from pathlib import Path

import kit
import pytest
from kit_models import assert_same_logits, edit_weights, edited, load

import train
from puretune import hf
from puretune.job import planning
from safeio import UserError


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


def test_a_models_digest_is_remembered_until_its_files_change(models, monkeypatch):
    monkeypatch.setattr(hf.source, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 9)
    source = hf.open_source(hf.ModelConfig(str(edited(models()))))
    first, weights = hf.fingerprint(source), Path("edited/model.safetensors")
    assert (
        hf.fingerprint(source._replace(read=None)) == first == hf.fingerprint(hf.open_source(hf.ModelConfig("edited")))
    )
    before = weights.stat()
    time.sleep(0.02)
    with open(weights, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hf.fingerprint(source) != first


# Model files, limits and causes


@pytest.mark.parametrize("settings", [{}, {"beta_fast": 8, "truncate": False, "mscale": 2, "mscale_all_dim": 1}])
def test_rope_scaling_beside_rope_parameters_is_used_and_exported(settings, flags, models):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128} | settings
    assert_same_logits(kit.reference(edited(models("qwen3"), rope_scaling=scaling)), "edited")
    kit.run(*flags, "--model.source", "edited", "--optim.lr", 0)
    assert_same_logits(kit.reference("run/export"), "edited")


def test_a_rope_base_that_transformers_would_drop_is_refused(models):
    with pytest.raises(UserError, match="rope_theta = 300"):
        load(edited(models(), rope_scaling={"type": "yarn", "factor": 2.0}))


def test_a_tied_head_is_compared_whole_and_may_be_the_only_copy(models):
    def store_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["lm_head.weight"][300] += 1

    edit_weights(edited(models()), store_head)
    with pytest.raises(UserError, match="they differ"):
        load("edited")
    edit_weights("edited", lambda weights: weights.pop("model.embed_tokens.weight"))
    assert_same_logits(kit.reference("edited"), "edited")


@pytest.mark.parametrize("value", ["7", [1], {"a": 1}, -3, 1e400, 10**12], ids=str)
def test_any_config_value_of_the_wrong_kind_is_a_users_error(value, models, flags):
    folder = edited(models("qwen2"))
    config = json.loads((folder / "config.json").read_text())
    refused = set()
    for key in config:
        (folder / "config.json").write_text(json.dumps(config | {key: value}))
        try:
            planning.plan(train.parse([*map(str, flags), "--model.source", "edited"]))
        except UserError:
            refused.add(key)
    assert refused >= {"num_hidden_layers", "hidden_size", "vocab_size", "rope_parameters", "tie_word_embeddings"}


def test_a_million_layers_are_refused_by_the_limit(models):
    with pytest.raises(UserError, match="the limit is 1,024"):
        load(edited(models(), num_hidden_layers=10**6))
