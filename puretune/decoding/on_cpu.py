"""Attention for one new token in each row, on a CPU: a call for all rows' own tokens, and one for each span."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from layers.attention import Attention
from puretune.decoding.layout import Layout, Span
from puretune.decoding.pool import HIDDEN, dense, write


class Plan(NamedTuple):
    size: int  # of a row's own part
    first_own_S: Tensor
    spans: list[tuple[Span, int, slice | Tensor]]  # each span, its number on the path, and the rows that read it


def plan(layout: Layout, count: int) -> Plan:
    """The plan for the layout's first `count` rows."""
    spans: list[tuple[Span, int, slice | Tensor]] = []
    for (span, part), rows in layout.readers(count).items():
        are_neighbours = rows[-1] - rows[0] < len(rows)
        spans.append((span, part, slice(rows[0], rows[-1] + 1) if are_neighbours else torch.tensor(rows)))
    return Plan(layout.size, torch.tensor([layout.first_own(row) for row in range(count)]), spans)


def _by_head(pool_LGK: Tensor, first: int, rows: int, apart: int, length: int) -> Tensor:
    """A view (rows, G, length, K), by one operator, since each operator costs as much as a short row's attention."""
    (_, heads, size), token = pool_LGK.shape, pool_LGK.stride(0)
    return pool_LGK.as_strided((rows, heads, length, size), (apart * token, size, token, 1), first * token)


def for_a_token(plan: Plan, positions_S: Tensor) -> Callable[..., Tensor]:
    """The function that each layer calls to store its new keys and values, and to attend. pool.py has the method."""
    rows, own_S = len(positions_S), positions_S - plan.first_own_S
    places_S, longest = torch.arange(rows) * plan.size + own_S % plan.size, min(int(own_S.max()) + 1, plan.size)
    mask_S11L = torch.where(torch.arange(longest) <= own_S[:, None, None, None], 0.0, HIDDEN)
    parts = 1 + max((part for _, part, _ in plan.spans), default=0)

    def attend(mixer: Attention, pools: list[Tensor], q_SHK: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        write(pools, places_S, [k, v])
        scoring, (keys, values) = mixer.scoring, (_by_head(x, 0, rows, plan.size, longest) for x in pools)
        out_SGgK, logsumexp_SGg = dense(
            scoring, q_SHK.reshape(rows, mixer.kv_heads, -1, k.shape[2]), keys, values, mask_S11L
        )
        if parts == 1 and not sinks:
            return out_SGgK

        out_PHSK = q_SHK.new_zeros(parts, mixer.heads, rows, mixer.head_size)
        logsumexp_PHS = torch.full((parts + len(sinks), mixer.heads, rows), -torch.inf)
        out_PHSK[0], logsumexp_PHS[0] = out_SGgK.flatten(1, 2).transpose(0, 1), logsumexp_SGg.flatten(1).T
        q_1HSK = q_SHK.transpose(0, 1)[None]
        for (start, stop, place), part, readers in plan.spans:
            keys, values = (_by_head(x, place, 1, 0, stop - start) for x in pools)
            where = slice(part, part + 1), slice(None), readers
            out_PHSK[where], logsumexp_PHS[where] = dense(scoring, q_1HSK[:, :, readers], keys, values, None)
        for sink_H in sinks:
            logsumexp_PHS[-1] = sink_H[:, None]
        return (logsumexp_PHS.softmax(0)[:parts, :, :, None] * out_PHSK).sum(0).transpose(0, 1).to(q_SHK.dtype)

    return attend
