"""The ids that we train are those that transformers gives for the export, and each reply ends on a stop id."""

import json
import random
import shutil
from datetime import date
from pathlib import Path

import kit
import numpy as np
import pytest
import tokenizers
import transformers
from kit_data import END, turns
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from puretune import vocab
from safeio import UserError

INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)
WORDS = [*kit.WORDS, "<plan>", "12345", "\n", " ", "?"]


def edit(path, **values):
    path = Path(path)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


@pytest.fixture
def folder(models):
    return Path(shutil.copytree(models(), "model"))


def write_llama2(folder, normalized, **config):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdeghilnorstu[", "▁c", "▁["]
    ids = {piece: i for i, piece in enumerate(pieces)}
    merges = [("▁", "c"), ("▁", "[")]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_tokens([AddedToken(piece, special=True, normalized=normalized) for piece in pieces[:3]])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | config))
    (folder / "chat_template.jinja").write_text(INSTRUCT)


def train_and_compare(folder):
    """Train a step on random chats. Returns them, their trained ids, and the export's tokenizer, which agrees."""
    rng = random.Random(0)
    chats = [turns(*("".join(rng.choices(WORDS, k=5)) + "a" for _ in range(4))) for _ in range(12)]
    kit.write_rows("chats.jsonl", [{"messages": messages} for messages in chats])
    options = ["--max-steps", 1, "--data.preview", 99, "--log.no-tensorboard"]
    kit.run("--model.source", folder, "--data.train", "chats.jsonl", "--out", "run", *options)
    exported, preview = transformers.AutoTokenizer.from_pretrained("run/export"), kit.lines("run/preview.jsonl")
    the_file = tokenizers.Tokenizer.from_file("run/export/tokenizer.json")  # what transformers 4 goes by
    for messages, entry in zip(chats, preview, strict=True):
        assert entry["tokens"] == exported.apply_chat_template(messages, return_dict=False)
        text = exported.apply_chat_template(messages, tokenize=False)
        assert entry["tokens"] == the_file.encode(text, add_special_tokens=False).ids
        last_targets = np.flatnonzero(np.diff([*entry["trained"], 0]) < 0)
        assert [entry["tokens"][i] for i in last_targets] == [exported.eos_token_id] * 2
    return chats, [entry["tokens"] for entry in preview], exported


def ids_from(source, chats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return [tokenizer.apply_chat_template(messages, return_dict=False) for messages in chats]


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("config", [{"legacy": False}, {"legacy": True}, {}, {"add_prefix_space": False}], ids=str)
def test_llama_2_tokenizers(config, normalized, folder):
    write_llama2(folder, normalized, **config)
    chats, ids, exported = train_and_compare(folder)
    if normalized or False in config.values():
        assert ids == ids_from(folder, chats)
    else:  # transformers 4 and 5 disagree, so the source's file rules
        texts = [exported.apply_chat_template(messages, tokenize=False) for messages in chats]
        the_file = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        assert ids == [the_file.encode(text, add_special_tokens=False).ids for text in texts]


def test_a_stop_token_that_the_file_hides_is_found_whatever_the_class(folder):
    write_llama2(folder, normalized=True, tokenizer_class="PreTrainedTokenizerFast")
    assert train_and_compare(folder)[2].eos_token_id == 2


@pytest.mark.parametrize("place", ["added_tokens_decoder", "added_tokens.json", "additional_special_tokens"])
def test_tokens_that_only_another_file_lists(place, folder):
    write_llama2(folder, normalized=False, legacy=False)
    new = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    if place == "added_tokens.json":
        edit(folder / place, **{"<plan>": new})
    else:
        listed = {new: {"content": "<plan>", "normalized": False}} if "decoder" in place else ["<plan>"]
        edit(folder / "tokenizer_config.json", **{place: listed})
    chats, ids, _ = train_and_compare(folder)
    assert ids == ids_from(folder, chats) and any(new in row for row in ids)


@pytest.mark.parametrize("its_class", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_the_export_keeps_a_rule_of_the_file_that_its_class_would_drop(its_class, folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("e", "isolated"), tokenizer.pre_tokenizer])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class=its_class, unk_token="<s>")
    chats, ids, _ = train_and_compare(folder)
    assert ids != ids_from(folder, chats)


@pytest.mark.parametrize(("rules", "is_kept"), [("Qwen2Tokenizer", True), ("Qwen3_5Tokenizer", False)])
def test_qwen_2s_class_is_named_only_for_a_file_with_its_rules(rules, is_kept):
    getattr(transformers, rules)().save_pretrained("qwen")
    edit("qwen/tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    files = vocab.as_trained({path.name: path.read_bytes() for path in Path("qwen").glob("*.json")}, None, [0])
    assert (json.loads(files["tokenizer_config.json"])["tokenizer_class"] == "Qwen2Tokenizer") == is_kept


def test_an_old_folders_map_of_special_tokens_overrules_its_config(folder):
    write_llama2(folder, normalized=False, legacy=False, eos_token="<unk>")
    edit(folder / "special_tokens_map.json", eos_token="</s>")
    chats, ids, _ = train_and_compare(folder)
    assert ids == ids_from(folder, chats)


def test_every_file_of_the_export_names_the_trained_stop(folder):
    for name in ("config.json", "generation_config.json"):
        edit(folder / name, eos_token_id=0)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit(folder / name, eos_token="<s>")
    (folder / "chat_template.jinja").write_text("{{ eos_token }}" + kit.CHATML)  # it must still write <s> there
    assert train_and_compare(folder)[2].eos_token == END
    model = kit.reference("run/export")
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (2, [2, 0])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("config.json", "eos_token_id", "2"),
        ("config.json", "bos_token_id", {}),
        ("generation_config.json", "eos_token_id", [2, None]),
        ("generation_config.json", "eos_token_id", -2),
        ("generation_config.json", "eos_token_id", True),
        ("tokenizer_config.json", "eos_token", 2),
        ("tokenizer_config.json", "eos_token", "\ud800"),
        ("tokenizer_config.json", "bos_token", {"content": ["<s>"]}),
        ("tokenizer_config.json", "added_tokens_decoder", [1]),
        ("tokenizer_config.json", "added_tokens_decoder", {"x": {"content": "<a>"}}),
        ("tokenizer_config.json", "added_tokens_decoder", {"5": {"content": "<a>", "lstrip": "no"}}),
        ("tokenizer_config.json", "chat_template", [{"name": "default"}]),
        ("tokenizer_config.json", "legacy", "false"),
        ("special_tokens_map.json", "additional_special_tokens", "<a>"),
        ("added_tokens.json", "<a>", "301"),
        ("tokenizer.json", "added_tokens", [{"content": "<a>"}]),
    ],
)
def test_a_value_of_the_wrong_type_names_its_file_and_key(name, key, value, folder):
    edit(folder / name, **{key: value})
    files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
    with pytest.raises(UserError, match=f"{name}: {key} should be"):
        vocab.open_chat(files, kit.CHATML, {}, date.today())
