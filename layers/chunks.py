"""A packed batch as a tree of chunks, for a mixer that carries a state from token to token.

A chunk is a few consecutive tokens. It starts from the state in which its parent chunk ended, and it ends wherever two
sequences part. So a shared prefix is run once, and no state passes from one row to another.

Shapes: T tokens computed, B chunks, C tokens in a chunk, W tokens that a convolution sees.
"""

from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from grad import Batch

Runs = tuple[tuple[int, int, int], ...]  # batch["runs"]: (start, stop, the token before the start, or -1)


class Tree(NamedTuple):
    """Chunks are ordered by their depth. The token number T stands for no token."""

    tokens_BW: Tensor  # the W - 1 tokens before a chunk, and then its own C
    places_T: Tensor  # where each token is among the B * C
    recent_TW: Tensor  # the W - 1 tokens that end with each token
    parents: list[Tensor]  # for each depth, its chunks' parents among those of the depth before


def _cut(runs: Runs, previous_T: np.ndarray, size: int) -> list[tuple[int, int, int]]:
    """Each chunk's (depth, start, stop), in order."""
    edges = {0} | {stop for _, stop, _ in runs} | {before + 1 for _, _, before in runs}
    chunks, depth_after = [], {-1: 0}
    for first, end in pairwise(sorted(edges)):
        for start in range(first, end, size):
            depth, stop = depth_after[previous_T[start]], min(start + size, end)
            chunks.append((depth, start, stop))
            depth_after[stop - 1] = depth + 1
    return sorted(chunks)


@lru_cache(maxsize=2)  # every block of a micro-batch asks for the same
def tree(runs: Runs, size: int, history: int, device: torch.device) -> Tree:
    """Chunks of at most `size` tokens, each with the `history` tokens before it."""
    count = runs[-1][1]
    previous_T = np.append(np.arange(count) - 1, -1)  # the extra entry makes -1 its own predecessor
    for start, _, before in runs:
        previous_T[start] = before
    recent_TW, token_T = np.empty((count + 1, history), np.int64), np.append(np.arange(count), -1)
    for column in reversed(range(history)):
        recent_TW[:, column], token_T = token_T, previous_T[token_T]

    chunks = _cut(runs, previous_T, size)
    tokens_BW, places_T = np.full((len(chunks), history + size), -1), np.empty(count, np.int64)
    for i, (_, start, stop) in enumerate(chunks):
        tokens_BW[i, :history] = recent_TW[previous_T[start]]
        tokens_BW[i, history : history + stop - start] = np.arange(start, stop)
        places_T[start:stop] = i * size + np.arange(stop - start)

    parents, ending_at = [], {-1: 0}
    for _, group in groupby(chunks, key=lambda chunk: chunk[0]):
        level = list(group)
        parents.append(np.array([ending_at[previous_T[start]] for _, start, _ in level]))
        ending_at = {stop - 1: i for i, (_, _, stop) in enumerate(level)}

    def tensor(indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(device, non_blocking=True)

    with torch._C._DisableFuncTorch():  # a tensor that is made under a transform belongs to it, and must not be kept
        tokens, recent = tensor(tokens_BW % (count + 1)), tensor(recent_TW % (count + 1))
        return Tree(tokens, tensor(places_T), recent, [tensor(level) for level in parents])


def gather(x_TF: Tensor, tokens: Tensor) -> Tensor:
    """These tokens' rows, and zeros for no token."""
    return F.pad(x_TF, (0, 0, 0, 1)).index_select(0, tokens.flatten()).unflatten(0, tokens.shape)


def last_tokens(batch: Batch) -> Tensor:
    """Where each sequence's last token is computed."""
    ends = torch.tensor(list(accumulate(batch["lengths"]))).to(batch["paths"].device, non_blocking=True)
    return batch["paths"][ends - 1]


def from_the_past(recent_SWF: Tensor, batch: Batch, tokens_B: Tensor, after: int) -> Tensor:
    """From a decoding state: the W inputs before each of these tokens; or, if `after` is 1, the W that end with it.

    An input that is in the batch itself, and so not in the state, is given as zeros.
    """
    width = recent_SWF.shape[1]
    column_BW = batch["offsets"][tokens_B, None] + torch.arange(after, after + width, device=tokens_B.device)
    return recent_SWF[batch["pasts"][tokens_B, None], column_BW.clamp(max=width - 1)] * (column_BW < width)[..., None]
