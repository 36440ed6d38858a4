"""RMSNorm and LayerNorm, over the last dimension."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from layers.weights import Weights


@dataclass(frozen=True)
class Norm:
    eps: float
    centered: bool = False  # LayerNorm: subtract the mean, and add a bias

    def shapes(self, size: int) -> dict[str, tuple[int, ...]]:
        return {"weight": (size,), "bias": (size,)} if self.centered else {"weight": (size,)}

    def __call__(self, w: Weights, name: str, x: Tensor) -> Tensor:
        weight = w.tensors[f"{name}.weight"]
        if self.centered:
            return F.layer_norm(x, x.shape[-1:], weight, w.tensors[f"{name}.bias"], self.eps)
        return F.rms_norm(x, x.shape[-1:], weight, self.eps)
