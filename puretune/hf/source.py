"""A `Source` is a model whose files are opened, but whose weights are not loaded. It is known by its `fingerprint`."""

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ckpt
import families
import model
from puretune import quantized, vocab
from layers.decoder import Arch
from puretune.template import Chat
from safeio import UserError, lock, read_json, read_text, require, write_text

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
    packed: Mapping[str, quantized.Packable] = {}  # the tensors that can stay in four bits; `read` unpacks them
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

    def architecture(self) -> Arch:
        """The architecture of its decoder, whatever kind of head it has."""
        return families.from_config({**self.json("config.json"), "architectures": None})

    def with_settings(self, **settings: Any) -> "Source":
        """With these settings in its config.json, and in the text_config of a model with a tower."""
        config = {**self.json("config.json"), **settings}
        if isinstance(config.get("text_config"), dict):
            config["text_config"].update(settings)
        return self._replace(files={**self.files, "config.json": json.dumps(config).encode()})


def in_pieces(shape: tuple[int, ...]) -> list[slice]:
    """A weight's rows, a few million numbers at a time."""
    count, step = shape[0] if shape else 1, max(2**22 // max(math.prod(shape[1:]), 1), 1)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def open_chat(source: Source, template: str | None, variables: dict[str, Any], day: date) -> Chat:
    return vocab.open_chat(source.files, template, variables, day)


# Reading a folder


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
    files = {name: (folder / name).read_bytes() for name in SMALL_FILES if (folder / name).exists()}
    for name in files:
        if name.endswith(".json") and name != "vocab.json":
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


def from_folder(address: str, folder: Path, needs_weights: bool) -> Source:
    files, paths = read_small_files(folder), weight_files(folder)
    missing = [path.name for path in paths if not path.exists()]
    require(not (missing and needs_weights), f"{folder} lacks {', '.join(missing)}; only safetensors weights are read")
    config = read_json(folder / "config.json")
    stored = {} if missing else _with_usual_names(ckpt.index(paths), config)
    stored, encoded = quantized.split(folder, stored, config)
    if quantized.method_of(config):  # `read` unpacks the weights, so from here on the model counts as unquantized
        del config["quantization_config"]
        files["config.json"] = json.dumps(config).encode()

    largest = max(stored.values(), key=lambda where: torch.Size(where.shape).numel(), default=None)
    dtype = largest.dtype if largest else "F32"
    require(dtype in _DTYPES, f"{folder} holds quantized weights of a kind that is not implemented")
    others = {name: where.dtype for name, where in stored.items() if _DTYPES.get(where.dtype) != _DTYPES[dtype]}
    dtypes = {name: _KEPT_DTYPES[kind] for name, kind in others.items() if kind in _KEPT_DTYPES}

    def read(name: str, rows: slice) -> Tensor:
        return encoded[name].read(rows) if name in encoded else ckpt.read(stored[name], rows)

    shapes = {name: tensor.shape for name, tensor in (*stored.items(), *encoded.items())}
    packed = {name: weight for name, weight in encoded.items() if isinstance(weight, quantized.Packable)}
    return Source(address, folder, files, find_template(folder), shapes, read, _DTYPES[dtype], dtypes, packed)


# Telling one model from another by its content, wherever it is stored and however it is sharded

_PREFIX = "sha256:"  # fingerprints of format version 1 have no prefix
_WORTH_REMEMBERING = 2**24  # bytes of weights; fewer are hashed in a moment


def _tensor_digest(source: Source, name: str) -> bytes:
    shape = source.shapes[name]
    digest = hashlib.sha256(f"{name} {list(shape)}".encode())
    for rows in in_pieces(shape):
        digest.update(source.read(name, rows).contiguous().numpy().data)
    return digest.digest()


def _hash_weights(source: Source) -> str:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        digests = pool.map(partial(_tensor_digest, source), sorted(source.shapes))
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _cache_file(source: Source) -> Path | None:
    """The file that caches these weights' digest. It is keyed by their ctime, which any write changes for good."""
    stats = [path.stat() for path in sorted(source.folder.glob("*.safetensors"))] if source.folder else []
    may_still_change = any(time.time() - stat.st_ctime < 2 for stat in stats)  # within the clock's resolution
    if may_still_change or sum(stat.st_size for stat in stats) < _WORTH_REMEMBERING:
        return None
    facts = [sorted(source.shapes), [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]]
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return home / "puretune" / "weights" / hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _weights_digest(source: Source) -> str:
    cached = _cache_file(source)
    if cached:
        with suppress(OSError):  # a cache that cannot be written only costs time
            cached.parent.mkdir(parents=True, exist_ok=True)
            with lock(cached.with_suffix(".lock")):  # one process hashes, and the others read its result
                if not cached.exists() or cached.stat().st_size != 64:
                    write_text(cached, _hash_weights(source))
                return cached.read_text()
    return _hash_weights(source)


def fingerprint(source: Source) -> str:
    """A digest of the config and of every number in every weight."""
    if source.known_as:
        return source.known_as()
    config = {key: value for key, value in source.json("config.json").items() if key not in ("dtype", "torch_dtype")}
    content = json.dumps([config, _weights_digest(source)], sort_keys=True)
    return _PREFIX + hashlib.sha256(content.encode()).hexdigest()[:16]


def _first_rows(source: Source) -> str:
    """The fingerprint of format version 1: a digest of the config and of the first row of every weight."""
    digest = hashlib.sha256(json.dumps(source.json("config.json"), sort_keys=True).encode())
    for name in sorted(source.shapes):
        digest.update(source.read(name, slice(0, 1)).bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def fingerprint_like(stored: str, source: Source) -> str:
    """The source's fingerprint, of the same kind as one that was stored."""
    return fingerprint(source) if str(stored).startswith(_PREFIX) else _first_rows(source)
