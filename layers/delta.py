"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), after a short causal convolution.

Each head keeps a matrix M that maps keys to values. At each token it fades, is corrected, and is read:

    M = decay * M;    M = M + k^T rate * (v - k M);    output = q M

Shapes: B chunks, C tokens in a chunk, H heads, K key size, U value size, F channels of the convolution, W its width.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from grad import Batch
from layers import chunks
from layers.mlp import ACTIVATIONS
from layers.norm import Norm
from layers.weights import Linear, Modules, Weights


def _advance(
    memory_BHKU: Tensor, q_BHCK: Tensor, k_BHCK: Tensor, v_BHCU: Tensor, rate_BHC: Tensor, log_decay_BHC: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's outputs, and the memory after it, by matrix products.

    Each correction depends linearly on the earlier ones in its chunk, so one triangular system gives them all.
    """
    identity_CC = torch.eye(q_BHCK.shape[2], device=q_BHCK.device)
    log_left_BHC1 = log_decay_BHC.cumsum(-1)[..., None]  # what is left, at each token, of the memory that came in
    left_BHC1 = log_left_BHC1.exp()
    between_BHCC = (log_left_BHC1 - log_left_BHC1.mT).tril().exp().tril()  # and of each earlier token's correction

    overlap_BHCC = (k_BHCK @ k_BHCK.mT) * between_BHCC * rate_BHC[..., None]
    inverse_BHCC = torch.linalg.solve_triangular(overlap_BHCC, identity_CC, upper=False, unitriangular=True)
    errors_BHCU = torch.addcmul(v_BHCU, -left_BHC1, k_BHCK @ memory_BHKU)
    corrections_BHCU = (inverse_BHCC * rate_BHC[..., None, :]) @ errors_BHCU

    from_chunk_BHCU = ((q_BHCK @ k_BHCK.mT) * between_BHCC) @ corrections_BHCU
    outputs_BHCU = torch.addcmul(from_chunk_BHCU, left_BHC1, q_BHCK @ memory_BHKU)
    added_BHKU = (k_BHCK * between_BHCC[..., -1, :, None]).mT @ corrections_BHCU
    return outputs_BHCU, torch.addcmul(added_BHKU, left_BHC1[:, :, -1:], memory_BHKU)


def _gather(x_TF: Tensor, tokens: Tensor) -> Tensor:
    """Zeros stand for no token: with no rate and no decay, padding leaves the memory as it is."""
    return F.pad(x_TF, (0, 0, 0, 1)).index_select(0, tokens.flatten()).unflatten(0, tokens.shape)


@dataclass(frozen=True)
class GatedDelta:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    convolution: int  # how many tokens it sees, its own among them
    norm: Norm
    activation: str = "silu"
    chunk: int = 64

    def _sizes(self) -> list[int]:
        return [self.key_heads * self.key_size, self.key_heads * self.key_size, self.heads * self.value_size]

    def modules(self, width: int) -> Modules:
        return {
            "delta_qkv": Linear(width, sum(self._sizes())),
            "delta_gate": Linear(width, self.heads * self.value_size),
            "delta_rate": Linear(width, self.heads),
            "delta_decay": Linear(width, self.heads),
            "delta": {"A_log": (self.heads,), "dt_bias": (self.heads,)},
            "convolution": {"weight": (sum(self._sizes()), 1, self.convolution)},
            "delta_norm": self.norm.shapes(self.value_size),
            "o": Linear(self.heads * self.value_size, width),
        }

    def angles(self, batch: Batch) -> None:
        """The order of the tokens is all that it knows of their positions."""

    def project(self, w: Weights, x_TD: Tensor, angles_TK: Any) -> list[Tensor]:
        """The convolution's input, the rate, the logarithm of the decay, and the output's gate."""
        step_TH = F.softplus(w.linear("delta_decay", x_TD).float() + w.tensors["delta.dt_bias"])
        log_decay_TH = -w.tensors["delta.A_log"].float().exp() * step_TH
        rate_TH = w.linear("delta_rate", x_TD).float().sigmoid()
        return [w.linear("delta_qkv", x_TD), rate_TH, log_decay_TH, w.linear("delta_gate", x_TD)]

    def _qkv(self, w: Weights, x_BWF: Tensor) -> list[Tensor]:
        """Chunks, each after the tokens that precede it, to queries, keys and values: (B, H, C, K), in float32."""
        kernel_F11W = w.tensors["convolution.weight"][:, None]
        # As a picture one pixel high, the channels can stay last in memory.
        y_BF1C = F.conv2d(rearrange(x_BWF, "b w f -> b f 1 w"), kernel_F11W, groups=len(kernel_F11W))
        q, k, v = ACTIVATIONS[self.activation](rearrange(y_BF1C, "b f 1 c -> b c f")).float().split(self._sizes(), -1)

        def with_length(x: Tensor, length: float) -> Tensor:
            x = rearrange(x, "b c (h k) -> b h c k", k=self.key_size).contiguous()
            x = x * (length * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6))
            return x if self.heads == self.key_heads else x.repeat_interleave(self.heads // self.key_heads, dim=1)

        v = rearrange(v, "b c (h u) -> b h c u", u=self.value_size)
        return [with_length(q, self.key_size**-0.5), with_length(k, 1.0), v]

    def _gated(self, w: Weights, outputs_THU: Tensor, gate_TF: Tensor) -> Tensor:
        return self.norm(w, "delta_norm", outputs_THU.to(gate_TF.dtype)).flatten(1) * F.silu(gate_TF)

    def _tree(self, batch: Batch) -> chunks.Tree:
        return chunks.tree(batch["runs"], self.chunk, self.convolution - 1, batch["tokens"].device)

    def _scan(self, w: Weights, projected: list[Tensor], tree: chunks.Tree) -> tuple[Tensor, list[Tensor]]:
        """Run down the tree, a depth at a time. Return each token's output, and the memory after each chunk."""
        x_TF, rate_TH, log_decay_TH, _ = projected
        own_BC = tree.tokens_BW[:, -self.chunk :]
        inputs = self._qkv(w, _gather(x_TF, tree.tokens_BW))
        inputs += [_gather(rate_TH, own_BC).mT, _gather(log_decay_TH, own_BC).mT]
        by_depth = [x.split([len(parents) for parents in tree.parents]) for x in inputs]
        outputs, memories = [], [rate_TH.new_zeros(1, self.heads, self.key_size, self.value_size)]
        for parents, *level in zip(tree.parents, *by_depth, strict=True):
            output, memory = _advance(memories[-1].index_select(0, parents), *level)
            outputs.append(output.transpose(1, 2))
            memories.append(memory)
        return torch.cat(outputs).flatten(0, 1).index_select(0, tree.places_T), memories[1:]

    def packed(self, w: Weights, projected: list[Tensor], batch: Batch) -> Tensor:
        return self._gated(w, self._scan(w, projected, self._tree(batch))[0], projected[-1])

    def finish(self, w: Weights, mixed: Tensor) -> Tensor:
        return w.linear("o", mixed)

    def flops(self, batch: Batch) -> int:
        """For each token: three products with the memory, four within its chunk, and the convolution."""
        per_head = 6 * self.key_size * self.value_size + 4 * self.chunk * (self.key_size + self.value_size)
        return len(batch["tokens"]) * (self.heads * per_head + 2 * self.convolution * sum(self._sizes()))

    def empty_state(self, sequences: int, capacity: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """The state of decoding is the convolution's latest inputs, and the memory. It does not grow."""
        recent_SWF = torch.empty(sequences, self.convolution - 1, sum(self._sizes()), dtype=dtype, device=device)
        return [recent_SWF, torch.empty(sequences, self.heads, self.key_size, self.value_size, device=device)]

    def remember(self, w: Weights, projected: list[Tensor], batch: Batch, capacity: int) -> list[Tensor]:
        tree = self._tree(batch)
        last_S = batch["paths"][[end - 1 for end in accumulate(batch["lengths"])]]
        memories_BHKU = torch.cat(self._scan(w, projected, tree)[1])
        return [_gather(projected[0], tree.recent_TW[last_S]), memories_BHKU[tree.places_T[last_S] // self.chunk]]

    def decode(self, w: Weights, projected: list[Tensor], batch: Batch, state: list[Tensor]) -> tuple[Tensor, Any]:
        """A new token is a chunk of one."""
        x_SF, rate_SH, log_decay_SH, gate_SF = projected
        recent_SWF, memory = state
        seen_SWF = torch.cat([recent_SWF, x_SF[:, None]], 1)
        q, k, v = self._qkv(w, seen_SWF)
        outputs_SH1U, memory = _advance(memory, q, k, v, rate_SH[..., None], log_decay_SH[..., None])
        return self._gated(w, outputs_SH1U[:, :, 0], gate_SF), [seen_SWF[:, 1:], memory]
