"""Read and write a LoRA adapter in PEFT's format. A setting that is not implemented is refused."""

import hashlib
import math
import re
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor

import ckpt
from layers.weight_names import SCORE, adapted_modules, is_lora, is_routed, lora_names, weight_of
from puretune.quantized import Factors
from safeio import UserError, read_json, require, say, typed

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"  # in spite of its name, this tensor holds the rows themselves

# Settings that can be ignored. The tensors' names already show which modules are adapted.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "fan_in_fan_out", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
# The other settings that we know, each with the values that are implemented.
_TYPES: dict[str, Any] = {
    "peft_type": Literal["LORA"],
    "init_lora_weights": Literal[True, False, "gaussian", "eva", "orthogonal", None],  # others change the base model
    "base_model_name_or_path": str | None,
    "revision": str | None,
    "r": int,
    "lora_alpha": float,
    "lora_dropout": float | None,
    "use_rslora": bool | None,
    "modules_to_save": list | None,
    "target_parameters": list | None,
    "trainable_token_indices": list | dict | None,
    "ensure_weight_tying": bool | None,
}
_HALF = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|embedding_A|embedding_B)")


class LowRank(NamedTuple):
    """LoRA's two matrices."""

    down: ckpt.Stored
    up: ckpt.Stored
    scale: float
    transposed: bool  # the weight is stored as (inputs, outputs)
    experts: int = 0  # how many experts the weight holds, if any; layers/experts.py has the layout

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
    """An adapter's folder, opened but not loaded. Its tensors are listed by the name of the weight that they change."""

    address: str
    folder: Path
    settings: dict[str, Any]
    base: str  # the model that it was trained on, as --model.source takes it
    rank: int
    alpha: float  # gives the same scale in plain LoRA; rsLoRA divides its own alpha by the root of the rank
    low_rank: dict[str, LowRank]
    whole: dict[str, ckpt.Stored]
    rows: dict[str, TokenRows]

    def saves(self, name: str) -> bool:
        """Is this weight trained in full? PEFT also stores a frozen embedding, if it has been resized."""
        return any(f".{module}." in f".{name}" for module in self.settings.get("modules_to_save") or [])


def is_adapter(folder: Path | None) -> bool:
    return folder is not None and (folder / CONFIG).exists() and not any(folder.glob("model*.safetensors*"))


# Reading


