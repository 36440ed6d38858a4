"""The cache: what each block's mixer keeps of the sequences that are being sampled, or that have just ended.

Each sequence is a row. Whenever new rows come in, all rows are laid out afresh, and their cached tokens move to the
new places. That costs about as much as one decoding step, and needs no allocator.

Attention keeps a pool of keys and values. It begins with a part of equal size for each row's own tokens. Then come the
spans: runs of tokens that several rows share. The last place is a spare one, into which rows that have ended may write.
"""

import bisect
from collections.abc import Sequence
from itertools import pairwise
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
from puretune.decoding.requests import Request

STATE = 0  # as a store's window: the mixer keeps one state for each row, and not a pool of keys and values
_MOST_SPANS = 3  # that one row shares. Attention computes a part for each span, and one for the row's own tokens.

Window = int | None


# Where the tokens lie. This is worked out on the host, without any tensor.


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


def shared_layout(sequences: Sequence[np.ndarray], rooms: Sequence[int], least_saving: int) -> Layout:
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


# The tensors


def on_device(array: Any, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the device."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def write(stores: Sequence[Tensor], places: Tensor, values: Sequence[Tensor]) -> None:
    """The places differ, so this is deterministic as it is. Under --deterministic, torch would sort them first."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    try:
        for store, value in zip(stores, values, strict=True):
            store.index_copy_(0, places, value.to(store.dtype))
    finally:
        torch.set_deterministic_debug_mode(mode)


def least_saving(device: torch.device) -> int:
    """How many tokens a prefix must save to be shared. On a CPU, each shared span costs a call in every layer."""
    return 64 if device.type == "cuda" else 512


def batch_size(device: torch.device, live: int) -> int:
    """A GPU pads the live rows to one of a few sizes, so that it needs only a few graphs."""
    if device.type != "cuda":
        return live
    return max(1 << (live - 1).bit_length(), 8) if live <= 256 else -(-live // 256) * 256


def budget(device: torch.device, cache_gb: float | None) -> float:
    """The most bytes that the cache may take."""
    if cache_gb or device.type != "cuda":
        return 1e9 * (cache_gb or 2)
    return torch.cuda.get_device_properties(device).total_memory / 5


class Source(NamedTuple):
    """A row of the cache that holds the first `length` tokens of a sequence."""

    row: int = 0
    length: int = 0


class Store(NamedTuple):
    """One block's part of the cache."""

    mixer: Any
    window: Window
    tensors: Any  # their first dimension is the place: a token in a pool, or a row of a state
    can_extend: bool  # the mixer can add a prompt's tokens to a row, and leaves alone the rows that are not "alive"

    @property
    def bytes_for_a_place(self) -> int:
        return sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in tree_leaves(self.tensors))


def _store(block: BlockStage, capacity: int, dtype: torch.dtype, device: torch.device) -> Store:
    """Our own unedited attention gets a pool. Any other mixer keeps a state, and decodes by its own methods."""
    mixer = block.mixer
    if type(mixer) is Attention and "attention" in edits(block.arch).fast:
        pools = [torch.zeros(0, mixer.kv_heads, mixer.head_size, dtype=dtype, device=device) for _ in "kv"]
        return Store(mixer, mixer.window or None, pools, can_extend=True)
    one = mixer.empty_state(1, capacity, dtype, torch.device("meta"))
    tensors = tree_map(lambda x: torch.zeros(0, *x.shape[1:], dtype=x.dtype, device=device), one)
    return Store(mixer, STATE, tensors, can_extend="extend" in vars(type(mixer)))


