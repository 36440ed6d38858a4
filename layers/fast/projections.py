"""Projections and their pullbacks, with or without LoRA: y = x W^T + bias + scale (x A^T) B^T.

Each sum is made inside a matrix product, so none costs a pass over memory of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.fast import packed_products
from layers.fast.pullbacks import Pulled, by_rule, needs_gradient

_FEW_ROWS = 128
gelu_tanh = partial(F.gelu, approximate="tanh")
# An activation -> (the cotangent of its output, its input) -> that of its input.
PULLBACKS: dict[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]] = {
    F.silu: torch.ops.aten.silu_backward,
    F.gelu: torch.ops.aten.gelu_backward,
    gelu_tanh: partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


class Projection(NamedTuple):
    """A projection's four tensors. The same form also holds their gradients, or whether each needs one."""

    weight: Any
    bias: Any
    a: Any
    b: Any


def _forward(x: Tensor, p: Projection, scale: float) -> tuple[Tensor, Tensor | None]:
    """y, and the narrow x A^T."""
    y = F.linear(x, p.weight, p.bias)
    if p.a is None:
        return y, None
    narrow = F.linear(x, p.a)
    return y.addmm_(narrow, p.b.T, alpha=scale), narrow


def _backward(
    x: Any, narrow: Any, p: Projection, scale: float, needs: Projection, dy: Tensor, dx: Tensor | None
) -> tuple[Tensor, Projection]:
    """x's cotangent, added into `dx` if there is one; and the gradients."""
    dx = dy @ p.weight if dx is None else dx.addmm_(dy, p.weight)
    da = db = None
    if p.a is not None:
        dnarrow = (dy @ p.b).mul_(scale)
        dx.addmm_(dnarrow, p.a)
        da = dnarrow.T @ x if needs.a else None
        db = (dy.T @ narrow).mul_(scale) if needs.b else None
    dweight = dy.T @ x if needs.weight else None
    dbias = dy.sum(0) if needs.bias else None
    return dx, Projection(dweight, dbias, da, db)


def _several(scale: float, needs: list[Projection], x: Tensor, *tensors: Tensor | None) -> Pulled:
    """Projections of one input."""
    projections = [Projection(*tensors[start : start + 4]) for start in range(0, len(tensors), 4)]
    ys, narrows = zip(*(_forward(x, p, scale) for p in projections), strict=True)
    kept = x if any(need.weight or need.a for need in needs) else None

    def pullback(*dys: Tensor) -> list[Tensor | None]:
        dx, grads = None, list[Tensor | None]()
        for narrow, p, need, dy in zip(narrows, projections, needs, dys, strict=True):
            dx, its_grads = _backward(kept, narrow, p, scale, need, dy, dx)
            grads += its_grads
        return [dx, *grads]

    return ys, pullback


def _gated(
    activation: Callable[[Tensor], Tensor], scale: float, needs: Projection, gate: Tensor, up: Tensor, *tensors: Any
) -> Pulled:
    """A projection of activation(gate) * up. It keeps neither that nor the activation, which halves an MLP's memory."""
    p = Projection(*tensors)
    pull_activation = PULLBACKS[activation]
    y, narrow = _forward(activation(gate).mul_(up), p, scale)

    def pullback(dy: Tensor) -> list[Tensor | None]:
        active = activation(gate)
        dx, grads = _backward(active * up if needs.weight or needs.a else None, narrow, p, scale, needs, dy, None)
        dup = active.mul_(dx)
        return [pull_activation(dx.mul_(up), gate), dup, *grads]

    return [y], pullback


def _needs(projection: Projection) -> Projection:
    return Projection(*map(needs_gradient, projection))


def _in_decoding(w: Any, name: str, x: Tensor) -> Tensor:
    weight, bias, a, b = w.projection(name)
    if f"{name}.packed" in w.tensors:  # the sampler has packed it for this CPU
        y = packed_products.linear(x, w.tensors[f"{name}.packed"], weight, bias)
    elif x.is_cpu and len(x) <= _FEW_ROWS:
        y = (weight @ x.T).T.contiguous()  # for a few rows, a CPU is far faster this way round
        y = y if bias is None else y + bias
    else:
        y = F.linear(x, weight, bias)
    return y if a is None else torch.addmm(y, F.linear(x, a), b.T, alpha=w.lora_scale)


def linears(w: Any, names: Sequence[str], x: Tensor) -> list[Tensor]:
    """`Weights.linears`, for the `Weights` w."""
    x, joined = x.to(w.tensors[f"{names[0]}.weight"].dtype), "+".join(names)
    if not w.decoding:
        each = [w.projection(name) for name in names]
        rule = partial(_several, w.lora_scale, [_needs(projection) for projection in each])
        return by_rule(rule, x, *(tensor for projection in each for tensor in projection))
    if len(names) > 1 and f"{joined}.weight" in w.tensors:  # the sampler has made one matrix of them
        return list(_in_decoding(w, joined, x).split([len(w.tensors[f"{name}.weight"]) for name in names], -1))
    return [_in_decoding(w, name, x) for name in names]


def gated_linear(w: Any, name: str, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    """`Weights.gated_linear`, for the `Weights` w."""
    projection = w.projection(name)
    return by_rule(partial(_gated, activation, w.lora_scale, _needs(projection)), gate, up, *projection)[0]
