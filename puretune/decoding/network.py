"""The model as the sampler runs it: its weights are gathered, cast and rearranged once, as far as memory allows."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import grad
from grad import Params, Stage, Transport
from layers.fast import packed_products
from layers.traits import traits_of
from layers.weights import Linear
from model import BlockStage
from puretune.memory import free_bytes, give_back_freed_blocks

# Projections of one input, which `Weights.linears` then takes as one. A block has at most one of the first two.
_JOINED = [("q", "k", "v"), ("q", "k"), ("gate", "up"), ("delta_qkv", "delta_gate", "delta_rate", "delta_decay")]
_WORTH_PACKING = 2**17  # numbers


class Network(NamedTuple):
    stages: list[Stage]
    ready: list[Params]  # for each stage, the weights that are at hand
    fetched: Callable[[], Iterator[Params]]  # and those that each pass has to gather, cast or unpack
    sources: Params  # what those are made from
    dtype: torch.dtype
    device: torch.device
    in_lockstep: bool  # some come from other ranks
    copies: set[int]  # the storages in `ready` that are the sampler's own
    fast: frozenset[str]  # the fast paths that may be used; see layers/formulas.py

    def weights(self) -> Iterator[Params]:
        """Each stage's, for one pass."""
        return (fetched | ready for fetched, ready in zip(self.fetched(), self.ready, strict=True))

    @property
    def addresses(self) -> list[int]:
        """A graph holds for as long as these stay the same."""
        weights = [weight for p in [*self.ready, self.sources] for weight in p.values()]
        return [weight.data_ptr() if isinstance(weight, Tensor) else id(weight) for weight in weights]


def _groups(stage: Stage) -> list[tuple[str, ...]]:
    """The projections of one of our stages, with those that can be joined together."""
    if traits_of(stage.fn).head == "logits":
        return [("head",)]
    if not isinstance(stage.fn, BlockStage) or stage.fn.arch.blocks[stage.fn.i].transposed:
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
    """Adapters stay apart from their weights, since merging them in bfloat16 would round a young one away."""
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
    """Fewer kernels. Each projection is still there, as a view."""
    for group in (group for group in groups if len(group) > 1):
        p = p | _join(p, group)
        pieces = p[f"{'+'.join(group)}.weight"].split([len(p[f"{one}.weight"]) for one in group])
        p |= {f"{one}.weight": piece for one, piece in zip(group, pieces, strict=True)}
    return p


def _for_a_cpu(p: Params, groups: list[tuple[str, ...]]) -> Params:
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


def compute_type(params: Params, transport: Transport) -> tuple[torch.dtype, torch.device]:
    """What the stages compute in, and where."""
    plain = [name for name, weight in params.items() if isinstance(weight, Tensor)]
    probe = _fetch(transport, params, {"": min(plain, key=lambda name: params[name].numel())})[""]
    return probe.dtype, probe.device


def _rearranged(
    stages: list[Stage], params: Params, made_anyway: set[str], spare_numbers: float, on_gpu: bool, packs: bool
) -> dict[int, list[tuple[str, ...]]]:
    """The stages whose weights are unpacked and rearranged, while there is room, and the projections of each."""
    chosen = {}
    for i, stage in enumerate(stages if spare_numbers > 0 else []):
        groups = [group for group in _groups(stage) if (len(group) > 1 if on_gpu else packs)]
        touched, cost = {f"{name}.weight" for group in groups for name in group}, 0
        for local, name in stage.names.items():
            is_unpacked = not isinstance(params[name], Tensor)
            is_replaced = on_gpu and (is_unpacked or name in made_anyway)
            cost += (is_unpacked + (local in touched and not is_replaced)) * params[name].numel()
        if cost <= spare_numbers:
            chosen[i], spare_numbers = groups, spare_numbers - cost
    return chosen


def opened(
    stages: list[Stage],
    fast: frozenset[str],
    params: Params,
    transport: Transport,
    agree: Callable[[bool], bool],
    spare_bytes: Callable[[torch.device], float],
    packing_pays: bool,
    earlier: Network | None,
) -> Network:
    """Rearranging changes the rounding, so it goes by `spare_bytes`, and by no passing state of the machine.

    On a CPU it is done only if `packing_pays`. The copies that an `earlier` network has made
    are written over, so that its graphs see the new weights.
    """
    uses = Counter(name for stage in stages for name in stage.names.values())
    params = {name: params[name] for name in uses}
    dtype, device = compute_type(params, transport)
    plain = {name for name, weight in params.items() if isinstance(weight, Tensor)}
    copied = {name for name in plain if transport.sharded or params[name].dtype != dtype}
    has_copies = bool(earlier and not earlier.sources.keys() & copied)
    fits = has_copies or sum(params[name].numel() for name in copied) * dtype.itemsize < free_bytes(device) / 2
    fits = agree(fits) if transport.sharded else fits
    at_hand, in_lockstep = plain if fits else plain - copied, transport.sharded and not fits

    on_gpu, packs = device.type == "cuda", packing_pays and dtype == torch.float32
    spare_numbers = 0 if in_lockstep else spare_bytes(device) / dtype.itemsize
    rearranged = _rearranged(stages, params, copied, spare_numbers, on_gpu, packs)
    if "projections" not in fast:  # the formula takes each projection as it is
        rearranged = {i: [] for i in rearranged}
    if not on_gpu and any(rearranged.values()):  # the copy is to take the place of a step's activations
        give_back_freed_blocks()
    tied = _fetch(transport, params, {name: name for name in sorted(copied & at_hand) if uses[name] > 1})
    as_they_are = {name: params[name] for name in plain - copied} | tied
    theirs = {_storage(params[name]) for name in plain if not transport.sharded}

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
            if earlier and local in p and _storage(old) in earlier.copies and _storage(p[local]) not in theirs:
                p[local] = old.copy_(p[local])
        ready.append(p)
        names = {local: name for local, name in stage.names.items() if local not in now}
        later.append(Stage(stage.fn, names, exact=tuple(local for local in exact if local in names)))
    sources = {name: params[name] for stage in later for name in stage.names.values()}
    copies = {_storage(weight) for p in ready for weight in p.values()} - theirs if on_gpu else set()
    fetched = partial(grad.gathered, later, sources, transport)
    return Network(stages, ready, fetched, sources, dtype, device, in_lockstep, copies, fast)
