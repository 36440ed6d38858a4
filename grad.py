"""Value and gradient of a chain of pure stages, with one `torch.func.vjp` per stage.

Between two stages we are outside every transform. That is where activations are dropped and recomputed, gradients
are added in place, and weights are gathered from other processes and gradients sent to them.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

Params = dict[str, Tensor]
Batch = dict[str, Any]  # docs/hacking.md lists the keys
Carry = Any  # what one stage hands to the next: a tensor, or dicts and tuples of floating-point tensors
Sums = dict[str, Any]  # numbers, or scalar tensors that stay on the device until the step ends
Pullback = Callable[[Carry], tuple[Params, Carry]]
# (the last stage's value for each target, batch) -> (summed loss, its count, metrics summed over the same count).
# A loss that needs logits returns each target's term in place of their sum.
Loss = Callable[[Tensor, Batch], tuple[Tensor, Any, Sums]]


class Stage(NamedTuple):
    """One link of a model: the embedding, a block, or the head."""

    fn: Callable[[Params, Carry, Batch], Carry]  # (params, carry, batch) -> carry; the first stage's carry is None
    names: dict[str, str]  # what `fn` calls a weight -> its name in the model
    chunk: int = 0  # last stage only: run on this many rows of the carry at a time; batch["chunk"] is their slice
    compiled: Callable[[Params, Carry, Batch], Carry] | None = None  # `fn` under torch.compile, for training
    exact: tuple[str, ...] = ()  # the weights that `fn` gets in float32, whatever type the run computes in


class Transport(NamedTuple):
    """How weights reach a stage, and how gradients leave it. parallel.py makes one.

    Each call starts the work, and returns a function that waits for its result. A frozen weight may be stored packed,
    as any object whose `to(dtype)` makes a new tensor of it.
    """

    gather: Callable[[Params], Callable[[], Params]] = lambda weights: lambda: weights
    reduce: Callable[[Params], Callable[[], Params]] = lambda grads: lambda: grads
    sharded: bool = False  # gathered weights are copies, to be freed after use; reduce after every micro-batch
    gather_exact: Callable[[Params], Callable[[], Params]] | None = None  # for `Stage.exact`; None: use `gather`
    reduce_again: Callable[[Params], Callable[[], Params]] | None = None  # once a step, over --shard-over's groups


ONE_PROCESS = Transport()


@dataclass(frozen=True)
class Objective:
    """A loss, and how to call it. The gradient needs only the first four fields."""

    name: str  # a run folder does not resume under another
    loss: Loss
    # What the loss is given: each target's log-probability (N), a score at each marked token (N), or logits (N, V).
    needs: Literal["logprobs", "scores", "logits"] = "logprobs"
    is_sum: bool = False  # each target adds a term of its own, so the loss can be given a chunk of targets at a time

    # The rest is for the trainer around the gradient. "An objective" in docs/hacking.md explains each.
    updates: int = 1
    metrics: tuple[str, ...] | None = None
    ranked_by: str = "loss"
    by_row: Callable[[Tensor, Batch], dict[str, Tensor]] | None = None
    is_cross_entropy: bool = False
    holds_a_model: bool = False
    replies: int = 0
    reply_tokens: int = 0
    scoring: tuple[str, ...] = ()
    adds_pictures: bool = False
    float32_logits: bool = False

    def __post_init__(self) -> None:
        if self.needs == "logits" and not self.is_sum:
            raise ValueError("logits exist only a chunk at a time, so a loss that needs them must set is_sum")

    def __call__(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Any, Sums]:
        return self.loss(logprobs, batch)


def _cross_entropy(logprobs: Tensor, batch: Batch) -> tuple[Tensor, Any, Sums]:
    return -logprobs.sum(), len(logprobs), {}


token_loss = Objective("sft", _cross_entropy, is_sum=True, metrics=(), is_cross_entropy=True)


def as_objective(loss: Loss) -> Objective:
    """A plain function is given all log-probabilities at once. We assume that it may keep a reference model."""
    if isinstance(loss, Objective):
        return loss
    function = loss.func if isinstance(loss, partial) else loss
    return Objective(getattr(function, "__name__", type(function).__name__), loss, holds_a_model=True)


def _add_sums(totals: Sums, sums: Sums) -> Sums:
    return totals | {name: totals.get(name, 0.0) + value for name, value in sums.items()}


def _add_loss(sums: Sums, result: tuple[Tensor, Any, Sums], weight: float) -> Sums:
    """The sums, with what the loss has returned added to them."""
    total, count, metrics = result
    terms = {"loss": total.sum() if isinstance(total, Tensor) else total, "count": count, **metrics}
    return _add_sums(sums, {name: weight * (x.detach() if isinstance(x, Tensor) else x) for name, x in terms.items()})


def averages(sums: Sums) -> dict[str, float]:
    """Divide the summed loss and metrics by their count. That happens only here, once for a whole step."""
    return {name: total / (sums["count"] or 1) for name, total in sums.items() if name != "count"}


# Forward


def exact_names(stages: Sequence[Stage]) -> set[str]:
    return {stage.names[local] for stage in stages for local in stage.exact}


def _gather(stage: Stage, params: Params, transport: Transport) -> Callable[[], Params]:
    weights = {local: params[name] for local, name in stage.names.items()}
    if not stage.exact or not transport.gather_exact:
        return transport.gather(weights)
    wait_for_exact = transport.gather_exact({local: weights.pop(local) for local in stage.exact})
    wait = transport.gather(weights)
    return lambda: wait_for_exact() | wait()


def gathered(stages: Sequence[Stage], params: Params, transport: Transport) -> Iterator[Params]:
    """Yield each stage's weights in turn, while those of the next stage are being gathered."""
    waits = (_gather(stage, params, transport) for stage in stages)
    wait = next(waits, None)
    while wait:
        weights = wait()
        wait = next(waits, None)
        yield weights


