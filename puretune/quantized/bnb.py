"""A checkpoint that bitsandbytes has quantized: beside a weight's codes lie their scales, and a tensor of JSON."""

import json
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ckpt
from puretune.quantized.four_bits import Packable, library
from safeio import UserError, require

_STATE = ".quant_state.bitsandbytes__"
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_STORAGE = {"U8": torch.uint8, "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}  # of the codes
_BLOCKS = [2**power for power in range(5, 13)]


def is_used(config: dict[str, Any]) -> bool:
    settings = config.get("quantization_config")
    if not isinstance(settings, dict) or settings.get("quant_method") != "bitsandbytes":
        return False
    require(not settings.get("load_in_8bit"), "the model's config.json has load_in_8bit; only 4 bits are read")
    return True


def _bytes(stored: ckpt.Stored, first: int, end: int) -> Tensor:
    """Some bytes of a column, whatever type they are stored as. Past its end they are zeros."""
    dtype = _STORAGE[stored.dtype]
    rows = min(end // dtype.itemsize, stored.shape[0]) - first // dtype.itemsize
    part = ckpt.read_into(torch.empty(rows, *stored.shape[1:], dtype=dtype), stored, first // dtype.itemsize)
    part = part.flatten().view(torch.uint8)
    return F.pad(part, (0, end - first - len(part)))


def _scales(parts: dict[str, ckpt.Stored], state: dict[str, Any]) -> Tensor:
    scales = ckpt.read(parts["absmax"])
    if "nested_absmax" not in parts:
        return scales
    absmax, code = ckpt.read(parts["nested_absmax"]), ckpt.read(parts["nested_quant_map"])
    nested = library().QuantState(absmax, code=code, blocksize=state["nested_blocksize"], dtype=torch.float32)
    return library().dequantize_blockwise(scales.to(torch.uint8), nested) + state["nested_offset"]


def _blocks(
    parts: dict[str, ckpt.Stored], state: dict[str, Any], first: int, end: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    size = state["blocksize"] // 2
    codes = _bytes(parts["codes"], first * size, end * size).view(-1, size)
    return codes.to(device), _scales(parts, state)[first:end].to(device)


def _fit_together(parts: dict[str, ckpt.Stored], state: dict[str, Any]) -> bool:
    """bitsandbytes' kernels trust these sizes, and would read past the end of a tensor that is too short."""
    (outputs, inputs), codes = state["shape"], parts["codes"]
    blocks = math.ceil(outputs * inputs / state["blocksize"])
    checks = [
        all(type(size) is int and size > 0 for size in (outputs, inputs, state["blocksize"])),
        state["quant_type"] in ("nf4", "fp4") and state["blocksize"] in _BLOCKS,
        codes.shape == (math.ceil(outputs * inputs / 2) / _STORAGE[codes.dtype].itemsize, 1),
        parts["absmax"].shape == (blocks,),
        (parts["absmax"].dtype == "U8") == ("nested_absmax" in parts),
    ]
    if "nested_absmax" in parts:
        checks += [
            state["nested_blocksize"] in _BLOCKS and math.isfinite(state["nested_offset"]),
            parts["nested_absmax"].shape == (math.ceil(blocks / state["nested_blocksize"]),),
            parts["nested_quant_map"].shape == (256,),
        ]
    return all(checks)


def set_apart(stored: dict[str, ckpt.Stored], transposed: bool) -> tuple[dict[str, ckpt.Stored], dict[str, Packable]]:
    """The plain tensors, and the packed ones."""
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
