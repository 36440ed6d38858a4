"""Attention over a pool of keys and values: for a packed batch that goes on from there, and for one token a row.

A new token attends to each part of its path apart: its row's own tokens, and each span that it shares. All the rows
that share a span read it together. The parts are then weighed by their log-sum-exps.

Shapes: S rows, P parts of a path, H heads, G key heads, g = H / G, K a head's size, L keys. There are S * P pairs of
a row and a part. Each is g queries to the kernel, so that it reads a key head once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from _internal.sampling import layout as layouts
from _internal.sampling.layout import Layout, Span
from grad import Batch
from layers import varlen
from layers.attention import Attention
from layers.varlen import Scoring
from safeio.terminal import warn

_HIDDEN = -1e30  # not infinite, since a pair that stands for no part may see no key at all


def on_device(array: Any, device: torch.device) -> Tensor:
    """Without waiting for it."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@contextmanager
def _with_places_that_differ() -> Iterator[None]:
    """Such a write is deterministic as it is. The kernel that --deterministic would choose sorts them first."""
    is_on, only_warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    if is_on:
        torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        if is_on:
            torch.use_deterministic_algorithms(True, warn_only=only_warns)


def write(stores: Sequence[Tensor], places: Tensor, values: Sequence[Tensor]) -> None:
    with _with_places_that_differ():
        for store, value in zip(stores, values, strict=True):
            store.index_copy_(0, places, value.to(store.dtype))


def extend(
    mixer: Attention, plan: Batch, pools: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor
) -> Tensor:
    """Training's attention, with the keys of the past before the batch's own. prefill.py makes the plan."""
    pasts = [pool.index_select(0, plan["past"]) for pool in pools]
    paths = [torch.cat(both).index_select(0, plan["run_keys"]) for both in zip(pasts, (k, v), strict=True)]
    write(pools, plan["to_places"], [x.index_select(0, plan["from_tokens"]) for x in (k, v)])
    return mixer.kernel(q.device, q.dtype)(mixer.scoring, plan, q, *paths, *sinks)[0]


# The plan for a token. Its shapes follow from the number of rows and parts alone, so a graph can hold it.


class Tables(NamedTuple):
    """The kernel's sequences are each row's own part, then each span, and then one for the pairs of no part."""

    rows_3S: Any  # for each row: the place of its own part, the size of that, and the position of its first token
    spare_place: Any
    row_of_pair: Any
    query_offsets: Any  # for each sequence
    key_starts: Any
    key_counts: Any
    outputs_SHP: Any  # where the kernel puts each pair's output for each head
    logsumexps_SHP: Any
    absent_S1P: Any  # minus infinity where a row has no such part, and otherwise 0


class Bounds(NamedTuple):
    """What the kernels other than flash need to know on the host."""

    own: int  # the size of a row's own part
    shared: int  # the size of all spans
    spans: tuple[tuple[Span, int], ...] = ()  # each with its number of rows


def plan(layout: Layout, count: int, rows: int, heads: int, kv_heads: int) -> tuple[Tables, Bounds]:
    """For the layout's first `count` rows, in a batch of `rows`. It has arrays in place of tensors."""
    parts, group, spare = 1 + max(map(len, layout.spans)), heads // kv_heads, layout.spare_place
    rows_3S = np.tile([[spare], [1], [0]], rows)
    readers: dict[Span, list[tuple[int, int]]] = {}
    for row in range(count):
        rows_3S[:, row] = row * layout.size, layout.size, layout.first_own(row)
        for part, span in enumerate(layout.spans[row], 1):
            readers.setdefault(span, []).append((row, part))

    pairs = [(row, 0) for row in range(rows)] + [pair for of_span in readers.values() for pair in of_span]
    pair_SP, is_there_SP = np.zeros((rows, parts), np.int64), np.zeros((rows, parts), bool)
    pair_SP[*np.transpose(pairs)], is_there_SP[*np.transpose(pairs)] = np.arange(len(pairs)), True
    sequences = [(1, start, 1) for start in rows_3S[0]]
    sequences += [(len(of_span), span.place, span.stop - span.start) for span, of_span in readers.items()]
    sequences += [(rows * parts - len(pairs), spare, 1)] + [(0, spare, 1)] * (rows * parts - len(sequences))
    pair_counts, starts, key_counts = np.transpose(sequences)

    key_head_H1, in_group_H1 = np.divmod(np.arange(heads)[:, None], group)
    query_SHP = pair_SP[:, None] * group + in_group_H1
    tables = Tables(
        rows_3S,
        spare_place=np.array(spare),
        row_of_pair=np.pad([row for row, _ in pairs], (0, rows * parts - len(pairs))),
        query_offsets=np.cumsum([0, *(group * pair_counts)], dtype=np.int32),
        key_starts=np.append(starts, spare + 1).astype(np.int32),
        key_counts=key_counts.astype(np.int32),
        outputs_SHP=query_SHP * kv_heads + key_head_H1,
        logsumexps_SHP=key_head_H1 * rows * parts * group + query_SHP,
        absent_S1P=np.where(is_there_SP, 0, -np.inf)[:, None].astype(np.float32),
    )
    spans = tuple((span, len(of_span)) for span, of_span in readers.items())
    return tables, Bounds(layout.size, spare - layout.size * len(layout.spans), spans)


