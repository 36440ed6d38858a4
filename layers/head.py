"""log softmax(x W^T)[label] on a CPU, a block of the vocabulary at a time.

A block stays in the processor's cache, and nothing else as large as the logits is made. It has a first derivative only.
"""

from typing import Any

import torch
from torch import Tensor


class _BlockwiseLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(x_ND: Tensor, weight_VD: Tensor, labels_N: Tensor, block_size: int) -> tuple[Tensor, ...]:
        blocks, peaks, sums = [], [], []
        for rows in weight_VD.split(block_size):
            logits = rows @ x_ND.T
            peaks.append(logits.amax(0))
            blocks.append(logits.sub_(peaks[-1]).exp_())
            sums.append(blocks[-1].sum(0))
        log_total_N = (torch.stack(sums).log() + torch.stack(peaks)).logsumexp(0)
        to_probability = (torch.stack(peaks) - log_total_N).exp()  # times a block, it is that block of the softmax
        return (x_ND * weight_VD[labels_N]).sum(1) - log_total_N, to_probability, *blocks

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[:3], *outputs[1:])
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dy_N: Tensor, *_: None) -> tuple[Tensor, Tensor | None, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError('this head has no second derivative; leave "staged" out of the batch to get one')
        x_ND, weight_VD, labels_N, to_probability, *blocks = ctx.saved_tensors
        dx_ND = dy_N[:, None] * weight_VD[labels_N]
        dw_VD = torch.empty_like(weight_VD) if ctx.needs_input_grad[1] else None
        start = 0
        for block, scale_N in zip(blocks, to_probability, strict=True):
            rows = slice(start, start + len(block))
            dlogits = block * (-dy_N * scale_N)
            dx_ND.addmm_(dlogits.T, weight_VD[rows])
            if dw_VD is not None:
                dw_VD[rows].addmm_(dlogits, x_ND, beta=0)
            start = rows.stop
        if dw_VD is not None:
            dw_VD.index_add_(0, labels_N, dy_N[:, None] * x_ND)
        return dx_ND, dw_VD, None, None


def blockwise_logprobs(x_ND: Tensor, weight_VD: Tensor, labels_N: Tensor, block_size: int) -> Tensor:
    return _BlockwiseLogprobs.apply(x_ND, weight_VD, labels_N, block_size)[0]
