"""Attention over a packed batch, with no padding: each run of computed tokens sees the keys along its path.

A path's keys, a shared prefix among them, are gathered for the forward pass and gathered again for the backward pass,
so no row keeps a copy. Two kernels take the same arguments: FlashAttention, and a reference that runs anywhere.

Shapes: T queries, L gathered keys, H heads, G key heads, R = H / G, K a head's size; q and l are a tile's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pack
from grad import Batch
from layers.pullbacks import Pulled
from safeio.terminal import warn

_TILE = {"cpu": 64}  # queries at a time in the reference; a CPU wants their scores to stay in its cache
_LARGE_TILE = 512


class Scoring(NamedTuple):
    scale: float
    window: int | None = None
    cap: float | None = None


# (scoring, batch, q, gathered k, gathered v, sinks) -> output, and (its cotangent, k and v again) -> dq, dk, dv, dsinks
Kernel = Callable[[Scoring, Batch, Tensor, Tensor, Tensor, Any], tuple[Tensor, Callable[..., Any]]]


def attend(kernel: Kernel, scoring: Scoring, batch: Batch, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Pulled:
    """The rule."""
    places_L = batch["run_keys"]
    is_shared = len(places_L) > len(k)

    def gather(x_TGK: Tensor) -> Tensor:
        return x_TGK.index_select(0, places_L) if is_shared else x_TGK

    def scatter(dx_LGK: Tensor) -> Tensor:
        if not is_shared:
            return dx_LGK.to(k.dtype)
        total_TGK = torch.zeros(k.shape, device=k.device)  # in float32, as a prefix may have hundreds of terms
        return total_TGK.index_add_(0, places_L, dx_LGK.float()).to(k.dtype)

    out, pull_kernel = kernel(scoring, batch, q, gather(k), gather(v), sinks)

    def pullback(dout: Tensor) -> list[Tensor | None]:
        dq, dk, dv, dsinks = pull_kernel(dout, gather(k), gather(v))
        return [dq, scatter(dk), scatter(dv), dsinks]

    return [out], pullback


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


def flash(scoring: Scoring, batch: Batch, q: Tensor, k: Tensor, v: Tensor, sinks: None) -> tuple[Tensor, Any]:
    """Its causal mask ends at the bottom right, so a run's last query sees all of its keys, as we need."""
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

    def pullback(dout: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
        tensors = dout.contiguous(), q, k.contiguous(), v.contiguous(), out, logsumexp
        with _strictly_deterministic_if_at_all():
            return *torch.ops.aten._flash_attention_backward(*tensors, *plan, *random_state, **options), None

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


@lru_cache(4)
def _later(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Minus infinity above the diagonal."""
    return torch.full((size, size), -torch.inf, dtype=dtype, device=device).triu(1)


def _shares(scoring: Scoring, q_GqRK: Tensor, k_GlK: Tensor, sinks: Any, later: Tensor) -> tuple[Tensor, Any]:
    """The softmax of a tile's scores, (G, q R, l), with a last column for sinks; and the tanh of capped scores."""
    queries, keys = q_GqRK.shape[1], k_GlK.shape[1]
    scores, squeezed = torch.bmm(q_GqRK.flatten(1, 2), k_GlK.mT), None
    if scoring.cap:
        squeezed = scores.float().div_(scoring.cap).tanh_()
        scores = scoring.cap * squeezed
    scores_GqRl = scores.view(*q_GqRK.shape[:3], keys)
    scores_GqRl[..., keys - queries :].add_(later[:queries, None, :queries])
    too_old = keys - (scoring.window or keys)  # for the last query; each one before it has a key fewer to forget
    if too_old > 0:
        scores_GqRl[..., :too_old].add_(later.T[:queries, None, queries - 1 - too_old : queries - 1])
    if sinks is not None:
        sinks_GqR1 = sinks.view(len(q_GqRK), 1, -1, 1).expand(-1, queries, -1, -1)
        scores = torch.cat([scores, sinks_GqR1.flatten(1, 2)], -1)
    return scores.softmax(-1).to(k_GlK.dtype), squeezed


def reference(scoring: Scoring, batch: Batch, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> tuple[Tensor, Any]:
    """A tile of scores at a time, worked out again for the backward pass. Heads that share keys share a product."""
    dtype = torch.float32 if q.is_cpu else q.dtype  # a CPU would build a bfloat16 kernel for each tile's shape
    size, groups = _TILE.get(q.device.type, _LARGE_TILE), k.shape[1]
    tiles, later = list(_tiles(batch, size, scoring.window)), _later(size, dtype, q.device)
    result_dtype = q.dtype

    def by_group(x_THK: Tensor) -> Tensor:
        return (
            x_THK.unflatten(1, (groups, -1)).transpose(0, 1).to(dtype, copy=True, memory_format=torch.contiguous_format)
        )

    def by_token(tiles_GnK: list[Tensor]) -> Tensor:
        pieces = [tile.unflatten(1, (-1, q_GTRK.shape[2])).transpose(0, 1) for tile in tiles_GnK]
        return torch.cat(pieces).flatten(1, 2).to(result_dtype)

    q_GTRK = by_group(q).mul_(scoring.scale)
    k_GLK, v_GLK = (x.to(dtype).transpose(0, 1) for x in (k, v))
    outputs = []
    for rows, keys in tiles:
        shares, _ = _shares(scoring, q_GTRK[:, rows], k_GLK[:, keys], sinks, later)
        outputs.append(torch.bmm(shares[..., : keys.stop - keys.start], v_GLK[:, keys]))

    def pullback(dout: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
        k_GLK, v_GLK = (x.to(dtype).transpose(0, 1) for x in (k, v))
        dk_GLK, dv_GLK = torch.zeros(2, *k_GLK.shape, device=k.device)
        dout_GTRK, dqs = by_group(dout), []
        dsinks = None if sinks is None else torch.zeros(sinks.shape, device=k.device)
        for rows, keys in tiles:
            q_GqRK, k_GlK, dout_GnK = q_GTRK[:, rows], k_GLK[:, keys], dout_GTRK[:, rows].flatten(1, 2)
            shares, squeezed = _shares(scoring, q_GqRK, k_GlK, sinks, later)
            dshares = torch.bmm(dout_GnK, v_GLK[:, keys].mT)
            if dsinks is not None:
                dshares = torch.nn.functional.pad(dshares, (0, 1))
            dscores = torch._softmax_backward_data(dshares, shares, -1, dtype)
            if dsinks is not None:
                dsinks += dscores[..., -1].view(q_GqRK.shape[:3]).sum(1).flatten()
                shares, dscores = shares[..., :-1], dscores[..., :-1]
            if squeezed is not None:
                dscores.mul_(1 - squeezed.square())
            dqs.append(torch.bmm(dscores, k_GlK))
            dk_GLK[:, keys].add_(torch.bmm(dscores.mT, q_GqRK.flatten(1, 2)))
            dv_GLK[:, keys].add_(torch.bmm(shares.mT, dout_GnK))
        return by_token(dqs).mul_(scoring.scale), dk_GLK.transpose(0, 1), dv_GLK.transpose(0, 1), dsinks

    return by_token(outputs), pullback


# The choice


def difference(
    scoring: Scoring, heads: int, kv_heads: int, size: int, device: torch.device, dtype: torch.dtype
) -> float:
    """How far flash is from the reference in float32, at worst, in value and gradients, on rows that share prefixes."""
    prompts = [range(150), [*range(140), *range(200, 230)], [*range(3), 300], range(400, 437)]
    rows = [pack.Row([pack.marked_at_the_end(list(ids))]) for ids in prompts]
    batch = pack.to_device(pack.pack(rows, lag=0), device)
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, len(batch["tokens"]), generator=generator)
    tensors = [draw(count, size).to(device, dtype) for count in (heads, kv_heads, kv_heads, heads)]
    scoring = scoring._replace(scale=size**-0.5, window=scoring.window and 32)

    def results(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> list[Any]:
        outputs, pullback = attend(kernel, scoring, batch, q, k, v, None)
        return [*outputs, *pullback(dout)[:3]]

    pairs = zip(results(flash, *tensors), results(reference, *(x.float() for x in tensors)), strict=True)
    return float(torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max())


def _has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


@cache
def choose(scoring: Scoring, heads: int, kv_heads: int, size: int, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Flash, if it can do this and does it right on this device. The meta device stands for a current GPU."""
    if scoring.cap or dtype not in (torch.bfloat16, torch.float16) or size % 8 or size > 256:
        return reference
    if not _has_flash(device):
        return flash if device.type == "meta" else reference
    try:
        gap = difference(scoring, heads, kv_heads, size, device, dtype)
        problem = None if gap < 0.02 else f"it differs from the reference by {gap:.1%}"
    except (RuntimeError, TypeError) as error:
        problem = str(error)
    if problem:
        warn(f"flash attention is not used, so attention will be slower: {problem}", every_rank=True)
    return reference if problem else flash
