"""Where a model comes from: the hub, a Hugging Face folder, one of our checkpoints, or nothing. export.py goes back."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
from torch import Tensor

import arch
import ckpt
import model
import vocab
from grad import Stage
from safeio.errors import UserError, require
from safeio.terminal import say
from safeio.text import read_json, read_text
from template import Chat

Read = Callable[[str, slice], Tensor]  # (a weight's name, its rows) -> those rows, in float32

# All but the weights: these travel into every checkpoint and export.
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"]
_SMALL_FILES += ["special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"]
_SMALL_FILES += ["preprocessor_config.json", "processor_config.json"]
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}


@dataclass(frozen=True)
class ModelConfig:
    """The model to start from."""

    source: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id (or ID@REVISION), a Hugging Face folder, a checkpoint, or "scratch" for random weights."""
    freeze: tuple[str, ...] = ()
    """Do not train the weights whose names match these patterns, such as '*embed*' 'model.layers.0.*'."""
    scratch_layers: int = 4
    """Blocks in a model from scratch."""
    scratch_width: int = 128
    """Width of a model from scratch: a multiple of 32."""

    def __post_init__(self) -> None:
        require(self.scratch_layers > 0, "--model.scratch-layers must be at least 1")
        require(self.scratch_width > 0 and self.scratch_width % 32 == 0, "--model.scratch-width takes a multiple of 32")


class Source(NamedTuple):
    address: str  # opens the same weights again
    folder: Path | None
    files: dict[str, bytes]
    template: str | None
    shapes: model.Shapes  # empty if the weights have not been downloaded
    read: Read
    dtype: str

    def json(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.get(name, b"{}"))


class Model(NamedTuple):
    """What the trainer needs to know of a model. Build one to train your own."""

    stages: list[Stage]
    shapes: model.Shapes  # of every weight that the stages name
    read: Read  # their first values
    arch: model.Arch | None = None  # only model.py's decoder has one; sample.py needs it
    write: Callable[[Source, Path, torch.dtype], None] | None = None  # exports the weights, if their names must change


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists() or not (folder / "model.safetensors.index.json").exists():
        return [folder / "model.safetensors"]
    names = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    return [folder / Path(name).name for name in sorted(set(names))]


def _download(address: str, weights: bool) -> Path:
    import huggingface_hub as hub

    repo, _, revision = address.partition("@")
    patterns = [*_SMALL_FILES, "*chat_template*", *(["model*.safetensors", "*.index.json"] if weights else [])]
    fetch = partial(hub.snapshot_download, repo, revision=revision or None, allow_patterns=patterns)
    with suppress(Exception):  # the cache comes first: no wait, and no new revision under a run that is resumed
        folder = Path(fetch(local_files_only=True))
        needed = [folder / name for name in ("config.json", "tokenizer.json", "tokenizer_config.json")]
        needed += _weight_files(folder) if weights else []
        if all(path.exists() for path in needed):
            return folder
    try:
        hub.model_info(repo, revision=revision or None, timeout=10)
        return Path(fetch())
    except (hub.errors.HfHubHTTPError, hub.errors.HFValidationError) as error:
        cause = f"there is no such folder, and the hub does not give it: {str(error).splitlines()[0]}"
    except Exception as error:  # the HTTP library's own errors
        cause = f"it is not in the cache, and the hub cannot be reached: {error}"
    raise UserError(
        f"--model.source {address}: {cause}\nWith no network, `python train.py --config examples/scratch.toml` "
        "trains a small model from random weights."
    )


def _template(folder: Path) -> str | None:
    """The chat template, from wherever the folder keeps it. A separate one for tool use is joined to the default."""
    places = [folder / "chat_template.json", folder / "tokenizer_config.json"]
    configs = [read_json(path) for path in places if path.exists()]
    found: Any = next((config["chat_template"] for config in configs if config.get("chat_template")), [])
    named = {"default": found} if isinstance(found, str) else {entry["name"]: entry["template"] for entry in found}
    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    named = {name: read_text(path) for name, path in paths.items() if path.exists()} or named
    if not named.keys() >= paths.keys():
        return named.get("default") or next(iter(named.values()), None)
    default, with_tools = ("{{ '' }}" + named[name].removesuffix("\n") + "{{ '' }}" for name in paths)
    return "{% if tools is none %}" + default + "{% else %}" + with_tools + "{% endif %}"


def _small_files(folder: Path) -> dict[str, bytes]:
    require((folder / "config.json").exists(), f"{folder} has no config.json, so it is not a model or a checkpoint")
    advice = "load it in transformers and call save_pretrained to make one"
    require((folder / "tokenizer.json").exists(), f"{folder} has no tokenizer.json; {advice}")
    files = {name: (folder / name).read_bytes() for name in _SMALL_FILES if (folder / name).exists()}
    for name in files:
        if name.endswith(("config.json", "map.json", "tokenizer.json")):
            read_json(folder / name)  # a mistake is reported here, with its file
    return files


