"""--compile: `model.block` under torch.compile, once for all like layers and for any number of tokens.

Attention stays outside, because its plan differs for each batch. So the compiler makes two graphs, before it and after
it. It is given the plain formulas, and decides for itself what to fuse and what to keep.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _for_any_length(*tensors: Any) -> None:
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)


def compiled(block: Callable[..., Any]) -> Callable[..., Any]:
    class Outside:
        """The compiler knows it by its type, where it would compile anew for each new function."""

        def __init__(self, attend: Callable[[list[Tensor]], Tensor]) -> None:
            self.attend = attend

        @torch.compiler.disable
        def __call__(self, qkv: list[Tensor]) -> Tensor:
            attended = self.attend(qkv)
            _for_any_length(attended, *qkv)
            return attended

    function = torch.compile(block)

    def call(parts: Any, w: Any, x_TD: Tensor, attend: Any, *others: Tensor | None) -> Any:
        if any(x is not None and len(x) == 1 for x in (x_TD, *others)):  # the compiler would make a special case of it
            return block(parts, w, x_TD, attend, *others)
        _for_any_length(x_TD, *others)
        return function(parts, w._replace(fast=frozenset()), x_TD, Outside(attend), *others)

    return call
