"""The cache: what each block's mixer keeps of the sequences that are being sampled, or that have just ended.

Each sequence is a row. Attention keeps its keys and values in pages (pages.py), and any other mixer keeps a state for
each row. The tensors grow with the replies. What fits is decided by a budget alone, and never by how large the tensors
or the free memory happen to be, since the size of a batch decides its rounding.
"""

import bisect
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from grad import Stage
from layers.attention import Attention
from model import BlockStage, edits
from pack import common_length, sort_key
from puretune.decoding.network import our_blocks
from puretune.decoding.pages import LEAST_SHARED, Path, Pool, cut
from puretune.decoding.requests import Request

STATE = 0  # as a store's window: the mixer keeps one state for each row, and not pages of keys and values

Window = int | None
Pools = dict[Window, Pool]
Sizes = dict[Window, int]  # how many pages, or states, each store with this window has


def on_device(array: Any, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the device."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def write(stores: Sequence[Tensor], places: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """The places differ, so this is deterministic as it is. Under --deterministic, torch would sort them first."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    try:
        for store, value in zip(stores, values, strict=True):
            store.index_put_(tuple(places), value.to(store.dtype))
    finally:
        torch.set_deterministic_debug_mode(mode)


def page_size(device: torch.device) -> int:
    """In tokens. A GPU pays for each page that a row reads, and a CPU also for the empty end of a page."""
    return 256 if device.type == "cuda" else 64


class Source(NamedTuple):
    """A row of the cache, or a row's bookmark, that holds the first `length` tokens of a sequence."""

    row: int = 0
    length: int = 0


class Store(NamedTuple):
    """One block's part of the cache."""

    mixer: Any
    window: Window
    tensors: Any  # their first dimension is the page, or the row of a state
    can_extend: bool  # the mixer can add a prompt's tokens to a row, and leaves alone the rows that are not "alive"


class Cache:
    def __init__(self, stages: Sequence[Stage], capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        """An empty cache. `capacity` is the length of the longest sequence, for mixers whose state needs that."""
        self.capacity, self.device, self.page_size = capacity, device, page_size(device)
        self.stores = {i: self._store(block, dtype) for i, block in our_blocks(stages).items()}
        self.can_extend = all(store.can_extend for store in self.stores.values())
        self.sizes: Sizes = {store.window: 0 for store in self.stores.values()}  # of the tensors
        self.wanted, self.allowed = dict(self.sizes), dict(self.sizes)  # see `share_out`
        self.clear(has_turns=False)

    def _store(self, block: BlockStage, dtype: torch.dtype) -> Store:
        """Our own unedited attention gets pages. Any other mixer keeps a state, and decodes by its own methods."""
        mixer, meta = block.mixer, torch.device("meta")
        if type(mixer) is Attention and "attention" in edits(block.arch).fast:
            dtype = torch.float32 if self.device.type == "cpu" else dtype  # which is what a CPU attends in
            shape = 0, self.page_size, mixer.kv_heads, mixer.head_size
            tensors = [torch.empty(shape, dtype=dtype, device=meta) for _ in "kv"]
            return Store(mixer, mixer.window or None, tensors, can_extend=True)
        tensors = tree_map(lambda x: x[:0], mixer.empty_state(1, self.capacity, dtype, meta))
        return Store(mixer, STATE, tensors, can_extend="extend" in vars(type(mixer)))

    def clear(self, has_turns: bool) -> None:
        self.has_bookmarks = has_turns and self.can_extend
        self.rows: list[Request] = []  # in a state, row i's bookmark is row len(rows) + i
        self.pools = {w: Pool(self.page_size, w, self.has_bookmarks, {}) for w in self.sizes if w != STATE}

    # How much fits

    def batch_size(self, live: int) -> int:
        """A GPU pads the live rows to one of a few sizes, so that it needs only a few graphs."""
        if self.device.type != "cuda" or not self.can_extend:
            return live
        whole = max(1 << (live - 1).bit_length(), 8)
        step = min(whole // 4, 256)  # many rows are no longer bound by memory, so their padding takes time
        return whole if whole <= 128 else -(-live // step) * step

    def _states(self, rows: int) -> Sizes:
        """The rows that only pad the batch need a state too."""
        return {STATE: max(rows * (1 + self.has_bookmarks), self.batch_size(rows))} if STATE in self.sizes else {}

    def at_most(self, groups: Sequence[tuple[int, int, int]]) -> Sizes:
        """The sizes for all replies at their limits. A group is (a prompt's length, its replies, their limit)."""

        def pages(window: Window, prompt: int, replies: int, limit: int) -> int:
            whole = math.ceil(prompt / self.page_size) + replies * math.ceil(limit / self.page_size)
            in_windows = replies * (1 + self.has_bookmarks) * ((window or 0) // self.page_size + 3)
            return min(whole, in_windows) if window else whole

        sizes = {window: 1 + sum(pages(window, *group) for group in groups) for window in self.pools}
        return sizes | self._states(sum(replies for _, replies, _ in groups))

    def bytes_for(self, sizes: Sizes) -> int:
        pairs = [(x, sizes[store.window]) for store in self.stores.values() for x in tree_leaves(store.tensors)]
        return sum(size * x.shape[1:].numel() * x.itemsize for x, size in pairs)

    def share_out(self, budget: float, requests: Sequence[Request]) -> None:
        """Divide so many bytes among the kinds of store, in proportion to what these requests may need."""
        groups = Counter((sort_key(request.keys), request.size, request.left) for request in requests)
        self.wanted = self.at_most([(size, replies, left) for (_, size, left), replies in groups.items()])
        share = budget / self.bytes_for(self.wanted)
        self.allowed = {window: int(share * size) for window, size in self.wanted.items()}

    def fits(self, rows: int, pools: Pools) -> bool:
        sizes = {window: len(pool.pages()) for window, pool in pools.items()} | self._states(rows)
        return all(size <= self.allowed[window] for window, size in sizes.items())

    # The rows

    def sources(self, requests: Sequence[Request]) -> dict[Request, Source]:
        """The longest cached start of each. The last token is left out: it must be computed, for its logits."""
        rows = self.rows if self.can_extend else []
        known = {(sort_key(request.keys[:-1]), row) for row, request in enumerate(rows)}
        # Pages have every start of a sequence. A state, or a window that it has outgrown, has only the whole sequence
        # and its bookmark.
        longest = max((request.size for request in rows), default=0)
        can_cut = all(window is None or window >= longest for window in self.sizes)
        if self.has_bookmarks and not can_cut:
            known |= {(sort_key(request.keys[: request.bookmark]), row) for row, request in enumerate(rows, len(rows))}
        in_order = sorted(known)

        def source(request: Request) -> Source:
            keys = request.keys[:-1]
            key = sort_key(keys)
            after = bisect.bisect(in_order, (key, -1))
            if can_cut:
                nearest = in_order[max(after - 1, 0) : after + 1]
                found = [(common_length(keys, np.frombuffer(other, ">u8")), row) for other, row in nearest]
            else:
                found = [(len(other) // 8, row) for other, row in in_order[: after + 1] if key.startswith(other)]
            length, row = max(found, default=(0, 0))
            length = request.outside_pictures(length) if can_cut else length
            return Source(row, length) if length >= LEAST_SHARED else Source()

        return {request: source(request) for request in requests}

    def planned(
        self, rows: Collection[Request], sources: Mapping[Request, Source], steps: Mapping[Request, int]
    ) -> Pools:
        """The pools with only these rows, of which the new ones have a source; and with room for more steps."""
        kept, new = [one for one in rows if one not in sources], [one for one in rows if one in sources]

        def start(pool: Pool, source: Source) -> Path:
            return cut(pool.paths[self.rows[source.row % len(self.rows)]], source.length) if source.length else ()

        return {
            window: pool.with_rows(kept, {one: start(pool, sources[one]) for one in new}).with_room(steps)
            for window, pool in self.pools.items()
        }

    def seat(self, live: list[Request], ended: list[Request], sources: Mapping[Request, Source], pools: Pools) -> None:
        """Make these the rows, the live ones first. A row keeps its number if it can, since its state moves with it."""
        rows: list[Request] = []
        for group in (live, ended):
            members, numbers = set(group), range(len(rows), len(rows) + len(group))
            staying = {i: request for i, request in enumerate(self.rows) if i in numbers and request in members}
            others = members - set(staying.values())
            moving = (request for request in group if request in others)
            rows += [staying.get(i) or next(moving) for i in numbers]
        states = self._states(max(len(rows), len(self.rows)))  # the old ones are still to be read
        self._grow({window: max(pool.pages()) + 1 for window, pool in pools.items()} | states)
        if STATE in self.sizes and rows != self.rows:
            self._move_states(rows, sources)
        for request, source in sources.items():
            request.bookmark = max(request.bookmark, source.length)
        self.rows, self.pools = rows, pools

    def _grow(self, needed: Sizes) -> None:
        """Growing copies a store, and graphs must then be captured again. So each takes room for twice its need."""
        if all(size <= self.sizes[window] for window, size in needed.items()):
            return
        for window, size in needed.items():
            ends_there = size <= self.wanted[window] and (window == STATE or not self.has_bookmarks)  # turns go on
            roomy = min(2 * size, self.wanted[window]) if ends_there else 2 * size
            self.sizes[window] = max(size, min(max(roomy, self.sizes[window]), self.allowed[window]))

        def resized(size: int, old: Tensor) -> Tensor:
            if len(old) == size:
                return old
            new = torch.zeros(size, *old.shape[1:], dtype=old.dtype, device=self.device)
            if len(old):
                new[: len(old)] = old[:size]
            return new

        for i in self.stores:  # one layer at a time, so that only one store is ever held twice
            store = self.stores[i]
            self.stores[i] = store._replace(tensors=tree_map(partial(resized, self.sizes[store.window]), store.tensors))

    def _move_states(self, rows: list[Request], sources: Mapping[Request, Source]) -> None:
        """A new row, and its bookmark, start from its source's state, or else from zeros."""
        old_rows = {request: (row, len(self.rows) + row) for row, request in enumerate(self.rows)}
        old_rows |= {request: (row if length else -1,) * 2 for request, (row, length) in sources.items()}
        olds = np.transpose([old_rows[request] for request in rows])[: 1 + self.has_bookmarks].flatten()
        moved = np.flatnonzero((olds >= 0) & (olds != np.arange(len(olds))))
        to, old, fresh = (on_device(x, self.device) for x in (moved, olds[moved], np.flatnonzero(olds < 0)))
        for tensor in tree_leaves([store.tensors for store in self.stores.values() if store.window == STATE]):
            write([tensor], [to], [tensor.index_select(0, old)])
            tensor.index_fill_(0, fresh, 0)
