"""Attention's pool of keys and values: writing to it, and attending to it from a packed batch.

A new token attends separately to each part of its path: its row's own tokens, and each span that the row shares. All
rows that share a span read it together. on_cpu.py and on_gpu.py do that, and weigh the parts by their log-sum-exps.

Shapes: S rows, P parts of a path, H heads, G key heads, g = H / G, K a head's size, Q queries, L keys.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grad import Batch
from layers.attention import Attention
from layers.scoring import Scoring

HIDDEN = -1e30  # not infinite, since a query that only pads a batch may see no key at all


def on_device(array: Any, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the device."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def write(stores: Sequence[Tensor], places: Tensor, values: Sequence[Tensor]) -> None:
    """The places differ, so this is deterministic as it is. Under --deterministic, torch would sort them first."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    try:
        for store, value in zip(stores, values, strict=True):
            store.index_copy_(0, places, value.to(store.dtype))
    finally:
        torch.set_deterministic_debug_mode(mode)


def extend(
    mixer: Attention, plan: Batch, pools: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor
) -> Tensor:
    """Attend as in training, to the cached keys and then the batch's own, and store these. prefill.py plans it."""
    pasts = [pool.index_select(0, plan["past"]) for pool in pools]
    paths = [torch.cat(both).index_select(0, plan["run_keys"]) for both in zip(pasts, (k, v), strict=True)]
    write(pools, plan["to_places"], [x.index_select(0, plan["from_tokens"]) for x in (k, v)])
    return mixer.kernel(q.device, q.dtype)(mixer.scoring, plan, q, *paths, *sinks)[0]


def dense(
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
