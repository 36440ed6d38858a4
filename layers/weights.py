"""How a piece declares its weights, and how it multiplies by them. LoRA acts here."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grad import Params

_FEW_ROWS = 128


class Linear(NamedTuple):
    """A projection, which LoRA can adapt."""

    inputs: int
    outputs: int
    bias: bool = False


# What a piece calls a module -> a projection, or the shapes of the module's tensors.
Modules = dict[str, Linear | dict[str, tuple[int, ...]]]


class Weights(NamedTuple):
    """A stage's tensors, by the names that its pieces gave them."""

    tensors: Params
    lora_scale: float = 1.0
    transposed: bool = False  # matrices are stored as (inputs, outputs)
    decoding: bool = False

    def linear(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        weight = weight.T if self.transposed else weight
        if self.decoding and x.is_cpu and len(x) <= _FEW_ROWS:
            y = (weight @ x.T).T.contiguous()  # for a few rows, a CPU is far faster this way round
            y = y if bias is None else y + bias
        else:
            y = F.linear(x, weight, bias)
        if f"{name}.lora_A" in self.tensors:
            down, up = self.tensors[f"{name}.lora_A"], self.tensors[f"{name}.lora_B"]
            y = torch.addmm(y, F.linear(x, down), up.T, alpha=self.lora_scale)
        return y


@cache
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Copied to the device once. A tensor that is made under a transform belongs to it, and must not be kept."""
    with torch._C._DisableFuncTorch():
        return torch.tensor(values, device=device)
