"""Value and gradient of a chain of pure stages, with one `torch.func.vjp` per stage.

Between two stages we are outside every transform. That is where activations are dropped and recomputed, gradients
are added in place, and weights are gathered from other processes and gradients sent to them.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

Params = dict[str, Tensor]
Batch = dict[str, Any]  # pack.py lists the keys
Sums = dict[str, Any]  # numbers, or scalar tensors that stay on the device until the step ends
Pullback = Callable[[Tensor], tuple[Params, Tensor | None]]
# (the last stage's value for each target, batch) -> (summed loss, its count, metrics summed over the same count)
Loss = Callable[[Tensor, Batch], tuple[Tensor, Any, Sums]]


class Stage(NamedTuple):
    fn: Callable[[Params, Any, Batch], Tensor]  # (params, carry, batch) -> carry; the first stage's carry is None
    names: dict[str, str]  # what `fn` calls a weight -> its name in the model
    chunk: int = 0  # last stage only: run on this many rows of the carry at a time; batch["chunk"] is their slice
    compiled: Callable[[Params, Any, Batch], Tensor] | None = None  # `fn` under torch.compile, for training


class Transport(NamedTuple):
    """How weights reach a stage and gradients leave it. A call starts the work and returns a wait for its result."""

    gather: Callable[[Params], Callable[[], Params]] = lambda weights: lambda: weights
    reduce: Callable[[Params], Callable[[], Params]] = lambda grads: lambda: grads
    sharded: bool = False  # gathered weights are copies, to be freed after use; reduce after every micro-batch


ONE_PROCESS = Transport()


def _gathered(stages: Sequence[Stage], params: Params, transport: Transport) -> Iterator[Params]:
    """Each stage's weights in turn, with the next stage's already on their way."""
    waits = (transport.gather({local: params[name] for local, name in stage.names.items()}) for stage in stages)
    ahead = next(waits, None)
    while ahead:
        weights, ahead = ahead(), next(waits, None)
        yield weights


def _chunks(stage: Stage, carry: Tensor | None, batch: Batch) -> Iterator[tuple[slice, Tensor | None, Batch]]:
    if carry is None or not stage.chunk:
        yield slice(None), carry, batch
        return
    for start in range(0, len(carry), stage.chunk):
        rows = slice(start, start + stage.chunk)
        yield rows, carry[rows], batch | {"chunk": rows}


def _apply(stage: Stage, weights: Params, carry: Tensor | None, batch: Batch) -> Tensor:
    outputs = [stage.fn(weights, part, view) for _, part, view in _chunks(stage, carry, batch)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


@torch.no_grad()
def forward(stages: Sequence[Stage], params: Params, batch: Batch, transport: Transport = ONE_PROCESS) -> Tensor:
    carry: Any = None
    for stage, weights in zip(stages, _gathered(stages, params, transport), strict=True):
        carry = _apply(stage, weights, carry, batch)
    return carry


def _vjp(stage: Stage, weights: Params, trained: Collection[str], carry: Any, batch: Batch) -> tuple[Tensor, Pullback]:
    """A stage's output, and its pullback to (gradients of its trained weights by model name, of its carry)."""
    primals = {local: weights[local] for local, name in stage.names.items() if name in trained}
    carries = () if carry is None else (carry,)
    if stage.compiled:  # inside a transform it would run eagerly, so plain autograd takes this pullback
        leaves = [tensor.detach().requires_grad_() for tensor in (*primals.values(), *carries)]
        with torch.enable_grad():
            out = stage.compiled(weights | dict(zip(primals, leaves, strict=False)), leaves[-1], batch)
        pull: Callable[..., Any] = partial(torch.autograd.grad, out, leaves)
    else:

        def fn(*tensors: Tensor) -> Tensor:
            tracked = dict(zip(primals, tensors, strict=False))
            return stage.fn(weights | tracked, tensors[-1] if carries else None, batch)

        out, pull = torch.func.vjp(fn, *primals.values(), *carries)[:2]
    names = [stage.names[local] for local in primals]

    def pullback(cotangent: Tensor) -> tuple[Params, Tensor | None]:
        # Without these two flags torch.func builds a second graph and keeps the first: over twice the memory.
        grads = pull(cotangent, retain_graph=False, create_graph=False)
        return dict(zip(names, grads, strict=False)), grads[-1] if carries else None

    return out.detach(), pullback


def _tape(
    stage: Stage, weights: Params, trained: Collection[str], carry: Any, batch: Batch, remat: bool, sharded: bool
) -> tuple[Tensor, Callable[[Params], Pullback]]:
    """Run a stage forward. Return its output, and a function from its weights, gathered again, to its pullback."""
    if remat:  # keep only the input; a compiled stage runs as it will later, so that one graph serves both
        out = _vjp(stage, weights, trained, carry, batch)[0] if stage.compiled else stage.fn(weights, carry, batch)
        return out, lambda again: _vjp(stage, again, trained, carry, batch)[1]
    out, pullback = _vjp(stage, weights, trained, carry, batch)
    storages = {name: weight.untyped_storage() for name, weight in weights.items() if sharded}
    for storage in storages.values():  # the pullback keeps the gathered tensors; we take their memory away
        storage.resize_(0)

    def refill(again: Params) -> Pullback:
        for name, storage in storages.items():
            storage.resize_(again[name].untyped_storage().size()).copy_(again[name].untyped_storage())
        return pullback

    return out, refill


