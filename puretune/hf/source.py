"""A `Source` is a model whose files are opened, but whose weights are not loaded. `from_folder` makes one."""

import json
import math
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
from puretune.quantized import formats, four_bits
from puretune.template import Chat
from safeio import UserError, read_json, read_text, require

Read = Callable[[str, slice], Tensor]  # (a weight's name, its rows) -> those rows, in float32

# A model's files other than its weights. They are copied into every checkpoint and export.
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
TEMPLATE_FILES = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja", "chat_template.json"]
INDEX = "model.safetensors.index.json"
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}
_KEPT_DTYPES = {"F32": "float32", "I64": "int64", "I32": "int32", "BOOL": "bool"}


class Continued(NamedTuple):
    """An adapter that a run goes on training."""

    halves: Mapping[str, ckpt.Stored]  # its A and B matrices
    whole: tuple[str, ...]  # the weights that it trains in full
    digest: str
    merged: "Source"  # its base with all of it merged in


class Source(NamedTuple):
    address: str  # as --model.source, this opens the same weights again
    folder: Path | None
    files: dict[str, bytes]
    template: str | None
    shapes: model.Shapes  # empty if the weights have not been downloaded
    read: Read
    dtype: str
    dtypes: Mapping[str, str] = {}  # the tensors that keep a dtype of their own in every export
    packed: Mapping[str, four_bits.Packable] = {}  # the tensors that can stay in four bits; `read` unpacks them
    trained_tokens: tuple[int, ...] = ()  # tokens whose rows are trained even in a frozen embedding or head
    adapter: Continued | None = None
    known_as: Callable[[], str] | None = None  # gives the fingerprint, for a model that is derived from another
    for_scores: bool = False  # the run's objective needs scores, so `job.decoder` gives it a reward model's head
    rounded_for_adapter: str | None = None  # the --model.quantize that an adapter has brought with it

    @property
    def at_start(self) -> "Source":
        """The model at a run's step 0, with the adapter that the run goes on training merged in."""
        return self.adapter.merged if self.adapter else self

    def json(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.get(name, b"{}"))


def architecture(source: Source) -> Arch:
    """The architecture of the source's decoder, whatever kind of head it has."""
    return families.from_config({**source.json("config.json"), "architectures": None})


def with_settings(source: Source, **settings: Any) -> Source:
    """The source with these settings in its config.json, and in the text_config of a model with a tower."""
    config = {**source.json("config.json"), **settings}
    if isinstance(config.get("text_config"), dict):
        config["text_config"].update(settings)
    return source._replace(files={**source.files, "config.json": json.dumps(config).encode()})


def in_pieces(shape: tuple[int, ...]) -> list[slice]:
    """A weight's rows, a few million numbers at a time."""
    count, step = shape[0] if shape else 1, max(2**22 // max(math.prod(shape[1:]), 1), 1)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def stop_ids(source: Source) -> list[int]:
    return vocab.stop_ids(source.files)


def open_chat(source: Source, template: str | None, variables: dict[str, Any], day: date) -> Chat:
    return vocab.open_chat(source.files, template, variables, day)


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / INDEX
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
    """The chat template, from wherever the folder keeps it. One for tool use is joined with the default one."""
    usual, for_tools, older = (folder / name for name in TEMPLATE_FILES)
    paths = {"default": usual, "tool_use": for_tools}
    named = {name: read_text(path) for name, path in paths.items() if path.exists()}
    named = named or _templates_in(older) or _templates_in(folder / "tokenizer_config.json")
    if not named.keys() >= paths.keys():
        return named.get("default") or next(iter(named.values()), None)
    default, with_tools = ("{{ '' }}" + named[name].removesuffix("\n") + "{{ '' }}" for name in paths)
    return "{% if tools is none %}" + default + "{% else %}" + with_tools + "{% endif %}"


def read_small_files(folder: Path) -> dict[str, bytes]:
    require((folder / "config.json").exists(), f"{folder} has no config.json, so it is not a model or a checkpoint")
    advice = "load it in transformers and call save_pretrained to make one"
    require((folder / "tokenizer.json").exists(), f"{folder} has no tokenizer.json; {advice}")
    files = {name: (folder / name).read_bytes() for name in SMALL_FILES if (folder / name).exists()}
    for name in files:
        if name.endswith(("config.json", "map.json", "tokenizer.json")):
            read_json(folder / name)  # so that broken JSON is reported with its file's name
    return files


def _with_usual_names(stored: dict[str, ckpt.Stored], config: dict[str, Any]) -> dict[str, ckpt.Stored]:
    is_gpt2 = config.get("model_type") == "gpt2"
    if is_gpt2:  # the oldest GPT-2 files have no prefix on their names
        no_prefix = re.compile(r"^(?!transformer\.|lm_head|score)")
        stored = {no_prefix.sub("transformer.", name): where for name, where in stored.items()}
    head = stored.get("lm_head.weight")
    if head and config.get("tie_word_embeddings", is_gpt2):
        others = {name: where for name, where in stored.items() if where is not head}
        if all(where.shape != head.shape for name, where in others.items() if re.search("embed|wte", name)):
            # The tied matrix was saved only under the head's name.
            return others | {"transformer.wte.weight" if is_gpt2 else "model.embed_tokens.weight": head}
    return stored


def from_folder(address: str, folder: Path, needs_weights: bool = True) -> Source:
    files, paths = read_small_files(folder), weight_files(folder)
    missing = [path.name for path in paths if not path.exists()]
    require(not (missing and needs_weights), f"{folder} lacks {', '.join(missing)}; only safetensors weights are read")
    config = read_json(folder / "config.json")
    stored = {} if missing else _with_usual_names(ckpt.index(paths), config)
    stored, quantized = formats.split(folder, stored, config)
    if formats.method_of(config):  # `read` unpacks the weights, so from here on the model counts as unquantized
        del config["quantization_config"]
        files["config.json"] = json.dumps(config).encode()

    largest = max(stored.values(), key=lambda where: torch.Size(where.shape).numel(), default=None)
    dtype = largest.dtype if largest else "F32"
    require(dtype in _DTYPES, f"{folder} holds quantized weights of a kind that is not implemented")
    others = {name: where.dtype for name, where in stored.items() if _DTYPES.get(where.dtype) != _DTYPES[dtype]}
    dtypes = {name: _KEPT_DTYPES[kind] for name, kind in others.items() if kind in _KEPT_DTYPES}

    def read(name: str, rows: slice) -> Tensor:
        return quantized[name].read(rows) if name in quantized else ckpt.read(stored[name], rows)

    shapes = {name: tensor.shape for name, tensor in (*stored.items(), *quantized.items())}
    packed = {name: weight for name, weight in quantized.items() if isinstance(weight, four_bits.Packable)}
    return Source(address, folder, files, find_template(folder), shapes, read, _DTYPES[dtype], dtypes, packed)
