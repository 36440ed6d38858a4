"""Attention over a packed batch, with no padding: each run of computed tokens sees the keys along its path.

A path's keys, a shared prefix among them, are gathered for the forward pass and gathered again for the backward pass,
so no row keeps a copy. Two kernels take the same arguments: FlashAttention, and a reference that runs anywhere.

Shapes: T queries, L gathered keys, H heads, G key heads, K a head's size, S sequences; q and l are a tile's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grad import Batch
from layers.fast.fusing import agrees
from layers.fast.pullbacks import Pulled, by_rule
from layers.scoring import Scoring, spelled_out

_TILE = {"cpu": 64}  # queries at a time in the reference
_LARGE_TILE = 512
# (scoring, batch, q, gathered k, gathered v, any sinks) -> the output, and a pullback that is given k and v again
Kernel = Callable[..., tuple[Tensor, Callable[..., Any]]]


def plan(paths: list[np.ndarray], shared: list[int]) -> Batch:
    """The keys that these kernels need in a batch. A path lists where a sequence's tokens are computed.

    Its first `shared` tokens are computed for an earlier sequence, and the rest are its run of queries.
    """
    sizes = [(len(path) - count, len(path)) for path, count in zip(paths, shared, strict=True)]
    query_offsets, key_offsets = torch.from_numpy(np.cumsum([(0, 0), *sizes], axis=0).T.astype(np.int32, order="C"))
    run_keys = np.concatenate(paths).astype(np.int64)
    is_copy = np.concatenate([np.arange(keys) < keys - queries for queries, keys in sizes])
    copied, copy_of = np.unique(run_keys[is_copy], return_inverse=True)  # the shared tokens, and which each copy is of
    places = {"run_keys": run_keys, "own_keys": np.flatnonzero(~is_copy), "copy_keys": np.flatnonzero(is_copy)}
    tensors = {key: torch.from_numpy(x) for key, x in (places | {"copied": copied, "copy_of": copy_of}).items()}
    return {"run_sizes": sizes, "query_offsets": query_offsets, "key_offsets": key_offsets, **tensors}


def attend(kernel: Kernel, scoring: Scoring, batch: Batch, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Pulled:
    """Attention with its pullback, by either kernel."""
    places_L = batch["run_keys"]
    is_shared = len(places_L) > len(k)

    def gather(x_TGK: Tensor) -> Tensor:
        return x_TGK.index_select(0, places_L) if is_shared else x_TGK

    def scatter(dx_LGK: Tensor) -> Tensor:
        if not is_shared:
            return dx_LGK.to(k.dtype)
        dx_TGK = dx_LGK.index_select(0, batch["own_keys"])
        shared = dx_TGK.index_select(0, batch["copied"]).float()  # in float32, as a prefix may have hundreds of terms
        shared.index_add_(0, batch["copy_of"], dx_LGK.index_select(0, batch["copy_keys"]).float())
        return dx_TGK.to(k.dtype).index_copy_(0, batch["copied"], shared.to(k.dtype))

    out, pull_kernel = kernel(scoring, batch, q, gather(k), gather(v), *sinks)

    def pullback(dout: Tensor) -> list[Tensor | None]:
        dq, dk, dv, *dsinks = pull_kernel(dout, gather(k), gather(v))
        return [dq, scatter(dk), scatter(dv), *dsinks]

    return [out], pullback


def with_pullback(kernel: Kernel, scoring: Scoring, batch: Batch, *inputs: Tensor) -> Tensor:
    return by_rule(partial(attend, kernel, scoring, batch), *inputs)[0]


# FlashAttention


@contextmanager
def _strictly_deterministic_if_at_all() -> Iterator[None]:
    """The backward kernel is deterministic only while other operators would raise, rather than warn."""
    only_warns = torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled()
    if only_warns:
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if only_warns:
            torch.use_deterministic_algorithms(True, warn_only=True)


def flash(scoring: Scoring, batch: Batch, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> tuple[Tensor, Any]:
    """Its causal mask ends at the bottom right, so a run's last query sees all of its keys, as we need.

    A sink is one more score, with a value of 0. Once the output and the log-sum-exp allow for it, the backward kernel
    needs to know nothing of it.
    """
    most_queries, most_keys = map(max, zip(*batch["run_sizes"], strict=True))
    most_queries = max(most_queries, 2)  # a bound of 1 selects a kernel for decoding
    dropout, is_causal = 0.0, True
    plan = batch["query_offsets"], batch["key_offsets"], most_queries, most_keys, dropout, is_causal
    options: dict[str, Any] = {"scale": scoring.scale}
    if scoring.window:
        options |= {"window_size_left": scoring.window - 1, "window_size_right": 0}
    q = q.contiguous()
    out, logsumexp, *random_state, _ = torch.ops.aten._flash_attention_forward(
        q, k.contiguous(), v.contiguous(), *plan, False, **options
    )

    for sink_H in sinks:
        out.mul_((logsumexp - sink_H[:, None]).sigmoid().T[..., None])
        logsumexp = torch.logaddexp(logsumexp, sink_H.float()[:, None])

    def pullback(dout: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        tensors = dout.contiguous(), q, k.contiguous(), v.contiguous(), out, logsumexp
        with _strictly_deterministic_if_at_all():
            grads = list(torch.ops.aten._flash_attention_backward(*tensors, *plan, *random_state, **options))
        for sink_H in sinks:
            along_output_TH = (dout * out).sum(-1, dtype=torch.float32)
            grads.append(-((sink_H[:, None] - logsumexp).exp() * along_output_TH.T).sum(1))
        return grads

    return out, pullback


# The reference


def _tiles(batch: Batch, size: int, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Some queries of one run, and the keys that they see. The last query is at the last key."""
    first_query = first_key = 0
    for queries, keys in batch["run_sizes"]:
        shared = keys - queries
        for start in range(0, queries, size):
            stop = min(start + size, queries)
            too_old = max(shared + start + 1 - window, 0) if window else 0
            yield slice(first_query + start, first_query + stop), slice(first_key + too_old, first_key + shared + stop)
        first_query, first_key = first_query + queries, first_key + keys


