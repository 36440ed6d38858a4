"""Weights in four bits, as bitsandbytes packs them: two numbers in a byte, and a scale for each block of numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import parallel
from safeio import UserError

_BLOCK = 64  # bitsandbytes' default. With a float32 scale, a number takes 4.5 bits.
_PIECE = 2**22  # numbers packed at a time

Blocks = Callable[[int, int, torch.device], tuple[Tensor, Tensor]]  # (first block, end block) -> their codes and scales
Factors = tuple[Tensor, Tensor]  # two matrices whose product is a low-rank update


def library() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError:
        raise UserError("4-bit weights need bitsandbytes: pip install 'bitsandbytes>=0.50'") from None
    return functional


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
    blocks: Blocks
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


def _rounded(
    read_rows: Callable[[slice], Tensor], row: int, first: int, end: int, device: torch.device
) -> tuple[Tensor, Tensor]:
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

    def blocks(first: int, end: int, device: torch.device) -> tuple[Tensor, Tensor]:
        parts = [piece.blocks(0, each, device) for piece in pieces[first // each : end // each]]
        return torch.cat([codes for codes, _ in parts]), torch.cat([scales for _, scales in parts])

    return like._replace(shape=shape, blocks=blocks)
