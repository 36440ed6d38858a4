"""A mixture of experts: a router sends each token to a few of many gated MLPs, and weighs their outputs.

Tokens are sorted by expert, so that each of the two projections is one grouped matrix product.

Shapes: E experts, C chosen for each token, R = T * C routes, I an expert's hidden size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.fast.pullbacks import Pulled, by_rule, needs_gradient
from layers.mlp import ACTIVATIONS, Mlp
from layers.norm import Norm
from layers.weights import Modules, Weights, product

_ALIGNMENT = 8  # the grouped product wants rows of whole 16 bytes


class _Routing(NamedTuple):
    probabilities_TE: Tensor
    shares_TC: Tensor
    experts_TC: Tensor


def _generation(x: Tensor) -> int | None:
    """A GPU's: 8 for an A100, 9 for an H100, and 10 for a B200."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else None


def _grouped_product_waits(weight: Tensor) -> bool:
    """Where torch has no grouped kernel, it waits for the groups' sizes from the GPU, and makes a product for each."""
    return weight.is_cuda and (weight.dtype != torch.bfloat16 or _generation(weight) not in (9, 10))


def _with_no_gradient_if_idle(w: Weights, weight_EAB: Tensor, ends_E: Tensor) -> Tensor:
    """A B200's kernel may leave the gradient of an expert that has no row unwritten."""
    if _generation(weight_EAB) != 10 or not needs_gradient(weight_EAB):
        return weight_EAB

    def same(weight_EAB: Tensor) -> Pulled:
        return [weight_EAB], lambda dweight_EAB: [dweight_EAB.masked_fill_(is_idle_E11, 0)]

    is_idle_E11 = (ends_E.diff(prepend=ends_E.new_zeros(1)) == 0)[:, None, None]
    return (
        by_rule(same, weight_EAB)[0]
        if "experts" in w.fast
        else torch.where(is_idle_E11, weight_EAB.detach(), weight_EAB)
    )


def _grouped_product(x_RA: Tensor, weight_EAB: Tensor, ends_E: Tensor) -> Tensor:
    """Each expert's run of rows times its matrix."""
    _, inputs, outputs = weight_EAB.shape
    if x_RA.is_meta and x_RA.dtype != torch.bfloat16:  # its kernel takes no other type; this has the same shapes
        return x_RA @ weight_EAB[0]
    if inputs % _ALIGNMENT == outputs % _ALIGNMENT == 0:
        return torch._grouped_mm(x_RA, weight_EAB, ends_E)
    x_RA = F.pad(x_RA, (0, -inputs % _ALIGNMENT))
    weight_EAB = F.pad(weight_EAB, (0, -outputs % _ALIGNMENT, 0, -inputs % _ALIGNMENT))
    return torch._grouped_mm(x_RA, weight_EAB, ends_E)[:, :outputs]


