"""RMSNorm and LayerNorm, over the last dimension."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.fast import elementwise
from layers.weights import Weights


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
        if "norm" in w.fast and w.decoding and x.is_cpu:
            return elementwise.rms_norm(x, 1 + weight.float() if self.plus_one else weight, self.eps)
        if "norm" in w.fast and w.decoding and self.plus_one:
            return elementwise.rms_norm_plus_one(x, weight, self.eps)
        is_widened = self.plus_one or (x.is_cpu and x.itemsize == 2)  # in bfloat16, 1 + weight loses a small weight
        dtype = torch.float32 if is_widened else x.dtype
        gain = 1 + weight.float() if self.plus_one else weight.to(dtype)
        if "norm" in w.fast and x.is_cpu:
            y = elementwise.rms_norm_on_cpu(x.to(dtype), gain, self.eps)
        elif x.is_meta:  # for the memory estimate: this kernel keeps as much as a GPU's fused RMSNorm does
            y = F.layer_norm(x.to(dtype), x.shape[-1:], gain)
        else:
            y = F.rms_norm(x.to(dtype), x.shape[-1:], gain, self.eps)
        return y.to(x.dtype)
