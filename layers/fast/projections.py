"""Projections and their pullbacks, with or without LoRA: y = x W^T + bias + scale (x A^T) B^T.

Each sum is made inside a matrix product, so none costs a pass over memory of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.fast import packed_products
from layers.fast.fusing import fused
from layers.fast.on_cpu import in_c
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
    """A projection's four tensors. The same form also holds whether each needs a gradient."""

    weight: Any
    bias: Any
    a: Any
    b: Any


# The next two give each projection's output, and a pullback in two steps. From the outputs' cotangents, the first makes
# x's. The second is given x again, and makes the gradients of each adapter's A and B.


def _in_turn(scale: float, projections: list[Projection], x: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
    ys = [F.linear(x, p.weight, p.bias) for p in projections]
    narrows = {i: F.linear(x, p.a) for i, p in enumerate(projections) if p.a is not None}
    for i, narrow in narrows.items():
        ys[i].addmm_(narrow, projections[i].b.T, alpha=scale)

    def pullback(*dys: Tensor) -> tuple[Tensor | None, Callable[[Tensor], Any]]:
        dx, dnarrows = None, {i: (dys[i] @ projections[i].b).mul_(scale) for i in narrows}
        for i, p in enumerate(projections):
            dx = dys[i] @ p.weight if dx is None else dx.addmm_(dys[i], p.weight)
            if i in narrows:
                dx.addmm_(dnarrows[i], p.a)
        return dx, lambda x: {i: (dnarrows[i].T @ x, (dys[i].T @ narrows[i]).mul_(scale)) for i in narrows}

    return ys, pullback


def _joined(scale: float, projections: list[Projection], x: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
    """On a GPU, an adapter's thin products take as long as their passes over memory. So all the As read x as one
    matrix, and a thin product begins each sum: a wide one can add to that while it waits for its arithmetic."""
    narrows = F.linear(x, torch.cat([p.a for p in projections])).mul_(scale).chunk(len(projections), 1)
    ys = [F.linear(narrows[i], p.b, p.bias).addmm_(x, p.weight.T) for i, p in enumerate(projections)]

    def pullback(*dys: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
        dnarrow = torch.cat([dy @ p.b for dy, p in zip(dys, projections, strict=True)], 1).mul_(scale)
        dx = dnarrow @ torch.cat([p.a for p in projections])
        for dy, p in zip(dys, projections, strict=True):
            dx.addmm_(dy, p.weight)
        return dx, lambda x: {i: (da, dys[i].T @ narrows[i]) for i, da in enumerate((dnarrow.T @ x).chunk(len(dys)))}

    return ys, pullback


def _project(scale: float, tensors: Sequence[Any], x: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
    projections = [Projection(*tensors[start : start + 4]) for start in range(0, len(tensors), 4)]
    joins = not x.is_cpu and all(p.a is not None for p in projections)
    return (_joined if joins else _in_turn)(scale, projections, x)


def _gradients(needs: list[Projection], x: Any, dys: Sequence[Tensor], to_adapters: Any) -> Iterator[Tensor | None]:
    """Those of each projection's four tensors. x is None if none needs one."""
    of_adapters = {} if x is None else to_adapters(x)
    for i, (need, dy) in enumerate(zip(needs, dys, strict=True)):
        yield dy.T @ x if need.weight else None
        yield dy.sum(0) if need.bias else None
        yield from of_adapters.get(i, (None, None))


def _several(scale: float, needs: list[Projection], x: Tensor, *tensors: Tensor | None) -> Pulled:
    """Projections of one input."""
    ys, pull = _project(scale, tensors, x)
    kept = x if any(map(any, needs)) else None

    def pullback(*dys: Tensor) -> list[Tensor | None]:
        dx, to_adapters = pull(*dys)
        return [dx, *_gradients(needs, kept, dys, to_adapters)]

    return ys, pullback


@fused
def _gate(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate).mul_(up)


@in_c
def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


@fused
def _pull_gate(activation: Any, pull_activation: Any, again: bool, gate: Tensor, up: Tensor, dx: Tensor) -> list[Any]:
    """The cotangents of `gate` and of `up`, which takes the place of dx; and perhaps x `again`."""
    dgate, active = pull_activation(dx * up, gate), activation(gate)
    return [dgate, dx.mul_(active), active.mul_(up) if again else None]


def _gated(
    activation: Callable[[Tensor], Tensor], scale: float, need: Projection, gate: Tensor, up: Tensor, *tensors: Any
) -> Pulled:
    """A projection of activation(gate) * up. It keeps neither that nor the activation, which halves an MLP's memory."""
    ys, pull = _project(scale, tensors, _gate(activation, gate, up))

    def pullback(dy: Tensor) -> list[Tensor | None]:
        dx, to_adapters = pull(dy)
        dgate, dup, x = _pull_gate(activation, PULLBACKS[activation], any(need), gate, up, dx)
        return [dgate, dup, *_gradients([need], x, [dy], to_adapters)]

    return ys, pullback


def _needs(projection: Projection) -> Projection:
    return Projection(*map(needs_gradient, projection))


def in_decoding(w: Any, name: str, x: Tensor) -> Tensor:
    weight, bias, a, b = w.projection(name)
    x = x if x.dtype == weight.dtype else x.to(weight.dtype)  # even a cast that does nothing shows in a CPU's token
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
    if not w.decoding:
        each = [w.projection(name) for name in names]
        rule = partial(_several, w.lora_scale, [_needs(projection) for projection in each])
        return by_rule(rule, x.to(each[0].weight.dtype), *(tensor for projection in each for tensor in projection))
    joined = "+".join(names)
    if len(names) > 1 and f"{joined}.weight" in w.tensors:  # the sampler has made one matrix of them
        sizes = [w.tensors[f"{name}.weight"].shape[0] for name in names]
        return list(in_decoding(w, joined, x).split_with_sizes(sizes, -1))
    return [in_decoding(w, name, x) for name in names]


def gated_linear(w: Any, name: str, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    """`Weights.gated_linear`, for the `Weights` w."""
    if w.decoding:
        gated = silu_gate(gate, up) if activation is F.silu and gate.is_cpu else _gate(activation, gate, up)
        return in_decoding(w, name, gated)
    projection = w.projection(name)
    return by_rule(partial(_gated, activation, w.lora_scale, _needs(projection)), gate, up, *projection)[0]
