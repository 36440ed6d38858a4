"""Models by name, from a hub on 127.0.0.1."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import kit
import kit_hub
import pytest
from kit_adapters import assert_same_logits, save_adapter

from puretune import hf
from safeio import UserError

NAME = "owner/model"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
    with kit_hub.serving(monkeypatch, tmp_path) as server:
        yield server


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def opened(name=NAME, **options):
    return hf.open_source(hf.ModelConfig(name), **options)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_shards_of_any_name_come_by_the_index_with_no_listing_and_past_a_429(is_mirror, hub, models):
    files = {name.replace("model-0000", "layers-"): content for name, content in files_of(models("mistral")).items()}
    files["model.safetensors.index.json"] = files["model.safetensors.index.json"].replace(b"model-0000", b"layers-")
    commit = hub.push(NAME, files | {"consolidated.safetensors": "not wanted"})
    hub.is_mirror, hub.too_many = is_mirror, {"tokenizer.json", "generation_config.json"}
    assert not opened(download_weights=False).shapes and not any(".safetensors" in name[-12:] for name in hub.downloads)
    assert_same_logits(kit.reference(models("mistral")), NAME)
    assert sorted(hub.downloads) == sorted(files) and not hub.too_many

    hub.push(NAME, files | {"config.json": "a newer commit"})
    hub.requests.clear()
    assert opened().address == f"{NAME}@{commit}" and not hub.requests


def test_a_cache_that_another_program_half_filled_is_completed(hub, models, flags, capsys):
    files = files_of(models()) | {"special_tokens_map.json": json.dumps({"bos_token": "<s>"})}
    hub.push(NAME, files)
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    hub.is_down = True
    assert opened().template is None and "may lack some of its small files" in capsys.readouterr().err
    hub.is_down = False
    hub.push(NAME, files | {"chat_template.jinja": "of a newer commit"})
    kit.run(*flags, "--model.source", NAME, "--max-steps", 1)
    assert files_of("run/export").keys() >= files.keys() and opened().template == kit.CHATML

    (opened().folder / "chat_template.jinja").unlink()
    assert opened().template == kit.CHATML


def test_a_single_file_of_weights_comes_before_a_leftover_index(hub, models):
    index = json.dumps({"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}})
    hub.push(NAME, files_of(models()) | {"model.safetensors.index.json": index})
    assert_same_logits(kit.reference(models()), NAME)


def test_an_adapter_and_its_base_come_by_name(hub, models):
    theirs = save_adapter(kit.reference(models()))
    files = files_of("theirs")
    files["adapter_config.json"] = json.dumps(
        json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": NAME}
    )
    hub.push(NAME, files_of(models()))
    hub.push("owner/adapter", files)
    shutil.rmtree("theirs")
    assert_same_logits(theirs, "owner/adapter")


def test_what_the_hub_lacks_is_named(hub, models):
    hub.push(NAME, {name: content for name, content in files_of(models()).items() if name != "model.safetensors"})
    hub.push("owner/empty", {"README.md": "no model"})
    hub.push("owner/gated", files_of(models()))
    hub.gated.add("owner/gated")
    for name, cause in [
        (NAME, "lacks model.safetensors"),
        (f"{NAME}@nowhere", "no such branch"),
        ("owner/other", "shows no such model.*private.*licence.*HF_TOKEN"),
        ("owner/gated", "is gated.*licence.*HF_TOKEN"),
        ("owner/empty", "does not give it: 404"),
    ]:
        with pytest.raises(UserError, match=cause):
            opened(name)
