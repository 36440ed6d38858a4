"""The description of a decoder: what a file in families/ makes from a config.json, and model.py turns into stages."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from grad import Batch
from layers.attention import Attention
from layers.experts import Experts
from layers.inputs import LayerInputs
from layers.mlp import Mlp
from layers.norm import Norm
from layers.rope import Rope, Scaling
from layers.weights import Modules, Weights


class Mixer(Protocol):
    """The part of a block that lets tokens see each other. `project` and `finish` work on each token alone.

    A mixer whose state does not grow may also have `extend`, as delta.py's does. The sampler then keeps that state
    between turns, and uses CUDA graphs. Such a `decode` must leave a row's state alone unless batch["alive"].
    """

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
    """The pieces of one layer. `model.block` puts them together."""

    mixer: Mixer
    mlp: Mlp | Experts
    norm: Norm
    transposed: bool = False  # its matrices are stored as (inputs, outputs)
    norms: tuple[str, ...] = ("attn_norm", "mlp_norm")  # "attn_out_norm" and "mlp_out_norm" come after their piece
    branch_scale: float = 1.0  # of what the mixer and the MLP add to x
    layer_inputs: LayerInputs | None = None  # a third branch, which takes in the block's own input
    scaled: bool = False  # its output is multiplied by a stored number
    lends: str | None = None  # later blocks borrow its keys and values, by this name
    borrows: str | None = None
    names: tuple[tuple[str, str], ...] = ()  # the weights' names, where this block's differ from `Arch.names`

    def modules(self, width: int) -> Modules:
        modules: Modules = {name: self.norm.shapes(width) for name in self.norms}
        modules.update(self.mixer.modules(width))
        modules.update(self.later_modules(width))
        return modules

    def later_modules(self, width: int) -> Modules:
        """The modules that come after the mixer, without the norms."""
        modules = self.mlp.modules(width)
        if self.layer_inputs:
            modules.update(self.layer_inputs.modules(width))
        if self.scaled:
            modules["whole"] = {"layer_scalar": (1,)}
        return modules

    def products(self, name: str, shape: tuple[int, ...]) -> int:
        """The multiplications that one token costs in the matrix product with one of its weights, if that has one."""
        if isinstance(self.mlp, Experts) and name.startswith("experts."):
            return 0 if name.endswith("_bias") else self.mlp.chosen * math.prod(shape) // self.mlp.count
        return math.prod(shape) if len(shape) == 2 else 0

    def normed(self, w: Weights, name: str, x_TD: Tensor) -> Tensor:
        """x after the norm of this name, if the block has one there."""
        return self.norm(w, name, x_TD) if name in self.norms else x_TD

    def branch(self, w: Weights, norm: str, y_TD: Tensor) -> Tensor:
        """What the mixer's or the MLP's output adds to x. For a Llama, that is the output itself."""
        y_TD = self.normed(w, norm, y_TD)
        return y_TD if self.branch_scale == 1 else y_TD * self.branch_scale

    def mlp_with_measures(self, w: Weights, x_TD: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The MLP's output; and for experts, how evenly the tokens were routed."""
        return self.mlp(w, x_TD) if isinstance(self.mlp, Experts) else (self.mlp(w, x_TD), {})


def _classes_in(value: Any) -> set[type]:
    settings = vars(value).values() if is_dataclass(value) else ()
    return {type(value)}.union(*(_classes_in(piece) for piece in settings if is_dataclass(piece)))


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
    gpt2: bool = False  # positions are learned, as in GPT-2, so there are none past the context
    biased: tuple[str, ...] = ()  # projections with a bias
    qk_norm: bool = False
    rope_base: float = 10000.0
    rope_llama3: tuple[float, float, float, float] | None = None  # short for rope_scaling=Llama3(*these)
    padding_id: int | None = None
    rope_scaling: Scaling | None = None
    # (this, i) -> block i. The norm before the head is of the last block's kind.
    block: Callable[["Arch", int], Block] | None = field(default=None, compare=False)
    # What the stages call a module -> its name in a checkpoint. With a "position", positions are learned.
    names: Mapping[str, str] = field(default_factory=dict, compare=False)
    embed_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits are squeezed into (-cap, cap)
    trained_tokens: tuple[int, ...] = ()  # their rows of the embedding and the head are weights of their own
    balance: float = 0.0  # the weight of the experts' balancing loss
    buffers: tuple[str, ...] = ()  # patterns for the weights that are never trained
    carried: tuple[str, ...] = ()  # patterns for a checkpoint's tensors that text does not use, such as a tower's
    aliases: tuple[tuple[str, str], ...] = ()  # (a part of a weight's name, what some checkpoints have in its place)
    logit_count: int | None = None  # `model.logits` gives only this many, and leaves out the vocabulary's padding
    formulas: frozenset[str] = frozenset()  # the fast paths to do without, edited or not. --plain names them all.

    @cached_property
    def blocks(self) -> list[Block]:
        return [self.block(self, i) for i in range(len(self.windows))] if self.block else []

    @cached_property
    def pieces(self) -> frozenset[type]:
        """The classes that the blocks are made of. Their methods are this model's formulas."""
        return frozenset().union(*(_classes_in(parts) | _classes_in(parts.mixer) for parts in self.blocks))

    @cached_property
    def _ropes(self) -> set[Rope]:
        mixers = [parts.mixer for parts in self.blocks]
        return {mixer.rope for mixer in mixers if isinstance(mixer, Attention) and mixer.rope}

    def reach(self, length: int) -> int:
        """A number that stands for the RoPE frequencies of a sequence of this length; for most models, always 0.

        Dynamic RoPE and LongRoPE change them as a sequence grows, so only sequences of equal reach may share a prefix.
        """
        return max((rope.reach(length) for rope in self._ropes), default=0)

    def shared_cost_with_remat(self) -> float:
        """Under --remat: the memory of a token in a shared prefix, over that of a token that is computed.

        While one block is pulled back, a shared token has keys and values, their gradients, and those for each head.
        Without --remat that is slight beside all blocks' activations.
        """
        shared = (6 * self.kv_heads + 2 * self.heads) * self.head_size
        computed = (len(self.blocks) + 6) * self.width + 2 * self.mlp_width  # each block's input, and one block's all
        return min(shared / computed, 1.0)