def _add(totals: Params, grads: Params) -> None:
    """Move `grads` into `totals`, in float32. The first gradient of a weight is kept as it is, which saves a pass."""
    taken = set()
    while grads:
        name, grad = grads.popitem()
        if grad.is_sparse:  # an embedding's: only the rows that were looked up
            if name not in totals:
                totals[name] = torch.zeros(grad.shape, dtype=torch.float32, device=grad.device)
            totals[name].index_add_(0, grad._indices()[0], grad._values().float())
        elif name in totals:
            totals[name].add_(grad)
        else:  # autograd may hand one tensor to two inputs, as for the two sides of a sum
            totals[name] = grad.to(torch.float32, copy=grad.data_ptr() in taken).contiguous()
            taken.add(totals[name].data_ptr())


def token_loss(logprobs: Tensor, batch: Batch) -> tuple[Tensor, Any, Sums]:
    """Cross-entropy. It is a plain sum, so its cotangent is known before the logits are, and they are made once."""
    return -logprobs.sum(), len(logprobs), {}


def add_loss(sums: Sums, result: tuple[Tensor, Any, Sums], weight: float) -> Sums:
    total, count, metrics = result
    parts = {"loss": total, "count": count, **metrics}
    parts = {name: value.detach() if isinstance(value, Tensor) else value for name, value in parts.items()}
    return {name: sums.get(name, 0.0) + weight * value for name, value in parts.items()}


def averages(sums: Sums) -> dict[str, float]:
    """The loss and its metrics are sums until here, where each is divided once."""
    return {name: total / (sums["count"] or 1) for name, total in sums.items() if name != "count"}


def _pull_last(
    stage: Stage, weights: Params, trained: Collection[str], carry: Any, batch: Batch, loss: Loss, grads: Params
) -> tuple[Tensor, tuple[Tensor, Any, Sums], Tensor | None]:
    """The last stage and the loss. Each chunk is pulled back at once, so that only one chunk's logits ever exist."""

    def pull_loss(values: Tensor) -> tuple[tuple[Tensor, Any, Sums], Tensor]:
        with torch.enable_grad():
            result = loss(values := values.detach().requires_grad_(), batch)
            return result, torch.autograd.grad(result[0] * batch["weight"], values)[0]

    chunks = list(_chunks(stage, carry, batch))
    needs_all_values = loss is not token_loss and len(chunks) > 1
    result, cotangents = pull_loss(_apply(stage, weights, carry, batch)) if needs_all_values else (None, None)
    outputs, to_carry = [], []
    for rows, part, view in chunks:
        values, pullback = _vjp(stage, weights, trained, part, view)
        result, cotangent = pull_loss(values) if cotangents is None else (result, cotangents[rows])
        to_weights, to_part = pullback(cotangent)
        _add(grads, to_weights)
        outputs.append(values)
        to_carry += [] if to_part is None else [to_part]
    values = torch.cat(outputs)
    result = token_loss(values, batch) if loss is token_loss else result
    assert result is not None
    return values, result, torch.cat(to_carry) if to_carry else None


@torch.no_grad()
def value_and_grad(
    stages: Sequence[Stage],
    params: Params,
    trained: Collection[str],
    batches: Sequence[Batch],
    loss: Loss = token_loss,
    *,
    remat: bool = False,
    transport: Transport = ONE_PROCESS,
    span: Callable[[str], AbstractContextManager[Any]] = nullcontext,
) -> tuple[Sums, list[Tensor], Params]:
    """Return this process's sums, each micro-batch's last-stage values, and the gradient of the summed loss.

    The gradient covers the weights named in `trained` and is reduced over processes; nothing is divided yet.
    """
    # A weight's gradient is complete once the earliest stage that uses it has been pulled back.
    earliest = {name: i for i, stage in reversed(list(enumerate(stages))) for name in stage.names.values()}
    buckets = [[name for name in trained if earliest[name] == i] for i in range(len(stages))]
    lowest, last = min(earliest[name] for name in trained), len(stages) - 1
    backward = range(last - 1, lowest - 1, -1)
    regather = remat or transport.sharded
    order = [*stages, *(stages[i] for i in backward if regather)]
    sums: Sums = {}
    outputs: list[Tensor] = []
    local: Params = {}  # gradients not yet sent
    reduced: Params = {}
    in_flight: Callable[[], Params] = dict

    def send(i: int) -> None:
        nonlocal in_flight
        if buckets[i] and (transport.sharded or len(outputs) == len(batches)):
            _add(reduced, in_flight())
            in_flight = transport.reduce({name: local.pop(name) for name in buckets[i]})

    for batch in batches:
        supply, tape = _gathered(order, params, transport), []
        carry: Any = None
        with span("forward"):
            for i, stage in enumerate(stages[:last]):  # stages below `lowest` are never pulled back, so keep nothing
                carry, kept = _tape(stage, next(supply), trained, carry, batch, remat or i < lowest, transport.sharded)
                tape.append(kept)
                del kept  # or the last block's weights would stay until the next micro-batch
        with span("backward"):
            values, result, carry = _pull_last(stages[last], next(supply), trained, carry, batch, loss, local)
            sums = add_loss(sums, result, batch["weight"])
            outputs.append(values)
            send(last)
            for i in backward:
                pullback = tape.pop()(next(supply) if regather else {})
                to_weights, carry = pullback(carry)
                _add(local, to_weights)
                send(i)
    _add(reduced, in_flight())
    return sums, outputs, {name: reduced[name] for name in trained}
