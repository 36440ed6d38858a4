"""The delta rule's memory, carried down a tree of chunks. Shapes are as in delta.py."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Terms(NamedTuple):
    """All that a chunk's work needs, but for the memory that comes into it."""

    q_in_BHCK: Tensor  # a query, times what is left of that memory at its token
    k_in_BHCK: Tensor  # a key, likewise
    v_BHCU: Tensor
    q_on_errors_BHCC: Tensor  # how much of each token's error a query reads, at that token or later
    k_on_errors_BHCC: Tensor  # the same for a key. Only what is below the diagonal counts.
    k_out_BHCK: Tensor  # a key, times how much of its error is in the memory at the chunk's end
    left_BH11: Tensor  # what is then left of the memory that came in


def terms_of(q_BGCK: Tensor, k_BGCK: Tensor, v_BHCU: Tensor, rate_BHC: Tensor, log_decay_BHC: Tensor) -> Terms:
    def times(x_BGCA: Tensor, factor_BHCA: Tensor) -> Tensor:
        """Several heads share each of the G queries and keys."""
        return (x_BGCA[:, :, None] * factor_BHCA.unflatten(1, (x_BGCA.shape[1], -1))).flatten(1, 2)

    log_left_BHC1 = log_decay_BHC.cumsum(-1)[..., None]
    left_BHC1 = log_left_BHC1.exp()
    written_BHCC = (log_left_BHC1 - log_left_BHC1.mT).tril().exp().tril() * rate_BHC[..., None, :]
    return Terms(
        q_in_BHCK=times(q_BGCK, left_BHC1),
        k_in_BHCK=times(k_BGCK, left_BHC1),
        v_BHCU=v_BHCU,
        q_on_errors_BHCC=times(q_BGCK @ k_BGCK.mT, written_BHCC),
        k_on_errors_BHCC=times(k_BGCK @ k_BGCK.mT, written_BHCC),
        k_out_BHCK=times(k_BGCK, written_BHCC[..., -1, :, None]),
        left_BH11=left_BHC1[:, :, -1:],
    )


def no_memory(terms: Terms) -> Tensor:
    _, heads, _, key_size = terms.k_in_BHCK.shape
    return terms.v_BHCU.new_zeros(1, heads, key_size, terms.v_BHCU.shape[3])


def solved(k_on_errors_BHCC: Tensor, right_side: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(k_on_errors_BHCC, right_side, upper=False, unitriangular=True)


def levels_of(parents: list[Tensor]) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *accumulate(map(len, parents))])]


def formula(parents: list[Tensor], memory_BHKU: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
    """Each chunk's outputs, and the memory after it. The chunks at depth 0 start from `memory_BHKU`.

    A token's error, v - k M, is linear in the earlier ones of its chunk, so one triangular system gives them all.
    """
    outputs, memories = [], []
    for its_parents, level in zip(parents, levels_of(parents), strict=True):
        q_in, k_in, v, q_on_errors, k_on_errors, k_out, left = (x[level] for x in terms)
        memory_BHKU = memory_BHKU.index_select(0, its_parents)
        errors_BHCU = solved(k_on_errors, v - k_in @ memory_BHKU)
        outputs.append(q_in @ memory_BHKU + q_on_errors @ errors_BHCU)
        memory_BHKU = left * memory_BHKU + k_out.mT @ errors_BHCU
        memories.append(memory_BHKU)
    return torch.cat(outputs), torch.cat(memories)
