"""A model's files, opened but not loaded; and a Hugging Face folder as one."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ckpt
import families
import model
from puretune import vocab
from layers.decoder import Arch
from puretune.quantized import bnb, four_bits, fp8, mxfp4
from puretune.template import Chat
from safeio import UserError, read_json, read_text, require

Read = Callable[[str, slice], Tensor]  # (a weight's name, its rows) -> those rows, in float32

# All but the weights: these travel into every checkpoint and export.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
]
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}
_KEPT_DTYPES = {"F32": "float32", "I64": "int64", "I32": "int32", "BOOL": "bool"}


class Continued(NamedTuple):
    """An adapter that a run goes on training."""

    halves: Mapping[str, ckpt.Stored]  # its A and B matrices
    whole: tuple[str, ...]  # the weights that it trains in full
    digest: str


class Source(NamedTuple):
    address: str  # opens the same weights again
    folder: Path | None
    files: dict[str, bytes]
    template: str | None
    shapes: model.Shapes  # empty if the weights have not been downloaded
    read: Read
    dtype: str
    dtypes: Mapping[str, str] = {}  # the tensors that keep a type of their own, in every export
    packed: Mapping[str, four_bits.Packable] = {}  # the tensors that can stay in four bits; `read` unpacks them
    trained_tokens: tuple[int, ...] = ()  # their rows learn, even in a table that is frozen
    adapter: Continued | None = None
    known_as: Callable[[], str] | None = None  # its fingerprint, if it is not what `folder` alone holds
    for_scores: bool = False  # the run's objective needs scores, so `job.decoder` gives it a reward model's head

    def json(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.get(name, b"{}"))


def architecture(source: Source) -> Arch:
    """Of its decoder, whatever head is on that."""
    return families.from_config({**source.json("config.json"), "architectures": None})


def with_settings(source: Source, **settings: Any) -> Source:
    """With changes to config.json. A model with a tower has its text's settings apart."""
    config = {**source.json("config.json"), **settings}
    if isinstance(config.get("text_config"), dict):
        config["text_config"].update(settings)
    return source._replace(files={**source.files, "config.json": json.dumps(config).encode()})


def stop_ids(source: Source) -> list[int]:
    return vocab.stop_ids(source.files)


def open_chat(source: Source, template: str | None, variables: dict[str, Any], day: date) -> Chat:
    return vocab.open_chat(source.files, template, variables, day)


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise UserError(f"{index}: weight_map should give a file's name for each tensor")
    return [folder / Path(name).name for name in sorted(set(places.values()))]


def _templates_in(path: Path) -> dict[str, str]:
    """The templates in a JSON file, by name."""
    found = read_json(path).get("chat_template") if path.exists() else None
    if isinstance(found, str):
        return {"default": found} if found else {}
    try:
        return {entry["name"]: entry["template"] + "" for entry in found or []}
    except (KeyError, TypeError):
        raise UserError(f"{path}: chat_template should be text, or a list of names and templates") from None


def find_template(folder: Path) -> str | None:
    """The chat template, from wherever the folder keeps it. A separate one for tool use is joined to the default."""
    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    named = {name: read_text(path) for name, path in paths.items() if path.exists()}
    named = named or _templates_in(folder / "chat_template.json") or _templates_in(folder / "tokenizer_config.json")
    if not named.keys() >= paths.keys():
        return named.get("default") or next(iter(named.values()), None)
    default, with_tools = ("{{ '' }}" + named[name].removesuffix("\n") + "{{ '' }}" for name in paths)
    return "{% if tools is none %}" + default + "{% else %}" + with_tools + "{% endif %}"


