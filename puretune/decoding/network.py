"""The model as the sampler runs it: its weights are gathered, cast and joined once, as far as memory allows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import grad
from grad import Batch, Params, Stage, Transport
from layers.fast import packed_products
from layers.formulas import Edits
from layers.traits import traits_of
from layers.weights import Linear
from model import BlockStage
from puretune.memory import free_bytes, give_back_freed_blocks

# Projections that take the same input. `Weights.linears` computes a joined group by one product.
_JOINED = [("q", "k", "v"), ("q", "k"), ("gate", "up"), ("delta_qkv", "delta_gate", "delta_rate", "delta_decay")]
_WORTH_PACKING = 2**17  # a matrix with fewer numbers gains nothing

Agree = Callable[[bool], bool]  # every rank gives an answer, and learns whether all have said yes


class Network(NamedTuple):
    stages: list[Stage]
    ready: list[Params]  # for each stage, the weights that were prepared once
    fetched: Callable[[], Iterator[Params]]  # for each stage, the rest: each pass gathers, casts or dequantizes them
    sources: Params  # what the fetched weights are made from
    dtype: torch.dtype
    device: torch.device
    in_lockstep: bool  # each pass gathers weights from other ranks, so all ranks must take it together
    agree: Agree
    copies: set[int]  # the addresses of the storages in `ready` that the sampler owns, and may write to
    edits: Edits

    def weights(self) -> Iterator[Params]:
        """Each stage's weights, for one pass."""
        return (fetched | ready for fetched, ready in zip(self.fetched(), self.ready, strict=True))

    def run(self, batch: Batch, block_arguments: Mapping[int, tuple[Any, ...]]) -> Tensor:
        """The batch's logits. `block_arguments` has, by a stage's index, the further arguments of its `BlockStage`."""
        if self.in_lockstep:
            self.agree(False)  # tell the ranks that have finished that this one has not
        carry: Any = None
        for i, (stage, weights) in enumerate(zip(self.stages, self.weights(), strict=True)):
            carry = stage.fn(weights, carry, batch, *block_arguments.get(i, ()))
        return carry

    @property
    def addresses(self) -> list[int]:
        """Where the weights lie. A graph is valid for as long as these stay the same."""
        weights = [weight for p in [*self.ready, self.sources] for weight in p.values()]
        return [weight.data_ptr() if isinstance(weight, Tensor) else id(weight) for weight in weights]


def may_bypass(edits: Edits, fast_path: str) -> bool:
    """May the sampler hand this fast path its inputs ready-made, such as joined weights or RoPE's sines?

    Not after an edit to any formula. The edit may change the weights or the angles on their way to the fast path.
    """
    return fast_path in edits.fast and not edits.functions


def our_blocks(stages: Sequence[Stage]) -> dict[int, BlockStage]:
    """The stages that can decode through a cache, by index. A wrapper or a subclass may compute something else."""
    return {i: stage.fn for i, stage in enumerate(stages) if type(stage.fn) is BlockStage}


def _groups(stage: Stage) -> list[tuple[str, ...]]:
    """The names of a stage's projections, in groups that can be joined. A stage of the user's own has none."""
    if traits_of(stage.fn).head == "logits":
        return [("head",)]
    if type(stage.fn) is not BlockStage or stage.fn.arch.blocks[stage.fn.i].transposed:
        return []
    modules = stage.fn.arch.blocks[stage.fn.i].modules(stage.fn.arch.width)
    inputs = {name: module.inputs for name, module in modules.items() if isinstance(module, Linear)}
    groups = []
    for group in _JOINED:
        if inputs.keys() >= set(group) and len({inputs[name] for name in group}) == 1:
            groups.append(group)
            inputs = {name: size for name, size in inputs.items() if name not in group}
    return groups + [(name,) for name in inputs]


def _join(p: Params, group: tuple[str, ...]) -> Params:
    """The group as one projection. Adapters are not merged in, since bfloat16 would round their small updates away."""
    weights, name = [p[f"{one}.weight"] for one in group], "+".join(group)

    def parts(part: str, missing: Callable[[Tensor], tuple[int, ...]]) -> list[Tensor]:
        return [p.get(f"{one}.{part}", w.new_zeros(missing(w))) for one, w in zip(group, weights, strict=True)]

    joined = {f"{name}.weight": torch.cat(weights)}
    if any(f"{one}.bias" in p for one in group):
        joined[f"{name}.bias"] = torch.cat(parts("bias", lambda weight: (len(weight),)))
    if any(f"{one}.lora_A" in p for one in group):
        joined[f"{name}.lora_A"] = torch.cat(parts("lora_A", lambda weight: (0, weight.shape[1])))
        joined[f"{name}.lora_B"] = torch.block_diag(*parts("lora_B", lambda weight: (len(weight), 0)))
    return joined


def _for_a_gpu(p: Params, groups: list[tuple[str, ...]]) -> Params:
    """Join each group, to launch fewer kernels. Each projection stays, as a view of the joined matrix."""
    for group in groups:
        p = p | _join(p, group)
        pieces = p[f"{'+'.join(group)}.weight"].split([len(p[f"{one}.weight"]) for one in group])
        p |= {f"{one}.weight": piece for one, piece in zip(group, pieces, strict=True)}
    return p


