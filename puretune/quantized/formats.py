"""Read the quantized weights in a Hugging Face folder: FP8, MXFP4, and bitsandbytes' 4 bits.

In each format, one weight is stored as several tensors. These are checked against each other, and then stand behind one
object that has the weight's `shape` and can `read` its rows in float32.
"""

import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import ckpt
from puretune.quantized.four_bits import Packable, library
from safeio import UserError, require

_Tensors = dict[str, ckpt.Stored]


def method_of(config: dict[str, Any]) -> str | None:
    """The config's `quant_method`, if it is one that we read. `families.from_config` refuses the others."""
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return None
    method = settings.get("quant_method")
    if method == "bitsandbytes":
        require(not settings.get("load_in_8bit"), "the model's config.json has load_in_8bit; only 4 bits are read")
    is_read = method in ("fp8", "bitsandbytes") or (method == "mxfp4" and config.get("model_type") == "gpt_oss")
    return method if is_read else None


def split(
    folder: Path, stored: _Tensors, config: dict[str, Any]
) -> tuple[_Tensors, Mapping[str, "_Fp8 | _Mxfp4 | Packable"]]:
    """A model's plain tensors, and its quantized weights under the names that they have once unpacked."""
    # Older NVFP4 models do not say so in their config, so the names of their scales are checked too.
    has_nvfp4_scales = any(name.endswith((".weight_scale_2", ".weight_global_scale")) for name in stored)
    is_nvfp4 = has_nvfp4_scales or "nvfp4" in json.dumps(config.get("quantization_config")).lower()
    require(not is_nvfp4, f"{folder} is quantized to NVFP4, which is not implemented; use its bfloat16 or FP8 version")
    match method_of(config):
        case "fp8":
            return _split_fp8(stored, config["quantization_config"].get("weight_block_size"))
        case "mxfp4":
            return _split_mxfp4(stored)
        case "bitsandbytes":
            return _split_bnb(stored, transposed=config.get("model_type") == "gpt2")
    return stored, {}


# FP8. Qwen's models have a scale for each block of a matrix, and Mistral's have one for the whole matrix.

_SCALES = "_scale_inv"  # in spite of this name, the numbers are multiplied by it


