"""How a piece declares its weights, and how it multiplies by them. LoRA acts here."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from _internal import packed_products
from grad import Params
from layers import projections
from layers.projections import Projection
from layers.pullbacks import by_rule, needs_gradient

_FEW_ROWS = 128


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
    decoding: bool = False
    staged: bool = False  # at most one first derivative is taken, so pullbacks written by hand may be used
    formulas: frozenset[str] | None = None  # but not these; see pullbacks.py

    def by_hand(self, pullback: str) -> bool:
        return self.staged and pullback not in (self.formulas or ())

    def _projection(self, name: str) -> Projection:
        weight = self.tensors[f"{name}.weight"]
        others = (self.tensors.get(f"{name}.{part}") for part in ("bias", "lora_A", "lora_B"))
        return Projection(weight.T if self.transposed else weight, *others)

    def linear(self, name: str, x: Tensor) -> Tensor:
        weight, bias, a, b = self._projection(name)
        if a is not None and self.by_hand("projections"):
            return self.linears([name], x)[0]
        x = x.to(weight.dtype)
        if self.decoding and f"{name}.packed" in self.tensors:  # the sampler has packed it for this CPU
            y = packed_products.linear(x, self.tensors[f"{name}.packed"], weight, bias)
        elif self.decoding and x.is_cpu and len(x) <= _FEW_ROWS:
            y = (weight @ x.T).T.contiguous()  # for a few rows, a CPU is far faster this way round
            y = y if bias is None else y + bias
        else:
            y = F.linear(x, weight, bias)
        return y if a is None else torch.addmm(y, F.linear(x, a), b.T, alpha=self.lora_scale)

    def linears(self, names: Sequence[str], x: Tensor) -> list[Tensor]:
        """Several projections of one input."""
        x = x.to(self.tensors[f"{names[0]}.weight"].dtype)
        if self.decoding and f"{'+'.join(names)}.weight" in self.tensors:  # the sampler has joined them
            return list(self.linear("+".join(names), x).split([len(self.tensors[f"{n}.weight"]) for n in names], -1))
        if not self.by_hand("projections"):
            return [self.linear(name, x) for name in names]
        each = [self._projection(name) for name in names]
        function = partial(projections.several, self.lora_scale, [_needs(projection) for projection in each])
        return by_rule(function, x, *(tensor for projection in each for tensor in projection))

    def gated_linear(self, name: str, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
        if not self.by_hand("gated") or activation not in projections.PULLBACKS:
            return self.linear(name, activation(gate) * up)
        projection = self._projection(name)
        function = partial(projections.gated, activation, self.lora_scale, _needs(projection))
        return by_rule(function, gate, up, *projection)[0]


def _needs(projection: Projection) -> Projection:
    return Projection(*map(needs_gradient, projection))


@cache
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Copied to the device once. A tensor that is made under a transform belongs to it, and must not be kept."""
    with torch._C._DisableFuncTorch():
        return torch.tensor(values, device=device)
