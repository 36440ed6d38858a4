"""Read a PEFT folder: its settings, of which any that we lack is refused, and what each of its tensors is."""

import hashlib
import math
import re
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

import ckpt
from layers.weight_names import is_routed, weight_of
from puretune.quantized.four_bits import Factors
from safeio import UserError, read_json, require, warn

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
ROWS = ".token_adapter.trainable_tokens_delta"  # in spite of its name, it holds the rows themselves

# Settings that change nothing once the tensors are there. Which modules are adapted, we see from those.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "fan_in_fan_out", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
_TYPES: dict[str, Any] = {
    "base_model_name_or_path": str | None,
    "revision": str | None,
    "r": int,
    "lora_alpha": int | float,
    "lora_dropout": int | float | None,
    "use_rslora": bool | None,
    "modules_to_save": list | None,
    "target_parameters": list | None,
    "trainable_token_indices": list | dict | None,
    "ensure_weight_tying": bool | None,
}
_CHOICES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal", None],  # the others change the base model
}
_HALF = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|embedding_A|embedding_B)")


class LowRank(NamedTuple):
    """LoRA's two matrices."""

    down: ckpt.Stored
    up: ckpt.Stored
    scale: float
    transposed: bool  # the weight is stored as (inputs, outputs)
    experts: int = 0  # the weight has a matrix for each of so many; layers/experts.py has the layout

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, inputs = self.up.shape[0], self.down.shape[1]
        matrix = (inputs, outputs) if self.transposed else (outputs, inputs)
        return (self.experts, *matrix) if self.experts else matrix

    def _unscaled(self) -> Factors:
        down, up = ckpt.read(self.down), ckpt.read(self.up)
        if self.experts:
            down, up = down.unflatten(0, (self.experts, -1)), up.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return (down.mT, up.mT) if self.transposed else (up, down)

    def read(self, rows: slice) -> Tensor:
        left, right = self._unscaled()
        return self.scale * (left[rows] @ (right[rows] if self.experts else right))

    def factors(self) -> Factors:
        left, right = self._unscaled()
        return (left, self.scale * right) if self.transposed else (self.scale * left, right)


class TokenRows(NamedTuple):
    """Some rows of an embedding or a head."""

    ids: tuple[int, ...]
    read: Callable[[], Tensor]


class Adapter(NamedTuple):
    """Tensors are listed by the name of the weight that they change."""

    address: str
    folder: Path
    settings: dict[str, Any]
    low_rank: dict[str, LowRank]
    whole: dict[str, ckpt.Stored]
    rows: dict[str, TokenRows]

    @property
    def base(self) -> str:
        """The model that it was trained on, as --model.source takes it."""
        name, revision = self.settings.get("base_model_name_or_path") or "", self.settings.get("revision")
        return f"{name}@{revision}" if name and revision and not Path(name).is_absolute() else name

    @property
    def rank(self) -> int:
        return self.settings["r"]

    @property
    def alpha(self) -> float:
        """Plain LoRA's. rsLoRA divides its own by the root of the rank."""
        return self.settings["lora_alpha"] * (math.sqrt(self.rank) if self.settings.get("use_rslora") else 1.0)

    def saves(self, name: str) -> bool:
        """Is this weight trained in full? PEFT also stores a frozen embedding, if that has been resized."""
        return any(f".{module}." in f".{name}" for module in self.settings.get("modules_to_save") or [])


def is_adapter(folder: Path | None) -> bool:
    return folder is not None and (folder / CONFIG).exists() and not any(folder.glob("model*.safetensors"))


