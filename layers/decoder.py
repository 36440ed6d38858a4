"""The description of a decoder: what a file in families/ makes from a config.json, and model.py turns into stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from grad import Batch
from layers.mlp import Mlp
from layers.norm import Norm
from layers.rope import Scaling
from layers.weights import Modules, Weights


class Mixer(Protocol):
    """The part of a block that lets tokens see each other. `project` and `finish` work on each token alone."""

    def modules(self, width: int) -> Modules:
        """Its weights. The projection that `finish` applies is called "o"."""

    def angles(self, batch: Batch) -> Tensor | None:
        """What `project` needs to know of the positions."""

    def project(self, w: Weights, x_TD: Tensor, angles_TK: Any) -> list[Tensor]: ...

    def packed(self, w: Weights, projected: list[Tensor], batch: Batch) -> Tensor:
        """Mix a packed batch, in which each sequence has its own path through the tokens."""

    def finish(self, w: Weights, mixed: Tensor) -> Tensor: ...

    def flops(self, batch: Batch) -> int:
        """The multiplications and additions in `packed`."""

    def empty_state(self, sequences: int, capacity: int, dtype: torch.dtype, device: torch.device) -> Any:
        """Room for the state of decoding, up to `capacity` tokens: tensors whose first dimension is the sequence."""

    def remember(self, w: Weights, projected: list[Tensor], batch: Batch, capacity: int) -> Any:
        """That state after a packed batch of prompts."""

    def decode(self, w: Weights, projected: list[Tensor], batch: Batch, state: Any) -> tuple[Tensor, Any]:
        """Mix one new token for each sequence. It consumes `state`, and returns the next."""


@dataclass(frozen=True)
class Block:
    """x + mixer(norm(x)), and then x + mlp(norm(x))."""

    mixer: Mixer
    mlp: Mlp
    norm: Norm
    transposed: bool = False  # its matrices are stored as (inputs, outputs)

    def modules(self, width: int) -> Modules:
        norms: Modules = {"attn_norm": self.norm.shapes(width), "mlp_norm": self.norm.shapes(width)}
        return norms | self.mixer.modules(width) | self.mlp.modules(width)


@dataclass(frozen=True)
class Arch:
    """A decoder's sizes and usual settings, and its family's way to make blocks of them."""

    vocab: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each block, how far back attention sees
    context: int
    eps: float
    activation: str
    tied: bool
    gpt2: bool = False  # with no `block` given: GPT-2's, rather than Llama's
    biased: tuple[str, ...] = ()  # projections with a bias
    qk_norm: bool = False
    rope_base: float = 10000.0
    rope_llama3: tuple[float, float, float, float] | None = None  # factor, low, high, original context
    padding_id: int | None = None
    rope_scaling: Scaling | None = None  # of any kind but Llama 3's
    # (this, i) -> block i. The norm before the head is of the last block's kind.
    block: Callable[["Arch", int], Block] | None = field(default=None, compare=False)
    # What the stages call a module -> its name in a checkpoint. With a "position", positions are learned.
    names: Mapping[str, str] = field(default_factory=dict, compare=False)

    @cached_property
    def blocks(self) -> list[Block]:
        return [self.block(self, i) for i in range(len(self.windows))] if self.block else []
