"""Rotary position embeddings: each pair of a head's channels is turned by its frequency times the position."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from grad import Batch
from layers.fast import elementwise
from layers.weights import constant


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


@dataclass(frozen=True)
class Stretched:
    """Each wave is stretched by a factor of its own. One with an infinite factor stands still."""

    factors: tuple[float, ...]
    gain: float = 1.0

    def stretch(self, frequency: Tensor, base: float) -> Tensor:
        return frequency / torch.tensor(self.factors)


@dataclass(frozen=True)
class LongRope:
    """One set of factors for a sequence that fits the original context, and another for a longer one."""

    short: Stretched
    long: Stretched
    context: int
    gain: float


@dataclass(frozen=True)
class Dynamic:
    """The base grows with the length of a sequence, once that is more than the context."""

    factor: float
    context: int
    gain: float = 1.0


Scaling = Llama3 | Yarn | Stretched | LongRope | Dynamic


@dataclass(frozen=True)
class Rope:
    size: int  # this many of a head's channels, the first, are turned
    base: float = 10000.0
    scaling: Scaling | None = None
    axes: tuple[int, ...] = ()  # for each wave, which of a token's coordinates it follows where there are pictures

    def reach(self, length: int) -> int:
        """The least length that gives a sequence the same frequencies as this one does."""
        if isinstance(self.scaling, LongRope | Dynamic) and length > self.scaling.context:
            return length if isinstance(self.scaling, Dynamic) else self.scaling.context + 1
        return 0

    def angles(self, batch: Batch) -> Tensor:
        positions_T1, scaling = batch["positions"][:, None], self.scaling
        if not isinstance(scaling, LongRope | Dynamic):
            if self.axes and "coordinates" in batch:
                positions_TK = batch["coordinates"][:, constant(self.axes * 2, positions_T1.device)]
                return positions_TK * _frequencies(self, positions_T1.device)
            return positions_T1 * _frequencies(self, positions_T1.device)

        def frequencies(fixed: Stretched | None) -> Tensor:
            return _frequencies(replace(self, scaling=fixed), positions_T1.device)

        # A token that is being decoded is the last of its sequence.
        length_T1 = batch["reach"][:, None] if "reach" in batch else positions_T1 + 1
        if isinstance(scaling, LongRope):
            is_long_T1 = length_T1 > scaling.context
            return positions_T1 * torch.where(is_long_T1, frequencies(scaling.long), frequencies(scaling.short))
        growth_T1 = 1 + scaling.factor * (length_T1 / scaling.context - 1).clamp(min=0)
        slowness_K = torch.linspace(0, 1, self.size // 2, device=positions_T1.device).repeat(2)
        return positions_T1 * (frequencies(None) / growth_T1**slowness_K)

    def waves(self, angles_TK: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """The cosines and the signed sines, each (T, 1, K)."""
        sin_left, sin_right = angles_TK.sin().chunk(2, -1)
        waves = [angles_TK.cos(), torch.cat([-sin_left, sin_right], -1)]
        if self.scaling and self.scaling.gain != 1:
            waves = [wave * self.scaling.gain for wave in waves]
        return [wave[:, None].to(dtype) for wave in waves]

    def made_once(self, batch: Batch, dtype: torch.dtype) -> Any:
        """For decoding: what `rotate` takes in place of the angles, so that all layers share the work on those."""
        return self.waves(self.angles(batch), dtype)

    def rotate(self, angles_TK: Any, *heads_THK: Tensor, staged: bool = False) -> list[Tensor]:
        """Channel k is paired with channel k + K / 2. If `staged`, the fast path may take over."""
        is_made = isinstance(angles_TK, list)
        cos_T1K, signed_sin_T1K = angles_TK if is_made else self.waves(angles_TK, heads_THK[0].dtype)
        if staged and self.size == heads_THK[0].shape[-1]:
            return elementwise.rotate(is_made, cos_T1K, signed_sin_T1K, *heads_THK)

        def turn(x: Tensor) -> Tensor:
            return torch.addcmul(x * cos_T1K, x.roll(self.size // 2, -1), signed_sin_T1K)

        if self.size == heads_THK[0].shape[-1]:
            return [turn(x) for x in heads_THK]
        return [torch.cat([turn(x[..., : self.size]), x[..., self.size :]], -1) for x in heads_THK]


@dataclass(frozen=True, kw_only=True)
class RopeWithQueryGain(Rope):
    """As in Ministral 3: a query is then multiplied by 1 + growth * log(1 + the number of whole spans before it)."""

    growth: float
    span: int

    @property
    def _plain(self) -> Rope:
        return Rope(self.size, self.base, self.scaling)

    def _gain(self, batch: Batch) -> Tensor:
        return 1 + self.growth * (batch["positions"][:, None] // self.span).log1p()

    def angles(self, batch: Batch) -> Tensor:
        """The gain travels as one more column."""
        return torch.cat([self._plain.angles(batch), self._gain(batch)], 1)

    def made_once(self, batch: Batch, dtype: torch.dtype) -> Any:
        return self._plain.made_once(batch, dtype), self._gain(batch).to(dtype)

    def rotate(self, angles_TK: Any, *heads_THK: Tensor, staged: bool = False) -> list[Tensor]:
        angles, gain_T1 = angles_TK if isinstance(angles_TK, tuple) else (angles_TK[:, :-1], angles_TK[:, -1:])
        q_THK, *others = self._plain.rotate(angles, *heads_THK, staged=staged)
        return [q_THK * gain_T1[:, None].to(q_THK.dtype), *others]


@cache
def _frequencies(rope: Rope, device: torch.device) -> Tensor:
    # A tensor that is made under a transform belongs to it, and must not be kept.
    with torch._C._DisableFuncTorch():
        frequency = 1.0 / rope.base ** (torch.arange(0, rope.size, 2).float() / rope.size)
        if isinstance(rope.scaling, Llama3 | Yarn | Stretched):
            frequency = rope.scaling.stretch(frequency, rope.base)
        return torch.cat([frequency, frequency]).to(device)
