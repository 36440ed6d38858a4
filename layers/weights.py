"""How a piece declares its weights, and how it multiplies by them. LoRA acts here."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grad import Params
from layers.fast import projections


class Linear(NamedTuple):
    """A projection, which LoRA can adapt."""

    inputs: int
    outputs: int
    bias: bool = False


# What a piece calls a module -> a projection, or the shapes of the module's tensors.
Modules = dict[str, Linear | dict[str, tuple[int, ...]]]


class Weights(NamedTuple):
    """A stage's tensors, by the names that its pieces gave them. A projection casts its input to its weight's type."""

    tensors: Params
    lora_scale: float = 1.0
    transposed: bool = False  # matrices are stored as (inputs, outputs)
    decoding: bool = False  # each sequence has one new token, and no gradient follows
    fast: frozenset[str] = frozenset()  # the fast paths that may take the place of their formulas; see formulas.py

    def projection(self, name: str) -> projections.Projection:
        """Its weight as (outputs, inputs); and its bias and its adapter's A and B, each None if it has none."""
        weight, get = self.tensors[f"{name}.weight"], self.tensors.get
        others = get(f"{name}.bias"), get(f"{name}.lora_A"), get(f"{name}.lora_B")
        return projections.Projection(weight.T if self.transposed else weight, *others)

    def linear(self, name: str, x: Tensor) -> Tensor:
        """x W^T + bias, and with an adapter, + scale (x A^T) B^T."""
        if "projections" in self.fast and self.decoding:
            return projections.in_decoding(self, name, x)
        weight, bias, a, b = self.projection(name)
        if "projections" in self.fast and a is not None:
            return projections.linears(self, [name], x)[0]
        x = x.to(weight.dtype)
        y = F.linear(x, weight, bias)
        return y if a is None else torch.addmm(y, F.linear(x, a), b.T, alpha=self.lora_scale)

    def linears(self, names: Sequence[str], x: Tensor) -> list[Tensor]:
        """Several projections of one input."""
        if "projections" in self.fast:
            return projections.linears(self, names, x)
        x = x.to(self.tensors[f"{names[0]}.weight"].dtype)
        return [self.linear(name, x) for name in names]

    def gated_linear(self, name: str, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
        if "gated" in self.fast and activation in projections.PULLBACKS:
            return projections.gated_linear(self, name, activation, gate, up)
        return self.linear(name, activation(gate) * up)


@cache
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Copied to the device once. A tensor that is made under a transform belongs to it, and must not be kept."""
    with torch._C._DisableFuncTorch():
        return torch.tensor(values, device=device)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. On a GPU, an inner size of 1, here or in the pullback, would need Triton and a C compiler."""
    is_pulled_back = a.requires_grad or b.requires_grad
    if not a.is_cpu and (a.shape[-1] == 1 or (is_pulled_back and 1 in (a.shape[-2], b.shape[-1]))):
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    return a @ b
