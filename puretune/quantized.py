"""Quantized weights: FP8, MXFP4 and bitsandbytes' 4 bits are read from files, and 4-bit ones stay packed in memory.

In each format, one weight is stored as several tensors. These are checked against each other, and then stand behind one
object that has the weight's `shape` and can `read` its rows in float32.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import ckpt
import parallel
from safeio import import_extra, require

# Four bits in memory, as bitsandbytes packs them: two numbers in a byte, and a scale for each block of numbers

_BLOCK = 64  # bitsandbytes' default. With a float32 scale, a number takes 4.5 bits.
_PIECE = 2**22  # numbers packed at a time

_Blocks = tuple[Tensor, Tensor]  # some blocks' codes, and their scales
Factors = tuple[Tensor, Tensor]  # two matrices whose product is a low-rank update


def library() -> Any:
    return import_extra("bitsandbytes", "a weight in 4 bits", "'bitsandbytes>=0.50'").functional


def _unpacked(codes: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """Unpack whole blocks into a flat tensor."""
    blocks, size = len(codes), 2 * codes.shape[1]
    state = library().QuantState(scales, torch.Size([blocks, size]), blocksize=size, quant_type=kind, dtype=dtype)
    return library().dequantize_4bit(codes.view(-1, 1), state).view(-1)


@dataclass(frozen=True, eq=False)
class Packed:
    """A frozen weight on its device. It stands in for a tensor until `to` unpacks it for a stage."""

    codes: Tensor  # (blocks, bytes of a block)
    scales: Tensor  # (blocks,)
    shape: torch.Size
    kind: str
    transposed: bool
    added: tuple[Factors, ...]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + sum(left.nbytes + right.nbytes for left, right in self.added)

    def numel(self) -> int:
        return self.shape.numel()

    def to(self, dtype: torch.dtype) -> Tensor:
        numbers = _unpacked(self.codes, self.scales, self.kind, torch.float32 if self.added else dtype)[: self.numel()]
        weight = numbers.view(self.shape[::-1]).T if self.transposed else numbers.view(self.shape)
        for left, right in self.added:
            (weight.addmm_ if weight.ndim == 2 else weight.baddbmm_)(left, right)
        return weight.to(dtype)


class Packable(NamedTuple):
    """A weight in four bits that is not loaded yet."""

    shape: tuple[int, ...]
    blocks: Callable[[int, int, torch.device], _Blocks]  # reads from a first block up to an end block
    transposed: bool = False  # the weight's transpose is packed, as transformers does for GPT-2
    block: int = _BLOCK
    kind: str = "nf4"
    added: tuple[Callable[[], Factors], ...] = ()  # merged adapters, kept apart since 4 bits would round them away

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.shape) / self.block) * (self.block // 2 + 4)

    def read(self, rows: slice) -> Tensor:
        """Some rows, unpacked to float32 on the CPU.

        They are rounded on the device that this process trains on, since another device's kernel may round differently.
        """
        first_row, end_row, _ = rows.indices(self.shape[0])
        device = parallel.find_world().device
        if self.transposed or end_row <= first_row:
            return load(self, device).to(torch.float32)[rows].contiguous().cpu()
        first, end = _blocks_around(self, first_row, end_row)
        numbers = _unpacked(*self.blocks(first, end, device), self.kind, torch.float32).cpu()
        row, skipped = math.prod(self.shape[1:]), first * self.block
        return numbers[first_row * row - skipped : end_row * row - skipped].view(-1, *self.shape[1:])


def _blocks_around(packable: Packable, first_row: int, end_row: int) -> tuple[int, int]:
    row = math.prod(packable.shape[1:])
    return first_row * row // packable.block, math.ceil(end_row * row / packable.block)


def load(packable: Packable, device: torch.device) -> Packed:
    """Put a weight on its device, a few rows at a time. For the meta device nothing is read."""
    rows = packable.shape[0]
    _, count = _blocks_around(packable, 0, rows)
    codes = torch.empty(count, packable.block // 2, dtype=torch.uint8, device=device)
    scales = torch.empty(count, device=device)
    step = rows if packable.transposed else max(_PIECE // math.prod(packable.shape[1:]), 1)
    added: list[Factors] = []
    if device.type != "meta":
        for start in range(0, rows, step):
            first, end = _blocks_around(packable, start, min(start + step, rows))
            codes[first:end], scales[first:end] = packable.blocks(first, end, device)
        added = [(left.to(device), right.to(device)) for left, right in (factors() for factors in packable.added)]
    return Packed(codes, scales, torch.Size(packable.shape), packable.kind, packable.transposed, tuple(added))


def _rounded(read_rows: Callable[[slice], Tensor], row: int, first: int, end: int, device: torch.device) -> _Blocks:
    first_row, end_row = first * _BLOCK // row, math.ceil(end * _BLOCK / row)
    count = (end - first) * _BLOCK
    numbers = read_rows(slice(first_row, end_row)).flatten()[first * _BLOCK - first_row * row :][:count]
    numbers = F.pad(numbers.to(device), (0, count - len(numbers)))  # the last block may be short
    codes, state = library().quantize_4bit(numbers, blocksize=_BLOCK, quant_type="nf4")
    return codes.view(end - first, -1), state.absmax


def rounding(read_rows: Callable[[slice], Tensor], shape: tuple[int, ...], transposed: bool) -> Packable:
    """A weight that is rounded to NF4 as it is loaded."""
    if transposed:
        return Packable(shape, partial(_rounded, lambda rows: read_rows(slice(None)).T[rows], shape[0]), transposed)
    return Packable(shape, partial(_rounded, read_rows, math.prod(shape[1:])))


def joined(pieces: Sequence[Packable], shape: tuple[int, ...]) -> Packable | None:
    """Join the matrices of a layer's experts into one weight. None if their 4-bit blocks do not line up.

    One adapter covers all the experts, so every piece has the same `added`.
    """
    like = pieces[0]
    each, rest = divmod(math.prod(like.shape), like.block)
    if rest or any((piece.block, piece.kind, piece.added) != (like.block, like.kind, like.added) for piece in pieces):
        return None

    def blocks(first: int, end: int, device: torch.device) -> _Blocks:
        parts = [piece.blocks(0, each, device) for piece in pieces[first // each : end // each]]
        return torch.cat([codes for codes, _ in parts]), torch.cat([scales for _, scales in parts])

    return like._replace(shape=shape, blocks=blocks)


# A folder's quantized weights


class _Unpackable(NamedTuple):
    """A weight that can only be used unpacked."""

    shape: tuple[int, ...]
    read: Callable[[slice], Tensor]


_Tensors = dict[str, ckpt.Stored]
_Split = tuple[_Tensors, Mapping[str, _Unpackable | Packable]]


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


def split(folder: Path, stored: _Tensors, config: dict[str, Any]) -> _Split:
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


def _read_fp8(numbers: ckpt.Stored, scales: ckpt.Stored, block: Sequence[int], rows: slice) -> Tensor:
    """`numbers` is a matrix, or one for each expert. `block` is a block's size along each of its dimensions."""
    factors = ckpt.read(scales)
    factors = factors.view([1] * len(block)) if factors.numel() == 1 else factors
    for dimension, (length, size) in enumerate(zip(numbers.shape, block, strict=True)):
        places = torch.arange(length)[slice(None) if dimension else rows]
        factors = factors.index_select(dimension, places // size)
    return ckpt.read(numbers, rows).mul_(factors)


def _split_fp8(stored: _Tensors, block: Any) -> _Split:
    """The scales for activations are left out, since activations are never quantized here."""
    is_a_block = isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    require(is_a_block or block is None, f"the model's config.json: weight_block_size cannot be {block!r:.80}")
    plain, packed = {name: where for name, where in stored.items() if not name.endswith("activation_scale")}, {}
    for name in [name for name, where in plain.items() if where.dtype == "F8_E4M3" or name + _SCALES in plain]:
        require(name + _SCALES in plain, f"the model lacks the tensor {name}{_SCALES}")
        numbers, scales = plain.pop(name), plain.pop(name + _SCALES)
        sizes = (*[1] * (len(numbers.shape) - 2), *(block or numbers.shape[-2:]))
        misfit = f"the tensors {name} and {name}{_SCALES} are not FP8 with a scale for each block of {sizes}"
        has_the_dtypes = numbers.dtype == "F8_E4M3" and scales.dtype in ("F32", "BF16", "F16")
        require(has_the_dtypes and len(numbers.shape) >= 2, misfit)
        counts = tuple(math.ceil(length / size) for length, size in zip(numbers.shape, sizes, strict=True))
        require(scales.shape == counts or math.prod(scales.shape) == math.prod(counts) == 1, misfit)
        packed[name] = _Unpackable(numbers.shape, partial(_read_fp8, numbers, scales, sizes))
    return plain, packed


# MXFP4, in which gpt-oss's experts are published. Each 32 numbers of four bits share a scale that is a power of two.

_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]  # by the low three bits; the fourth bit is the sign
_EXPONENT_BIAS = 127


