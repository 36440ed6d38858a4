"""RMSNorm and LayerNorm, over the last dimension."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.pullbacks import Pulled, by_rule, needs_gradient
from layers.weights import Weights


def _rms_norm_on_cpu(eps: float, is_trained: bool, x: Tensor, weight: Tensor) -> Pulled:
    """A CPU has no kernel for RMSNorm. Its pullback is LayerNorm's at a mean of 0, but for one term, which we undo."""
    size = x.shape[-1]
    inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(size).add_(eps).rsqrt_()

    def pullback(dy: Tensor) -> list[Tensor | None]:
        statistics = torch.zeros_like(inverse), inverse
        wanted = [True, is_trained, False]
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(dy, x, [size], *statistics, weight, None, wanted)
        return [dx.add_((dy @ weight)[..., None] * inverse, alpha=1 / size), dweight]

    return [(x * inverse).mul_(weight)], pullback


@dataclass(frozen=True)
class Norm:
    eps: float
    centered: bool = False  # LayerNorm: subtract the mean, and add a bias
    plus_one: bool = False  # the stored weight is the gain minus 1

    def shapes(self, size: int) -> dict[str, tuple[int, ...]]:
        return {"weight": (size,), "bias": (size,)} if self.centered else {"weight": (size,)}

    def __call__(self, w: Weights, name: str, x: Tensor) -> Tensor:
        """The result has the type of x."""
        weight = w.tensors[f"{name}.weight"]
        if self.centered:
            return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype), w.tensors[f"{name}.bias"].to(x.dtype), self.eps)
        if self.plus_one and w.decoding and not x.is_cpu:  # two kernels, where widening takes five
            unit = F.rms_norm(x, x.shape[-1:], eps=self.eps)
            return torch.addcmul(unit, unit, weight.to(x.dtype))
        is_widened = self.plus_one or (x.is_cpu and x.itemsize == 2)  # in bfloat16, 1 + weight loses a small weight
        dtype = torch.float32 if is_widened else x.dtype
        gain = 1 + weight.float() if self.plus_one else weight.to(dtype)
        if w.by_hand("norm") and x.is_cpu:
            (y,) = by_rule(partial(_rms_norm_on_cpu, self.eps, needs_gradient(gain)), x.to(dtype), gain)
        elif x.is_meta:  # it lacks a GPU's fused RMSNorm; this kernel reads, writes and keeps as much
            y = F.layer_norm(x.to(dtype), x.shape[-1:], gain)
        else:
            y = F.rms_norm(x.to(dtype), x.shape[-1:], gain, self.eps)
        return y.to(x.dtype)
