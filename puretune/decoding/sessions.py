"""What the sampler keeps between calls: the prepared weights and the cache for some turns, and graphs for a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import model
from puretune import hf
from grad import Params, Transport
from layers.fast import packed_products
from layers.pictures import FirstIds
from puretune.decoding.cache import Cache
from puretune.decoding.graphs import Graphs
from puretune.decoding.network import Agree, Network, prepared
from puretune.decoding.requests import SampleConfig
from puretune.memory import device_bytes, give_back_freed_blocks
from safeio import warn


@dataclass(eq=False)
class Session:
    spare_bytes: float | None = None  # memory for joined, packed or dequantized weights. None: a share of the device.
    cache_bytes: float | None = None  # None: 2 GB on a CPU, or a fifth of a GPU
    # While the cache is no larger than this, it lasts through the training steps, with the weights' copies and graphs.
    lasting_bytes: float = 0

    # These hold for one `with session(...)`.
    is_open: bool = False
    has_turns: bool = False
    to_text: Callable[[list[int]], str] | None = None
    on_progress: Callable[[int], object] | None = None
    params: Params | None = None  # the weights that `network` was prepared from
    firsts: FirstIds = field(default_factory=dict)

    # These may last longer.
    network: Network | None = None
    made_for: list[Any] = field(default_factory=list)  # the edits and the functions of the network's model
    cache: Cache | None = None
    graphs: Graphs | None = None
    graphs_failed: bool = False
    has_warned: bool = False

    def forget(self, memory_too: bool) -> None:
        """Empty the cache, because the weights that it was computed with may now change."""
        self.params, self.firsts = None, {}
        if self.cache:
            self.cache.clear(has_turns=False)
        # An edited formula may be edited again, or read a number that changes with the step.
        if memory_too or (self.network and self.network.edits.functions):
            self.graphs = None
        if memory_too:
            was_packed = self.network and any(".packed" in name for p in self.network.ready for name in p)
            self.network, self.cache = None, None
            if was_packed:
                give_back_freed_blocks()

    def cache_for(self, network: Network, capacity: int) -> Cache:
        """A mixer that cannot `extend` has room for a fixed number of tokens, so its cache serves only one call."""
        if not (self.cache and self.cache.can_extend):
            self.cache = Cache(network.stages, capacity, network.dtype, network.device)
        if not self.cache.rows:
            self.cache.clear(self.has_turns)
        return self.cache

    def budget(self, device: torch.device, config: SampleConfig) -> float:
        """The most bytes that the cache may take."""
        if config.cache_gb:
            return 1e9 * config.cache_gb
        return self.cache_bytes or (device_bytes(device, None) / 5 if device.type == "cuda" else 2e9)

    def _spare_bytes(self, params: Params, config: SampleConfig, device: torch.device) -> float:
        if self.spare_bytes is not None:
            return self.spare_bytes
        if not all(isinstance(weight, torch.Tensor) for weight in params.values()):
            return 0  # whoever keeps weights in four bits wants them to stay small
        held = sum(weight.numel() * weight.itemsize for weight in params.values())
        memory = device_bytes(device, None)
        return min(memory / 8, 0.6 * memory - held - self.budget(device, config))

    def network_for(
        self, net: hf.Model, params: Params, config: SampleConfig, rows: int, transport: Transport, agree: Agree
    ) -> Network:
        """The network of the last call if the model and its weights are the same, and otherwise a new one."""
        assert net.arch
        edits = model.edits(net.arch)
        made_for = [edits, net.logits, *(stage.fn for stage in net.stages)]
        if self.made_for != made_for:
            self.forget(memory_too=True)
        if not self.network or self.params is not params:
            torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each shape, and each token has a new one
            self.forget(memory_too=False)
            stages, spare = [*net.stages[:-1], hf.logit_stage(net)], partial(self._spare_bytes, params, config)
            packing_pays = packed_products.is_faster(rows) and (self.has_turns or config.max_new_tokens >= 16)
            self.network = prepared(stages, edits, params, transport, agree, spare, packing_pays, self.network)
            self.params, self.made_for = params, made_for
        if self.network.in_lockstep and not self.has_warned:
            self.has_warned = True
            size = sum(weight.numel() for weight in self.network.sources.values()) * self.network.dtype.itemsize
            warn(
                "a whole copy of the model does not fit beside the run, so each sampled token gathers "
                f"{size / 1e9:.3g} GB of weights from the other ranks, which is many times slower. To make room, use "
                "more processes or a larger --shard-over; or leave --shard out, with --lora.rank 16 and "
                "--model.quantize nf4."
            )
        return self.network


@contextmanager
def session(
    net: hf.Model,
    to_text: Callable[[list[int]], str] | None = None,
    has_turns: bool = False,
    on_progress: Callable[[int], object] | None = None,
) -> Iterator[hf.Model]:
    """Yield the model for calls of `sample` that share a cache. Its weights and formulas must not change meanwhile.

    `to_text` decodes ids, for `SampleConfig.stop`. `has_turns` says that later prompts will go on from earlier ones.
    `on_progress` is called with a count of tokens: those just drawn, plus those that ended replies have left unused.
    """
    kept: Session = net.session or Session()
    if kept.is_open:
        yield net
        return
    kept.is_open, kept.to_text, kept.has_turns, kept.on_progress = True, to_text, has_turns, on_progress
    try:
        yield net._replace(session=kept)
    finally:
        kept.is_open = False
        kept.forget(memory_too=not kept.cache or kept.cache.bytes_for(kept.cache.sizes) >= kept.lasting_bytes)