def _read_mxfp4(blocks: ckpt.Stored, scales: ckpt.Stored, shape: tuple[int, ...], rows: slice) -> Tensor:
    """A row is an expert. They are unpacked one at a time, to save memory."""
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
    experts = range(shape[0])[rows]
    unpacked = torch.empty(len(experts), *shape[1:])
    for matrix, expert in zip(unpacked, experts, strict=True):
        codes, exponents = (ckpt.read(stored, slice(expert, expert + 1))[0].int() for stored in (blocks, scales))
        numbers = values[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]  # a byte's low half comes first
        matrix.copy_(torch.ldexp(numbers, exponents[..., None] - _EXPONENT_BIAS).flatten(1).T)
    return unpacked


def _split_mxfp4(stored: _Tensors) -> _Split:
    plain, packed = dict(stored), {}
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        require(f"{name}_scales" in plain, f"the model lacks the tensor {name}_scales")
        blocks, scales = plain.pop(f"{name}_blocks"), plain.pop(f"{name}_scales")
        fits = len(blocks.shape) == 4 and blocks.shape[:3] == scales.shape and blocks.dtype == scales.dtype == "U8"
        require(fits, f"the tensors {name}_blocks and {name}_scales are not MXFP4")
        experts, outputs, groups, group_bytes = blocks.shape
        shape = (experts, 2 * groups * group_bytes, outputs)
        packed[name] = _Unpackable(shape, partial(_read_mxfp4, blocks, scales, shape))
    return plain, packed