def advance(tables: Tables, positions_S: Tensor, alive_S: Tensor) -> Tensor:
    """Count each row's new token among its keys, and return the place for it."""
    start_S, size_S, first_S = tables.rows_3S
    own_S = positions_S - first_S
    tables.key_counts[: len(own_S)].copy_(torch.minimum(own_S + 1, size_S))
    return torch.where(alive_S, start_S + own_S % size_S, tables.spare_place)


# Three kernels. Each takes the queries (pairs * g, G, K), and gives their outputs and log-sum-exps (G, pairs * g).

Kernel = Callable[[Scoring, Tables, Bounds, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def flash(scoring: Scoring, tables: Tables, _: Bounds, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """With `seqused_k`, a sequence's keys may lie anywhere, and their number is read on the device."""
    most_queries, dropout, is_causal = max(len(q), 2), 0.0, False  # a bound of 1 would select another layout
    how = tables.query_offsets, tables.key_starts, most_queries, len(k), dropout, is_causal, False
    return torch.ops.aten._flash_attention_forward(q, k, v, *how, scale=scoring.scale, seqused_k=tables.key_counts)[:2]


def _dense(
    scoring: Scoring, q_BQGK: Tensor, k_BLGK: Tensor, v_BLGK: Tensor, sees: Tensor | None
) -> tuple[Tensor, Tensor]:
    q_BGQK, k_BGLK, v_BGLK = (x.transpose(1, 2) for x in (q_BQGK, k_BLGK, v_BLGK))
    mask = None if sees is None else torch.where(sees, 0.0, _HIDDEN)
    if q_BGQK.is_cpu and not scoring.cap:
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        out_BGQK, logsumexp_BGQ = fused(q_BGQK, k_BGLK, v_BGLK, attn_mask=mask, scale=scoring.scale)
    else:
        scores = (scoring.scale * q_BGQK @ k_BGLK.mT).float()
        scores = scoring.cap * torch.tanh(scores / scoring.cap) if scoring.cap else scores
        scores = scores if mask is None else scores + mask
        out_BGQK, logsumexp_BGQ = scores.softmax(-1).to(v_BGLK.dtype) @ v_BGLK, scores.logsumexp(-1)
    return out_BGQK.transpose(1, 2).flatten(0, 1), logsumexp_BGQ.transpose(0, 1).flatten(1)


def _joined(results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.cat([out for out, _ in results]), torch.cat([logsumexp for _, logsumexp in results], 1)


def masked(scoring: Scoring, tables: Tables, bounds: Bounds, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """For a GPU, where flash cannot be used. Its shapes are fixed: every pair is scored against all spans."""
    rows, parts = len(tables.absent_S1P), tables.absent_S1P.shape[2]
    own_queries, starts = len(q) // parts, tables.key_starts[:-1, None]
    stops = starts + tables.key_counts[:, None]

    def over(q_BQGK: Tensor, places_BL: Tensor, sees: Tensor) -> tuple[Tensor, Tensor]:
        within_BL = places_BL.clamp(max=len(k) - 1)
        return _dense(scoring, q_BQGK, k[within_BL], v[within_BL], sees)

    own_SL = starts[:rows] + torch.arange(bounds.own, device=q.device)
    results = [over(q[:own_queries].unflatten(0, (rows, -1)), own_SL, (own_SL < stops[:rows])[:, None, None])]
    if parts > 1:
        queries = torch.arange(own_queries, len(q), device=q.device, dtype=torch.int32)
        sequence_Q = torch.searchsorted(tables.query_offsets, queries, right=True) - 1
        shared_1L = starts[rows:].amin(0, keepdim=True) + torch.arange(bounds.shared, device=q.device)
        results.append(
            over(q[None, own_queries:], shared_1L, (starts[sequence_Q] <= shared_1L) & (shared_1L < stops[sequence_Q]))
        )
    return _joined(results)


def by_spans(
    scoring: Scoring, tables: Tables, bounds: Bounds, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """For a CPU: one call for all the rows' own parts, and one for each span. Nothing is copied."""
    rows, counts_S = len(tables.absent_S1P), tables.key_counts[: len(tables.absent_S1P)]
    group, longest = len(q) // len(tables.row_of_pair), int(counts_S.max())
    sizes = [group * rows, *(group * readers for _, readers in bounds.spans)]
    own, *shared, absent = q.split([*sizes, len(q) - sum(sizes)])
    k_SLGK, v_SLGK = (x[: rows * bounds.own].unflatten(0, (rows, -1))[:, :longest] for x in (k, v))
    sees = torch.arange(longest) < counts_S[:, None, None, None]
    results = [_dense(scoring, own.unflatten(0, (rows, -1)), k_SLGK, v_SLGK, sees)]
    for queries, ((start, stop, place), _) in zip(shared, bounds.spans, strict=True):
        places = slice(place, place + stop - start)
        results.append(_dense(scoring, queries[None], k[None, places], v[None, places], None))
    if len(absent):
        results.append((absent, results[0][1].new_zeros(q.shape[1], len(absent))))
    return _joined(results)


def attend(
    kernel: Kernel, scoring: Scoring, tables: Tables, bounds: Bounds, pools: list[Tensor], q_SHK: Tensor, *sinks: Tensor
) -> Tensor:
    """Each row's query over its path, which has the row's new token in it already. A sink is one more part."""
    k, v = pools
    parts = tables.absent_S1P.shape[2]
    queries = q_SHK.unflatten(1, (k.shape[1], -1)).transpose(1, 2).index_select(0, tables.row_of_pair)
    out, logsumexp = kernel(scoring, tables, bounds, queries.flatten(0, 1), k, v)
    out_SHPK = out.flatten(0, 1).index_select(0, tables.outputs_SHP.flatten()).unflatten(0, tables.outputs_SHP.shape)
    if parts == 1 and not sinks:
        return out_SHPK[:, :, 0]
    scores_SHP = logsumexp.take(tables.logsumexps_SHP) + tables.absent_S1P
    for sink_H in sinks:
        scores_SHP = torch.cat([scores_SHP, sink_H[:, None].expand(len(q_SHK), -1, 1)], -1)
    shares_SH1P = scores_SHP.softmax(-1)[:, :, None, :parts].to(out.dtype)
    return (shares_SH1P * out_SHPK if parts == 1 else shares_SH1P @ out_SHPK)[:, :, 0]


# The choice


def difference(heads: int, kv_heads: int, size: int, device: torch.device, dtype: torch.dtype) -> float:
    """How far flash is from `masked` in float32, on rows of none, one and two spans, in a batch that is not full."""
    prompts = [np.arange(400), np.arange(400), np.r_[np.arange(150), 0, 0], np.arange(5, 40)]
    layout = layouts.shared(prompts, [3] * 4)
    arrays, bounds = plan(layout, 4, 6, heads, kv_heads)
    tables = Tables(*(on_device(array, device) for array in arrays))
    advance(tables, on_device([401, 400, 152, 37, 0, 0], device), on_device([True] * 6, device))
    generator = torch.Generator().manual_seed(0)
    shapes = [(6, heads, size), *[(layout.spare_place + 1, kv_heads, size)] * 2]
    q, k, v = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    exact = attend(masked, Scoring(size**-0.5), tables, bounds, [k.float(), v.float()], q.float())
    return float((attend(flash, Scoring(size**-0.5), tables, bounds, [k, v], q) - exact)[:4].norm() / exact[:4].norm())


@cache
def choose(mixer: Attention, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Flash, if training can use it, and if it decodes right on this device."""
    if device.type == "cpu":
        return by_spans
    if mixer.kernel(device, dtype) != varlen.flash:
        return masked
    try:
        gap = difference(mixer.heads, mixer.kv_heads, mixer.head_size, device, dtype)
        problem = None if gap < 0.02 else f"it differs from the reference by {gap:.1%}"
    except (RuntimeError, TypeError) as error:
        problem = str(error)
    if problem:
        warn(f"flash decoding is not used, so sampling will be slower: {problem}", every_rank=True)
    return masked if problem else flash
