"""A micro-batch that needs at least as much memory as any that a run can have.

A batch's memory grows with its computed tokens. Where prefixes are shared, three more things grow independently: the
sequences, the keys that attention gathers for them, and the targets. The hardest batch has the most of all four.
"""

import math
from typing import NamedTuple

import numpy as np

import data
import pack
from grad import Batch, Objective
from puretune.job import Job

_STRIDE = 8  # tokens that are compared at a time


class Extremes(NamedTuple):
    """The most that the rows of one step can have."""

    rows: np.ndarray  # each row's number of tokens, largest first
    longest_sequence: int
    shared: np.ndarray  # for each sequence, largest first: the tokens that it shares with another
    shared_targets: np.ndarray  # and how many of those tokens are targets
    least_own: int  # the fewest tokens that a sequence does not share

    def tokens_on_a_rank(self, ranks: int) -> int:
        return int(self.rows[: math.ceil(len(self.rows) / ranks)].sum())


def _shared(dataset: data.Dataset, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sequence, rounded up: the length of the longest prefix that it shares, and that prefix's targets."""
    tokens, targets = np.zeros_like(lengths), np.zeros_like(lengths)
    alike, digests = np.arange(len(starts)), np.zeros_like(lengths)
    multipliers = np.random.RandomState(0).randint(2**62, size=_STRIDE + 1) | 1
    for depth in range(0, lengths.max(), _STRIDE):
        places = starts[alike, None] + np.minimum(depth + np.arange(_STRIDE), lengths[alike, None] - 1)
        tokens[alike] = np.minimum(depth + _STRIDE, lengths[alike])
        targets[alike] += dataset.arrays["trained"][places].sum(1)
        digests = digests * multipliers[0] + dataset.arrays["ids"][places] @ multipliers[1:]
        _, group, sizes = np.unique(digests, return_inverse=True, return_counts=True)
        goes_on = (sizes[group] > 1) & (lengths[alike] > depth + _STRIDE)
        alike, digests = alike[goes_on], digests[goes_on]
    return tokens, targets


def extremes(dataset: data.Dataset, batch_size: int, objective: Objective) -> Extremes:
    """Replies that a feed samples are assumed to differ from their first token on."""
    replies = max(objective.replies, 1)
    copies = replies * min(math.ceil(max((source.repeat for source in dataset.sources), default=1)), batch_size)
    firsts, counts = dataset.column("first"), dataset.column("count")
    numbers = np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    starts, lengths = dataset.arrays["ends"][numbers], np.diff(dataset.arrays["ends"])[numbers]
    twice = min(copies, 2)
    tokens, targets = (x[: len(starts)] for x in _shared(dataset, np.tile(starts, twice), np.tile(lengths, twice)))

    def largest(values: np.ndarray, count: int) -> np.ndarray:
        return np.repeat(np.sort(values)[::-1][:count], copies)[:count]

    sequences = batch_size * replies * int(counts.max())
    return Extremes(
        rows=largest(dataset.column("tokens") + objective.reply_tokens, batch_size * replies),
        longest_sequence=int(lengths.max()) + objective.reply_tokens,
        shared=largest(tokens, sequences),
        shared_targets=largest(targets, sequences),
        least_own=int((lengths - tokens).min()),
    )


def batches(most: Extremes, job: Job) -> list[Batch]:
    """The hardest micro-batch. It comes twice if a step can have several, since later ones run beside the gradients."""
    cost, longest = max(job.shared_cost(), pack.SHARED_TOKEN_COST), most.longest_sequence
    on_a_rank = most.tokens_on_a_rank(job.world.size)
    # `pack.deal` goes over its budget for a row that is longer, and by a prefix that a batch's first two rows share.
    computed = min(max(job.micro_tokens + int(most.shared[0]), int(most.rows[0])), on_a_rank)
    count = min(len(most.shared), int(computed / max(most.least_own, 1)) + 1)
    shared = min(int(most.shared[:count].sum()), int(computed / cost))
    prefix, targets = min(math.ceil(shared / count), longest), math.ceil(most.shared_targets[:count].sum() / count)

    whole, rest = divmod(computed, longest)
    sizes = [longest] * whole + [rest] * bool(rest)
    sequences = [pack.Tokens(np.full(size + 1, i), np.ones(size + 1, bool)) for i, size in enumerate(sizes)]
    for i in range(1, count + 1):  # these branch off the first, with one token of their own
        ids = np.append(np.zeros(prefix, int), [len(sizes) + i] * 2)
        sequences.append(pack.Tokens(ids, np.arange(len(ids)) > prefix - targets))
    has_several = on_a_rank + cost * shared > job.micro_tokens
    return [pack.pack([pack.Row(sequences)])] * (1 + has_several)
