"""The feed-forward layer: down(activation(up x)), or with a gate, down(activation(gate x) * up x)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from layers.fast.projections import gelu_tanh
from layers.weights import Linear, Modules, Weights

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
}


@dataclass(frozen=True)
class Mlp:
    hidden: int
    activation: str = "silu"
    gated: bool = True
    biased: tuple[str, ...] = ()  # the projections that have a bias
    fused: bool = False  # one matrix makes the gate, and then what it gates

    def modules(self, width: int) -> Modules:
        if self.fused:
            return {"gate_up": Linear(width, 2 * self.hidden), "down": Linear(self.hidden, width)}
        modules: Modules = {
            "up": Linear(width, self.hidden, "up" in self.biased),
            "down": Linear(self.hidden, width, "down" in self.biased),
        }
        if self.gated:
            modules["gate"] = Linear(width, self.hidden, "gate" in self.biased)
        return modules

    def __call__(self, w: Weights, x_TD: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.activation]
        if self.fused:
            return w.gated_linear("down", activation, *w.linear("gate_up", x_TD).chunk(2, -1))
        if self.gated:
            return w.gated_linear("down", activation, *w.linears(["gate", "up"], x_TD))
        return w.linear("down", activation(w.linear("up", x_TD)))
