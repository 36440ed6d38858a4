"""Where the sequences' keys and values lie in a layer's pool. This is worked out on the host, without any tensor.

A pool begins with a part of equal size for each row's own tokens. Then come the spans: runs of tokens that several
rows share. The last place is a spare one, into which rows that have ended may write.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pack import common_length, sort_key

_MOST_SPANS = 3  # that one row shares. Attention computes a part for each span, and one for the row's own tokens.


class Span(NamedTuple):
    start: int  # the position of its first token
    stop: int
    place: int  # where its first token lies in the pool


class Layout(NamedTuple):
    size: int  # of each row's own part
    spans: list[tuple[Span, ...]]  # each row's path: the spans that come before its own tokens
    is_ring: bool = False  # a row keeps only its last `size` tokens, and shares none

    @property
    def spare_place(self) -> int:
        ends = (span.place + span.stop - span.start for path in self.spans for span in path)
        return max(ends, default=self.size * len(self.spans))

    def first_own(self, row: int) -> int:
        return self.spans[row][-1].stop if self.spans[row] else 0

    def readers(self, count: int) -> dict[tuple[Span, int], list[int]]:
        """Which of the first `count` rows read each span. A key is a span and its number on the path, from 1."""
        found: dict[tuple[Span, int], list[int]] = {}
        for row, path in enumerate(self.spans[:count]):
            for part, span in enumerate(path, 1):
                found.setdefault((span, part), []).append(row)
        return found

    def kept(self, length: int) -> np.ndarray:
        """Which positions of a sequence of this length are stored."""
        return np.arange(max(length - self.size, 0) if self.is_ring else 0, length)

    def places(self, row: int, positions: np.ndarray) -> np.ndarray:
        """Where a row's tokens lie. In a layout without bookmarks, a bookmark's row stands for its sequence's row."""
        row %= len(self.spans)
        found = row * self.size + (positions - self.first_own(row)) % self.size
        for start, stop, place in self.spans[row]:
            found = np.where((start <= positions) & (positions < stop), place + positions - start, found)
        return found


def _spans(common: np.ndarray, least_saving: int) -> list[tuple[Span, ...]]:
    """The paths of sorted sequences, of which the i-th shares `common[i]` tokens with the next. Places start at 0."""
    paths: list[tuple[Span, ...]] = [()] * (len(common) + 1)
    place, groups = 0, [(0, len(paths))]
    while groups:
        first, end = groups.pop()
        if end - first > 1:
            start, stop = paths[first][-1].stop if paths[first] else 0, int(common[first : end - 1].min())
            if (stop - start) * (end - first - 1) >= least_saving:
                paths[first:end] = [(*paths[first], Span(start, stop, place))] * (end - first)
                place += stop - start
            splits = first + 1 + np.flatnonzero(common[first : end - 1] == stop)
            groups += pairwise([first, *splits, end])
    return paths


def shared(sequences: Sequence[np.ndarray], rooms: Sequence[int], least_saving: int) -> Layout:
    """Store every token, and share each prefix that saves enough tokens. Row i has room for `rooms[i]` more."""
    order = sorted(range(len(sequences)), key=lambda i: sort_key(sequences[i]))
    common = np.array([common_length(sequences[a], sequences[b]) for a, b in pairwise(order)])
    while max(map(len, paths := _spans(common, least_saving))) > _MOST_SPANS:
        least_saving *= 2
    draft = Layout(0, [paths[i] for i in np.argsort(order)])
    size = max(
        len(ids) + room - draft.first_own(row) for row, (ids, room) in enumerate(zip(sequences, rooms, strict=True))
    )
    after_rows = size * len(sequences)
    return Layout(size, [tuple(span._replace(place=after_rows + span.place) for span in path) for path in draft.spans])


def ring(size: int, rows: int) -> Layout:
    return Layout(size, [()] * rows, is_ring=True)
