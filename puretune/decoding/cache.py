"""What the mixers keep of the sequences that are under way, and of those that have just ended.

Each sequence is a row. Whenever new ones come in, all are laid out afresh, and what is known of them moves to its new
place. That costs about as much as a token does, and no allocator is needed.
"""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from grad import Stage
from layers.attention import Attention
from model import BlockStage, edits
from pack import common_length, sort_key
from puretune.decoding import layout as layouts
from puretune.decoding import pool
from puretune.decoding.layout import Layout
from puretune.decoding.requests import Request

STATE = 0  # in place of a window: the mixer has one state for a row, which stands for all its tokens

Window = int | None
Layouts = dict[Window, Layout]


def least_saving(device: torch.device) -> int:
    """The tokens that a shared span must save. On a CPU, each is a call of its own in every layer."""
    return 64 if device.type == "cuda" else 512


def batch_size(device: torch.device, live: int) -> int:
    """On a GPU there are few sizes, so that few graphs serve. The rows beyond those that are live do nothing."""
    if device.type != "cuda":
        return live
    return max(1 << (live - 1).bit_length(), 8) if live <= 256 else -(-live // 256) * 256


def budget(device: torch.device, cache_gb: float | None) -> float:
    """In bytes."""
    if cache_gb or device.type != "cuda":
        return 1e9 * (cache_gb or 2)
    return torch.cuda.get_device_properties(device).total_memory / 5


class Source(NamedTuple):
    """A row that holds a sequence's first tokens."""

    row: int = 0
    length: int = 0


class Store(NamedTuple):
    window: Window
    tensors: Any  # their first dimension is the place
    can_extend: bool  # it can take more tokens of a prompt, and leaves a row that is not "alive" as it is

    @property
    def bytes_for_a_place(self) -> int:
        return sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in tree_leaves(self.tensors))


def _store(block: BlockStage, capacity: int, dtype: torch.dtype, device: torch.device) -> Store:
    """Any other mixer than ours, a subclass or an edited formula too, decodes by the three methods of `Mixer`."""
    mixer = block.mixer
    if type(mixer) is Attention and "attention" in edits(block.arch).fast:
        pools = [torch.zeros(0, mixer.kv_heads, mixer.head_size, dtype=dtype, device=device) for _ in "kv"]
        return Store(mixer.window or None, pools, can_extend=True)
    one = mixer.empty_state(1, capacity, dtype, torch.device("meta"))
    tensors = tree_map(lambda x: torch.zeros(0, *x.shape[1:], dtype=x.dtype, device=device), one)
    return Store(STATE, tensors, can_extend="extend" in vars(type(mixer)))


class Cache:
    def __init__(self, stages: Sequence[Stage], capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        """An empty one. `capacity` is the longest that a sequence will get, for mixers that have to know."""
        blocks = {i: stage.fn for i, stage in enumerate(stages) if isinstance(stage.fn, BlockStage)}
        self.stores = {i: _store(block, capacity, dtype, device) for i, block in blocks.items()}
        self.capacity, self.device = capacity, device
        self.can_extend = all(store.can_extend for store in self.stores.values())
        self.sizes: dict[Window, int] = {}  # the places in each of its stores
        self.rows: list[Request] = []  # a bookmark is the row of the same number plus len(rows)
        self.layouts: Layouts = {}
        self.has_bookmarks = False

    def lay_out(self, requests: Sequence[Request]) -> Layouts:
        """A window that no sequence will outgrow is no window, and its layers share prefixes too."""
        sequences, rings = [request.keys for request in requests], len(requests) * (1 + self.has_bookmarks)
        whole = layouts.shared(sequences, [request.left for request in requests], least_saving(self.device))
        longest = max(len(request.prompt) + request.limit for request in requests)
        windows = {store.window for store in self.stores.values()}
        return {w: whole if w is None or w >= longest else layouts.ring(w or 1, rings) for w in windows}

    def batch_size(self, live: int) -> int:
        return batch_size(self.device, live) if self.can_extend else live

    def _places_for(self, window: Window, layout: Layout) -> int:
        """A state is needed for every row of the batch."""
        rows = len(layout.spans) // (1 + self.has_bookmarks)
        return max(layout.spare_place + 1, self.batch_size(rows) if window == STATE else 0)

    def bytes_for(self, planned: Layouts) -> int:
        places = {window: self._places_for(window, layout) for window, layout in planned.items()}
        return sum(places[store.window] * store.bytes_for_a_place for store in self.stores.values())

    def sources(self, requests: Sequence[Request]) -> list[Source]:
        """For each, the most of its prompt that a row holds. Its last token has to be computed, for the logits."""
        known = {(sort_key(request.keys), row) for row, request in enumerate(self.rows)} if self.can_extend else set()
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
        """Make these the rows.

        Graphs are captured again whenever a store grows. So it grows by half as much again, within `room` bytes.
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
        """Rows that go on change places with those that have ended, until they are the first."""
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
        """The old and the new place of each token that some rows of the new layout take from the present one."""
        pairs = [np.zeros((2, 0), np.int64)]
        for row, (old_row, length) in moves.items():
            if length and row < len(new.spans):
                positions = new.kept(length)
                pairs.append(np.stack([self.layouts[window].places(old_row, positions), new.places(row, positions)]))
        both = np.concatenate(pairs, 1)
        return both[:, np.unique(both[1], return_index=True)[1]]

    def _move(self, window: Window, new: Layout, moves: dict[int, Source], size: int = 0, slack: float = 1) -> None:
        """A store with fewer places than `size` grows. A state that has no source starts as zeros."""
        numbers = [i for i, store in self.stores.items() if store.window == window]
        grows, both = size > self.sizes.get(window, 0), self._places(window, new, moves)
        old, to = pool.on_device(both if grows else both[:, both[0] != both[1]], self.device)
        fresh = [row for row, source in moves.items() if window == STATE and not source.length and row < len(new.spans)]
        fresh_rows = pool.on_device(fresh, self.device) if fresh else None
        if grows:
            self.sizes[window] = int(size * slack)

        def moved(tensor: Tensor) -> Tensor:
            target = tensor.new_zeros(self.sizes[window], *tensor.shape[1:]) if grows else tensor
            if len(old):
                pool.write([target], to, [tensor.index_select(0, old)])
            return target if fresh_rows is None else target.index_fill_(0, fresh_rows, 0)

        for i in numbers:  # a layer at a time, so that only one exists twice
            self.stores[i] = self.stores[i]._replace(tensors=tree_map(moved, self.stores[i].tensors))
