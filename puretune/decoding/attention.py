"""Attention to a layer's pool of keys and values, for one new token in each row.

A new token attends separately to each part of its path: its row's own tokens, and each span that the row shares. All
rows that share a span read it together. The parts are then weighed by their log-sum-exps.

Shapes: S rows, P parts of a path, H heads, G key heads, g = H / G, K a head's size, Q queries, L keys.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layers.attention import Attention
from layers.fast import fusing, varlen
from layers.scoring import Scoring
from puretune.decoding.cache import Layout, on_device, shared_layout, write

_HIDDEN = -1e30  # not infinite, since a query that only pads a batch may see no key at all

Attend = Callable[..., Tensor]  # (pools, q, k, v, *sinks): a layer calls it to store its keys and values, and to attend


def _dense(
    scoring: Scoring, q_BHQK: Tensor, k_BGLK: Tensor, v_BGLK: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attention's outputs and log-sum-exps. The mask is added to the scores."""
    if q_BHQK.is_cpu and not scoring.cap:
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return fused(q_BHQK, k_BGLK, v_BGLK, attn_mask=mask, scale=scoring.scale)
    scores = ((scoring.scale * q_BHQK).reshape(*k_BGLK.shape[:2], -1, q_BHQK.shape[3]) @ k_BGLK.mT).float()
    scores = scoring.cap * torch.tanh(scores / scoring.cap) if scoring.cap else scores
    scores = scores if mask is None else scores + mask
    out = scores.softmax(-1).to(v_BGLK.dtype) @ v_BGLK
    return out.view(q_BHQK.shape), scores.logsumexp(-1).view(q_BHQK.shape[:3])


# On a CPU: a call for all rows' own tokens, and one for each span


def _by_head(pool_LGK: Tensor, first: int, rows: int, apart: int, length: int) -> Tensor:
    """A view (rows, G, length, K), by one operator, since each operator costs as much as a short row's attention."""
    (_, heads, size), token = pool_LGK.shape, pool_LGK.stride(0)
    return pool_LGK.as_strided((rows, heads, length, size), (apart * token, size, token, 1), first * token)