def _settings(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    for key, choices in _CHOICES.items():
        require(settings.get(key) in choices, f"{path} has {key} = {settings.get(key)!r:.80}, which is not implemented")
    for key, kind in _TYPES.items():
        require(isinstance(settings.get(key), kind), f"{path}: {key} cannot be {settings.get(key)!r:.80}")
    for key in sorted(settings.keys() - _HARMLESS - _TYPES.keys() - _CHOICES.keys()):
        found = f"{path} has {key} = {settings[key]!r:.80}"
        if key.startswith("unsloth_") or not settings[key]:
            continue
        # Each setting of PEFT's that changes a number is a switch, a number or a table. Text is some tool's label.
        require(isinstance(settings[key], str), f"{found}, which is not implemented")
        warn(f"{found}, which is taken for a label, and ignored")
    require(settings["r"] > 0 and 0 < settings["lora_alpha"] < math.inf, f"{path}: r and lora_alpha must be above 0")
    return settings


def _low_rank(adapter: Adapter, module: str, halves: dict[str, ckpt.Stored]) -> LowRank:
    is_embedding = "embedding_A" in halves
    down, up = (halves.get(f"embedding_{half}" if is_embedding else f"{half}.weight") for half in "AB")
    path = adapter.folder / WEIGHTS
    if not down or not up:
        raise UserError(f"{path} has only half of the adapter of {module}")
    experts = ckpt.row_count(down.shape) // adapter.rank if is_routed(module) else 0
    fits = len(down.shape) == len(up.shape) == 2 and down.shape[0] == up.shape[1] == adapter.rank * (experts or 1)
    require(fits, f"{path}: the adapter of {module} is not two matrices of the rank r = {adapter.rank}")
    return LowRank(down, up, adapter.alpha / adapter.rank, is_embedding, experts)


def peft_names(routed: Collection[str]) -> dict[str, str]:
    """What PEFT calls the adapters of these weights of routed experts.

    It wraps the experts' module once for each weight, so if both are adapted, the first is the `base_layer`.
    """
    names = {}
    for weight in routed:
        module, _, last = weight.rpartition(".")
        is_inner = last == "gate_up_proj" and f"{module}.down_proj" in routed
        names[weight] = f"{module}.base_layer" if is_inner else module
    return names


def _with_routed_names(adapter: Adapter, pairs: dict[str, Any]) -> dict[str, Any]:
    targets = [f".{target}" for target in adapter.settings.get("target_parameters") or []]
    weights = [f"{module}.{last}" for module in pairs for last in ("gate_up_proj", "down_proj")]
    routed = [weight for weight in weights if is_routed(weight) and f".{weight}".endswith(tuple(targets))]
    ours = {theirs: weight for weight, theirs in peft_names(routed).items()}
    return {ours.get(module, module): halves for module, halves in pairs.items()}


def _token_rows(adapter: Adapter, module: str, stored: ckpt.Stored) -> TokenRows:
    ids = adapter.settings.get("trainable_token_indices")
    if isinstance(ids, dict):  # a tied head is not listed, and has the embedding's
        own = [listed for key, listed in ids.items() if f".{module}".endswith(f".{key}")]
        ids = next(iter(own or ids.values()), None)
    are_ids = isinstance(ids, list) and all(type(i) is int and 0 <= i < 2**24 for i in ids)
    fits = are_ids and len(stored.shape) == 2 and len(ids or []) == stored.shape[0] > 0
    require(fits, f"{adapter.folder / CONFIG}: trainable_token_indices does not fit the rows of {module}")
    return TokenRows(tuple(ids or []), cache(partial(ckpt.read, stored)))


def read(address: str, folder: Path) -> Adapter:
    """No weight is loaded."""
    require(folder.is_dir() and (folder / CONFIG).exists(), f"{folder} has no {CONFIG}, so it is not a PEFT adapter")
    adapter = Adapter(address, folder, _settings(folder / CONFIG), {}, {}, {})
    require((folder / WEIGHTS).exists(), f"{folder} lacks {WEIGHTS}; adapter_model.bin is a pickle, and is never read")
    pairs: dict[str, dict[str, ckpt.Stored]] = {}
    for key, stored in ckpt.index([folder / WEIGHTS]).items():
        is_usual = key.startswith(PREFIX) and stored.dtype in ("F64", "F32", "F16", "BF16")
        require(is_usual, f"{folder / WEIGHTS}: the tensor {key} is not a weight as PEFT saves it")
        name, half = key.removeprefix(PREFIX), _HALF.fullmatch(key.removeprefix(PREFIX))
        if half:
            pairs.setdefault(half[1], {})[half[2]] = stored
        elif name.endswith(ROWS):
            module = name.removesuffix(ROWS)
            adapter.rows[f"{module}.weight"] = _token_rows(adapter, module, stored)
        elif not re.search(r"\.(original_module|modules_to_save)\.", name):  # a saved module's spare copies
            adapter.whole[re.sub(r"\.(token_adapter|base_layer)(?=\.)", "", name)] = stored
    require(pairs, f"{folder / WEIGHTS} holds no adapter")
    pairs = _with_routed_names(adapter, pairs)
    adapter.low_rank.update({weight_of(module): _low_rank(adapter, module, pairs[module]) for module in pairs})
    return adapter


def digest(adapter: Adapter) -> str:
    """Of its numbers, and of the settings that say what they mean."""
    meaning = [adapter.alpha, *(adapter.settings.get(key) for key in ("modules_to_save", "trainable_token_indices"))]
    with open(adapter.folder / WEIGHTS, "rb") as file:
        return hashlib.file_digest(file, partial(hashlib.sha256, repr(meaning).encode())).hexdigest()[:16]
