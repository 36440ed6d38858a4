"""Fuse a function's elementwise work into one GPU kernel; and check any kernel before its first use."""

import pkgutil
from collections.abc import Callable, Hashable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from safeio import warn

_ROWS = 32  # in the check
_verdicts: dict[Hashable, bool] = {}


def agrees(difference: Callable[[], float], otherwise: str) -> bool:
    """Try a kernel before its first use. If it raises, or differs by more than rounding, warn with `otherwise`."""
    try:
        share = difference()
        problem = None if share < 0.02 else f"it differs from the reference by {share:.1%}"
    except Exception as error:
        cause = error.__context__ or error  # a failed capture or compilation has its cause there
        if "out of memory" in f"{error} {cause}":  # that says nothing about the kernel
            raise
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # after a sticky error this raises too, as would all that the fallback tried
        problem = f"{type(cause).__name__}: {cause}".splitlines()[0]
    if problem:
        warn(f"{otherwise}: {problem}", every_rank=True)
    return not problem


def gap(exact: Tensor, ours: Tensor) -> float:
    """The relative error, where `exact` is finite. The small addend keeps rounding near 0 from counting."""
    exact, ours = (x.float().where(exact.isfinite(), 0) for x in (exact, ours))
    return float((ours - exact).norm() / (exact.norm() + 0.01))


def may_use(key: Hashable, difference: Callable[[], float]) -> bool:
    """Check the kernel that `key` stands for, once. After one has failed, as with no C compiler, no more are tried."""
    if key not in _verdicts:
        _verdicts[key] = all(_verdicts.values()) and agrees(difference, "kernels are not fused, which is slower")
    return _verdicts[key]


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Past its usual limit of variants, the compiler would give up, and so change the rounding in mid-run."""
    return torch._dynamo.config.patch(recompile_limit=256)(torch.compile(function, dynamic=False))


def _as_kernel(function: Callable[..., Any], by_hand: str | None, *arguments: Any) -> Any:
    if by_hand:
        return pkgutil.resolve_name(f"{__package__}.{by_hand}")(*arguments)
    for x in _tensors(arguments):
        torch._dynamo.maybe_mark_dynamic(x, 0)  # one kernel then serves any number of rows
    return _compiled(function)(*arguments)


def _difference(kernel: Callable[..., Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    """On a few random rows, at worst: in the results, and in the arguments, which may have been written to."""

    def results(call: Callable[..., Any]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def like(x: Tensor) -> Tensor:
            numbers = torch.randn(_ROWS, *x.shape[1:], generator=generator)
            return (numbers > 0 if x.dtype == torch.bool else numbers).to(x)

        drawn = tree_map_only(Tensor, like, arguments)
        return [x.float() for x in _tensors(tree_leaves([call(*drawn), drawn]))]

    pairs = zip(results(kernel), results(function), strict=True)
    return float(torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max())


def fused(function: Callable[..., Any], by_hand: str | None = None) -> Callable[..., Any]:
    """`function`, which runs as one kernel on a GPU if that gives the same numbers.

    torch.compile makes the kernel, unless `by_hand` names one in this folder, as "file:function".
    Each argument is a constant, or a tensor whose first dimension is the rows. It has no gradient, so call it within a
    rule or in decoding. The check waits for the device, so call it once before a graph is captured.
    """
    kernel = partial(_as_kernel, function, by_hand)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        can_fuse = all(x.is_cuda and not is_functorch_wrapped_tensor(x) for x in _tensors(arguments))
        if not can_fuse or torch.are_deterministic_algorithms_enabled():
            return function(*arguments)
        key = function, *((x.shape[1:], x.dtype) if isinstance(x, Tensor) else x for x in arguments)
        with temporarily_clear_interpreter_stack():  # under a transform, a compiled function runs as it is
            return (kernel if may_use(key, partial(_difference, kernel, function, arguments)) else function)(*arguments)

    return call
