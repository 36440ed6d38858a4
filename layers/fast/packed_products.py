"""A float32 product with few rows spends half its time on packing the matrix, unless that has been done before.

Two libraries in torch can do it. MKL's kernels are the ones for Intel's CPUs; on AMD's, oneDNN's are twice as fast.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_USUAL_ROWS = 32


@cache
def _is_intel() -> bool:
    path = Path("/proc/cpuinfo")
    return path.exists() and "GenuineIntel" in path.read_text()


def is_faster(rows: int) -> bool:
    """On this CPU, for a product with so many rows."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and (rows > 2 or not _is_intel())


def pack(weight: Tensor) -> Tensor:
    if _is_intel():
        return torch.ops.mkl._mkl_reorder_linear_weight(weight, _USUAL_ROWS)
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)


def linear(x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Only the shape of `weight` is read."""
    if _is_intel():
        return torch.ops.mkl._mkl_linear(x, packed, weight, bias, x.shape[0])
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