def _settings(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    settings |= {key: typed(settings.get(key), kind, f"{path}: {key}") for key, kind in _TYPES.items()}
    for key in sorted(settings.keys() - _HARMLESS - _TYPES.keys()):
        found = f"{path} has {key} = {settings[key]!r:.80}"
        if key.startswith("unsloth_") or not settings[key]:
            continue
        # No setting of PEFT's that changes the result is text, so text can only be a label that some tool added.
        require(isinstance(settings[key], str), f"{found}, which is not implemented")
        say(f"{found}, which is taken for a label, and ignored")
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


def _peft_names(routed: Collection[str]) -> dict[str, str]:
    """What PEFT calls the adapters of these weights of routed experts.

    PEFT wraps the experts' module once for each weight. If both weights are adapted, the first is the `base_layer`.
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
    ours = {theirs: weight for weight, theirs in _peft_names(routed).items()}
    return {ours.get(module, module): halves for module, halves in pairs.items()}


def _token_rows(adapter: Adapter, module: str, stored: ckpt.Stored) -> TokenRows:
    ids = adapter.settings.get("trainable_token_indices")
    if isinstance(ids, dict):  # a tied head is not listed, and has the embedding's ids
        own = [listed for key, listed in ids.items() if f".{module}".endswith(f".{key}")]
        ids = next(iter(own or ids.values()), None)
    are_ids = isinstance(ids, list) and all(type(i) is int and 0 <= i < 2**24 for i in ids)
    fits = are_ids and len(stored.shape) == 2 and len(ids or []) == stored.shape[0] > 0
    require(fits, f"{adapter.folder / CONFIG}: trainable_token_indices does not fit the rows of {module}")
    return TokenRows(tuple(ids or []), cache(partial(ckpt.read, stored)))


def read(address: str, folder: Path) -> Adapter:
    """Open an adapter's folder, and check it. No weight is loaded."""
    require((folder / CONFIG).exists(), f"{folder} has no {CONFIG}, so it is not a PEFT adapter")
    settings = _settings(folder / CONFIG)
    base, rank = settings["base_model_name_or_path"] or "", settings["r"]
    if base and settings["revision"] and not Path(base).is_absolute():
        base += f"@{settings['revision']}"
    alpha = settings["lora_alpha"] * (math.sqrt(rank) if settings["use_rslora"] else 1.0)
    adapter = Adapter(address, folder, settings, base, rank, alpha, {}, {}, {})
    require((folder / WEIGHTS).exists(), f"{folder} lacks {WEIGHTS}; adapter_model.bin is a pickle, and is never read")
    pairs: dict[str, dict[str, ckpt.Stored]] = {}
    for key, stored in ckpt.index([folder / WEIGHTS]).items():
        is_usual = key.startswith(_PREFIX) and stored.dtype in ("F64", "F32", "F16", "BF16")
        require(is_usual, f"{folder / WEIGHTS}: the tensor {key} is not a weight as PEFT saves it")
        name = key.removeprefix(_PREFIX)
        if half := _HALF.fullmatch(name):
            pairs.setdefault(half[1], {})[half[2]] = stored
        elif name.endswith(_ROWS):
            module = name.removesuffix(_ROWS)
            adapter.rows[f"{module}.weight"] = _token_rows(adapter, module, stored)
        elif not re.search(r"\.(original_module|modules_to_save)\.", name):  # a saved module's spare copies
            adapter.whole[re.sub(r"\.(token_adapter|base_layer)(?=\.)", "", name)] = stored
    require(pairs, f"{folder / WEIGHTS} holds no adapter")
    pairs = _with_routed_names(adapter, pairs)
    adapter.low_rank.update({weight_of(module): _low_rank(adapter, module, pairs[module]) for module in pairs})
    return adapter


def digest(adapter: Adapter) -> str:
    """A digest of the adapter's tensors, and of the settings that say what they mean."""
    meaning = [adapter.alpha, *(adapter.settings.get(key) for key in ("modules_to_save", "trainable_token_indices"))]
    with open(adapter.folder / WEIGHTS, "rb") as file:
        return hashlib.file_digest(file, partial(hashlib.sha256, repr(meaning).encode())).hexdigest()[:16]


# Writing


def _is_within(name: str, modules: list[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def _saved_modules(trained: list[str]) -> list[str]:
    """The modules that PEFT has to save whole, because it cannot save a single trained weight other than a bias."""
    whole = [name for name in trained if not is_lora(name) and not name.endswith((".rows", ".bias"))]
    modules = sorted({name.rpartition(".")[0] for name in whole})
    return [module for module in modules if not _is_within(module, modules)]


def _adapted_modules(trained: list[str]) -> list[str]:
    """The modules whose adapters are written. In a module that is saved whole, the adapter is merged instead."""
    saved = _saved_modules(trained)
    return adapted_modules(name for name in trained if not _is_within(name, saved))


def can_hold(checkpoint: Path) -> bool:
    """Did the checkpoint train adapters, and can PEFT's format hold everything else that it trained?"""
    trained = list(ckpt.tensors(checkpoint, "params/"))
    has_only_adapters = all(is_lora(name) or name == SCORE for name in trained)
    return bool(_adapted_modules(trained)) and ckpt.read_info(checkpoint).get("fits_peft", has_only_adapters)


def _targets(adapted: list[str], info: dict[str, Any]) -> list[str]:
    """PEFT's `target_modules`: short names such as q_proj where those are exact, and full names otherwise."""
    kinds = sorted({name.split(".")[-1] for name in adapted})
    weights = [name for name in info["shapes"] if name.endswith(".weight")]
    in_every_block = len(adapted) == sum(name.split(".")[-2] in kinds for name in weights)
    # A short name would also match a projection in a tower or among the experts.
    is_ambiguous = info.get("carried") or any(".experts." in name for name in info["shapes"])
    return kinds if in_every_block and not is_ambiguous else adapted


def contents(
    checkpoint: Path, read_merged: Callable[[str, slice], Tensor], model_type: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A checkpoint's adapter as PEFT's tensors and settings. `read_merged` reads a weight with its adapter merged."""
    info, stored = ckpt.read_info(checkpoint), ckpt.tensors(checkpoint, "params/")
    saved, adapted = _saved_modules(list(stored)), _adapted_modules(list(stored))
    scores, routed = SCORE in stored, list(filter(is_routed, adapted))
    renamed: dict[str, str] = {}
    for weight, peft_name in _peft_names(routed).items():
        renamed.update(zip(lora_names(weight), lora_names(peft_name), strict=True))

    plain = [name for name in info["shapes"] if not is_lora(name) and not name.endswith(".rows")]
    in_saved = [name for name in plain if _is_within(name, saved)]
    tensors = {name: read_merged(name, slice(None)) for name in in_saved}
    tokens, has_biases = {}, False
    for name in [name for name in stored if not _is_within(name, saved)]:
        key, module = renamed.get(name, name), name.rpartition(".")[0]
        if name.endswith(".rows"):
            key, tokens[module] = module + _ROWS, info["trained_tokens"]
        elif name.endswith(".bias"):
            key, has_biases = f"{module}.base_layer.bias" if module in adapted else name, True
        tensors[key] = ckpt.read(stored[name])

    base, revision = info["base"], ""
    if not Path(base).is_absolute():
        base, _, revision = base.partition("@")
    rank = stored[lora_names(adapted[0])[0]].shape[0] // (info["shapes"][adapted[0]][0] if adapted[0] in routed else 1)
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if scores else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": info["lora_scale"] * rank,
        "target_modules": _targets([module for module in adapted if module not in routed], info),
        "modules_to_save": saved or None,
        "fan_in_fan_out": model_type == "gpt2",
    }
    # These are written only where they are needed, since an older PEFT does not know them all.
    if routed:
        settings["target_parameters"] = routed
    if tokens:
        settings["trainable_token_indices"] = tokens
    if has_biases:
        settings["bias"] = "all"
    embeddings = [name for name in in_saved if re.search(r"\.(embed_tokens|wte)\.weight$", name)]
    if embeddings and not scores and "lm_head.weight" not in info["shapes"]:
        tensors["lm_head.weight"] = tensors[embeddings[0]].clone()
        settings.update(modules_to_save=[*saved, "lm_head"], ensure_weight_tying=True)
    return {_PREFIX + name: tensor for name, tensor in tensors.items()}, settings
