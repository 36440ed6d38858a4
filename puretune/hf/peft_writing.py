"""Write what a LoRA checkpoint has trained as a PEFT adapter."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

import ckpt
from layers.weight_names import SCORE, adapted_modules, is_lora, is_routed, lora_names
from puretune.hf.peft_folder import PREFIX, ROWS, peft_names

_HEAD = "lm_head"


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _is_within(name: str, modules: list[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def _saved_modules(trained: list[str]) -> list[str]:
    """PEFT saves whole modules, and only biases by themselves."""
    whole = [name for name in trained if not is_lora(name) and not name.endswith((".rows", ".bias"))]
    modules = sorted({_module(name) for name in whole})
    return [module for module in modules if not _is_within(module, modules)]


def _kept_apart(trained: list[str]) -> list[str]:
    """The modules whose adapters are written. A saved module cannot have an adapter too, so there it is merged."""
    saved = _saved_modules(trained)
    return adapted_modules(name for name in trained if not _is_within(name, saved))


def is_possible(checkpoint: Path) -> bool:
    """Were adapters trained, and nothing that PEFT would have no place for?"""
    trained = list(ckpt.tensors(checkpoint, "params/"))
    has_only_adapters = all(is_lora(name) or name == SCORE for name in trained)
    return bool(_kept_apart(trained)) and ckpt.read_info(checkpoint).get("fits_peft", has_only_adapters)


def _targets(adapted: list[str], info: dict[str, Any]) -> list[str]:
    kinds = sorted({name.split(".")[-1] for name in adapted})
    weights = [name for name in info["shapes"] if name.endswith(".weight")]
    in_every_block = len(adapted) == sum(name.split(".")[-2] in kinds for name in weights)
    # By its last word, PEFT would also find a projection in a tower or among the experts.
    is_ambiguous = info.get("carried") or any(".experts." in name for name in info["shapes"])
    return kinds if in_every_block and not is_ambiguous else adapted


def contents(
    checkpoint: Path, read_merged: Callable[[str, slice], Tensor], model_type: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the settings. `read_merged` gives a weight's rows with any adapter merged in."""
    info, stored = ckpt.read_info(checkpoint), ckpt.tensors(checkpoint, "params/")
    saved, adapted = _saved_modules(list(stored)), _kept_apart(list(stored))
    scores, routed = SCORE in stored, list(filter(is_routed, adapted))
    renamed = {
        ours: theirs for pair in peft_names(routed).items() for ours, theirs in zip(*map(lora_names, pair), strict=True)
    }

    plain = [name for name in info["shapes"] if not is_lora(name) and not name.endswith(".rows")]
    in_saved = [name for name in plain if _is_within(name, saved)]
    tensors = {name: read_merged(name, slice(None)) for name in in_saved}
    tokens, has_biases = {}, False
    for name in [name for name in stored if not _is_within(name, saved)]:
        key, module = renamed.get(name, name), _module(name)
        if name.endswith(".rows"):
            key, tokens[module] = module + ROWS, info["trained_tokens"]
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
    if embeddings and not scores and f"{_HEAD}.weight" not in info["shapes"]:
        tensors[f"{_HEAD}.weight"] = tensors[embeddings[0]].clone()
        settings.update(modules_to_save=[*saved, _HEAD], ensure_weight_tying=True)
    return {PREFIX + name: tensor for name, tensor in tensors.items()}, settings