@dataclass(frozen=True)
class ClampedGate:
    """gpt-oss's activation. The gate's channels alternate with the others."""

    sharpness: float
    limit: float

    def __call__(self, both_RI: Tensor) -> Tensor:
        gate, up = both_RI.unflatten(-1, (-1, 2)).unbind(-1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.sharpness * gate) * (up + 1)


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    hidden: int
    activation: str | ClampedGate = "silu"
    renormalized: bool = True  # the chosen experts' shares add up to 1
    biased: bool = False
    transposed: bool = False  # an expert's matrices are stored as (inputs, outputs)
    shared: Mlp | None = None  # one more expert, which takes every token, by a gate of its own

    def _sizes(self, width: int) -> list[tuple[str, int, int]]:
        return [("gate_up_proj", width, 2 * self.hidden), ("down_proj", self.hidden, width)]

    def with_adapters(self, width: int, rank: int) -> dict[str, tuple[int, ...]]:
        """The experts' tensors, and their adapters in PEFT's layout: A is (E * r, inputs) and B (outputs, r * E)."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, inputs, outputs in self._sizes(width):
            shapes[name] = (self.count, inputs, outputs) if self.transposed else (self.count, outputs, inputs)
            if self.biased:
                shapes[f"{name}_bias"] = (self.count, outputs)
            if rank:
                shapes |= {
                    f"{name}.lora_A": (self.count * rank, inputs),
                    f"{name}.lora_B": (outputs, rank * self.count),
                }
        return shapes

    def modules(self, width: int) -> Modules:
        """The router and the routed experts are no `Linear`, so --lora.targets never names them."""
        router: dict[str, tuple[int, ...]] = {"weight": (self.count, width)}
        experts = self.with_adapters(width, rank=0)
        if self.biased:
            router["bias"] = (self.count,)
        modules: Modules = {"router": router, "experts": experts}
        if self.shared:
            modules.update(self.shared.modules(width), shared_gate={"weight": (1, width)})
        return modules

    def _adapted(self, w: Weights, name: str, multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
        """x times each expert's matrix, and through its adapter. The two are never merged."""
        weight = w.tensors[f"experts.{name}"]
        x = x.to(weight.dtype)
        y = multiply(x, weight if self.transposed else weight.mT)
        if f"experts.{name}.lora_A" not in w.tensors:
            return y
        down = w.tensors[f"experts.{name}.lora_A"].unflatten(0, (self.count, -1)).mT
        up = w.tensors[f"experts.{name}.lora_B"].unflatten(1, (-1, self.count)).permute(2, 1, 0).contiguous()
        return y.add(multiply(multiply(x, down), up), alpha=w.lora_scale)

    def _project(self, w: Weights, expert_R: Tensor, ends_E: Tensor, name: str, x_RA: Tensor) -> Tensor:
        def multiply(x: Tensor, weight_EAB: Tensor) -> Tensor:
            return _grouped_product(x, _with_no_gradient_if_idle(w, weight_EAB, ends_E), ends_E)

        y_RB = self._adapted(w, name, multiply, x_RA)
        return y_RB + w.tensors[f"experts.{name}_bias"].index_select(0, expert_R) if self.biased else y_RB

    def _project_by_all(self, w: Weights, name: str, x_ETA: Tensor) -> Tensor:
        y_ETB = self._adapted(w, name, lambda x, weight_EAB: product(x.expand(self.count, -1, -1), weight_EAB), x_ETA)
        return y_ETB + w.tensors[f"experts.{name}_bias"][:, None] if self.biased else y_ETB

    def _through(self, project: Callable[[str, Tensor], Tensor], x: Tensor) -> Tensor:
        return project("down_proj", self._activate(project("gate_up_proj", x)))

    def _activate(self, both_RI: Tensor) -> Tensor:
        if isinstance(self.activation, ClampedGate):
            return self.activation(both_RI)
        gate, up = both_RI.chunk(2, -1)
        return ACTIVATIONS[self.activation](gate) * up

    def _route(self, w: Weights, x_TD: Tensor) -> _Routing:
        probabilities_TE = w.linear("router", x_TD).float().softmax(-1)
        shares_TC, experts_TC = probabilities_TE.topk(self.chosen)
        if self.renormalized:
            shares_TC = shares_TC / shares_TC.sum(-1, keepdim=True)
        return _Routing(probabilities_TE, shares_TC, experts_TC)

    def _apply(self, w: Weights, x_TD: Tensor, routing: _Routing) -> tuple[Tensor, dict[str, Tensor]]:
        probabilities_TE, shares_TC, experts_TC = routing

        def weighed(y_TCD: Tensor) -> Tensor:
            return product(shares_TC[:, None].to(y_TCD.dtype), y_TCD)[:, 0]

        if w.decoding and "experts" in w.fast and _grouped_product_waits(w.tensors["experts.down_proj"]):
            # Decoding is bound by reading the weights, so every expert may as well take every token.
            y_TED = self._through(partial(self._project_by_all, w), x_TD).transpose(0, 1)
            return weighed(y_TED.take_along_dim(experts_TC[..., None], 1)), {}

        expert_R, route_R = experts_TC.flatten().sort(stable=True)
        each_E = torch.arange(self.count, device=x_TD.device)
        ends_E = torch.searchsorted(expert_R, each_E, right=True, out_int32=True)  # bincount would wait for a GPU
        y_RD = self._through(partial(self._project, w, expert_R, ends_E), x_TD.index_select(0, route_R // self.chosen))
        y_TD = weighed(y_RD.index_select(0, route_R.argsort()).unflatten(0, (-1, self.chosen)))
        if w.decoding:
            return y_TD, {}

        load_E = ends_E.diff(prepend=ends_E.new_zeros(1)) * (self.count / len(expert_R))
        balance = (load_E * probabilities_TE.mean(0)).sum()  # the Switch Transformer's loss
        return y_TD, {"expert_load": load_E.max(), "balance_loss": balance}

    def __call__(self, w: Weights, x_TD: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The output, and two measures of the routing. Both are 1 when all experts get the same share."""
        y_TD, measured = self._apply(w, x_TD, self._route(w, x_TD))
        if self.shared:
            y_TD = y_TD + w.linear("shared_gate", x_TD).sigmoid() * self.shared(w, x_TD)
        return y_TD, measured


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlp(Experts):
    """Gemma 4's experts, beside a dense MLP. Each, and the router, has its own norm, so x arrives without one."""

    dense: Mlp
    norm: Norm

    def modules(self, width: int) -> Modules:
        modules = super().modules(width)
        modules.update(self.dense.modules(width), router_gains={"scale": (width,), "per_expert_scale": (self.count,)})
        for name in ("mlp_norm", "dense_out_norm", "experts_norm", "experts_out_norm"):
            modules[name] = self.norm.shapes(width)
        return modules

    def __call__(self, w: Weights, x_TD: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        width = x_TD.shape[1]
        routing = self._route(
            w, F.rms_norm(x_TD, (width,), w.tensors["router_gains.scale"].to(x_TD.dtype), self.norm.eps) * width**-0.5
        )
        gains_TC = w.tensors["router_gains.per_expert_scale"][routing.experts_TC]
        routing = routing._replace(shares_TC=routing.shares_TC * gains_TC)
        sparse_TD, measured = self._apply(w, self.norm(w, "experts_norm", x_TD), routing)
        dense_TD = self.dense(w, self.norm(w, "mlp_norm", x_TD))
        return self.norm(w, "dense_out_norm", dense_TD) + self.norm(w, "experts_out_norm", sparse_TD), measured
