"""Pullbacks written by hand, where autograd's would keep too much or pass over memory too often.

A rule is a plain function in the form of `jax.vjp`: from tensors to a list of outputs and a pullback. What the pullback
closes over is all that is kept. Rules serve only a batch that is "staged", which gets one first derivative and no
other transform. Each has a plain twin, which serves all other batches and is what the tests hold it to.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Pullback = Callable[..., Sequence[Tensor | None]]  # a cotangent for each output -> one for each input
Pulled = tuple[Sequence[Tensor], Pullback]


class _ByRule(torch.autograd.Function):
    @staticmethod
    def forward(rule: Callable[..., Pulled], *inputs: Tensor | None) -> tuple[Any, ...]:
        outputs, pullback = rule(*inputs)
        return pullback, *(output.detach() for output in outputs)  # or a pullback that keeps one would keep itself

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        ctx.pullback = outputs[0]

    @staticmethod
    def backward(ctx: Any, _: None, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError('a staged batch has no second derivative; leave "staged" out of the batch to get one')
        pullback, ctx.pullback = ctx.pullback, None
        return None, *pullback(*cotangents)


def needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def by_rule(rule: Callable[..., Pulled], *inputs: Tensor | None) -> list[Tensor]:
    """The rule's outputs, which autograd will pull back as the rule says."""
    if any(map(needs_gradient, inputs)):
        return list(_ByRule.apply(rule, *inputs)[1:])
    return list(rule(*inputs)[0])
