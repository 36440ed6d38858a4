"""A batched matrix product that any GPU can run."""

from torch import Tensor


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. On a GPU, an inner size of 1, here or in the pullback, would need Triton and a C compiler."""
    is_pulled_back = a.requires_grad or b.requires_grad
    if not a.is_cpu and (a.shape[-1] == 1 or (is_pulled_back and 1 in (a.shape[-2], b.shape[-1]))):
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    return a @ b
