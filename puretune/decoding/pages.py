"""Where each sequence's keys and values lie in a pool of pages. This is worked out on the host, without any tensor.

A sequence has a path: runs of its tokens, each at the start of a page. It takes another page when it has filled its
last, and a token never moves. Sequences with a common start have the same pages for it. A page is free if no path has
it, so there is no list of free pages to keep.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import count
from typing import NamedTuple

import numpy as np

from pack import common_length, sort_key
from puretune.decoding.requests import Request

SPARE = 0  # the page of no sequence: rows that have ended write into it
LEAST_SHARED = 16  # tokens. Sharing fewer is not worth one more run in a path.


class Run(NamedTuple):
    start: int  # the position of its first token
    stop: int  # a path's last run may have room for tokens that are still to come
    page: int


Path = tuple[Run, ...]


def cut(path: Path, length: int) -> Path:
    return tuple(Run(start, min(stop, length), page) for start, stop, page in path if start < length)


def _end(path: Path) -> int:
    return path[-1].stop if path else 0


def _use(paths: Mapping[Request, Path]) -> tuple[Counter[int], Iterator[int]]:
    """How many paths have each page; and the free pages, from the lowest up."""
    users = Counter(run.page for path in paths.values() for run in path)
    return users, (page for page in count(SPARE + 1) if page not in users)


class Pool(NamedTuple):
    """The paths for all layers that have this window."""

    page_size: int
    window: int | None
    has_bookmarks: bool
    paths: dict[Request, Path]

    def first_seen(self, position: int) -> int:
        """The first position that the token at this position attends to."""
        return max(position + 1 - self.window, 0) if self.window else 0

    def first_kept(self, request: Request) -> int:
        """Of a new row's tokens."""
        return self.first_seen(request.bookmark if self.has_bookmarks else request.size)

    def places(self, request: Request, positions: np.ndarray) -> np.ndarray:
        """Where these tokens lie, counted in tokens from the start of the pool."""
        starts, _, pages = np.array(self.paths[request], np.int64).reshape(-1, 3).T
        runs = np.searchsorted(starts, positions, side="right") - 1
        return pages[runs] * self.page_size + positions - starts[runs]

    def seen(self, request: Request, steps: int) -> Path:
        """The runs that a row attends to in its next steps."""
        first, stop = self.first_seen(request.size - 1), request.size - 1 + steps
        return tuple(run for run in self.paths[request] if run.stop > first and run.start < stop)

    def pages(self) -> set[int]:
        return {SPARE, *(run.page for path in self.paths.values() for run in path)}

    def _extended(self, path: Path, first: int, stop: int, is_alone: bool, free: Iterator[int]) -> Path:
        """The path with room from `first` to `stop`. It fills up its last page only if it is alone there."""
        if path and is_alone:
            path = (*path[:-1], path[-1]._replace(stop=path[-1].start + self.page_size))
        starts = range(max(_end(path), first), stop, self.page_size)
        return (*path, *(Run(start, start + self.page_size, next(free)) for start in starts))

    def _shared(self, request: Request, other: Request, others_path: Path) -> Path:
        """What a new row can take of another new row's path. One that has outgrown the window lacks some tokens."""
        common = common_length(request.keys, other.keys)
        is_twin = common == request.size == other.size and request.bookmark == other.bookmark
        shared = cut(others_path, common) if is_twin or not self.first_seen(other.size) else ()
        while shared and shared[-1].stop - shared[-1].start < LEAST_SHARED:
            shared = shared[:-1]
        return shared

    def with_rows(self, kept: Collection[Request], new: Mapping[Request, Path]) -> "Pool":
        """Only these rows. Each new one comes with a path for its cached start, and gets pages for the rest."""
        paths = {request: self.paths[request] for request in kept} | dict(new)
        (users, free), before = _use(paths), None
        for request in sorted(new, key=lambda request: sort_key(request.keys)):
            path, shared = paths[request], self._shared(request, before, paths[before]) if before else ()
            is_alone = bool(path) and users[path[-1].page] == 1
            if _end(shared) > _end(path):
                path, is_alone = shared, False
            path = self._extended(path, self.first_kept(request), request.size, is_alone, free)
            paths[request], before = cut(path, request.size), request  # its reply may not go on in a shared page
        return self._replace(paths=paths)

    def _is_needed(self, request: Request, run: Run) -> bool:
        is_before_bookmark = run.start < request.bookmark and run.stop > self.first_seen(request.bookmark)
        return run.stop > self.first_seen(request.size - 1) or (self.has_bookmarks and is_before_bookmark)

    def with_room(self, steps: Mapping[Request, int]) -> "Pool":
        """With room for so many more steps of these rows. A row that needs a page gives up those behind its window."""
        stops = {request: request.size - 1 + more for request, more in steps.items() if request in self.paths}
        short = [request for request, stop in stops.items() if _end(self.paths[request]) < stop]
        if not short:
            return self
        paths = self.paths | {one: tuple(run for run in self.paths[one] if self._is_needed(one, run)) for one in short}
        users, free = _use(paths)
        for request in short:
            path = paths[request]
            is_alone = bool(path) and users[path[-1].page] == 1
            paths[request] = self._extended(path, request.size - 1, stops[request], is_alone, free)
        return self._replace(paths=paths)
