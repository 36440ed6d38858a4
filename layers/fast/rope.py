"""RoPE with fewer passes: a pullback for training, and a matrix for each token for decoding on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from layers.fast.pullbacks import Pulled, by_rule


def _turned(cos_T1K: Tensor, signed_sin_T1K: Tensor, *heads_THK: Tensor) -> Pulled:
    """Unlike the formula, this makes no rolled copy, and its pullback is a turn the other way."""

    def turn(x: Tensor, direction: int) -> Tensor:
        y = x * cos_T1K
        for y_half, other_half, sin_half in zip(y.chunk(2, -1), x.chunk(2, -1)[::-1], sin_halves, strict=True):
            y_half.addcmul_(other_half, sin_half, value=direction)
        return y

    sin_halves = signed_sin_T1K.chunk(2, -1)
    return [turn(x, 1) for x in heads_THK], lambda *dys: [turn(dy, -1) for dy in dys]


def rotate(cos_T1K: Tensor, signed_sin_T1K: Tensor, *heads_THK: Tensor) -> list[Tensor]:
    return by_rule(partial(_turned, cos_T1K, signed_sin_T1K), *heads_THK)


@dataclass(frozen=True)
class Matrices:
    """Each token's turn as a matrix, so that turning all its heads is one kernel."""

    turns_TKK: Tensor


@cache
def _identity(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.eye(size, dtype=dtype, device=device)


def as_matrices(rotate: Callable[..., list[Tensor]], waves: list[Tensor], size: int) -> Matrices:
    """A turn is linear, so its matrix is what it makes of the identity."""
    return Matrices(rotate(waves, _identity(size, waves[0].dtype, waves[0].device).expand(len(waves[0]), -1, -1))[0])
