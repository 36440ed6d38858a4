"""Open what --model.source names: a hub id, a Hugging Face folder, an adapter, a checkpoint, or scratch."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import tokenizers
from torch import Tensor
from tyro.conf import DisallowNone

import ckpt
import families
import model
from puretune import quantized
from families import MAX_LAYERS
from layers.weight_names import adapted_modules, is_lora, is_routed, lora_names, weight_of
from puretune.folder import read_manifest
from puretune.hf import peft_folder, storage
from puretune.hf.changes import Changes, continued, in_four_bits, merged, reader, still_packed, with_tokens
from puretune.hf.downloading import download
from puretune.hf.peft_folder import LowRank, TokenRows
from puretune.hf.source import Source, find_template, fingerprint_like, from_folder, read_small_files
from safeio import FloatFrom0, UserError, check_types, read_json, require, say, warn


@dataclass(frozen=True)
class ModelConfig:
    """The model to start from."""

    source: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id (or ID@REVISION), a Hugging Face folder, an adapter, a checkpoint, or "scratch" for random weights."""
    freeze: tuple[str, ...] = ()
    """Do not train the weights whose names match these patterns, such as '*embed*' 'model.layers.0.*'."""
    scratch_layers: int = 4
    """Blocks in a model from scratch."""
    scratch_width: int = 128
    """Width of a model from scratch: a multiple of 32."""
    balance_loss: FloatFrom0 = 0.0
    """Weight of the load-balancing loss, which spreads tokens evenly over the experts in each micro-batch."""
    train_tower: bool = False
    """Train the image tower and its projection too. They are trained in full, also under LoRA."""
    quantize: Literal["nf4"] | None = None
    """Under LoRA, keep the blocks' frozen matrices in 4 bits. This needs bitsandbytes."""
    add_tokens: tuple[str, ...] = ()
    """Add these tokens, such as '<|im_end|>'. Their rows of the embedding and the head are trained, under LoRA too."""
    learn_stop: DisallowNone[bool | None] = None
    """Add the marker that ends the template's replies to --model.add-tokens, if the model could not learn to stop
    there without that. None: yes."""
    ignore_history: DisallowNone[bool | None] = None
    """Ignore how puretune trained an adapter or an export: put the adapter on any base, rounded only by
    --model.quantize, and let a 4-bit run's export be rounded again. None: no."""

    def __post_init__(self) -> None:
        check_types(self, "model.")
        require(0 < self.scratch_layers <= MAX_LAYERS, f"--model.scratch-layers must be from 1 to {MAX_LAYERS}")
        require(self.scratch_width > 0 and self.scratch_width % 32 == 0, "--model.scratch-width takes a multiple of 32")


def _changes_in(folder: Path, info: dict[str, Any]) -> Changes:
    stored = ckpt.tensors(folder, "params/")
    model_type = read_json(folder / "config.json").get("model_type")
    whole, low_rank, rows = {}, {}, {}
    for module in adapted_modules(stored):
        down, up = (stored[name] for name in lora_names(module))
        experts = info["shapes"][module][0] if is_routed(module) else 0
        transposed = model_type == ("gpt_oss" if experts else "gpt2")
        low_rank[weight_of(module)] = LowRank(down, up, info["lora_scale"], transposed, experts)
    for name, tensor in stored.items():
        if name.endswith(".rows") and info.get("trained_tokens"):
            own = TokenRows(tuple(info["trained_tokens"]), cache(partial(ckpt.read, tensor)))
            rows[name.removesuffix("rows") + "weight"] = own
        elif not is_lora(name):
            whole[name] = partial(ckpt.read, tensor)
    everything = info["shapes"] | info.get("carried", {})
    merged_in = {name.removesuffix("weight") + "rows" for name in rows} | set(filter(is_lora, everything))
    shapes = {name: tuple(shape) for name, shape in everything.items() if name not in merged_in}
    return Changes(shapes, info.get("stored_as", {}), whole, low_rank, rows)


