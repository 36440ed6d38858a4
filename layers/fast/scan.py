"""`recurrence.formula` with its own pullback. Shapes are as in delta.py.

Only the memory's update is in the loop over depths, where each operator is a launch of its own.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from layers.fast.pullbacks import Pulled, by_rule, needs_gradient
from layers.recurrence import Terms, levels_of, no_memory, solved


def _add_product(total_BHAC: Tensor, x_BHAB: Tensor, y_BHBC: Tensor, sign: int = 1, keep: int = 1) -> Tensor:
    """In place. With `keep=0`, the product takes the place of what was there."""
    flat = total_BHAC.view(-1, *total_BHAC.shape[2:])
    flat.baddbmm_(x_BHAB.flatten(0, 1), y_BHBC.flatten(0, 1), alpha=sign, beta=keep)
    return total_BHAC


def _inverse(terms: Terms) -> Tensor:
    size, device = terms.v_BHCU.shape[2], terms.v_BHCU.device
    return solved(terms.k_on_errors_BHCC, torch.eye(size, device=device))


def scan(parents: list[Tensor], memory_BHKU: Tensor, terms: Terms) -> tuple[Tensor, Tensor, Tensor]:
    """Each chunk's outputs, the memory that came into it, and its errors."""
    inverse_BHCC, missing_BHCU = _inverse(terms), terms.v_BHCU.clone(memory_format=torch.contiguous_format)
    errors_BHCU = torch.empty_like(missing_BHCU)
    before_BHKU = memory_BHKU.new_empty(len(errors_BHCU), *memory_BHKU.shape[1:])
    for its_parents, level in zip(parents, levels_of(parents), strict=True):
        memory_BHKU = torch.index_select(memory_BHKU, 0, its_parents, out=before_BHKU[level])
        _add_product(missing_BHCU[level], terms.k_in_BHCK[level], memory_BHKU, -1)
        _add_product(errors_BHCU[level], inverse_BHCC[level], missing_BHCU[level], keep=0)
        memory_BHKU = after(terms, before_BHKU, errors_BHCU, level)
    outputs_BHCU = _add_product(terms.q_in_BHCK @ before_BHKU, terms.q_on_errors_BHCC, errors_BHCU)
    return outputs_BHCU, before_BHKU, errors_BHCU


def after(terms: Terms, before_BHKU: Tensor, errors_BHCU: Tensor, chunks: slice | Tensor) -> Tensor:
    """The memory at the end of some chunks."""
    return _add_product(terms.left_BH11[chunks] * before_BHKU[chunks], terms.k_out_BHCK[chunks].mT, errors_BHCU[chunks])


def _pull_scan(
    parents: list[Tensor], terms: Terms, doutputs_BHCU: Tensor, before_BHKU: Tensor, errors_BHCU: Tensor
) -> Terms:
    """The cotangents of the terms, from those of the outputs."""
    inverse_BHCC = _inverse(terms)
    derrors_BHCU, dbefore_BHKU = terms.q_on_errors_BHCC.mT @ doutputs_BHCU, terms.q_in_BHCK.mT @ doutputs_BHCU
    dv_BHCU, dafter_BHKU, levels = torch.empty_like(errors_BHCU), torch.zeros_like(before_BHKU), levels_of(parents)
    for depth, level in reversed(list(enumerate(levels))):
        _add_product(derrors_BHCU[level], terms.k_out_BHCK[level], dafter_BHKU[level])
        _add_product(dv_BHCU[level], inverse_BHCC[level].mT, derrors_BHCU[level], keep=0)
        if depth:
            dbefore_BHKU[level].addcmul_(terms.left_BH11[level], dafter_BHKU[level])
            _add_product(dbefore_BHKU[level], terms.k_in_BHCK[level].mT, dv_BHCU[level], -1)
            dafter_BHKU[levels[depth - 1]].index_add_(0, parents[depth], dbefore_BHKU[level])
    return Terms(
        q_in_BHCK=doutputs_BHCU @ before_BHKU.mT,
        k_in_BHCK=_add_product(torch.empty_like(terms.k_in_BHCK), dv_BHCU, before_BHKU.mT, -1, keep=0),
        v_BHCU=dv_BHCU,
        q_on_errors_BHCC=doutputs_BHCU @ errors_BHCU.mT,
        k_on_errors_BHCC=(dv_BHCU @ errors_BHCU.mT).neg_().tril_(-1),
        k_out_BHCK=errors_BHCU @ dafter_BHKU.mT,
        left_BH11=dafter_BHKU.mul_(before_BHKU).sum((2, 3), keepdim=True),
    )


def with_pullback(parents: list[Tensor], terms_of: Callable[..., Terms], *inputs: Tensor) -> Tensor:
    """The chunks' outputs for `terms_of(*inputs)`. The last input is the convolution's weight, which may be frozen.

    It keeps the inputs, and each chunk's memory and errors. The terms, which are far larger, are made again.
    """
    learning = len(inputs) if needs_gradient(inputs[-1]) else len(inputs) - 1

    def rule(*inputs: Tensor) -> Pulled:
        terms = terms_of(*inputs)
        outputs_BHCU, *kept = scan(parents, no_memory(terms), terms)

        def pullback(doutputs_BHCU: Tensor) -> list[Tensor | None]:
            frozen = inputs[learning:]
            terms, pull = torch.func.vjp(lambda *given: terms_of(*given, *frozen), *inputs[:learning])[:2]
            dterms = _pull_scan(parents, terms, doutputs_BHCU.contiguous(), *kept)
            return [*pull(dterms, retain_graph=False, create_graph=False), *(None for _ in frozen)]

        return [outputs_BHCU], pullback

    return by_rule(rule, *inputs)[0]
