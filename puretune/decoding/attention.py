"""Attention to a layer's pages of keys and values, for one new token in each row.

Each run of a row's path is a part. All shapes follow from the numbers of rows and parts, so a graph can hold them.
There are three kernels: flash attention, one in C for a CPU, and one in plain torch that runs anywhere.

Shapes: S rows, P parts, Z tokens in a page, H heads, G key heads, g = H / G, K a head's size, N = S * P.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from layers.attention import Attention
from layers.fast import on_cpu, varlen
from layers.fast.fusing import agrees, fused, gap, may_use
from puretune.decoding.cache import on_device, write
from puretune.decoding.pages import SPARE, Path, Run

_HIDDEN = -1e30  # not infinite, since a query that only pads a batch sees no key at all
_QUERIES_IN_A_BLOCK = 128  # of flash attention, which gives every sequence as many blocks as the longest needs

Plan = dict[str, Any]  # arrays that hold for a burst of steps
Attend = Callable[..., Tensor]  # (a layer's pages, q, k, v, any sinks) -> each row's output. It stores k and v.
# A kernel does once what all layers have in common in a step, and returns what each layer calls. Its plan also has
# "alive" (S), and as (S, P): "first" and "stop", the tokens of each part's page that the row sees in this step; and
# "own", the place of the row's new token in the one part that "is_here".
Kernel = Callable[[Attention, int, Plan], Attend]


def plan(
    mixer: Attention, kernel: Kernel, seen: Sequence[Path], positions_S: np.ndarray, steps: int, parts: int
) -> Plan:
    """`seen` has the runs that the first rows attend to. The other rows only pad the batch.

    Flash gets each pair of a row and a part, whose number is row * P + part. The rows that see the whole of a run in
    each step read it together: their pairs form one sequence.
    """
    runs_SP3 = np.full((len(positions_S), parts, 3), Run(0, 0, SPARE))
    for row, path in enumerate(seen):
        runs_SP3[row, : len(path)] = path
    start_SP, stop_SP, page_SP = runs_3SP = runs_SP3.transpose(2, 0, 1).copy()
    if kernel != flash:
        return {"runs": runs_3SP}

    stays_in_view_SP = start_SP > positions_S[:, None] + steps - (mixer.window or np.inf)
    is_whole_SP = (stop_SP == 0) | ((stop_SP <= positions_S[:, None]) & stays_in_view_SP)
    numbers_N, group = np.arange(page_SP.size), mixer.heads // mixer.kv_heads
    reads_N = np.where(is_whole_SP.ravel(), (page_SP << 16 | stop_SP - start_SP).ravel(), -1 - numbers_N)
    pairs_N = np.argsort(reads_N, kind="stable")
    among_equals_N = numbers_N - np.searchsorted(reads_N[pairs_N], reads_N[pairs_N])
    firsts = np.flatnonzero(among_equals_N % max(_QUERIES_IN_A_BLOCK // group, 1) == 0)
    firsts = np.pad(firsts, (0, len(pairs_N) + 1 - len(firsts)), constant_values=len(pairs_N))  # empty sequences
    return {
        "runs": runs_3SP,
        "row_of_pair": pairs_N // parts,  # in the order of the sequences
        "place_of_pair": np.argsort(pairs_N).reshape(-1, parts),  # in that order
        "query_offsets": (group * firsts).astype(np.int32),
        "first_pairs": pairs_N.take(firsts, mode="clip"),
        "is_shared": np.diff(firsts) > 1,
    }


def _weighted_sums(rows: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of a table and of weights, which sums these rows over their last dimension. It copies none of them."""
    indices = rows.int().flatten()
    offsets = torch.arange(0, len(indices) + 1, rows.shape[-1], dtype=torch.int32, device=rows.device)

    def sums(table: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(table.dtype).flatten()
        return torch.embedding_bag(table, indices, offsets, per_sample_weights=weights, include_last_offset=True)[0]

    return sums


def _shares(scores: Tensor, sinks: Sequence[Tensor]) -> Tensor:
    """Softmax over the last dimension. A sink takes a share too, and has no value."""
    if not sinks:
        return scores.softmax(-1)
    return torch.cat([scores, sinks[0].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


@fused
def _shares_of_parts(dtype: torch.dtype, logsumexp_SHP: Tensor, absent_S1P: Tensor, *sinks_SH1: Tensor) -> Tensor:
    return _shares(logsumexp_SHP + absent_S1P, sinks_SH1).to(dtype)


def _storing(kernel: Kernel, plan: Plan, attend: Callable[..., Tensor]) -> Attend:
    """Store the new keys and values, and then call `attend` without them. A row that has ended has the spare page."""
    places = [(x_SP * plan["is_here"]).sum(1) for x_SP in (plan["runs"][2], plan["own"])]

    def store_and_attend(pages: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        write(by_token(kernel, pages), places, [k, v])
        return attend(pages, q, *sinks)

    return store_and_attend


def flash(mixer: Attention, page_size: int, plan: Plan) -> Attend:
    """One call attends to each part by itself, and the parts are then weighed by their log-sum-exps.

    So a long row's keys are split over many blocks. A pair goes in as g queries of one key head, which is read once.
    """
    page_SP, first_SP, stop_SP, pair_N = plan["runs"][2], plan["first"], plan["stop"], plan["first_pairs"][:-1]
    group, (rows, parts) = mixer.heads // mixer.kv_heads, page_SP.shape
    key_starts = (page_SP * page_size + first_SP.clamp(max=page_size - 1)).take(plan["first_pairs"]).int()
    is_read_N = plan["is_shared"] | plan["alive"].take(pair_N // parts)  # a row that has ended reads a single key
    key_counts = ((stop_SP - first_SP).take(pair_N) * is_read_N).clamp(min=1).int()
    # With `seqused_k`, a sequence's keys may lie anywhere, and their number is read on the device.
    most_queries, dropout, is_causal = max(_QUERIES_IN_A_BLOCK, group), 0.0, False
    how = plan["query_offsets"], key_starts, most_queries, page_size, dropout, is_causal, False
    options = {"scale": mixer.scoring.scale, "seqused_k": key_counts}

    heads_H1 = torch.arange(mixer.heads, device=page_SP.device)[:, None]
    query_SHP = plan["place_of_pair"][:, None] * group + heads_H1 % group
    logsumexp_places_SHP = heads_H1 // group * (rows * parts * group) + query_SHP
    joined = _weighted_sums(query_SHP * mixer.kv_heads + heads_H1 // group)
    absent_S1P = torch.where(stop_SP > first_SP, 0.0, _HIDDEN)[:, None]

    def attend(pages: list[Tensor], q_SHK: Tensor, *sinks: Tensor) -> Tensor:
        q_NgGK = q_SHK.unflatten(1, (-1, group)).transpose(1, 2).index_select(0, plan["row_of_pair"])
        inputs = (x.flatten(0, 1) for x in (q_NgGK, *pages))
        out, logsumexp = torch.ops.aten._flash_attention_forward(*inputs, *how, **options)[:2]
        sinks_SH1 = (x[:, None].expand(rows, -1, 1) for x in sinks)
        shares_SHP = _shares_of_parts(out.dtype, logsumexp.take(logsumexp_places_SHP), absent_S1P, *sinks_SH1)
        return joined(out.flatten(0, 1), shares_SHP).view(rows, -1)

    return _storing(flash, plan, attend)


def in_c(mixer: Attention, page_size: int, plan: Plan) -> Attend:
    """One pass over the keys and values that each row sees."""
    kernel = on_cpu.library(K=mixer.head_size, GROUP=mixer.heads // mixer.kv_heads).attend
    parts_SP4 = torch.stack([plan["runs"][2], plan["first"], plan["stop"], plan["is_here"]], -1).int()
    no_sinks, scoring = torch.full((mixer.heads,), _HIDDEN), (mixer.scoring.scale, mixer.cap or 0)

    def attend(pages: list[Tensor], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor = no_sinks) -> Tensor:
        inputs = [x.float() if x.stride(-1) == 1 else x.float().contiguous() for x in (q, k, v, sinks)]
        out_SHK = torch.empty_like(inputs[0])
        kernel(*on_cpu.for_c(out_SHK, *inputs, *pages, parts_SP4, *scoring))
        return out_SHK

    return attend


def anywhere(mixer: Attention, page_size: int, plan: Plan) -> Attend:
    """Both of attention's products as weighted sums of rows, which read the pages where they lie.

    A page's keys are stored as (G, K, Z). Its scores are then a sum of K rows, with the query as their weights.
    The key head comes first in the order of work, so that a CPU still has a shared page at hand for the next row.
    """
    page_SP, first_SP, stop_SP = plan["runs"][2], plan["first"], plan["stop"]
    page_SP = page_SP.where(plan["alive"][:, None], page_SP[0])  # rows that have ended all read the same few pages
    (rows, parts), key_heads, size, scoring = page_SP.shape, mixer.kv_heads, mixer.head_size, mixer.scoring
    up_to = partial(torch.arange, dtype=torch.int32, device=page_SP.device)
    block_GS1P1 = page_SP.int()[:, None, :, None] * key_heads + up_to(key_heads).view(-1, 1, 1, 1, 1)
    block_GSgP1, tokens_Z = block_GS1P1.expand(-1, -1, mixer.heads // key_heads, -1, -1), up_to(page_size)
    scored = _weighted_sums(block_GSgP1 * size + up_to(size))
    values_GSgPZ = block_GSgP1 * page_size + tokens_Z
    mixed = _weighted_sums(values_GSgPZ if page_SP.is_cuda else values_GSgPZ.flatten(3))  # a GPU splits a long row
    is_seen_SPZ = (first_SP[..., None] <= tokens_Z) & (tokens_Z < stop_SP[..., None])
    mask_S1L = torch.where(is_seen_SPZ, 0.0, _HIDDEN).view(rows, 1, -1)

    def attend(pages: list[Tensor], q_SHK: Tensor, *sinks: Tensor) -> Tensor:
        q_GSgPK = q_SHK.view(rows, key_heads, -1, 1, size).transpose(0, 1).expand(-1, -1, -1, parts, -1)
        scores_GSgL = scored(pages[0].view(-1, page_size), q_GSgPK).view(key_heads, rows, -1, parts * page_size)
        if scoring.cap:
            scores_GSgL = torch.tanh(scores_GSgL.float() * (scoring.scale / scoring.cap))
        scores_GSgL = torch.add(mask_S1L, scores_GSgL, alpha=scoring.cap or scoring.scale)
        shares_GSgL = _shares(scores_GSgL, [x.view(key_heads, 1, -1, 1) for x in sinks])
        out_GSgPK = mixed(pages[1].view(-1, size), shares_GSgL).view(*q_GSgPK.shape[:3], -1, size)
        return out_GSgPK.transpose(0, 1).sum(3)

    return _storing(anywhere, plan, attend)


def by_token(kernel: Kernel, pages: list[Tensor]) -> list[Tensor]:
    """The keys and the values as (pages, Z, G, K), which is how flash has them.

    For the other kernels a page holds (G, Z, K), except that `anywhere` has its keys as (G, K, Z).
    """
    if kernel == flash:
        return pages
    shape = _, tokens, _, size = pages[0].shape
    keys, values = (x.as_strided(shape, (x.stride(0), size, tokens * size, 1)) for x in pages)
    return [keys.as_strided(shape, (keys.stride(0), 1, tokens * size, tokens)) if kernel == anywhere else keys, values]


def for_a_step(
    mixer: Attention, kernel: Kernel, plan: Plan, page_size: int, positions_S: Tensor, alive_S: Tensor
) -> Attend:
    start_SP, stop_SP, _ = plan["runs"]
    own_SP, size_SP = positions_S[:, None] - start_SP, stop_SP - start_SP
    is_here_SP = (own_SP >= 0) & (own_SP < size_SP) & alive_S[:, None]
    first_SP = (own_SP + 1 - mixer.window).clamp(min=0) if mixer.window else torch.zeros_like(own_SP)
    now = {"first": first_SP, "stop": size_SP.minimum(own_SP + 1), "own": own_SP, "is_here": is_here_SP}
    return kernel(mixer, page_size, plan | now | {"alive": alive_S})


# Choosing a kernel


def difference(mixer: Attention, kernel: Kernel, device: torch.device, dtype: torch.dtype) -> float:
    """A kernel's relative error against `anywhere` in float32, on rows that share some pages, in a padded batch."""
    positions_S, heads, keys = np.array([400, 310, 37, 0, 0, 0]), mixer.heads, (mixer.kv_heads, mixer.head_size)
    seen = [(Run(0, 256, 4), Run(256, 512, 2)), (Run(0, 256, 4), Run(256, 300, 2), Run(300, 556, 1)), (Run(0, 256, 3),)]
    generator = torch.Generator().manual_seed(0)
    shapes = [*[(6, 256, *keys)] * 2, (6, heads, mixer.head_size), *[(6, *keys)] * 2, *[(heads,)] * mixer.sinks]
    tensors = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]

    def result(kernel: Kernel, tensors: list[Tensor]) -> Tensor:
        pages = [torch.empty_like(x) for x in tensors[:2]]
        torch._foreach_copy_(by_token(kernel, pages), tensors[:2])
        arrays = plan(mixer, kernel, seen, positions_S, 1, 4), positions_S, positions_S > 0
        its_plan, *rows = tree_map(partial(on_device, device=device), arrays)
        return for_a_step(mixer, kernel, its_plan, 256, *rows)(pages, *tensors[2:]).flatten(1)[: len(seen)]

    return gap(result(anywhere, [x.float() for x in tensors]), result(kernel, tensors))


@cache
def choose(mixer: Attention, device: torch.device, dtype: torch.dtype) -> Kernel:
    """The kernel in C, or flash if training can use it, provided that it decodes correctly on this device."""
    if device.type == "cpu" and on_cpu.MAY_BUILD:
        return in_c if may_use(mixer, partial(difference, mixer, in_c, device, torch.float32)) else anywhere
    if mixer.kernel(device, dtype) != varlen.flash:
        return anywhere
    check = partial(difference, mixer, flash, device, dtype)
    return flash if agrees(check, "flash decoding is not used, so sampling will be slower") else anywhere
