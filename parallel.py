"""Several processes: which one this is, how tensors are split among them, and every collective that a run uses.

With one process each function here is the identity, so the step has a single path.
"""

import os
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from grad import Params, Transport
from safeio import Interrupted, RunError, UserError, as_user_error, require

_T = TypeVar("_T")
# Ranks wait for each other's data preparation, export and hooks on the CPU group. A dead peer is noticed at once.
_PATIENCE = timedelta(hours=24)
_FAILURE_PATIENCE = timedelta(minutes=5)  # for the others to hear of an error; under --shard they may be stuck
_NO_CUDA = (
    "this machine has a GPU, but CUDA cannot start on it. Most often its driver is too old for this build of torch: "
    'update the driver, or install a torch built for an older CUDA. To run on the CPU, set CUDA_VISIBLE_DEVICES="".'
)
_ACROSS, _WITHIN = 0, 1  # the dimensions of a mesh that holds several copies of the weights
_UNBUCKETED = 2**24  # weights larger than this are gathered one by one, which saves copying them out of a bucket


class World(NamedTuple):
    rank: int
    size: int
    device: torch.device
    # Under --shard, the DeviceMesh. Weights are split along its last dimension, and repeated along any before that.
    mesh: Any = None
    host: Any = None  # a gloo group for small messages, which never waits on a GPU

    @property
    def shards(self) -> int:
        """Over how many ranks one copy of the weights is split. Ranks 0 to shards - 1 hold the first copy."""
        return 1 if self.mesh is None else self.mesh.shape[-1]


def find_world() -> World:
    """Where torchrun, if any, has put this process. Starts nothing."""
    rank, size, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    gpus = torch.cuda.device_count()
    require(not gpus or torch.cuda.is_available(), _NO_CUDA)
    require(not gpus or local_rank < gpus, f"torchrun started more processes than this machine has GPUs ({gpus})")
    return World(rank, size or 1, torch.device("cuda", local_rank) if gpus else torch.device("cpu"))


def _has_fast_bfloat16(device: torch.device) -> bool:
    """Without AMX, a CPU is several times slower in bfloat16 than in float32. ONEDNN_MAX_CPU_ISA=AVX2 turns AMX off."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_amx = device.type == "cpu" and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()
    return has_amx and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """For "auto": bfloat16 where the hardware has it."""
    return getattr(torch, ("bfloat16" if _has_fast_bfloat16(device) else "float32") if name == "auto" else name)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def usual_micro_tokens(device: torch.device, dtype: torch.dtype) -> int:
    """A CPU builds its bfloat16 kernels anew for each size of micro-batch, so it gets fewer and larger ones."""
    if device.type == "cuda":
        return 4096
    return 2048 if dtype == torch.bfloat16 else 1024


def _fresh_store(world: World) -> Any:
    """torchrun keeps its store across restarts, with the dead workers' addresses in it. Agree on an unused prefix."""
    store, token = next(dist.rendezvous("env://", timeout=_PATIENCE))[0], uuid.uuid4().hex
    store.set(f"puretune/ask/{world.rank}", token)
    while world.rank == 0 and store.add(f"{token}/joined", 0) < world.size - 1:
        for rank in range(1, world.size):  # a question left by a dead worker gets an answer that nobody reads
            store.set(f"answer/{store.get(f'puretune/ask/{rank}').decode()}", token)
        time.sleep(0.05)
    prefix = store.get(f"answer/{token}").decode() if world.rank else token
    store.add(f"{prefix}/joined", 1)
    return dist.PrefixStore(prefix, store)


