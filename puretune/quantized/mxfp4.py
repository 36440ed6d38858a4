"""MXFP4, in which gpt-oss's experts are published: each 32 numbers of four bits share a power of two."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import ckpt
from safeio import require

_SIZES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]  # of the low three bits; the fourth is the sign
_EXPONENT_BIAS = 127


class Packed(NamedTuple):
    blocks: ckpt.Stored  # (experts, outputs, inputs / 32, 16) bytes; a byte's low half comes first
    scales: ckpt.Stored  # (experts, outputs, inputs / 32) exponents

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, groups, size = self.blocks.shape
        return experts, 2 * groups * size, outputs

    def read(self, rows: slice) -> Tensor:
        """Some experts, unpacked one at a time."""
        values = torch.tensor([*_SIZES, *(-size for size in _SIZES)])
        experts = range(self.shape[0])[rows]
        unpacked = torch.empty(len(experts), *self.shape[1:])
        for matrix, expert in zip(unpacked, experts, strict=True):
            codes, exponents = (ckpt.read(stored, slice(expert, expert + 1))[0].int() for stored in self)
            numbers = values[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
            matrix.copy_(torch.ldexp(numbers, exponents[..., None] - _EXPONENT_BIAS).flatten(1).T)
        return unpacked


def is_used(config: dict[str, Any]) -> bool:
    settings = config.get("quantization_config")
    is_mxfp4 = isinstance(settings, dict) and settings.get("quant_method") == "mxfp4"
    return is_mxfp4 and config.get("model_type") == "gpt_oss"


def set_apart(stored: dict[str, ckpt.Stored]) -> tuple[dict[str, ckpt.Stored], dict[str, Packed]]:
    """The plain tensors, and the packed ones by the names that they have once unpacked."""
    plain, packed = dict(stored), {}
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        require(f"{name}_scales" in plain, f"the model lacks the tensor {name}_scales")
        blocks, scales = plain.pop(f"{name}_blocks"), plain.pop(f"{name}_scales")
        fits = len(blocks.shape) == 4 and blocks.shape[:3] == scales.shape and blocks.dtype == scales.dtype == "U8"
        require(fits, f"the tensors {name}_blocks and {name}_scales are not MXFP4")
        packed[name] = Packed(blocks, scales)
    return plain, packed
