"""Attention's mask, and its scores written out for what PyTorch's kernels cannot do.

Shapes: S sequences, H heads, G key heads, q queries, l keys, K a head's size.
"""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from layers.weights import product


class Scoring(NamedTuple):
    scale: float
    window: int | None = None
    cap: float | None = None

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The mask: does a query see a key? Both are positions."""
        is_earlier = keys <= queries
        return is_earlier & (keys > queries - self.window) if self.window else is_earlier


def spelled_out(
    scoring: Scoring, mask: Tensor, q_SHqK: Tensor, k_SGlK: Tensor, v_SGlK: Tensor, *sinks: Tensor
) -> Tensor:
    """softmax(scale q k^T + mask) v, with a cap or sinks. The heads that share keys share a product."""
    (_, key_heads, keys, _), heads = k_SGlK.shape, q_SHqK.shape[1]
    scores = product(rearrange(scoring.scale * q_SHqK, "s (g h) q k -> s g (h q) k", g=key_heads), k_SGlK.mT)
    scores_SHql = rearrange(scores, "s g (h q) l -> s (g h) q l", h=heads // key_heads).float()
    if scoring.cap:
        scores_SHql = scoring.cap * torch.tanh(scores_SHql / scoring.cap)
    columns = [sink_H.float()[:, None, None].expand(*q_SHqK.shape[:3], 1) for sink_H in sinks]
    scores_SHql = torch.cat([scores_SHql + mask, *columns], -1) if sinks else scores_SHql + mask
    shares_SHql = scores_SHql.softmax(-1)[..., :keys].to(v_SGlK.dtype)
    return product(rearrange(shares_SHql, "s (g h) q l -> s g (h q) l", g=key_heads), v_SGlK).view(q_SHqK.shape)
