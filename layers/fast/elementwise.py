"""RoPE and RMSNorm with fewer passes over memory: pullbacks for training, and fewer kernels for decoding on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.fast.pullbacks import Pulled, by_rule, needs_gradient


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


def _rms_norm_rule(eps: float, is_trained: bool, x: Tensor, weight: Tensor) -> Pulled:
    """A CPU has no kernel for RMSNorm. Its pullback is LayerNorm's at a mean of 0, but for one term, which we undo."""
    size = x.shape[-1]
    inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(size).add_(eps).rsqrt_()

    def pullback(dy: Tensor) -> list[Tensor | None]:
        statistics = torch.zeros_like(inverse), inverse
        wanted = [True, is_trained, False]
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(dy, x, [size], *statistics, weight, None, wanted)
        return [dx.add_((dy @ weight)[..., None] * inverse, alpha=1 / size), dweight]

    return [(x * inverse).mul_(weight)], pullback


def rms_norm_on_cpu(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return by_rule(partial(_rms_norm_rule, eps, needs_gradient(gain)), x, gain)[0]


def rms_norm_plus_one(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Two kernels, where widening to float32 takes five."""
    unit = F.rms_norm(x, x.shape[-1:], eps=eps)
    return torch.addcmul(unit, unit, weight.to(x.dtype))
