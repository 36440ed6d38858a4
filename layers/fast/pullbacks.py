"""Pullbacks written by hand, where autograd's would keep too much or pass over memory too often.

One is written as a "rule": a function in the form of `jax.vjp`, from tensors to a list of outputs and their pullback.
What the pullback closes over is all that is kept. A rule has no second derivative, so only a batch that grad.py has
marked as "staged" gets one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.utils import enable_single_level_autograd_function

Pullback = Callable[..., Sequence[Tensor | None]]  # a cotangent for each output -> one for each input
Pulled = tuple[Sequence[Tensor], Pullback]
_ONLY_ONCE = 'a staged batch has no second derivative; leave "staged" out of the batch to get one'


class _ByRule(torch.autograd.function._SingleLevelFunction):
    """What torch.func makes of an `autograd.Function`, but made once: it would build a class for each call."""

    @staticmethod
    def forward(ctx: Any, rule: Callable[..., Pulled], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        level = _functorch.maybe_current_level()
        if level not in (None, 1):
            raise RuntimeError(_ONLY_ONCE)
        plain = [x if x is None or not level else _functorch._unwrap_for_grad(x, level) for x in inputs]
        with torch._C._DisableFuncTorch():
            outputs, ctx.pullback = rule(*plain)
        # An output must be a new tensor, or a pullback that keeps it would keep itself.
        return tuple(_functorch._wrap_for_grad(y, level) if level else y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(_ONLY_ONCE)
        pullback, ctx.pullback = ctx.pullback, None
        return None, *pullback(*map(_functorch.unwrap_if_dead, cotangents))


def needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def by_rule(rule: Callable[..., Pulled], *inputs: Tensor | None) -> list[Tensor]:
    """The rule's outputs, which autograd will pull back as the rule says."""
    if not any(map(needs_gradient, inputs)):
        return list(rule(*inputs)[0])
    with enable_single_level_autograd_function():
        return list(_ByRule.apply(rule, *inputs))  # type: ignore[attr-defined]