def small_files(folder: Path) -> dict[str, bytes]:
    require((folder / "config.json").exists(), f"{folder} has no config.json, so it is not a model or a checkpoint")
    advice = "load it in transformers and call save_pretrained to make one"
    require((folder / "tokenizer.json").exists(), f"{folder} has no tokenizer.json; {advice}")
    files = {name: (folder / name).read_bytes() for name in SMALL_FILES if (folder / name).exists()}
    for name in files:
        if name.endswith(("config.json", "map.json", "tokenizer.json")):
            read_json(folder / name)  # a mistake is reported here, with its file
    return files


def _with_usual_names(stored: dict[str, ckpt.Stored], config: dict[str, Any]) -> dict[str, ckpt.Stored]:
    is_gpt2 = config.get("model_type") == "gpt2"
    if is_gpt2:  # the oldest have no prefix
        stored = {
            re.sub(r"^(?!transformer\.|lm_head|score)", "transformer.", name): where for name, where in stored.items()
        }
    head = stored.get("lm_head.weight")
    if head and config.get("tie_word_embeddings", is_gpt2):
        others = {name: where for name, where in stored.items() if where is not head}
        if all(where.shape != head.shape for name, where in others.items() if re.search("embed|wte", name)):
            # Of the two names for one tied matrix, only the head's was saved.
            return others | {"transformer.wte.weight" if is_gpt2 else "model.embed_tokens.weight": head}
    return stored


def _refuse_nvfp4(folder: Path, config: dict[str, Any], stored: dict[str, ckpt.Stored]) -> None:
    """Older ones say nothing of it in their config."""
    has_its_scales = any(name.endswith((".weight_scale_2", ".weight_global_scale")) for name in stored)
    is_nvfp4 = has_its_scales or "nvfp4" in json.dumps(config.get("quantization_config")).lower()
    require(not is_nvfp4, f"{folder} is quantized to NVFP4, which is not implemented; use its bfloat16 or FP8 version")


def from_folder(address: str, folder: Path, needs_weights: bool = True) -> Source:
    files, paths = small_files(folder), weight_files(folder)
    missing = [path.name for path in paths if not path.exists()]
    require(not (missing and needs_weights), f"{folder} lacks {', '.join(missing)}; only safetensors weights are read")
    config = read_json(folder / "config.json")
    stored = {} if missing else _with_usual_names(ckpt.index(paths), config)
    _refuse_nvfp4(folder, config, stored)
    packed: Mapping[str, mxfp4.Packed | fp8.Packed] = {}
    in_four_bits: dict[str, four_bits.Packable] = {}
    if mxfp4.is_used(config):
        stored, packed = mxfp4.set_apart(stored)
    elif fp8.is_used(config):
        stored, packed = fp8.set_apart(stored, config)
    elif bnb.is_used(config):
        four_bits.library()
        stored, in_four_bits = bnb.set_apart(stored, transposed=config.get("model_type") == "gpt2")
    if any(kind.is_used(config) for kind in (mxfp4, fp8, bnb)):  # from here on, it is as if it had never been packed
        del config["quantization_config"]
        files["config.json"] = json.dumps(config).encode()

    largest = max(stored.values(), key=lambda where: torch.Size(where.shape).numel(), default=None)
    dtype = largest.dtype if largest else "F32"
    require(dtype in _DTYPES, f"{folder} holds quantized weights of a kind that is not implemented")
    others = {name: where.dtype for name, where in stored.items() if _DTYPES.get(where.dtype) != _DTYPES[dtype]}
    dtypes = {name: _KEPT_DTYPES[kind] for name, kind in others.items() if kind in _KEPT_DTYPES}

    def read(name: str, rows: slice) -> Tensor:
        if name in in_four_bits:
            return four_bits.read(in_four_bits[name], rows)
        return packed[name].read(rows) if name in packed else ckpt.read(stored[name], rows)

    shapes = {name: where.shape for name, where in stored.items()}
    shapes.update({name: where.shape for name, where in packed.items()})
    shapes.update({name: packable.shape for name, packable in in_four_bits.items()})
    return Source(address, folder, files, find_template(folder), shapes, read, _DTYPES[dtype], dtypes, in_four_bits)