def compose(stages: Sequence[Stage], params: Params, batch: Batch) -> Carry:
    """The chain as one plain function, for `torch.func.grad`, `vmap` and the like."""
    carry = None
    for stage, weights in zip(stages, gathered(stages, params, ONE_PROCESS), strict=True):
        carry = stage.fn(weights, carry, batch)
    return carry


def _staged(batch: Batch) -> Batch:
    """Tell the stages that no second derivative will be taken, so that they may use their fast paths."""
    return batch | {"staged": True}


def _chunks(stage: Stage, carry: Carry, batch: Batch) -> list[tuple[Carry, Batch]]:
    """The carry in pieces of `stage.chunk` rows, each with a batch that says which rows they are."""
    if carry is None or not stage.chunk:
        return [(carry, batch)]
    count = len(tree_leaves(carry)[0])
    slices = [slice(start, start + stage.chunk) for start in range(0, count, stage.chunk)]
    return [(tree_map(itemgetter(rows), carry), batch | {"chunk": rows}) for rows in slices]


def _joined(pieces: list[Carry]) -> Carry:
    return pieces[0] if len(pieces) == 1 else tree_map(lambda *tensors: torch.cat(tensors), *pieces)


def _apply(stage: Stage, weights: Params, carry: Carry, batch: Batch) -> Carry:
    return _joined([stage.fn(weights, piece, chunk) for piece, chunk in _chunks(stage, carry, batch)])


def _only_chunk(batch: Batch) -> Batch:
    """The batch, with each tensor that has an entry for each target cut to the chunk's targets."""
    rows = batch.get("chunk", slice(None))
    return batch | {key: batch[key][rows] for key in batch.get("per_target", ())}


def _kept(objective: Objective, values: Tensor, terms: Tensor, chunk: Batch, with_logprobs: bool = False) -> Tensor:
    """The value that is kept for each target. Logits are too large, so we keep minus the target's loss instead."""
    if objective.needs != "logits":
        return values
    if not with_logprobs:
        return -terms.detach()
    surprisals = torch.nn.functional.cross_entropy(values, _only_chunk(chunk)["labels"], reduction="none")
    return -torch.stack([terms.detach(), surprisals], 1)


def _take_means(carry: Carry) -> tuple[Carry, dict[str, Tensor]]:
    """Split a carry of {"x": ..., "means": scalars} into the last stage's input and the scalars, which bypass it.

    The scalars are metrics, and perhaps a "loss" of the model's own, such as the experts' balancing loss.
    """
    if not isinstance(carry, dict) or "means" not in carry:
        return carry, {}
    return carry["x"], carry["means"]


def _add_means(sums: Sums, means: dict[str, Tensor]) -> Sums:
    return _add_sums(sums, {name: mean * sums["count"] for name, mean in means.items()})


def _up_to_last(stages: Sequence[Stage], supply: Iterator[Params], batch: Batch) -> Carry:
    carry = None
    for stage in stages[:-1]:
        carry = _apply(stage, next(supply), carry, batch)
    return carry


@torch.no_grad()
def forward(stages: Sequence[Stage], params: Params, batch: Batch, transport: Transport = ONE_PROCESS) -> Tensor:
    """The last stage's output: usually each target's log-probability, but logits if that stage gives those."""
    batch, supply = _staged(batch), gathered(stages, params, transport)
    carry, _ = _take_means(_up_to_last(stages, supply, batch))
    return _apply(stages[-1], next(supply), carry, batch)