def _as_in_its_run(address: str, info: ckpt.Info, download_weights: bool = True) -> Source:
    config = ModelConfig(address, quantize=info["identity"].get("--model.quantize"), ignore_history=True)
    return open_source(config, download_weights=download_weights)


def start_of(checkpoint: Path) -> Source | None:
    """The model as it was at step 0 of a checkpoint's run, if that is still there and has not changed."""
    info = ckpt.read_info(checkpoint)
    address, identity = info.get("began_from") or info["base"], info["identity"]
    expected = "+".join(str(identity[key]) for key in ("model", "--lora.adapter") if key in identity)
    if address and info["dtype"] != "float32":  # only rounding has a use for it
        with suppress(UserError):
            start = _as_in_its_run(address, info, download_weights=False)
            return start if start.shapes and fingerprint_like(expected, start) == expected else None
    return None


def from_checkpoint(folder: Path, base: Source | None = None) -> Source:
    """A checkpoint as a whole model. Untrained weights come from its base, and adapters are merged while reading."""
    info = ckpt.read_info(folder)
    if info["base"] and base is None:
        is_gone = Path(info["base"]).is_absolute() and not Path(info["base"]).exists()
        require(not is_gone, f"{folder} needs the model that it was trained from, {info['base']}, which is gone")
        base, expected = _as_in_its_run(info["base"], info), info["identity"]["model"]
        require(fingerprint_like(expected, base) == expected, f"{folder} needs {info['base']}, which has changed")
    changes = _changes_in(folder, info)
    return Source(
        str(folder.resolve()),
        folder,
        read_small_files(folder),
        find_template(folder),
        storage.stored_shapes(changes.shapes, changes.stored_as),
        reader(base, changes),
        info["dtype"],
        info.get("dtypes", {}),
        still_packed(base, changes) if base else {},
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
    shapes = model.layout(families.from_config(settings), model.LoraConfig())[1]
    files = {name: json.dumps(content).encode() for name, content in contents.items()}

    def read(name: str, rows: slice) -> Tensor:
        return model.initial(name, shapes[name], seed)[rows]

    return Source("scratch", None, files, None, shapes, read, "float32")


def _find(name: str, download_weights: bool, flag: str) -> tuple[str, Path]:
    """Find a model or an adapter. Returns an address that will give the same files again, and their folder."""
    path = Path(name).expanduser()
    if path.exists():
        return str(path.resolve()), path
    require(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@\S+)?", name), f"{flag} {path}: no such folder")
    folder = download(name, download_weights, flag)
    return f"{name.partition('@')[0]}@{folder.name}", folder


def open_adapter(name: str) -> peft_folder.Adapter:
    return peft_folder.read(*_find(name, False, "--lora.adapter"))


def base_of(adapter: peft_folder.Adapter) -> str:
    is_gone = Path(adapter.base).is_absolute() and not Path(adapter.base).exists()
    problem = f"{adapter.folder / peft_folder.CONFIG}: there is no model {adapter.base!r}"
    advice = "Correct its base_model_name_or_path, or give the adapter to --lora.adapter and its base to --model.source"
    require(adapter.base not in ("", "scratch") and not is_gone, f"{problem}. {advice}.")
    return adapter.base


def _as_trained_on(adapter: peft_folder.Adapter, base: Source, config: ModelConfig) -> Source:
    """An adapter that puretune wrote needs the very weights that it was trained on, rounded as they were then."""
    identity = {} if config.ignore_history else read_manifest(adapter.folder).get("identity", {})
    require(
        not (identity.get("model") and base.shapes) or fingerprint_like(identity["model"], base) == identity["model"],
        f"{adapter.address} was trained on another model than {base.address} is now. Use its run's export, which is "
        "whole, or give --model.ignore-history (--ignore-history for export.py) to put it on this base all the same.",
    )
    if not identity.get("--model.quantize") or base.packed:
        return base
    say(f"{adapter.address} was trained over 4-bit weights, so its base is rounded to them.")
    return in_four_bits(base)._replace(rounded_for_adapter="nf4")


def open_base(adapter: peft_folder.Adapter, config: ModelConfig, download_weights: bool = True) -> Source:
    """The model that an adapter names."""
    address, folder = _find(base_of(adapter), download_weights, f"{adapter.folder / peft_folder.CONFIG} names the base")
    is_whole = not peft_folder.is_adapter(folder)
    require(is_whole, f"the base of {adapter.address} is an adapter too; export.py merges that one")
    return _as_trained_on(adapter, _from_whole(address, folder, config, download_weights), config)


def _from_whole(address: str, folder: Path, config: ModelConfig, download_weights: bool) -> Source:
    damage = ckpt.is_checkpoint(folder) and ckpt.damage(folder)
    require(not damage, f"the checkpoint {folder} is damaged: {damage}")
    require((folder / "config.json").exists(), f"{folder} has no config.json, so it is not a model or a checkpoint")
    advice = "load it in transformers and call save_pretrained to make one"
    require((folder / "tokenizer.json").exists(), f"{folder} has no tokenizer.json; {advice}")
    if ckpt.is_checkpoint(folder):
        source = from_checkpoint(folder.resolve())
    else:
        source = from_folder(address, folder, download_weights or Path(address).is_absolute())
    if (folder / peft_folder.CONFIG).exists():
        warn(f"{folder} holds a whole model and an adapter. The adapter is left out, unless --lora.adapter names it.")
    require(
        not (config.quantize and read_manifest(folder).get("was_in_four_bits")) or config.ignore_history,
        f"{folder} is an adapter merged into 4-bit weights, and rounding it again would undo most of the adapter. To "
        "stay in 4 bits, give its run's adapter/ folder in its place, or to --lora.adapter to train on.",
    )
    # A dry run may have no weights yet, and then only the config shows that they are in 4 bits.
    will_be_packed = not source.shapes and quantized.method_of(read_json(folder / "config.json")) == "bitsandbytes"
    return in_four_bits(source) if config.quantize or will_be_packed else source


def _continued(base: Source, adapter: peft_folder.Adapter, config: ModelConfig) -> Source:
    is_whole = not peft_folder.is_adapter(base.folder)
    require(is_whole, "--lora.adapter needs a whole model as --model.source, not an adapter")
    if adapter.settings.get("lora_dropout"):
        say("The adapter's config asks for lora_dropout; puretune trains without it.")
    source = continued(_as_trained_on(adapter, base, config), adapter)
    if source.adapter and source.adapter.whole:
        say(f"The adapter has whole weights, such as {source.adapter.whole[0]}. They go on training too.")
    return source


def open_source(
    config: ModelConfig,
    seed: int = 0,
    download_weights: bool = True,
    *,
    lora: model.LoraConfig | None = None,
    template: str | None = None,
) -> Source:
    """Find the model and read its small files. No weight is loaded. For an adapter, `config.quantize` rounds its base.

    With a run's `lora`, --lora.adapter and --model.add-tokens are applied too, which gives the model that the run
    starts from. A new token is special if the chat template writes it. Pass `template` if the run has its own.
    """
    if config.source == "scratch":
        source = _from_scratch(config, seed)
    else:
        address, folder = _find(config.source, download_weights, "--model.source")
        if peft_folder.is_adapter(folder):
            adapter = peft_folder.read(address, folder)
            source = merged(open_base(adapter, config, download_weights), adapter)
        else:
            source = _from_whole(address, folder, config, download_weights)
    if lora is None:
        return source
    if lora.adapter:
        source = _continued(source, open_adapter(lora.adapter), config)
    if config.add_tokens:
        source = with_tokens(source, config.add_tokens, template or source.template or "")
    trains_every_row = not lora.rank and not config.freeze
    return source._replace(trained_tokens=()) if trains_every_row else source
