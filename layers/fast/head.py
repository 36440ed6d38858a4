"""log softmax(x W^T)[label], with its pullback. The logits become exponentials in place, and nothing else is as large.

Shapes: N targets, V vocabulary, D width.
"""

from functools import partial

import torch
from torch import Tensor

from layers.fast.fusing import fused
from layers.fast.pullbacks import Pulled, by_rule, needs_gradient

_VOCABULARY_BLOCK = 2048


def _in_blocks(labels_N: Tensor, is_trained: bool, x_ND: Tensor, weight_VD: Tensor) -> Pulled:
    """For float32: a block of the vocabulary at a time, which stays in a CPU's cache."""
    blocks, peaks, sums = [], [], []
    for rows in weight_VD.split(_VOCABULARY_BLOCK):
        logits = rows @ x_ND.T
        peaks.append(logits.amax(0))
        blocks.append(logits.sub_(peaks[-1]).exp_())
        sums.append(blocks[-1].sum(0))
    log_total_N = (torch.stack(sums).log() + torch.stack(peaks)).logsumexp(0)
    to_probability = (torch.stack(peaks) - log_total_N).exp()  # times a block, it is that block of the softmax

    def pullback(dy_N: Tensor) -> list[Tensor | None]:
        dx_ND = dy_N[:, None] * weight_VD[labels_N]
        dw_VD = torch.empty_like(weight_VD) if is_trained else None
        for i, scale_N in enumerate(-dy_N * to_probability):
            rows = slice(i * _VOCABULARY_BLOCK, (i + 1) * _VOCABULARY_BLOCK)
            dlogits = blocks.pop(0).mul_(scale_N)
            dx_ND.addmm_(dlogits.T, weight_VD[rows])
            if dw_VD is not None:
                dw_VD[rows].addmm_(dlogits, x_ND, beta=0)
        if dw_VD is not None:
            dw_VD.index_add_(0, labels_N, dy_N[:, None] * x_ND)
        return [dx_ND, dw_VD]

    return [(x_ND * weight_VD[labels_N]).sum(1) - log_total_N], pullback


@fused
def _exponentials(logits_NV: Tensor, peak_N1: Tensor) -> Tensor:
    return logits_NV.sub_(peak_N1).exp_()


def _in_half_precision(labels_N: Tensor, is_trained: bool, x_ND: Tensor, weight_VD: Tensor) -> Pulled:
    """The logits stay in their type, and only sums over them are float32. The pullback makes no pass over them."""
    logits_NV, labels_N1 = x_ND @ weight_VD.T, labels_N[:, None]
    peak_N1 = logits_NV.amax(1, keepdim=True)
    below_peak_N1 = logits_NV.gather(1, labels_N1).float() - peak_N1
    exponentials_NV = _exponentials(logits_NV, peak_N1).scatter_(1, labels_N1, 0.0)
    # The label's term is kept apart, so that 1 - p does not round to nothing where p is near 1.
    others_N1 = _row_sums(exponentials_NV)
    total_N1 = others_N1 + below_peak_N1.exp()
    exponentials_NV.scatter_(1, labels_N1, -others_N1.to(x_ND.dtype))  # now it is (softmax - one-hot) * total

    def pullback(dy_N: Tensor) -> list[Tensor | None]:
        scale_N1 = -dy_N[:, None] / total_N1
        dx_ND = (exponentials_NV @ weight_VD).mul_(scale_N1)
        return [dx_ND, exponentials_NV.T @ (x_ND * scale_N1).to(x_ND.dtype) if is_trained else None]

    return [(below_peak_N1 - total_N1.log())[:, 0]], pullback


def _row_sums(x_NV: Tensor) -> Tensor:
    """A GPU widens each number as it adds. A CPU would first widen them all, so it gets a few rows at a time."""
    pieces = x_NV.split(16) if x_NV.is_cpu else [x_NV]
    return torch.cat([piece.sum(1, keepdim=True, dtype=torch.float32) for piece in pieces])


def logprobs(x_ND: Tensor, weight_VD: Tensor, labels_N: Tensor) -> Tensor:
    rule = _in_half_precision if weight_VD.itemsize == 2 else _in_blocks
    return by_rule(partial(rule, labels_N, needs_gradient(weight_VD)), x_ND.to(weight_VD.dtype), weight_VD)[0]
