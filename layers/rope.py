"""Rotary position embeddings: each pair of a head's channels is turned by its frequency times the position."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from grad import Batch


@dataclass(frozen=True)
class Llama3:
    """Slow waves are stretched by `factor`, fast ones are kept, and those between are blended."""

    factor: float
    low: float  # waves that turn less often than this in the original context are slow
    high: float  # and those that turn more often than this are fast
    context: float
    gain: float = 1.0

    def stretch(self, frequency: Tensor, base: float) -> Tensor:
        turns = self.context * frequency / (2 * math.pi)
        kept = ((turns - self.low) / (self.high - self.low)).clamp(0, 1)
        return kept * frequency + (1 - kept) * frequency / self.factor


@dataclass(frozen=True)
class Yarn:
    """As Llama 3's, but the blend is linear in a wave's index, and queries and keys are both multiplied by `gain`."""

    factor: float
    low: float
    high: float
    context: float
    gain: float
    whole_indices: bool = True

    def stretch(self, frequency: Tensor, base: float) -> Tensor:
        size = 2 * len(frequency)

        def index_of_wave_with(turns: float) -> float:
            return size * math.log(self.context / (2 * math.pi * turns)) / (2 * math.log(base))

        first, last = index_of_wave_with(self.high), index_of_wave_with(self.low)
        if self.whole_indices:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        stretched = ((torch.arange(len(frequency)) - first) / (last - first or 0.001)).clamp(0, 1)
        return (1 - stretched) * frequency + stretched * frequency / self.factor


Scaling = Llama3 | Yarn


@dataclass(frozen=True)
class Rope:
    size: int  # the channels of a head that are turned
    base: float = 10000.0
    scaling: Scaling | None = None

    def angles(self, batch: Batch) -> Tensor:
        positions_T = batch["positions"]
        return positions_T[:, None] * _frequencies(self, positions_T.device)

    def rotate(self, angles_TK: Tensor, *heads_THK: Tensor) -> list[Tensor]:
        """Channel k is paired with channel k + K / 2."""
        sin_left, sin_right = angles_TK.sin().chunk(2, -1)
        waves = [angles_TK.cos(), torch.cat([-sin_left, sin_right], -1)]
        if self.scaling and self.scaling.gain != 1:
            waves = [wave * self.scaling.gain for wave in waves]
        cos_T1K, signed_sin_T1K = (wave[:, None].to(heads_THK[0].dtype) for wave in waves)
        return [torch.addcmul(x * cos_T1K, x.roll(self.size // 2, -1), signed_sin_T1K) for x in heads_THK]


@cache
def _frequencies(rope: Rope, device: torch.device) -> Tensor:
    # A tensor that is made under a transform belongs to it, and must not be kept.
    with torch._C._DisableFuncTorch():
        frequency = 1.0 / rope.base ** (torch.arange(0, rope.size, 2).float() / rope.size)
        if rope.scaling:
            frequency = rope.scaling.stretch(frequency, rope.base)
        return torch.cat([frequency, frequency]).to(device)
