"""RMSNorm where PyTorch's is slow: its pullback on a CPU, and a gain of 1 + weight in decoding on a GPU."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.fast.pullbacks import Pulled, by_rule, needs_gradient


def _rule(eps: float, is_trained: bool, x: Tensor, weight: Tensor) -> Pulled:
    """A CPU has no kernel for RMSNorm. Its pullback is LayerNorm's at a mean of 0, but for one term, which we undo."""
    size = x.shape[-1]
    inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(size).add_(eps).rsqrt_()

    def pullback(dy: Tensor) -> list[Tensor | None]:
        statistics = torch.zeros_like(inverse), inverse
        wanted = [True, is_trained, False]
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(dy, x, [size], *statistics, weight, None, wanted)
        return [dx.add_((dy @ weight)[..., None] * inverse, alpha=1 / size), dweight]

    return [(x * inverse).mul_(weight)], pullback


def on_cpu(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return by_rule(partial(_rule, eps, needs_gradient(gain)), x, gain)[0]


def plus_one(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Two kernels, where widening to float32 takes five."""
    unit = F.rms_norm(x, x.shape[-1:], eps=eps)
    return torch.addcmul(unit, unit, weight.to(x.dtype))
