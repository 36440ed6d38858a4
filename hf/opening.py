"""Where a model comes from: the hub, a Hugging Face folder, one of our checkpoints, or nothing."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from torch import Tensor

import arch
import ckpt
import model
from families import MAX_LAYERS
from hf import _hub, storage
from hf.fingerprints import fingerprint_like
from hf.source import Source, find_template, from_folder, small_files
from safeio.errors import require
from safeio.text import read_json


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
    balance_loss: float = 0.0
    """Add this much of a loss that spreads tokens evenly over a model's experts. It is taken in each micro-batch."""
    train_tower: bool = False
    """Train the image tower and its projection too. They are trained in full, also under LoRA."""

    def __post_init__(self) -> None:
        require(0 <= self.balance_loss < float("inf"), "--model.balance-loss must be 0 or more")
        require(0 < self.scratch_layers <= MAX_LAYERS, f"--model.scratch-layers must be from 1 to {MAX_LAYERS}")
        require(self.scratch_width > 0 and self.scratch_width % 32 == 0, "--model.scratch-width takes a multiple of 32")


def from_checkpoint(folder: Path, base: Source | None = None) -> Source:
    """A checkpoint as a whole model: what it did not train comes from its base, and adapters are merged as read."""
    info, stored = ckpt.read_info(folder), ckpt.tensors(folder, "params/")
    if info["base"] and base is None:
        is_gone = Path(info["base"]).is_absolute() and not Path(info["base"]).exists()
        require(not is_gone, f"{folder} needs the model that it was trained from, {info['base']}, which is gone")
        base, then = open_source(ModelConfig(info["base"])), info["identity"]["model"]
        require(fingerprint_like(then, base) == then, f"{folder} needs {info['base']}, which has changed")
    transposed = read_json(folder / "config.json").get("model_type") == "gpt2"
    stored_as = info.get("stored_as", {})
    everything = info["shapes"] | info.get("carried", {})
    shapes = {name: tuple(shape) for name, shape in everything.items() if ".lora_" not in name}

    def read(name: str, rows: slice) -> Tensor:
        if name in stored or base is None:
            weight = ckpt.read(stored[name], rows)
        else:
            weight = storage.joined(base.read, shapes, stored_as, name, rows)
        adapter = [name.removesuffix("weight") + f"lora_{half}.weight" for half in "AB"]
        if adapter[0] in stored:
            a, b = (ckpt.read(stored[half]) for half in adapter)
            weight = weight + info["lora_scale"] * (a.T[rows] @ b.T if transposed else b[rows] @ a)
        return weight

    files, template = small_files(folder), find_template(folder)
    its_shapes, read_stored = storage.stored_shapes(shapes, stored_as), storage.splitting(read, shapes, stored_as)
    return Source(
        str(folder.resolve()), folder, files, template, its_shapes, read_stored, info["dtype"], info.get("dtypes", {})
    )


def _from_scratch(config: ModelConfig, seed: int) -> Source:
    """A small Llama with a token for each byte, and one to end a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    settings = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "tie_word_embeddings": True,
        "hidden_size": config.scratch_width,
        "intermediate_size": 3 * config.scratch_width,
        "num_attention_heads": config.scratch_width // 32,
        "num_hidden_layers": config.scratch_layers,
        "vocab_size": 257,
        "max_position_embeddings": 8192,
        "bos_token_id": None,
        "eos_token_id": 256,
    }
    contents = {
        "config.json": settings,
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"},
    }
    shapes = model.layout(arch.from_config(settings), model.LoraConfig())[1]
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
        folder = _hub.download(config.source, download_weights)
        return from_folder(f"{config.source.partition('@')[0]}@{folder.name}", folder, download_weights)
    if ckpt.is_checkpoint(path):
        damage = ckpt.damage(path)
        require(not damage, f"the checkpoint {path} is damaged: {damage}")
        return from_checkpoint(path.resolve())
    return from_folder(str(path.resolve()), path)
