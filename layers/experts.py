"""A mixture of experts: a router sends each token to a few of many gated MLPs, and weighs their outputs.

Tokens are sorted by expert, so that each of the two projections is one grouped matrix product.

Shapes: E experts, C chosen for each token, R = T * C routes, I an expert's hidden size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.mlp import ACTIVATIONS, Mlp
from layers.norm import Norm
from layers.weights import Modules, Weights, product

_ALIGNMENT = 8  # the grouped product wants rows of whole 16 bytes


def _generation(x: Tensor) -> int | None:
    """A GPU's: 8 for an A100, 9 for an H100, and 10 for a B200."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else None


def _grouped_product_waits(weight: Tensor) -> bool:
    """Where torch has no grouped kernel, it waits for the groups' sizes from the GPU, and makes a product for each."""
    return weight.is_cuda and (weight.dtype != torch.bfloat16 or _generation(weight) not in (9, 10))


def _product_by_all(x_ETA: Tensor, weight_EAB: Tensor) -> Tensor:
    return product(x_ETA.expand(len(weight_EAB), -1, -1), weight_EAB)


def _grouped_product(ends_E: Tensor, x_RA: Tensor, weight_EAB: Tensor) -> Tensor:
    """Each expert's run of rows times its matrix."""
    _, inputs, outputs = weight_EAB.shape
    if x_RA.is_meta and x_RA.dtype != torch.bfloat16:  # its kernel takes no other type; this has the same shapes
        return x_RA @ weight_EAB[0]
    if _generation(weight_EAB) == 10 and weight_EAB.requires_grad:  # a B200 may not write an idle expert's gradient
        is_idle_E11 = (ends_E.diff(prepend=ends_E.new_zeros(1)) == 0)[:, None, None]
        weight_EAB = weight_EAB.view_as(weight_EAB)  # the hook then acts on this product alone
        weight_EAB.register_hook(lambda dweight_EAB: dweight_EAB.masked_fill_(is_idle_E11, 0))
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

    def with_adapters(self, width: int, rank: int) -> dict[str, tuple[int, ...]]:
        """The experts' tensors, and their adapters in PEFT's layout: A is (E * r, inputs) and B (outputs, r * E)."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, inputs, outputs in [("gate_up_proj", width, 2 * self.hidden), ("down_proj", self.hidden, width)]:
            shapes[name] = (self.count, inputs, outputs) if self.transposed else (self.count, outputs, inputs)
            if self.biased:
                shapes[f"{name}_bias"] = (self.count, outputs)
            if rank:
                shapes[f"{name}.lora_A"] = (self.count * rank, inputs)
                shapes[f"{name}.lora_B"] = (outputs, rank * self.count)
        return shapes

    def modules(self, width: int) -> Modules:
        """The router and the routed experts are no `Linear`, so --lora.targets never names them."""
        router: dict[str, tuple[int, ...]] = {"weight": (self.count, width)}
        if self.biased:
            router["bias"] = (self.count,)
        modules: Modules = {"router": router, "experts": self.with_adapters(width, rank=0)}
        if self.shared:
            modules.update(self.shared.modules(width), shared_gate={"weight": (1, width)})
        return modules

    def _through(self, w: Weights, x: Tensor, multiply: Callable[..., Tensor], spread: Callable[..., Tensor]) -> Tensor:
        """The gated MLP. For each row, `multiply` takes its expert's matrix, and `spread` takes its expert's bias."""

        def project(name: str, x: Tensor) -> Tensor:
            weight = w.tensors[name]
            x = x.to(weight.dtype)
            y = multiply(x, weight if self.transposed else weight.mT)
            if f"{name}.lora_A" in w.tensors:  # an adapter is never merged into its matrix
                down = w.tensors[f"{name}.lora_A"].unflatten(0, (self.count, -1)).mT
                up = w.tensors[f"{name}.lora_B"].unflatten(1, (-1, self.count)).permute(2, 1, 0).contiguous()
                y = y.add(multiply(multiply(x, down), up), alpha=w.lora_scale)
            return y + spread(w.tensors[f"{name}_bias"]) if self.biased else y

        return project("experts.down_proj", self._activate(project("experts.gate_up_proj", x)))

    def _activate(self, both_RI: Tensor) -> Tensor:
        if isinstance(self.activation, ClampedGate):
            return self.activation(both_RI)
        gate, up = both_RI.chunk(2, -1)
        return ACTIVATIONS[self.activation](gate) * up

    def _route(self, w: Weights, x_TD: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probabilities_TE = w.linear("router", x_TD).float().softmax(-1)
        shares_TC, experts_TC = probabilities_TE.topk(self.chosen)
        if self.renormalized:
            shares_TC = shares_TC / shares_TC.sum(-1, keepdim=True)
        return probabilities_TE, shares_TC, experts_TC

    def _apply(self, w: Weights, x_TD: Tensor, *routing: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        probabilities_TE, shares_TC, experts_TC = routing

        def weighed(y_TCD: Tensor) -> Tensor:
            return product(shares_TC[:, None].to(y_TCD.dtype), y_TCD)[:, 0]

        if w.decoding and "experts" in w.fast and _grouped_product_waits(w.tensors["experts.down_proj"]):
            # Decoding is bound by reading the weights, so every expert may as well take every token.
            y_ETD = self._through(w, x_TD, _product_by_all, lambda bias_EB: bias_EB[:, None])
            return weighed(y_ETD.transpose(0, 1).take_along_dim(experts_TC[..., None], 1)), {}

        expert_R, route_R = experts_TC.flatten().sort(stable=True)
        each_E = torch.arange(self.count, device=x_TD.device)
        ends_E = torch.searchsorted(expert_R, each_E, right=True, out_int32=True)  # bincount would wait for a GPU
        multiply, spread = partial(_grouped_product, ends_E), partial(torch.index_select, dim=0, index=expert_R)
        y_RD = self._through(w, x_TD.index_select(0, route_R // self.chosen), multiply, spread)
        y_TD = weighed(y_RD.index_select(0, route_R.argsort()).unflatten(0, (-1, self.chosen)))
        if w.decoding:
            return y_TD, {}

        load_E = ends_E.diff(prepend=ends_E.new_zeros(1)) * (self.count / len(expert_R))
        balance = (load_E * probabilities_TE.mean(0)).sum()  # the Switch Transformer's loss
        return y_TD, {"expert_load": load_E.max(), "balance_loss": balance}

    def __call__(self, w: Weights, x_TD: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The output, and two measures of the routing. Both are 1 when all experts get the same share."""
        y_TD, measured = self._apply(w, x_TD, *self._route(w, x_TD))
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
        width, scale_D = x_TD.shape[1], w.tensors["router_gains.scale"].to(x_TD.dtype)
        routed_TD = F.rms_norm(x_TD, (width,), scale_D, self.norm.eps) * width**-0.5
        probabilities_TE, shares_TC, experts_TC = self._route(w, routed_TD)
        shares_TC = shares_TC * w.tensors["router_gains.per_expert_scale"][experts_TC]
        y_TD, measured = self._apply(w, self.norm(w, "experts_norm", x_TD), probabilities_TE, shares_TC, experts_TC)
        dense_TD = self.dense(w, self.norm(w, "mlp_norm", x_TD))
        return self.norm(w, "dense_out_norm", dense_TD) + self.norm(w, "experts_out_norm", y_TD), measured
