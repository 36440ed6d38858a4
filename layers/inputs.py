"""Token embeddings; and Gemma 4's per-layer inputs, a small second embedding of each token for every block.

Shapes: B blocks, P the size of a block's own input.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from layers.mlp import ACTIVATIONS
from layers.norm import Norm
from layers.weights import Linear, Modules, Weights, constant


def look_up(
    table_VD: Tensor,
    tokens_T: Tensor,
    sparse: bool,
    padding_id: int | None,
    scale: float = 1.0,
    own_rows: tuple[tuple[int, ...], Tensor] | None = None,
) -> Tensor:
    """Each token's row of the table. `own_rows` is some ids, and rows that take the place of the table's for those."""
    x_TD = F.embedding(tokens_T, table_VD, sparse=sparse)
    if own_rows:
        ids, rows_RD = own_rows
        is_own_T, which_T = (tokens_T[:, None] == constant(ids, tokens_T.device)).max(1)
        x_TD = torch.where(is_own_T[:, None], F.embedding(which_T, rows_RD).to(x_TD.dtype), x_TD)
    if padding_id is not None:  # transformers gives this row no gradient as an input
        x_TD = torch.where((tokens_T == padding_id)[:, None], x_TD.detach(), x_TD)
    if scale != 1:
        x_TD = x_TD * torch.tensor(scale, dtype=x_TD.dtype)  # Gemma was trained with its scale rounded so
    return x_TD


@dataclass(frozen=True)
class LayerInputs:
    size: int
    vocab: int
    blocks: int
    activation: str
    norm: Norm

    def first_modules(self, width: int) -> Modules:
        """The weights that the first stage makes all the inputs with."""
        return {
            "layer_embed": {"weight": (self.vocab, self.blocks * self.size)},
            "layer_project": {"weight": (self.blocks * self.size, width)},
            "layer_norm": self.norm.shapes(self.size),
        }

    def make(self, w: Weights, x_TD: Tensor, tokens_T: Tensor, sparse: bool, padding_id: int | None) -> list[Tensor]:
        """For each block, a blend of a row that is looked up and a projection of the token's embedding."""
        looked_up = look_up(w.tensors["layer_embed.weight"], tokens_T, sparse, padding_id, self.size**0.5)
        projected = w.linear("layer_project", x_TD) * x_TD.shape[1] ** -0.5
        looked_up_TBP, projected_TBP = (rearrange(x, "t (b p) -> t b p", p=self.size) for x in (looked_up, projected))
        return list(((self.norm(w, "layer_norm", projected_TBP) + looked_up_TBP) * 0.5**0.5).unbind(1))

    def modules(self, width: int) -> Modules:
        """The weights that a block takes its input in with."""
        return {
            "input_gate": Linear(width, self.size),
            "input_out": Linear(self.size, width),
            "input_norm": self.norm.shapes(width),
        }

    def __call__(self, w: Weights, x_TD: Tensor, input_TP: Tensor) -> Tensor:
        gate_TP = ACTIVATIONS[self.activation](w.linear("input_gate", x_TD))
        return self.norm(w, "input_norm", w.linear("input_out", gate_TP * input_TP))