def _cut(x_1HTK: Tensor, tokens: slice) -> Tensor:
    return x_1HTK.narrow(2, tokens.start, tokens.stop - tokens.start)  # one operator, where indexing is three


def _plain_tile(scoring: Scoring, mask: Tensor, *inputs: Tensor) -> tuple[Tensor, Any]:
    """The scores are worked out again for the pullback, which is given the inputs again."""

    def pullback(dout: Tensor, *inputs: Tensor) -> Any:
        pull = torch.func.vjp(partial(spelled_out, scoring, mask), *inputs)[1]
        return pull(dout, retain_graph=False, create_graph=False)

    return spelled_out(scoring, mask, *inputs), pullback


def _fused_tile(scoring: Scoring, mask: Tensor, *inputs: Tensor) -> tuple[Tensor, Any]:
    """A CPU's kernel. Given a whole row, it would compute the masked half of the scores too."""
    options = {"dropout_p": 0.0, "is_causal": False, "attn_mask": mask, "scale": scoring.scale}
    out, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(*inputs, **options)
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return out, lambda dout, *inputs: backward(dout, *inputs, out, logsumexp, **options)


def reference(scoring: Scoring, batch: Batch, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> tuple[Tensor, Any]:
    """A tile of queries at a time, so memory grows only as fast as a row's length."""
    dtype = torch.float32 if q.is_cpu else q.dtype  # a CPU would build a bfloat16 kernel for each tile's shape

    def by_head(*tensors_THK: Tensor) -> list[Tensor]:
        return [x.to(dtype).transpose(0, 1)[None] for x in tensors_THK]

    def joined(tiles_1HqK: list[Tensor]) -> Tensor:
        return torch.cat([tile.transpose(1, 2) for tile in tiles_1HqK], 1)[0].to(q.dtype)

    size = _TILE.get(q.device.type, _LARGE_TILE)
    tiles = list(_tiles(batch, size, scoring.window))
    attend_tile = _fused_tile if q.is_cpu and not scoring.cap and not sinks else _plain_tile
    q_1HTK, k_1GLK, v_1GLK = by_head(q, k, v)
    # What is added to the scores of the largest tile. Any other's is the bottom right corner of it.
    places = torch.arange(max(keys for _, keys in batch["run_sizes"]), device=q.device)
    mask = torch.where(scoring.sees(places[-size:, None], places), 0.0, -torch.inf).to(dtype)
    outputs, pullbacks = [], []
    for rows, keys in tiles:
        corner = mask[rows.start - rows.stop :, keys.start - keys.stop :]
        out, pull = attend_tile(scoring, corner, _cut(q_1HTK, rows), _cut(k_1GLK, keys), _cut(v_1GLK, keys), *sinks)
        outputs.append(out)
        pullbacks.append(pull)

    def pullback(dout: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        dout_1HTK, q_1HTK, k_1GLK, v_1GLK = by_head(dout, q, k, v)
        dk, dv, *dsinks = (torch.zeros(x.shape, device=x.device) for x in (k, v, *sinks))
        dk_1GLK, dv_1GLK, dqs = dk.transpose(0, 1)[None], dv.transpose(0, 1)[None], []
        for (rows, keys), pull in zip(tiles, pullbacks, strict=True):
            inputs = _cut(q_1HTK, rows), _cut(k_1GLK, keys), _cut(v_1GLK, keys), *sinks
            dq, *terms = pull(_cut(dout_1HTK, rows), *inputs)
            dqs.append(dq)
            for total, term in zip([_cut(dk_1GLK, keys), _cut(dv_1GLK, keys), *dsinks], terms, strict=True):
                total.add_(term)
        return [joined(dqs), dk, dv, *dsinks]

    return joined(outputs), pullback


# The choice


def difference(
    scoring: Scoring, heads: int, kv_heads: int, size: int, device: torch.device, dtype: torch.dtype, sinks: bool
) -> float:
    """How far flash is from the reference in float32, at worst, in value and gradients, on rows that share prefixes."""
    # Four rows' paths through 218 tokens. The second and third go on from the first's 140th and 3rd token.
    paths = [range(150), [*range(140), *range(150, 180)], [*range(3), 180], range(181, 218)]
    batch = plan([np.array(path) for path in paths], shared=[0, 140, 3, 0])
    batch = {key: x.to(device) if isinstance(x, Tensor) else x for key, x in batch.items()}
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, 218, generator=generator)
    tensors = [draw(count, size).to(device, dtype) for count in (heads, kv_heads, kv_heads, heads)]
    tensors += [torch.linspace(0, 4, heads).to(device, dtype)] * sinks
    scoring = scoring._replace(scale=size**-0.5, window=scoring.window and 32)

    def results(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, dout: Tensor, *sinks: Tensor) -> list[Any]:
        outputs, pullback = attend(kernel, scoring, batch, q, k, v, *sinks)
        return [*outputs, *pullback(dout)]

    pairs = zip(results(flash, *tensors), results(reference, *(x.float() for x in tensors)), strict=True)
    return float(torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max())


@cache
def choose(
    scoring: Scoring, heads: int, kv_heads: int, size: int, device: torch.device, dtype: torch.dtype, sinks: bool
) -> Kernel:
    """Flash, if it can do this and does it right on this device. The meta device stands for a current GPU."""
    if scoring.cap or dtype not in (torch.bfloat16, torch.float16) or size % 8 or size > 256:
        return reference
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return flash if device.type == "meta" else reference
    check = partial(difference, scoring, heads, kv_heads, size, device, dtype, sinks)
    return flash if agrees(check, "flash attention is not used, so attention will be slower") else reference
