"""Attention's pool of keys and values: writing to it, and attending to it from a packed batch.

A new token attends to each part of its path apart: its row's own tokens, and each span that it shares. All the rows
that share a span read it together. The parts are then weighed by their log-sum-exps. on_cpu.py and on_gpu.py do that.

Shapes: S rows, P parts of a path, H heads, G key heads, g = H / G, K a head's size, Q queries, L keys.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from grad import Batch
from layers.attention import Attention
from layers.scoring import Scoring

HIDDEN = -1e30  # not infinite, since a query that only fills a batch may see no key at all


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


def dense(
    scoring: Scoring, q_BHQK: Tensor, k_BGLK: Tensor, v_BGLK: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs and the log-sum-exps. The mask is added to the scores."""
    if q_BHQK.is_cpu and not scoring.cap:
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return fused(q_BHQK, k_BGLK, v_BGLK, attn_mask=mask, scale=scoring.scale)
    scores = ((scoring.scale * q_BHQK).reshape(*k_BGLK.shape[:2], -1, q_BHQK.shape[3]) @ k_BGLK.mT).float()
    scores = scoring.cap * torch.tanh(scores / scoring.cap) if scoring.cap else scores
    scores = scores if mask is None else scores + mask
    out = scores.softmax(-1).to(v_BGLK.dtype) @ v_BGLK
    return out.view(q_BHQK.shape), scores.logsumexp(-1).view(q_BHQK.shape[:3])
