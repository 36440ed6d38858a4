"""RoPE and RMSNorm with fewer passes over memory: pullbacks for training, and fewer kernels for decoding."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.fast.fusing import fused
from layers.fast.on_cpu import in_c
from layers.fast.pullbacks import Pulled, by_rule, needs_gradient


@fused
def _turn(direction: int, cos_T1K: Tensor, signed_sin_T1K: Tensor, *heads_THK: Tensor) -> list[Tensor]:
    """Unlike the formula, this makes no rolled copy."""
    turned = [x * cos_T1K for x in heads_THK]
    for x, y in zip(heads_THK, turned, strict=True):
        halves = zip(y.chunk(2, -1), x.chunk(2, -1)[::-1], signed_sin_T1K.chunk(2, -1), strict=True)
        for y_half, other_half, sin_half in halves:
            y_half.addcmul_(other_half, sin_half, value=direction)
    return turned


def _turned(cos_T1K: Tensor, signed_sin_T1K: Tensor, *heads_THK: Tensor) -> Pulled:
    """The pullback of a turn is a turn the other way."""
    waves = cos_T1K, signed_sin_T1K
    return _turn(1, *waves, *heads_THK), lambda *dys: [None, None, *_turn(-1, *waves, *dys)]


@in_c
def turn(x_THK: Tensor, cos_T1K: Tensor, signed_sin_T1K: Tensor) -> Tensor:
    return torch.addcmul(x_THK * cos_T1K, x_THK.roll(x_THK.shape[-1] // 2, -1), signed_sin_T1K)


def rotate(decoding: bool, cos_T1K: Tensor, signed_sin_T1K: Tensor, *heads_THK: Tensor) -> list[Tensor]:
    if decoding and cos_T1K.is_cpu:
        return [turn(x, cos_T1K, signed_sin_T1K) for x in heads_THK]
    return by_rule(_turned, cos_T1K, signed_sin_T1K, *heads_THK)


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


@in_c
def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain.float(), eps).to(x.dtype)


def rms_norm_plus_one(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Two kernels, where widening to float32 takes five."""
    unit = F.rms_norm(x, x.shape[-1:], eps=eps)
    return torch.addcmul(unit, unit, weight.to(x.dtype))