@torch.no_grad()
def value(
    stages: Sequence[Stage],
    params: Params,
    batches: Sequence[Batch],
    loss: Loss = token_loss,
    transport: Transport = ONE_PROCESS,
) -> tuple[Sums, list[Tensor]]:
    """`value_and_grad` without the gradient."""
    objective, last = as_objective(loss), stages[-1]
    totals: Sums = {}
    outputs = []
    for batch in map(_staged, batches):
        supply = gathered(stages, params, transport)
        carry, means = _take_means(_up_to_last(stages, supply, batch))
        weights = next(supply)
        sums: Sums = {}
        kept = []
        for piece, chunk in _chunks(last, carry, batch) if objective.is_sum else [(carry, batch)]:
            values = last.fn(weights, piece, chunk) if objective.is_sum else _apply(last, weights, piece, chunk)
            result = objective(values, _only_chunk(chunk))
            sums = _add_loss(sums, result, batch["weight"])
            kept.append(_kept(objective, values, result[0], chunk))
        totals = _add_sums(totals, _add_means(sums, means))
        outputs.append(torch.cat(kept))
    return totals, outputs


# Backward


def _compiled_vjp(fn: Callable[..., Carry], *inputs: Any) -> tuple[Carry, Callable[..., Any]]:
    """`torch.func.vjp` by plain autograd, because a compiled function runs eagerly inside a transform."""
    tensors, structure = tree_flatten(inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.enable_grad():
        out = fn(*tree_unflatten(leaves, structure))

    def pull(cotangent: Carry, **options: bool) -> Any:
        grads = torch.autograd.grad(tree_leaves(out), leaves, tree_leaves(cotangent), materialize_grads=True, **options)
        return tree_unflatten(grads, structure)

    return out, pull


def _vjp(stage: Stage, weights: Params, trained: Collection[str], carry: Carry, batch: Batch) -> tuple[Carry, Pullback]:
    """A stage's output, and a pullback that gives the gradients of its trained weights and of its input."""
    learning = {local: weights[local] for local, name in stage.names.items() if name in trained}

    def fn(learning: Params, carry: Carry = None) -> Carry:
        return (stage.compiled or stage.fn)(weights | learning, carry, batch)

    inputs = [learning] if carry is None else [learning, carry]
    vjp: Any = _compiled_vjp if stage.compiled else torch.func.vjp
    out, pull = vjp(fn, *inputs)

    def pullback(cotangent: Carry) -> tuple[Params, Carry]:
        # Without these two flags torch.func builds a second graph and keeps the first: over twice the memory.
        to_weights, *to_carry = pull(cotangent, retain_graph=False, create_graph=False)
        by_model_name = {stage.names[local]: gradient for local, gradient in to_weights.items()}
        return by_model_name, to_carry[0] if to_carry else None

    return tree_map(Tensor.detach, out), pullback


def _copies(stage: Stage, params: Params, transport: Transport) -> list[str]:
    """The stage's sharded or 4-bit weights. Gathered, they take more memory than stored, so they are not kept."""
    return [local for local, name in stage.names.items() if transport.sharded or not isinstance(params[name], Tensor)]


def _tape(
    stage: Stage, weights: Params, trained: Collection[str], carry: Carry, batch: Batch, remat: bool, copies: list[str]
) -> tuple[Carry, Callable[[Params], Pullback]]:
    """Run a stage forward. Return its output, and a function that makes its pullback once given its weights again."""
    if remat:  # keep only the input; a compiled stage runs as it will later, so that one graph serves both
        out = _vjp(stage, weights, trained, carry, batch)[0] if stage.compiled else stage.fn(weights, carry, batch)
        return out, lambda again: _vjp(stage, again, trained, carry, batch)[1]

    out, pullback = _vjp(stage, weights, trained, carry, batch)
    # The pullback holds on to the gathered tensors. We take their memory away, and give it back when it is needed.
    storages = {name: weights[name].untyped_storage() for name in copies}
    for storage in storages.values():
        storage.resize_(0)

    def refill(again: Params) -> Pullback:
        for name, storage in storages.items():
            source = again[name].untyped_storage()
            storage.resize_(source.size()).copy_(source)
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


def _pull_loss(objective: Objective, values: Tensor, batch: Batch) -> tuple[tuple[Tensor, Any, Sums], Tensor]:
    """What the loss returns, and its gradient with respect to the values."""
    values = values.detach().requires_grad_()
    with torch.enable_grad():
        result = objective(values, batch)
        return result, torch.autograd.grad(result[0].sum() * batch["weight"], values)[0]


def _pull_last(
    stage: Stage,
    weights: Params,
    trained: Collection[str],
    carry: Carry,
    batch: Batch,
    objective: Objective,
    grads: Params,
    with_logprobs: bool,
) -> tuple[Tensor, Sums, Carry]:
    """Run the last stage and the loss, and pull them back: (values, sums, the gradient of the stage's input).

    The weights' gradients go into `grads`. Each chunk is pulled back at once, so only one chunk's logits ever exist.
    """
    carry, means = _take_means(carry)
    chunks = _chunks(stage, carry, batch)
    sums: Sums = {}
    cotangents = None
    if len(chunks) > 1 and not objective.is_sum:  # the loss needs all values first, so the stage has to run twice
        result, cotangents = _pull_loss(objective, _apply(stage, weights, carry, batch), batch)
        sums = _add_loss(sums, result, batch["weight"])

    kept, to_pieces = [], []
    for piece, chunk in chunks:
        values, pullback = _vjp(stage, weights, trained, piece, chunk)
        if cotangents is None:
            result, cotangent = _pull_loss(objective, values, _only_chunk(chunk))
            sums = _add_loss(sums, result, batch["weight"])
        else:
            cotangent = cotangents[chunk["chunk"]]
        to_weights, to_piece = pullback(cotangent)
        _add(grads, to_weights)
        kept.append(_kept(objective, values, result[0], chunk, with_logprobs))
        to_pieces.append(to_piece)

    to_carry = _joined(to_pieces)
    if means:
        to_means = {name: torch.ones_like(mean) * (sums["count"] * (name == "loss")) for name, mean in means.items()}
        to_carry = {"x": to_carry, "means": to_means}
    return torch.cat(kept), _add_means(sums, means), to_carry


def _buckets(stages: Sequence[Stage], trained: Collection[str]) -> list[list[str]]:
    """For each stage, the weights whose gradient is complete once it is pulled back: no earlier stage uses them."""
    earliest = {name: i for i in reversed(range(len(stages))) for name in stages[i].names.values()}
    buckets: list[list[str]] = [[] for _ in stages]
    for name in trained:
        buckets[earliest[name]].append(name)
    return buckets


@torch.no_grad()
def value_and_grad(
    stages: Sequence[Stage],
    params: Params,
    trained: Collection[str],
    batches: Sequence[Batch],
    loss: Loss = token_loss,
    *,
    remat: bool | range = False,
    transport: Transport = ONE_PROCESS,
    span: Callable[[str], AbstractContextManager[Any]] = nullcontext,
    with_logprobs: bool = False,
) -> tuple[Sums, list[Tensor], Params]:
    """Return this process's sums, each micro-batch's last-stage values, and the gradient of the summed loss.

    The gradient covers the weights named in `trained`, and is summed over the processes; nothing is divided yet.
    `remat` recomputes every stage in the backward pass, or those of a range.
    If the loss needs logits, a target's value is minus its loss, and `with_logprobs` adds its log-probability as a
    second column.
    """
    objective, buckets = as_objective(loss), _buckets(stages, trained)
    lowest = min(i for i, bucket in enumerate(buckets) if bucket)  # no gradient is needed below this stage
    last = len(stages) - 1
    copies = [_copies(stage, params, transport) for stage in stages]
    recomputed = range(last) if remat is True else remat or range(0)
    gathered_again = [i for i in reversed(range(lowest, last)) if i in recomputed or copies[i]]
    visits = [*stages, *(stages[i] for i in gathered_again)]

    totals: Sums = {}
    outputs: list[Tensor] = []
    unsent: Params = {}  # gradients that are still being added up on this process
    reduced: Params = {}
    in_flight: Callable[[], Params] | None = None  # waits for the gradients that were sent last
    for number, batch in enumerate(map(_staged, batches), 1):
        supply = gathered(visits, params, transport)
        carry, tape = None, {}
        with span("forward"):
            for stage in stages[:lowest]:
                carry = stage.fn(next(supply), carry, batch)
            for i in range(lowest, last):
                carry, tape[i] = _tape(stages[i], next(supply), trained, carry, batch, i in recomputed, copies[i])

        with span("backward"):
            values, sums, cotangent = _pull_last(
                stages[last], next(supply), trained, carry, batch, objective, unsent, with_logprobs
            )
            totals = _add_sums(totals, sums)
            outputs.append(values)
            for i in range(last, lowest - 1, -1):
                if i < last:
                    pullback = tape.pop(i)(next(supply) if i in gathered_again else {})
                    to_weights, cotangent = pullback(cotangent)
                    _add(unsent, to_weights)
                if buckets[i] and (transport.sharded or number == len(batches)):
                    if in_flight:
                        _add(reduced, in_flight())
                    in_flight = transport.reduce({name: unsent.pop(name) for name in buckets[i]})
    if in_flight:
        _add(reduced, in_flight())
    if transport.reduce_again:
        for bucket in filter(None, buckets):
            reduced |= transport.reduce_again({name: reduced.pop(name) for name in bucket})()
    return totals, outputs, {name: reduced[name] for name in trained}
