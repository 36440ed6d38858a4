"""What sampling keeps from call to call: the weights and the cache for some turns, and a GPU's graphs for a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from grad import Params
from layers.pictures import FirstIds
from puretune.decoding.cache import Cache
from puretune.decoding.network import Network
from puretune.decoding.step import Inputs
from puretune.memory import give_back_freed_blocks
from safeio import warn


@dataclass(eq=False)
class Session:
    # Memory for the weights' faster forms. None: by the machine, which is taken to hold nothing else.
    spare_bytes: float | None = None
    lasts: bool = False  # the cache's memory, the weights' copies and the graphs are kept through the training steps

    # Within `decoding.session`
    is_open: bool = False
    has_turns: bool = False
    to_text: Callable[[list[int]], str] | None = None
    on_progress: Callable[[int], object] = int
    params: Params | None = None  # those that the network has now
    firsts: FirstIds = field(default_factory=dict)

    network: Network | None = None
    functions: list[Any] = field(default_factory=list)  # of the model that it was made for
    cache: Cache | None = None
    graphs: dict[Any, tuple[Inputs, Any]] = field(default_factory=dict)
    graphs_read: list[int] = field(default_factory=list)  # the addresses of the weights and the cache
    graph_pool: Any = None
    warned_of: set[str] = field(default_factory=set)

    def warn_once(self, topic: str, message: str, every_rank: bool = False) -> None:
        if topic not in self.warned_of:
            self.warned_of.add(topic)
            warn(message, every_rank=every_rank)

    def forget(self, memory_too: bool) -> None:
        """What the cache holds was computed with weights that may now change."""
        self.params, self.firsts = None, {}
        if self.cache:
            self.cache.rows, self.cache.layouts = [], {}
        if memory_too:
            was_packed = self.network and any(".packed" in name for p in self.network.ready for name in p)
            self.network, self.cache, self.graphs, self.graph_pool = None, None, {}, None
            if was_packed:
                give_back_freed_blocks()

    def cache_for(self, network: Network, capacity: int) -> Cache:
        """A mixer that is not ours has room for a fixed number of tokens, so its cache serves one call."""
        if not (self.cache and self.cache.can_extend):
            self.cache = Cache(network.stages, capacity, network.dtype, network.device)
        self.cache.has_bookmarks = self.has_turns and self.cache.can_extend
        return self.cache
