"""FP8 as Qwen publishes it: each block of a matrix has a scale. Mistral's have one scale for a whole matrix."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ckpt
from safeio import require

_SCALES = "_scale_inv"  # in spite of its name, it multiplies


class Packed(NamedTuple):
    numbers: ckpt.Stored  # a matrix, or one for each expert
    scales: ckpt.Stored
    block: tuple[int, ...]  # its size along each dimension

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape

    def read(self, rows: slice) -> Tensor:
        scales = ckpt.read(self.scales).view(_counts(self.shape, self.block))
        for dimension, (length, size) in enumerate(zip(self.shape, self.block, strict=True)):
            places = torch.arange(length)[slice(None) if dimension else rows]
            scales = scales.index_select(dimension, places // size)
        return ckpt.read(self.numbers, rows).mul_(scales)


def _counts(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """The last block along a dimension may be short."""
    return tuple(math.ceil(length / size) for length, size in zip(shape, block, strict=True))


def is_used(config: dict[str, Any]) -> bool:
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == "fp8"


def set_apart(
    stored: dict[str, ckpt.Stored], config: dict[str, Any]
) -> tuple[dict[str, ckpt.Stored], dict[str, Packed]]:
    """The plain tensors, and those in FP8. Scales for activations are of no use to us, and are left out."""
    block = config["quantization_config"].get("weight_block_size")
    is_a_block = isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    require(is_a_block or block is None, f"the model's config.json: weight_block_size cannot be {block!r:.80}")
    plain, packed = {name: where for name, where in stored.items() if not name.endswith("activation_scale")}, {}
    for name in [name for name, where in plain.items() if where.dtype == "F8_E4M3" or name + _SCALES in plain]:
        require(name + _SCALES in plain, f"the model lacks the tensor {name}{_SCALES}")
        numbers, scales = plain.pop(name), plain.pop(name + _SCALES)
        sizes = (*[1] * (len(numbers.shape) - 2), *(block or numbers.shape[-2:]))
        fits = numbers.dtype == "F8_E4M3" and len(numbers.shape) >= 2 and scales.dtype in ("F32", "BF16", "F16")
        fits = fits and (
            scales.shape == _counts(numbers.shape, sizes)
            or math.prod(scales.shape) == math.prod(_counts(numbers.shape, sizes)) == 1
        )
        require(fits, f"the tensors {name} and {name}{_SCALES} are not FP8 with a scale for each block of {sizes}")
        packed[name] = Packed(numbers, scales, sizes)
    return plain, packed
