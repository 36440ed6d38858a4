"""Where sequences' keys lie in a layer's pool. This is all the host's work, and no tensor is touched.

A pool begins with a part of equal size for each row, and goes on with the spans that several rows share. Its last
place is a spare one, into which rows that have ended may write.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pack import common_length, sort_key

_MOST_SPANS = 3  # on one row's path. Attention has a part for each, and one for the row's own tokens.


class Span(NamedTuple):
    start: int  # the position of its first token
    stop: int
    place: int  # of that token in the pool


class Layout(NamedTuple):
    size: int  # of each row's own part
    spans: list[tuple[Span, ...]]  # for each row, those that come before its own tokens
    is_ring: bool = False  # a row keeps only its last `size` tokens, and shares none

    @property
    def spare_place(self) -> int:
        ends = (span.place + span.stop - span.start for path in self.spans for span in path)
        return max(ends, default=self.size * len(self.spans))

    def first_own(self, row: int) -> int:
        return self.spans[row][-1].stop if self.spans[row] else 0

    def readers(self, count: int) -> dict[tuple[Span, int], list[int]]:
        """For each span and the part of a path that it is, counted from 1: which of the first rows read it."""
        found: dict[tuple[Span, int], list[int]] = {}
        for row, path in enumerate(self.spans[:count]):
            for part, span in enumerate(path, 1):
                found.setdefault((span, part), []).append(row)
        return found

    def kept(self, length: int) -> np.ndarray:
        """The positions that are kept of a sequence of this length."""
        return np.arange(max(length - self.size, 0) if self.is_ring else 0, length)

    def places(self, row: int, positions: np.ndarray) -> np.ndarray:
        """Rows are counted round, so a bookmark's row is its sequence's unless the layout has one for it."""
        row %= len(self.spans)
        found = row * self.size + (positions - self.first_own(row)) % self.size
        for start, stop, place in self.spans[row]:
            found = np.where((start <= positions) & (positions < stop), place + positions - start, found)
        return found


def _spans(common: np.ndarray, least_saving: int) -> list[tuple[Span, ...]]:
    """For sorted sequences, of which each shares `common` tokens with the next. Places are counted from 0."""
    paths: list[tuple[Span, ...]] = [()] * (len(common) + 1)
    place, groups = 0, [(0, len(paths))]
    while groups:
        first, end = groups.pop()
        if end - first > 1:
            start, stop = paths[first][-1].stop if paths[first] else 0, int(common[first : end - 1].min())
            if (stop - start) * (end - first - 1) >= least_saving:
                paths[first:end] = [(*paths[first], Span(start, stop, place))] * (end - first)
                place += stop - start
            partings = first + 1 + np.flatnonzero(common[first : end - 1] == stop)
            groups += pairwise([first, *partings, end])
    return paths


def shared(sequences: Sequence[np.ndarray], rooms: Sequence[int], least_saving: int) -> Layout:
    """Every token is kept, and a prefix only once if that saves enough of them. Each gets room for so many more."""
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