class _Fp8(NamedTuple):
    numbers: ckpt.Stored  # a matrix, or one for each expert
    scales: ckpt.Stored
    block: tuple[int, ...]  # its size along each dimension

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape

    def read(self, rows: slice) -> Tensor:
        scales = ckpt.read(self.scales).view(_block_counts(self.shape, self.block))
        for dimension, (length, size) in enumerate(zip(self.shape, self.block, strict=True)):
            places = torch.arange(length)[slice(None) if dimension else rows]
            scales = scales.index_select(dimension, places // size)
        return ckpt.read(self.numbers, rows).mul_(scales)


def _block_counts(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """How many blocks there are along each dimension. The last block may be short."""
    return tuple(math.ceil(length / size) for length, size in zip(shape, block, strict=True))


def _split_fp8(stored: _Tensors, block: Any) -> tuple[_Tensors, dict[str, _Fp8]]:
    """The scales for activations are left out, since activations are never quantized here."""
    is_a_block = isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    require(is_a_block or block is None, f"the model's config.json: weight_block_size cannot be {block!r:.80}")
    plain, packed = {name: where for name, where in stored.items() if not name.endswith("activation_scale")}, {}
    for name in [name for name, where in plain.items() if where.dtype == "F8_E4M3" or name + _SCALES in plain]:
        require(name + _SCALES in plain, f"the model lacks the tensor {name}{_SCALES}")
        numbers, scales = plain.pop(name), plain.pop(name + _SCALES)
        sizes = (*[1] * (len(numbers.shape) - 2), *(block or numbers.shape[-2:]))
        fits = numbers.dtype == "F8_E4M3" and len(numbers.shape) >= 2 and scales.dtype in ("F32", "BF16", "F16")
        fits = fits and (
            scales.shape == _block_counts(numbers.shape, sizes)
            or math.prod(scales.shape) == math.prod(_block_counts(numbers.shape, sizes)) == 1
        )
        require(fits, f"the tensors {name} and {name}{_SCALES} are not FP8 with a scale for each block of {sizes}")
        packed[name] = _Fp8(numbers, scales, sizes)
    return plain, packed


# MXFP4, in which gpt-oss's experts are published. Each 32 numbers of four bits share a scale that is a power of two.

_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]  # by the low three bits; the fourth bit is the sign
_EXPONENT_BIAS = 127


class _Mxfp4(NamedTuple):
    blocks: ckpt.Stored  # (experts, outputs, inputs / 32, 16) bytes; a byte's low half comes first
    scales: ckpt.Stored  # (experts, outputs, inputs / 32) exponents

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, groups, size = self.blocks.shape
        return experts, 2 * groups * size, outputs

    def read(self, rows: slice) -> Tensor:
        """A row is an expert. They are unpacked one at a time, to save memory."""
        values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
        experts = range(self.shape[0])[rows]
        unpacked = torch.empty(len(experts), *self.shape[1:])
        for matrix, expert in zip(unpacked, experts, strict=True):
            codes, exponents = (ckpt.read(stored, slice(expert, expert + 1))[0].int() for stored in self)
            numbers = values[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
            matrix.copy_(torch.ldexp(numbers, exponents[..., None] - _EXPONENT_BIAS).flatten(1).T)
        return unpacked


def _split_mxfp4(stored: _Tensors) -> tuple[_Tensors, dict[str, _Mxfp4]]:
    plain, packed = dict(stored), {}
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        require(f"{name}_scales" in plain, f"the model lacks the tensor {name}_scales")
        blocks, scales = plain.pop(f"{name}_blocks"), plain.pop(f"{name}_scales")
        fits = len(blocks.shape) == 4 and blocks.shape[:3] == scales.shape and blocks.dtype == scales.dtype == "U8"
        require(fits, f"the tensors {name}_blocks and {name}_scales are not MXFP4")
        packed[name] = _Mxfp4(blocks, scales)
    return plain, packed


# bitsandbytes' 4 bits. A weight has a tensor of codes, tensors for their scales, and a tensor that holds JSON.

_STATE = ".quant_state.bitsandbytes__"
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_CODE_DTYPES = {"U8": torch.uint8, "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_BLOCK_SIZES = [2**power for power in range(5, 13)]


def _bytes(stored: ckpt.Stored, first: int, end: int) -> Tensor:
    """A range of bytes of a one-column tensor, whatever its dtype. Zeros are added past the tensor's end."""
    dtype = _CODE_DTYPES[stored.dtype]
    rows = min(end // dtype.itemsize, stored.shape[0]) - first // dtype.itemsize
    part = ckpt.read_into(torch.empty(rows, *stored.shape[1:], dtype=dtype), stored, first // dtype.itemsize)
    part = part.flatten().view(torch.uint8)
    return F.pad(part, (0, end - first - len(part)))


def _scales(parts: _Tensors, state: dict[str, Any]) -> Tensor:
    scales = ckpt.read(parts["absmax"])
    if "nested_absmax" not in parts:
        return scales
    absmax, code = ckpt.read(parts["nested_absmax"]), ckpt.read(parts["nested_quant_map"])
    nested = library().QuantState(absmax, code=code, blocksize=state["nested_blocksize"], dtype=torch.float32)
    return library().dequantize_blockwise(scales.to(torch.uint8), nested) + state["nested_offset"]


def _blocks(
    parts: _Tensors, state: dict[str, Any], first: int, end: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    size = state["blocksize"] // 2
    codes = _bytes(parts["codes"], first * size, end * size).view(-1, size)
    return codes.to(device), _scales(parts, state)[first:end].to(device)


def _fit_together(parts: _Tensors, state: dict[str, Any]) -> bool:
    """bitsandbytes' kernels trust these sizes, and would read past the end of a tensor that is too short."""
    (outputs, inputs), codes = state["shape"], parts["codes"]
    blocks = math.ceil(outputs * inputs / state["blocksize"])
    checks = [
        all(type(size) is int and size > 0 for size in (outputs, inputs, state["blocksize"])),
        state["quant_type"] in ("nf4", "fp4") and state["blocksize"] in _BLOCK_SIZES,
        codes.shape == (math.ceil(outputs * inputs / 2) / _CODE_DTYPES[codes.dtype].itemsize, 1),
        parts["absmax"].shape == (blocks,),
        (parts["absmax"].dtype == "U8") == ("nested_absmax" in parts),
    ]
    if "nested_absmax" in parts:
        checks += [
            state["nested_blocksize"] in _BLOCK_SIZES and math.isfinite(state["nested_offset"]),
            parts["nested_absmax"].shape == (math.ceil(blocks / state["nested_blocksize"]),),
            parts["nested_quant_map"].shape == (256,),
        ]
    return all(checks)


def _split_bnb(stored: _Tensors, transposed: bool) -> tuple[_Tensors, dict[str, Packable]]:
    library()  # if it is missing, say so before the run starts
    plain, packed = dict(stored), {}
    for key in [key for key in stored if _STATE in key]:
        name = key.partition(_STATE)[0]
        try:
            parts = {part: plain.pop(f"{name}.{part}") for part in _PARTS if f"{name}.{part}" in plain}
            parts["codes"] = plain.pop(name)
            state = json.loads(ckpt.read(plain.pop(key)).to(torch.uint8).numpy().tobytes())
            is_whole = _fit_together(parts, state)
        except (KeyError, TypeError, ValueError, ArithmeticError, RecursionError):
            is_whole = False
        if not is_whole:
            raise UserError(f"{stored[key].pieces[0][0]}: the tensors of {name} are not a whole 4-bit weight")
        is_transposed = transposed and name.startswith("transformer.")
        shape = tuple(state["shape"][::-1] if is_transposed else state["shape"])
        blocks = partial(_blocks, parts, state)
        packed[name] = Packable(shape, blocks, is_transposed, state["blocksize"], state["quant_type"])
    return plain, packed
