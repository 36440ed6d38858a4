"""Write weights, a config and a tokenizer as transformers reads them."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import ckpt
import families
from puretune import hf, vocab
from safeio import require, to_json, write_json


def _has_one_rope(config: dict[str, Any]) -> bool:
    if config.get("model_type") in ("llama", "mistral", "qwen2", "qwen3"):
        return True
    stated = config.get("rope_parameters") or {}  # the other families have defaults of their own
    return (
        config.get("model_type") in families.model_types()
        and "rope_theta" in stated
        and "partial_rotary_factor" not in stated
    )


def small_files(source: hf.Source, template: str | None, stops: list[int]) -> dict[str, bytes]:
    """The source's config and tokenizer, with the template and stop tokens that are being trained."""
    config = source.json("config.json")
    if _has_one_rope(config):  # as transformers 4 and 5 each read it
        rope = families.rope_settings(config)
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = None if rope["rope_type"] == "default" else scaling
    return vocab.as_trained(source.files | {"config.json": to_json(config).encode()}, template, stops)


def checked_cast(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    require(ckpt.is_finite(weight), f"the weight {name} is not finite, so nothing is exported")
    cast = weight.to(dtype)
    require(
        ckpt.is_finite(cast),
        f"the weight {name} is too large for {str(dtype).removeprefix('torch.')}, so nothing is exported. The "
        "checkpoint is whole: give bfloat16 or float32 to --ckpt.export-dtype, or to export.py's --dtype.",
    )
    return cast


def write_weights(
    weights: Iterable[tuple[str, Tensor]],
    folder: Path,
    dtype: torch.dtype,
    limit: int = ckpt.FILE_BYTES,
    dtypes: Mapping[str, str] = {},
    carried: Collection[str] = (),
) -> None:
    """Write named tensors as transformers does. A file's worth of them is in memory at a time.

    Those in `dtypes` have a type of their own. `carried` ones need not be finite: a tower may store open bounds.
    """

    def converted(name: str, weight: Tensor) -> Tensor:
        its_dtype = getattr(torch, dtypes[name]) if name in dtypes else dtype
        if name in carried and not ckpt.is_finite(weight):
            return weight.to(its_dtype)
        return checked_cast(name, weight, its_dtype)

    cast = ((name, converted(name, weight)) for name, weight in weights)
    shards, size = [], 0
    for i, group in enumerate(ckpt.in_files(cast, limit)):
        save_file(group, folder / str(i), {"format": "pt"})
        shards.append(list(group))
        size += sum(weight.nbytes for weight in group.values())
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places = {}
    for i, names in enumerate(shards):
        file = f"model-{i + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(i)).rename(folder / file)
        places.update(dict.fromkeys(names, file))
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})