# bitsandbytes' files. A weight has a tensor of codes, tensors for their scales, and a tensor that holds JSON.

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


def _blocks(parts: _Tensors, state: dict[str, Any], first: int, end: int, device: torch.device) -> _Blocks:
    scales = ckpt.read(parts["absmax"])
    if "nested_absmax" in parts:  # the scales are quantized too
        absmax, code = ckpt.read(parts["nested_absmax"]), ckpt.read(parts["nested_quant_map"])
        nested = library().QuantState(absmax, code=code, blocksize=state["nested_blocksize"], dtype=torch.float32)
        scales = library().dequantize_blockwise(scales.to(torch.uint8), nested) + state["nested_offset"]
    size = state["blocksize"] // 2
    codes = _bytes(parts["codes"], first * size, end * size).view(-1, size)
    return codes.to(device), scales[first:end].to(device)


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


def _split_bnb(stored: _Tensors, transposed: bool) -> _Split:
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
        require(is_whole, f"{stored[key].pieces[0][0]}: the tensors of {name} are not a whole 4-bit weight")
        is_transposed = transposed and name.startswith("transformer.")
        shape = tuple(state["shape"][::-1] if is_transposed else state["shape"])
        blocks = partial(_blocks, parts, state)
        packed[name] = Packable(shape, blocks, is_transposed, state["blocksize"], state["quant_type"])
    return plain, packed