def _for_a_cpu(p: Params, groups: list[tuple[str, ...]]) -> Params:
    """Join each group, and pack its matrix into the layout that the CPU's library multiplies by."""
    for group in groups:
        if sum(p[f"{one}.weight"].numel() for one in group) >= _WORTH_PACKING:
            p, name = p | _join(p, group) if len(group) > 1 else dict(p), "+".join(group)
            weight = p[f"{name}.weight"]
            p[f"{name}.packed"] = packed_products.pack(weight)
            if len(group) > 1:  # only its shape is still needed
                p[f"{name}.weight"] = weight.new_zeros(()).expand_as(weight)
    return p


def _fetch(transport: Transport, params: Params, names: dict[str, str]) -> Params:
    return transport.gather({local: params[name] for local, name in names.items()})() if names else {}


def _storage(weight: Tensor) -> int:
    return weight.untyped_storage().data_ptr()


def _compute_type(params: Params, transport: Transport) -> tuple[torch.dtype, torch.device]:
    """The type that the stages compute in, and their device."""
    tensors = [name for name, weight in params.items() if isinstance(weight, Tensor)]
    probe = _fetch(transport, params, {"": min(tensors, key=lambda name: params[name].numel())})[""]
    return probe.dtype, probe.device


def _rearranged(
    stages: list[Stage], params: Params, copied: set[str], spare_numbers: float, on_gpu: bool, joins: bool
) -> dict[int, list[tuple[str, ...]]]:
    """Choose stages to dequantize and join once, while there is room. Return the groups to join, by a stage's index."""
    chosen = {}
    for i, stage in enumerate(stages if spare_numbers > 0 else []):
        groups = [group for group in _groups(stage) if joins and (len(group) > 1 or not on_gpu)]
        touched, cost = {f"{name}.weight" for group in groups for name in group}, 0
        for local, name in stage.names.items():
            is_quantized = not isinstance(params[name], Tensor)
            is_replaced = on_gpu and (is_quantized or name in copied)  # the joined copy takes the place of another
            cost += (is_quantized + (local in touched and not is_replaced)) * params[name].numel()
        if cost <= spare_numbers:
            chosen[i], spare_numbers = groups, spare_numbers - cost
    return chosen


def prepared(
    stages: list[Stage],
    edits: Edits,
    params: Params,
    transport: Transport,
    agree: Agree,
    spare_bytes: Callable[[torch.device], float],
    packing_pays: bool,
    earlier: Network | None,
) -> Network:
    """Prepare the weights. Joining changes the rounding, so it goes by `spare_bytes` and not by what is free just now.

    A CPU joins and packs only if `packing_pays`. On a GPU, the new weights are written over the copies that an
    `earlier` network has made, so that its graphs stay valid.
    """
    uses = Counter(name for stage in stages for name in stage.names.values())
    params = {name: params[name] for name in uses}
    dtype, device = _compute_type(params, transport)
    tensors = {name for name, weight in params.items() if isinstance(weight, Tensor)}  # the others are in four bits
    copied = {name for name in tensors if transport.sharded or params[name].dtype != dtype}
    has_copies = bool(earlier and not earlier.sources.keys() & copied)
    fits = has_copies or sum(params[name].numel() for name in copied) * dtype.itemsize < free_bytes(device) / 2
    fits = agree(fits) if transport.sharded else fits
    at_hand, in_lockstep = tensors if fits else tensors - copied, transport.sharded and not fits

    on_gpu = device.type == "cuda"
    joins = may_bypass(edits, "projections") and (on_gpu or (packing_pays and dtype == torch.float32))
    spare_numbers = 0 if in_lockstep else spare_bytes(device) / dtype.itemsize
    rearranged = _rearranged(stages, params, copied, spare_numbers, on_gpu, joins)
    if not on_gpu and any(rearranged.values()):  # the packed copies take the memory of a step's activations
        give_back_freed_blocks()
    tied = _fetch(transport, params, {name: name for name in sorted(copied & at_hand) if uses[name] > 1})
    as_they_are = {name: params[name] for name in tensors - copied} | tied
    callers = {_storage(params[name]) for name in tensors if not transport.sharded}

    ready, later = [], []
    for i, stage in enumerate(stages):
        now = {local: name for local, name in stage.names.items() if name in at_hand or i in rearranged}
        exact = [local for local in stage.exact if local == "head.weight"]  # --grpo.float32-logits
        p = {local: as_they_are[name] for local, name in now.items() if name in as_they_are}
        if exact and transport.gather_exact and exact[0] in now:
            p |= transport.gather_exact({exact[0]: params[now[exact[0]]]})()
        p |= _fetch(transport, params, {local: name for local, name in now.items() if local not in p})
        p = (_for_a_gpu if on_gpu else _for_a_cpu)(p, rearranged.get(i, []))
        for local, old in earlier.ready[i].items() if earlier and on_gpu else ():
            if earlier and local in p and _storage(old) in earlier.copies and _storage(p[local]) not in callers:
                p[local] = old.copy_(p[local])
        ready.append(p)
        names = {local: name for local, name in stage.names.items() if local not in now}
        later.append(Stage(stage.fn, names, exact=tuple(local for local in exact if local in names)))
    sources = {name: params[name] for stage in later for name in stage.names.values()}
    copies = {_storage(weight) for p in ready for weight in p.values()} - callers if on_gpu else set()
    fetched = partial(grad.gathered, later, sources, transport)
    return Network(stages, ready, fetched, sources, dtype, device, in_lockstep, agree, copies, edits)