class Cache:
    def __init__(self, stages: Sequence[Stage], capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        """An empty cache. `capacity` is the length of the longest sequence, for mixers whose state needs that."""
        self.stores = {i: _store(block, capacity, dtype, device) for i, block in our_blocks(stages).items()}
        self.capacity, self.device = capacity, device
        self.can_extend = all(store.can_extend for store in self.stores.values())
        self.sizes: dict[Window, int] = {}  # the number of places in each store that has this window
        self.rows: list[Request] = []  # in a ring or a state, row i's bookmark is row len(rows) + i
        self.layouts: dict[Window, Layout] = {}
        self.has_bookmarks = False

    def lay_out(self, requests: Sequence[Request]) -> dict[Window, Layout]:
        """A layout for each window. If no sequence will outgrow a window, its layers can share prefixes too."""
        sequences, rings = [request.keys for request in requests], len(requests) * (1 + self.has_bookmarks)
        whole = shared_layout(sequences, [request.left for request in requests], least_saving(self.device))
        longest = max(len(request.prompt) + request.limit for request in requests)
        windows = {store.window for store in self.stores.values()}
        return {w: whole if w is None or w >= longest else Layout(w or 1, [()] * rings, is_ring=True) for w in windows}

    def batch_size(self, live: int) -> int:
        return batch_size(self.device, live) if self.can_extend else live

    def _places_for(self, window: Window, layout: Layout) -> int:
        """How many places a store needs. The rows that only pad the batch need a state too."""
        rows = len(layout.spans) // (1 + self.has_bookmarks)
        return max(layout.spare_place + 1, self.batch_size(rows) if window == STATE else 0)

    def bytes_for(self, planned: dict[Window, Layout]) -> int:
        places = {window: self._places_for(window, layout) for window, layout in planned.items()}
        return sum(places[store.window] * store.bytes_for_a_place for store in self.stores.values())

    def sources(self, requests: Sequence[Request]) -> list[Source]:
        """The longest cached start of each prompt. The last token is left out: it must be computed, for its logits."""
        known = {(sort_key(request.keys), row) for row, request in enumerate(self.rows)} if self.can_extend else set()
        # A pool has every start of a sequence. A ring or a state has only the whole sequence, and its bookmark.
        can_cut = not any(layout.is_ring for layout in self.layouts.values())
        if self.has_bookmarks and not can_cut:
            marked = [request.prompt_keys[: request.bookmark] for request in self.rows]
            known |= {(sort_key(keys), row) for row, keys in enumerate(marked, len(self.rows))}
        in_order = sorted(known)

        def source(request: Request) -> Source:
            keys = request.prompt_keys[:-1]
            key = sort_key(keys)
            after = bisect.bisect(in_order, (key, -1))
            if can_cut:
                nearest = in_order[max(after - 1, 0) : after + 1]
                found = [(common_length(keys, np.frombuffer(other, ">u8")), row) for other, row in nearest]
            else:
                found = [(len(other) // 8, row) for other, row in in_order[: after + 1] if key.startswith(other)]
            length, row = max(found, default=(0, 0))
            return Source(row, request.outside_pictures(length) if can_cut else length)

        return list(map(source, requests))

    def rearrange(self, live: list[Request], new: list[Request], sources: list[Source], room: float) -> None:
        """Make `live` and `new` the cache's rows. Each new row starts with the tokens of its source.

        Graphs are captured again whenever a store grows, so a store takes up to 50% extra, within `room` bytes.
        """
        old_rows, count = {request: row for row, request in enumerate(self.rows)}, len(live) + len(new)
        moves = {}
        for row, request in enumerate(live):
            moves[row] = Source(old_rows[request], len(request.keys))
            moves[count + row] = Source(len(self.rows) + old_rows[request], request.bookmark)
        for row, (request, source) in enumerate(zip(new, sources, strict=True), len(live)):
            moves[row] = moves[count + row] = source
            request.bookmark = max(request.bookmark, source.length)
        planned = self.lay_out(live + new)
        slack = float(np.clip(room / max(self.bytes_for(planned), 1), 1, 1.5))
        for window, layout in planned.items():
            self._move(window, layout, moves, self._places_for(window, layout), slack)
        self.rows, self.layouts = live + new, planned

    def bring_forward(self) -> None:
        """Swap live rows with rows that have ended, until the live rows come first."""
        count, live = len(self.rows), sum(request.length is None for request in self.rows)
        gaps = [row for row in range(live) if self.rows[row].length is not None]
        later = [row for row in range(live, count) if self.rows[row].length is None]
        order, moves = list(range(count)), {}
        for gap, row in zip(gaps, later, strict=True):
            order[gap], order[row] = row, gap
            for to, old in [(gap, row), (row, gap)]:
                moves[to] = Source(old, len(self.rows[old].keys))
                moves[count + to] = Source(count + old, self.rows[old].bookmark)
        for window, layout in self.layouts.items():
            changed = layout._replace(spans=[layout.spans[row] for row in order] + layout.spans[count:])
            self._move(window, changed, moves)
            self.layouts[window] = changed
        self.rows = [self.rows[row] for row in order]

    def _places(self, window: Window, new: Layout, moves: dict[int, Source]) -> np.ndarray:
        """The old and the new place of each token that moves. `moves` has the source of each row of the new layout."""
        pairs = [np.zeros((2, 0), np.int64)]
        for row, (old_row, length) in moves.items():
            if length and row < len(new.spans):
                positions = new.kept(length)
                pairs.append(np.stack([self.layouts[window].places(old_row, positions), new.places(row, positions)]))
        both = np.concatenate(pairs, 1)
        return both[:, np.unique(both[1], return_index=True)[1]]

    def _move(self, window: Window, new: Layout, moves: dict[int, Source], size: int = 0, slack: float = 1) -> None:
        """Move the tokens in this window's stores, which grow to `size` if need be. A new state starts as zeros."""
        numbers = [i for i, store in self.stores.items() if store.window == window]
        grows, both = size > self.sizes.get(window, 0), self._places(window, new, moves)
        old, to = on_device(both if grows else both[:, both[0] != both[1]], self.device)
        fresh = [row for row, source in moves.items() if window == STATE and not source.length and row < len(new.spans)]
        fresh_rows = on_device(fresh, self.device) if fresh else None
        if grows:
            self.sizes[window] = int(size * slack)

        def moved(tensor: Tensor) -> Tensor:
            target = tensor.new_zeros(self.sizes[window], *tensor.shape[1:]) if grows else tensor
            if len(old):
                write([target], to, [tensor.index_select(0, old)])
            return target if fresh_rows is None else target.index_fill_(0, fresh_rows, 0)

        for i in numbers:  # one layer at a time, so that only one store is ever held twice
            self.stores[i] = self.stores[i]._replace(tensors=tree_map(moved, self.stores[i].tensors))