@contextmanager
def connect(shard: bool, alone: bool = False, shard_over: int | None = None) -> Iterator[World]:
    """Join the other processes, unless there are none or we are to stay `alone`."""
    world = find_world()
    replicas, rest = divmod(world.size, shard_over or world.size)
    is_possible = not rest or world.size == 1  # one process may go on with, or look at, a larger run's options
    require(is_possible, f"--shard-over {shard_over} does not divide the number of processes, {world.size}")
    on_gpu = world.device.type == "cuda"
    if on_gpu:
        with as_user_error(f"{_NO_CUDA}\nCUDA says", RuntimeError):
            torch.cuda.set_device(world.device)
    if world.size == 1 or alone:
        yield world
        return
    store = _fresh_store(world)
    backend, timeout = ("nccl", None) if on_gpu else ("gloo", _PATIENCE)
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
    host = dist.new_group(backend="gloo", timeout=_PATIENCE)
    layout = (replicas, world.size // replicas) if replicas > 1 else (world.size,)
    mesh = dist.device_mesh.init_device_mesh(world.device.type, layout) if shard else None
    yield world._replace(mesh=mesh, host=host)
    dist.barrier(host)
    dist.destroy_process_group()  # not after an error: it would wait for peers that are waiting for us


def side_channel(world: World) -> World:
    """A second group of the same ranks, for use by a thread. All ranks call this together."""
    return world._replace(host=dist.new_group(backend="gloo", timeout=_PATIENCE)) if world.size > 1 else world


class _PeerFailed(BaseException):
    """This is not an `Exception`, so that it reaches `failing_together` as it is."""


def _roll_call(world: World) -> None:
    """Ask whether any rank has failed. Each message on the CPU group starts with this, so a failure is always heard."""
    failures = torch.zeros(1)
    dist.all_reduce(failures, group=world.host)
    if failures:
        raise _PeerFailed


def _tell_of_failure(world: World) -> bool:
    """Answer the others' next roll call with a failure. False if they do not come to one."""
    if world.size == 1:
        return True
    try:
        return dist.all_reduce(torch.ones(1), group=world.host, async_op=True).wait(_FAILURE_PATIENCE)
    except RuntimeError:
        return False


@contextmanager
def failing_together(world: World, last_act: Callable[[], object] | None = None) -> Iterator[None]:
    """If the block raises on any rank, all ranks do `last_act`, which may use collectives, and then raise."""
    try:
        yield
        if world.size > 1:
            _roll_call(world)
    except (Exception, _PeerFailed) as error:
        is_ours = not isinstance(error, _PeerFailed)
        if is_ours and not _tell_of_failure(world):
            raise
        traceback.clear_frames(error.__traceback__)  # they may hold the very memory that ran out
        kind = next((kind for kind in (UserError, Interrupted) if isinstance(error, kind)), RunError)
        causes = collect(world, (kind, str(error)) if is_ours else None)
        if last_act:
            last_act()
        if is_ours:
            raise
        rank, (kind, message) = next((rank, cause) for rank, cause in enumerate(causes) if cause)
        raise kind(f"rank {rank} failed: {message}") from None


def add_up(world: World, values: list[float]) -> list[float]:
    """Each value, summed over all ranks."""
    totals = torch.tensor(values, dtype=torch.float64)
    if world.size > 1:
        _roll_call(world)
        dist.all_reduce(totals, group=world.host)
    return totals.tolist()


def add_up_named(world: World, values: dict[str, Any]) -> dict[str, float]:
    names = sorted(values)
    return dict(zip(names, add_up(world, [float(values[name]) for name in names]), strict=True))


def all_agree(world: World, yes: bool) -> bool:
    return not add_up(world, [not yes])[0]


def collect(world: World, value: _T) -> list[_T]:
    """Every rank's value, on every rank."""
    values = [value] * world.size
    if world.size > 1:
        _roll_call(world)
        dist.all_gather_object(values, value, group=world.host)
    return values


def share(world: World, items: Sequence[_T]) -> Sequence[_T]:
    """This rank's part of some work that every rank has all of. It may be empty."""
    return items[len(items) * world.rank // world.size : len(items) * (world.rank + 1) // world.size]


def join(world: World, mine: Iterable[_T]) -> list[_T]:
    """All ranks' items, one rank after another, on every rank. It undoes `share`."""
    return [item for of_rank in collect(world, list(mine)) for item in of_rank]


def on_leader(world: World, action: Callable[[], _T]) -> _T:
    """Rank 0 acts while the others wait; all get its result, or its UserError."""
    result: Any = None
    try:
        result = action() if world.rank == 0 else None
    except UserError as error:
        result = error
    result = collect(world, result)[0]
    if isinstance(result, UserError):
        raise result
    return result


def own_rows(world: World, rows: int) -> slice:
    """The part of a weight's first dimension that this rank keeps. The last ranks' may be short, or empty."""
    each, place = -(-rows // world.shards), world.rank % world.shards
    return slice(min(place * each, rows), min((place + 1) * each, rows))


def from_rows(world: World, part: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Under --shard, wrap this rank's rows as a DTensor of the whole weight's shape."""
    if world.mesh is None:
        return part
    from torch.distributed.tensor import DTensor, Replicate, Shard

    stride = torch.empty(shape, device="meta").stride()
    placements = [*[Replicate()] * (world.mesh.ndim - 1), Shard(0)]
    return DTensor.from_local(part, world.mesh, placements, shape=torch.Size(shape), stride=stride)


def to_rows(world: World, tensor: Tensor) -> tuple[Tensor, int] | None:
    """This rank's rows of a sharded tensor and the index of the first; None if every rank has all of it."""
    return (tensor.to_local(), own_rows(world, len(tensor)).start) if hasattr(tensor, "to_local") else None


def _padded(part: Tensor, rows: int) -> Tensor:
    return part if len(part) == rows else F.pad(part, (0, 0) * (part.ndim - 1) + (0, rows - len(part)))


def _start(collective: Callable[..., Any], mesh: Any, along: int, *tensors: Tensor) -> Callable[[], object]:
    """Start a collective, and return the wait for it. On the meta device, for the memory estimate, nothing is sent."""
    if tensors[0].is_meta:
        return lambda: tensors
    group = mesh.get_group(along) if mesh is not None and mesh.ndim == 2 else None
    return collective(*tensors, group=group, async_op=True).wait


def _own_part(world: World, shard: Any) -> Tensor:
    """On the meta device, a whole weight stands in for a sharded one."""
    return shard[own_rows(world, len(shard))] if shard.is_meta else shard.to_local()


def _all_gather(world: World, dtype: torch.dtype, shards: dict[str, Any]) -> Callable[[], Params]:
    """Gather a stage's weights: each large one alone, and the rest together. A 4-bit weight is never sharded."""
    split = {name: shard for name, shard in shards.items() if isinstance(shard, Tensor)}
    small = {name: shard for name, shard in split.items() if shard.numel() <= _UNBUCKETED}
    buckets = [small, *({name: shard} for name, shard in split.items() if name not in small)]
    waits = [_gather_bucket(world, dtype, bucket) for bucket in buckets if bucket]
    waits.append(_cast(dtype, {name: packed for name, packed in shards.items() if name not in split}))
    return lambda: {name: weight for wait in waits for name, weight in wait().items()}


def _gather_bucket(world: World, dtype: torch.dtype, shards: Params) -> Callable[[], Params]:
    """Each weight comes back in memory of its own, which grad.py may free."""
    parts = [_padded(_own_part(world, x).to(dtype), -(-len(x) // world.shards)).flatten() for x in shards.values()]
    sizes = [len(part) for part in parts]
    bucket = parts[0].new_empty(world.shards, sum(sizes))
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13
    finish = _start(gather, world.mesh, _WITHIN, bucket.view(-1), torch.cat(parts) if len(parts) > 1 else parts[0])

    def wait() -> Params:
        finish()
        pieces = [piece.clone() for piece in bucket.split(sizes, dim=1)] if len(sizes) > 1 else [bucket]
        wholes = (piece.view(-1) for piece in pieces)
        return {name: next(wholes)[: shard.numel()].view(shard.shape) for name, shard in shards.items()}

    return wait


def _reduce_scatter(world: World, grads: Params) -> Callable[[], Params]:
    """Sum a stage's gradients over the ranks that share a copy of the weights. Each gets its own rows."""
    shapes, shards = {name: grad.shape for name, grad in grads.items()}, world.shards
    parts = [_padded(grad, -(-len(grad) // shards) * shards).view(shards, -1) for grad in grads.values()]
    sizes, bucket = [part.shape[1] for part in parts], torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
    mine = bucket.new_empty(sum(sizes))
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    finish = _start(scatter, world.mesh, _WITHIN, mine, bucket.view(-1))

    def wait() -> Params:
        finish()
        pieces = (piece.view(-1, *shape[1:]) for piece, shape in zip(mine.split(sizes), shapes.values(), strict=True))
        rows = {name: own_rows(world, shape[0]) for name, shape in shapes.items()}
        return {name: next(pieces)[: own.stop - own.start] for name, own in rows.items()}

    return wait


def _all_reduce(mesh: Any, grads: Params) -> Callable[[], Params]:
    """Sum a stage's gradients over the copies of the weights."""
    shapes, flat = {name: grad.shape for name, grad in grads.items()}, [grad.view(-1) for grad in grads.values()]
    bucket = torch.cat(flat) if len(flat) > 1 else flat[0]
    finish = _start(dist.all_reduce, mesh, _ACROSS, bucket)

    def wait() -> Params:
        finish()
        pieces = bucket.split([shape.numel() for shape in shapes.values()])
        return {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}

    return wait


def _cast(dtype: torch.dtype, weights: Params) -> Callable[[], Params]:
    return lambda: {name: weight.to(dtype) for name, weight in weights.items()}


def transport(world: World, dtype: torch.dtype) -> Transport:
    """Weights reach a stage whole and in the compute dtype; gradients leave it summed over the ranks."""
    gather = _cast if world.mesh is None else partial(_all_gather, world)
    gather_exact = None if dtype == torch.float32 else partial(gather, torch.float32)
    alone = Transport(partial(gather, dtype), gather_exact=gather_exact)
    over_copies = partial(_all_reduce, world.mesh) if world.size > world.shards else None
    if world.mesh is not None:
        return alone._replace(reduce=partial(_reduce_scatter, world), sharded=True, reduce_again=over_copies)
    return alone._replace(reduce=over_copies) if over_copies else alone


def global_norm(world: World, grads: Params) -> float:
    """The norm of reduced gradients. Under --shard each rank has only its rows of them."""
    # A float32 norm of a large matrix on a CPU is off in the fourth digit; a dot product is not, and is faster.
    flat = [grad.view(-1) for grad in grads.values() if grad.numel()]
    if world.device.type == "cuda" and flat:
        square = float(torch.stack(torch._foreach_norm(flat)).square().sum())
    else:
        square = sum(float(grad @ grad) for grad in flat)
    is_of_first_copy = world.rank < world.shards
    return (add_up(world, [square if is_of_first_copy else 0.0])[0] if world.mesh else square) ** 0.5
