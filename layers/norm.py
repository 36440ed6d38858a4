"""RMSNorm and LayerNorm, over the last dimension."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from layers.weights import Weights


@dataclass(frozen=True)
class Norm:
    eps: float
    centered: bool = False  # LayerNorm: subtract the mean, and add a bias
    plus_one: bool = False  # the stored weight is the gain minus 1

    def shapes(self, size: int) -> dict[str, tuple[int, ...]]:
        return {"weight": (size,), "bias": (size,)} if self.centered else {"weight": (size,)}

    def __call__(self, w: Weights, name: str, x: Tensor) -> Tensor:
        weight = w.tensors[f"{name}.weight"]
        if self.centered:
            return F.layer_norm(x, x.shape[-1:], weight, w.tensors[f"{name}.bias"], self.eps)
        if self.plus_one:  # in bfloat16, the sum would lose most of a small weight
            return F.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), self.eps).to(x.dtype)
        return F.rms_norm(x, x.shape[-1:], weight, self.eps)