def _as_index(rows: list[int]) -> slice | Tensor:
    """Neighbours are a slice, which saves copying them."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else torch.tensor(rows)


def on_a_cpu(mixer: Attention, layout: Layout, positions_S: Tensor) -> Attend:
    """Attention for the layout's first S rows, whose new tokens have these positions."""
    rows, size, scoring = len(positions_S), layout.size, mixer.scoring
    own_S = positions_S - torch.tensor([layout.first_own(row) for row in range(rows)])
    places_S, longest = torch.arange(rows) * size + own_S % size, min(int(own_S.max()) + 1, size)
    mask_S11L = torch.where(torch.arange(longest) <= own_S[:, None, None, None], 0.0, _HIDDEN)
    spans = {key: _as_index(readers) for key, readers in layout.readers(rows).items()}
    parts = 1 + max((part for _, part in spans), default=0)

    def attend(pools: list[Tensor], q_SHK: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        write(pools, places_S, [k, v])
        keys, values = (_by_head(x, 0, rows, size, longest) for x in pools)
        q_SGgK = q_SHK.reshape(rows, mixer.kv_heads, -1, mixer.head_size)
        out_SGgK, logsumexp_SGg = _dense(scoring, q_SGgK, keys, values, mask_S11L)
        if parts == 1 and not sinks:
            return out_SGgK

        out_PHSK = q_SHK.new_zeros(parts, mixer.heads, rows, mixer.head_size)
        logsumexp_PHS = torch.full((parts + len(sinks), mixer.heads, rows), -torch.inf)
        out_PHSK[0], logsumexp_PHS[0] = out_SGgK.flatten(1, 2).transpose(0, 1), logsumexp_SGg.flatten(1).T
        q_1HSK = q_SHK.transpose(0, 1)[None]
        for ((start, stop, place), part), readers in spans.items():
            keys, values = (_by_head(x, place, 1, 0, stop - start) for x in pools)
            where = slice(part, part + 1), slice(None), readers
            out_PHSK[where], logsumexp_PHS[where] = _dense(scoring, q_1HSK[:, :, readers], keys, values, None)
        for sink_H in sinks:
            logsumexp_PHS[-1] = sink_H[:, None]
        return (logsumexp_PHS.softmax(0)[:parts, :, :, None] * out_PHSK).sum(0).transpose(0, 1).to(q_SHK.dtype)

    return attend


# On a GPU: one call of flash attention for all S * P pairs of a row and a part. The kernel gets each pair as g queries
# of one key head, so that it reads that head only once. The plan's shapes follow from S and P alone, so a graph can
# hold it.


class Tables(NamedTuple):
    """The kernel gets these sequences: each row's own part, each span, and one more for the pairs that are padding."""

    rows_3S: Any  # for each row: the place and the size of its own part, and the position of the first token there
    spare_place: Any
    row_of_pair: Any
    query_offsets: Any  # for each sequence
    key_starts: Any
    key_counts: Any
    outputs_SHP: Any  # where the kernel puts each pair's output for each head
    logsumexps_SHP: Any
    absent_S1P: Any  # minus infinity where a row has no such part, and otherwise 0


class Bounds(NamedTuple):
    """What `masked` needs to know on the host. The sizes are rounded up, so that few graphs are needed."""

    own: int = 0  # the size of a row's own part
    shared: int = 0  # the size of all spans


def plan(layout: Layout, count: int, rows: int, heads: int, kv_heads: int) -> tuple[Tables, Bounds]:
    """The plan for the layout's first `count` rows, in a batch of `rows`. The tables are still NumPy arrays."""
    parts, group, spare = 1 + max(map(len, layout.spans)), heads // kv_heads, layout.spare_place
    rows_3S = np.tile([[spare], [1], [0]], rows)
    for row in range(count):
        rows_3S[:, row] = row * layout.size, layout.size, layout.first_own(row)
    readers = layout.readers(count)
    pairs = [(row, 0) for row in range(rows)] + [(row, part) for (_, part), some in readers.items() for row in some]
    pair_SP, is_there_SP = np.zeros((rows, parts), np.int64), np.zeros((rows, parts), bool)
    pair_SP[*np.transpose(pairs)], is_there_SP[*np.transpose(pairs)] = np.arange(len(pairs)), True
    sequences = [(1, start, 1) for start in rows_3S[0]]
    sequences += [(len(some), span.place, span.stop - span.start) for (span, _), some in readers.items()]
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
    sizes = layout.size, spare - layout.size * len(layout.spans)
    return tables, Bounds(*(1 << max(int(size) - 1, 1).bit_length() for size in sizes))


def _advance(tables: Tables, positions_S: Tensor, alive_S: Tensor) -> Tensor:
    """Count each row's new token among its keys, and return the token's place in the pool."""
    start_S, size_S, first_S = tables.rows_3S
    own_S = positions_S - first_S
    tables.key_counts[: len(own_S)].copy_(torch.minimum(own_S + 1, size_S))
    return torch.where(alive_S, start_S + own_S % size_S, tables.spare_place)


# Two kernels. Each takes the queries (pairs * g, G, K), and gives their outputs and log-sum-exps (G, pairs * g).

Kernel = Callable[[Scoring, Tables, Bounds, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def flash(scoring: Scoring, tables: Tables, _: Bounds, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """With `seqused_k`, a sequence's keys may lie anywhere, and their number is read on the device."""
    most_queries, dropout, is_causal = max(len(q), 2), 0.0, False  # a bound of 1 would select another layout
    how = tables.query_offsets, tables.key_starts, most_queries, len(k), dropout, is_causal, False
    return torch.ops.aten._flash_attention_forward(q, k, v, *how, scale=scoring.scale, seqused_k=tables.key_counts)[:2]


def masked(scoring: Scoring, tables: Tables, bounds: Bounds, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel for where flash cannot be used. To keep its shapes fixed, it scores every pair against all spans."""
    rows, parts = len(tables.absent_S1P), tables.absent_S1P.shape[2]
    own_queries, starts = len(q) // parts, tables.key_starts[:-1, None]
    stops = starts + tables.key_counts[:, None]

    def over(q_BQGK: Tensor, places_BL: Tensor, sees: Tensor) -> tuple[Tensor, Tensor]:
        within_BL = places_BL.clamp(max=len(k) - 1)
        q_BGQK, k_BGLK, v_BGLK = (x.transpose(1, 2) for x in (q_BQGK, k[within_BL], v[within_BL]))
        out_BGQK, logsumexp_BGQ = _dense(scoring, q_BGQK, k_BGLK, v_BGLK, torch.where(sees, 0.0, _HIDDEN))
        return out_BGQK.transpose(1, 2).flatten(0, 1), logsumexp_BGQ.transpose(0, 1).flatten(1)

    own_SL = starts[:rows] + torch.arange(bounds.own, device=q.device)
    results = [over(q[:own_queries].unflatten(0, (rows, -1)), own_SL, (own_SL < stops[:rows])[:, None, None])]
    if parts > 1:
        queries = torch.arange(own_queries, len(q), device=q.device, dtype=torch.int32)
        sequence_Q = torch.searchsorted(tables.query_offsets, queries, right=True) - 1
        shared_1L = starts[rows:].amin(0, keepdim=True) + torch.arange(bounds.shared, device=q.device)
        sees_QL = (starts[sequence_Q] <= shared_1L) & (shared_1L < stops[sequence_Q])
        results.append(over(q[None, own_queries:], shared_1L, sees_QL))
    return torch.cat([out for out, _ in results]), torch.cat([logsumexp for _, logsumexp in results], 1)


def _attend(
    kernel: Kernel, scoring: Scoring, tables: Tables, bounds: Bounds, pools: list[Tensor], q_SHK: Tensor, *sinks: Tensor
) -> Tensor:
    """Each row's query attends to the row's path, which already has the new token. A sink counts as one more part."""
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


def on_a_gpu(mixer: Attention, tables: Tables, bounds: Bounds, positions_S: Tensor, alive_S: Tensor) -> Attend:
    places_S = _advance(tables, positions_S, alive_S)

    def attend(pools: list[Tensor], q_SHK: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        write(pools, places_S, [k, v])
        return _attend(choose(mixer, q_SHK.device, q_SHK.dtype), mixer.scoring, tables, bounds, pools, q_SHK, *sinks)

    return attend


# Choosing a kernel


def difference(heads: int, kv_heads: int, size: int, device: torch.device, dtype: torch.dtype) -> float:
    """The relative error of flash against `masked` in float32, on rows with 0, 1 and 2 spans in a padded batch."""
    prompts = [np.arange(400), np.arange(400), np.r_[np.arange(150), 0, 0], np.arange(5, 40)]
    layout = shared_layout(prompts, [3] * 4, least_saving=1)
    arrays, bounds = plan(layout, 4, 6, heads, kv_heads)
    tables = Tables(*(on_device(array, device) for array in arrays))
    _advance(tables, on_device([401, 400, 152, 37, 0, 0], device), on_device([True] * 6, device))
    generator = torch.Generator().manual_seed(0)
    shapes = [(6, heads, size), *[(layout.spare_place + 1, kv_heads, size)] * 2]
    q, k, v = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    exact = _attend(masked, Scoring(size**-0.5), tables, bounds, [k.float(), v.float()], q.float())
    return float((_attend(flash, Scoring(size**-0.5), tables, bounds, [k, v], q) - exact)[:4].norm() / exact[:4].norm())


@cache
def choose(mixer: Attention, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Flash, if training can use it and it decodes correctly on this device. Otherwise `masked`."""
    if mixer.kernel(device, dtype) != varlen.flash:
        return masked
    check = partial(difference, mixer.heads, mixer.kv_heads, mixer.head_size, device, dtype)
    return flash if fusing.agrees(check, "flash decoding is not used, so sampling will be slower") else masked