def _from_folder(address: str, folder: Path, weights: bool) -> Source:
    files, paths = _small_files(folder), _weight_files(folder)
    missing = [path.name for path in paths if not path.exists()]
    require(not (missing and weights), f"{folder} lacks {', '.join(missing)}; only safetensors weights are read")
    stored = {} if missing else ckpt.index(paths)
    if json.loads(files["config.json"]).get("model_type") == "gpt2":  # the oldest have no prefix
        stored = {re.sub(r"^(?!transformer\.|lm_head)", "transformer.", name): where for name, where in stored.items()}
    largest = max(stored.values(), key=lambda where: torch.Size(where.shape).numel(), default=None)
    require(not largest or largest.dtype in _DTYPES, f"{folder} holds quantized weights, which cannot be trained")
    shapes, dtype = {name: where.shape for name, where in stored.items()}, _DTYPES[largest.dtype if largest else "F32"]
    return Source(
        address, folder, files, _template(folder), shapes, lambda name, rows: ckpt.read(stored[name], rows), dtype
    )


def from_checkpoint(folder: Path, base: Source | None = None) -> Source:
    """A checkpoint as a whole model: frozen weights come from its base, and adapters are merged as they are read."""
    info, stored = ckpt.read_info(folder), ckpt.tensors(folder, "params/")
    if info["base"] and base is None:
        base = open_source(ModelConfig(info["base"]))
        require(fingerprint(base) == info["identity"]["model"], f"{folder} needs {info['base']}, which has changed")
    transposed = read_json(folder / "config.json").get("model_type") == "gpt2"

    def read(name: str, rows: slice) -> Tensor:
        weight = ckpt.read(stored[name], rows) if name in stored or base is None else base.read(name, rows)
        adapter = [name.removesuffix("weight") + f"lora_{half}.weight" for half in "AB"]
        if adapter[0] in stored:
            a, b = (ckpt.read(stored[half]) for half in adapter)
            weight = weight + info["lora_scale"] * (a.T[rows] @ b.T if transposed else b[rows] @ a)
        return weight

    shapes = {name: tuple(shape) for name, shape in info["shapes"].items() if ".lora_" not in name}
    return Source(str(folder.resolve()), folder, _small_files(folder), _template(folder), shapes, read, info["dtype"])


def _from_scratch(config: ModelConfig, seed: int) -> Source:
    """A small Llama with a token for each byte, and one to end a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    width = config.scratch_width
    settings = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 32}
    sizes |= {"num_hidden_layers": config.scratch_layers, "vocab_size": 257, "max_position_embeddings": 8192}
    contents = {
        "config.json": settings | sizes | {"bos_token_id": None, "eos_token_id": 256},
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"},
    }
    shapes = model.layout(arch.from_config(settings | sizes), model.LoraConfig())[1]
    files = {name: json.dumps(content).encode() for name, content in contents.items()}

    def read(name: str, rows: slice) -> Tensor:
        return model.initial(name, shapes[name], seed)[rows]

    return Source("scratch", None, files, None, shapes, read, "float32")


def open_source(config: ModelConfig, seed: int = 0, download_weights: bool = True) -> Source:
    """Find the model and read its small files. No weight is loaded."""
    path = Path(config.source).expanduser()
    if config.source == "scratch":
        return _from_scratch(config, seed)
    if not path.exists():
        require(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@\S+)?", config.source), f"--model.source {path}: no such folder")
        folder = _download(config.source, download_weights)
        return _from_folder(f"{config.source.partition('@')[0]}@{folder.name}", folder, download_weights)
    if any(path.glob("state-*.safetensors")):
        require(not (damage := ckpt.damage(path)), f"the checkpoint {path} is damaged: {damage}")
        return from_checkpoint(path.resolve())
    return _from_folder(str(path.resolve()), path, weights=True)


def fingerprint(source: Source) -> str:
    """Tells one model from another, wherever it lies, by its config and the first row of every weight."""
    digest = hashlib.sha256(json.dumps(source.json("config.json"), sort_keys=True).encode())
    for name in sorted(source.shapes):
        digest.update(source.read(name, slice(0, 1)).bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def stop_ids(source: Source) -> list[int]:
    return vocab.stop_ids(source.files)


def open_chat(source: Source, template: str | None, variables: dict[str, Any], day: date) -> Chat:
    return vocab.open_chat(source.files, template, variables, day)


def _check_weights(source: Source, expected: model.Shapes, embedding: str) -> None:
    for name, shape in expected.items():
        require(name in source.shapes, f"{source.folder} lacks the tensor {name}")
        found = source.shapes[name]
        require(found == shape, f"{source.folder}: {name} has the shape {found}, where config.json implies {shape}")
    for name in source.shapes.keys() - expected.keys():
        if name == "lm_head.weight":
            same = torch.equal(source.read(name, slice(0, 64)), source.read(embedding, slice(0, 64)))
            require(same, f"{source.folder}: config.json ties {name} to the embedding, but they differ")
        else:
            is_buffer = name.endswith(("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"))
            require(is_buffer, f"{source.folder} has the tensor {name}, which its config.json gives no use for")


def decoder(source: Source, lora: model.LoraConfig, seed: int = 0, **options: Any) -> Model:
    """model.py's decoder over a source's weights, with fresh adapters. `options` go to `model.stages`."""
    config = source.json("config.json")
    architecture = arch.from_config(config)
    names, shapes = model.layout(architecture, lora)
    if source.shapes:
        _check_weights(source, model.layout(architecture, model.LoraConfig())[1], names[0]["embed.weight"])
    else:
        say("The weights are not downloaded yet, so their names and shapes are not checked.")

    def read(name: str, rows: slice) -> Tensor:
        return model.initial(name, shapes[name], seed)[rows] if ".lora_" in name else source.read(name, rows)

    return Model(model.stages(architecture, lora, **options), shapes, read, architecture)
