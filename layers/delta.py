"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), after a short causal convolution.

Each head keeps a matrix M that maps keys to values. At each token it fades, is corrected, and is read:

    M = decay * M;    M = M + k^T rate * (v - k M);    output = q M

For many tokens, recurrence.py does that a chunk at a time, by matrix products.

Shapes: B chunks, C tokens in a chunk, H heads, G key heads, K key size, U value size, F channels of the
convolution, W its width.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from grad import Batch
from layers import chunks, recurrence
from layers.fast import scan
from layers.fast.fusing import fused
from layers.mlp import ACTIVATIONS
from layers.norm import Norm
from layers.weights import Linear, Modules, Weights

_INPUTS = ["delta_qkv", "delta_gate", "delta_rate", "delta_decay"]


def _by_token(x_BHCU: Tensor, tree: chunks.Tree) -> Tensor:
    return rearrange(x_BHCU, "b h c u -> (b c) h u").index_select(0, tree.places_T)


def _next_token(
    memory_SHUK: Tensor, q: Tensor, k: Tensor, v_SH1U: Tensor, rate_SH: Tensor, log_decay_SH: Tensor, alive_S: Tensor
) -> Tensor:
    """The rule for one token, in place. A row that is not alive keeps its memory, and gives zeros."""
    alive_S111, group = alive_S[:, None, None, None], v_SH1U.shape[1] // k.shape[1]
    q_SH1K, k_SH1K = ((x * alive_S111).repeat_interleave(group, dim=1) for x in (q, k))
    memory_SHUK.mul_((log_decay_SH[..., None, None] * alive_S111).exp())
    memory_SHUK.addcmul_((rate_SH[..., None, None] * (v_SH1U - k_SH1K @ memory_SHUK.mT)).mT, k_SH1K)
    return (q_SH1K @ memory_SHUK.mT)[:, :, 0]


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
    by_key_head: bool = False  # two matrices make all its inputs, and have each key head's rows together

    def _sizes(self) -> list[int]:
        return [self.key_heads * self.key_size, self.key_heads * self.key_size, self.heads * self.value_size]

    def modules(self, width: int) -> Modules:
        sizes = [sum(self._sizes()), self.heads * self.value_size, self.heads, self.heads]
        inputs = dict(zip(_INPUTS, sizes, strict=True))
        if self.by_key_head:
            inputs = {"delta_qkvz": sizes[0] + sizes[1], "delta_ba": 2 * self.heads}
        return {
            **{name: Linear(width, size) for name, size in inputs.items()},
            "delta": {"A_log": (self.heads,), "dt_bias": (self.heads,)},
            "convolution": {"weight": (sum(self._sizes()), 1, self.convolution)},
            "delta_norm": self.norm.shapes(self.value_size),
            "o": Linear(self.heads * self.value_size, width),
        }

    def angles(self, batch: Batch) -> None:
        """None: this mixer has no RoPE."""

    def _inputs(self, w: Weights, x_TD: Tensor) -> list[Tensor]:
        if not self.by_key_head:
            return w.linears(_INPUTS, x_TD)
        wide, narrow = (x.unflatten(1, (self.key_heads, -1)) for x in w.linears(["delta_qkvz", "delta_ba"], x_TD))
        values = self.heads // self.key_heads * self.value_size
        *qkv, gate = (x.flatten(1) for x in wide.split([self.key_size, self.key_size, values, values], 2))
        return [torch.cat(qkv, 1), gate, *(x.flatten(1) for x in narrow.chunk(2, 2))]

    def project(self, w: Weights, x_TD: Tensor, angles_TK: Any) -> list[Tensor]:
        """The convolution's input, the rate, the logarithm of the decay, and the output's gate."""
        qkv_TF, gate_TF, rate_TH, step_TH = self._inputs(w, x_TD)
        step_TH = F.softplus(step_TH + w.tensors["delta.dt_bias"].float())
        log_decay_TH = -w.tensors["delta.A_log"].float().exp() * step_TH
        return [qkv_TF, rate_TH.float().sigmoid(), log_decay_TH, gate_TF]

    def _qkv(self, kernel_F1W: Tensor, x_BWF: Tensor) -> list[Tensor]:
        """Convolve chunks, each with the tokens before it, into float32 queries and keys (B, G, C, K) and values."""
        # As a picture one pixel high, the channels can stay last in memory.
        y_BF1C = F.conv2d(rearrange(x_BWF, "b w f -> b f 1 w"), kernel_F1W[:, None], groups=len(kernel_F1W))
        y_BCF = ACTIVATIONS[self.activation](rearrange(y_BF1C, "b f 1 c -> b c f")).float()
        both, v = y_BCF.split([2 * self.key_heads * self.key_size, self.heads * self.value_size], -1)
        both = rearrange(both, "b c (two h k) -> two b h c k", two=2, k=self.key_size)
        if both.is_cuda:  # one kernel. It gives the length sqrt(K).
            q, k = F.rms_norm(both, [self.key_size], eps=1e-6 / self.key_size)
            q, k = q / self.key_size, k * self.key_size**-0.5
        else:
            both = both.contiguous()
            q, k = both * torch.rsqrt(torch.linalg.vector_norm(both, dim=-1, keepdim=True).square() + 1e-6)
            q = q * self.key_size**-0.5
        return [q, k, rearrange(v, "b c (h u) -> b h c u", u=self.value_size)]

    def _gated(self, w: Weights, outputs_THU: Tensor, gate_TF: Tensor) -> Tensor:
        return self.norm(w, "delta_norm", outputs_THU.to(gate_TF.dtype)).flatten(1) * F.silu(gate_TF)

    def _tree(self, batch: Batch) -> chunks.Tree:
        return chunks.tree(batch["runs"], self.chunk, self.convolution - 1, batch["tokens"].device)

    def _terms(self, tree: chunks.Tree, past_BWF: Tensor | None, *inputs: Tensor) -> recurrence.Terms:
        """A short chunk is padded with zeros. As a rate and a decay's logarithm, those leave the memory as it is."""
        x_TF, rate_TH, log_decay_TH, kernel_F1W = inputs
        own_BC = tree.tokens_BW[:, -self.chunk :]
        rate_BHC, log_decay_BHC = (chunks.gather(x_TH, own_BC).mT.contiguous() for x_TH in (rate_TH, log_decay_TH))
        x_BWF = chunks.gather(x_TF, tree.tokens_BW)
        if past_BWF is not None:
            x_BWF[:, : -self.chunk] += past_BWF
        q, k, v = self._qkv(kernel_F1W, x_BWF)
        return recurrence.terms_of(q, k, v, rate_BHC, log_decay_BHC)

    def packed(self, w: Weights, projected: list[Tensor], batch: Batch) -> Tensor:
        tree, inputs = self._tree(batch), [*projected[:3], w.tensors["convolution.weight"]]
        if "delta" in w.fast:
            outputs_BHCU = scan.with_pullback(tree.parents, partial(self._terms, tree, None), *inputs)
        else:
            terms = self._terms(tree, None, *inputs)
            outputs_BHCU, _ = recurrence.formula(tree.parents, recurrence.no_memory(terms), terms)
        return self._gated(w, _by_token(outputs_BHCU, tree), projected[-1])

    def finish(self, w: Weights, mixed: Tensor) -> Tensor:
        return w.linear("o", mixed)

    def flops(self, batch: Batch) -> int:
        """For each token: three products with the memory, four within its chunk, and the convolution."""
        per_head = 6 * self.key_size * self.value_size + 4 * self.chunk * (self.key_size + self.value_size)
        return len(batch["tokens"]) * (self.heads * per_head + 2 * self.convolution * sum(self._sizes()))

    def empty_state(self, sequences: int, capacity: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """The state of decoding is the convolution's latest inputs, and the transposed memory. It does not grow."""
        recent_SWF = torch.empty(sequences, self.convolution - 1, sum(self._sizes()), dtype=dtype, device=device)
        return [recent_SWF, torch.empty(sequences, self.heads, self.value_size, self.key_size, device=device)]

    def extend(self, w: Weights, projected: list[Tensor], batch: Batch, state: list[Tensor]) -> tuple[Tensor, Any]:
        """`packed` and `remember` at once, for sequences that go on from some rows of a state."""
        (x_TF, rate_TH, log_decay_TH, gate_TF), (recent_SWF, memory_SHUK) = projected, state
        tree, last_S = self._tree(batch), chunks.last_tokens(batch)
        first_B = tree.tokens_BW[:, -self.chunk]
        past_BWF = chunks.from_the_past(recent_SWF, batch, first_B, 0)
        terms = self._terms(tree, past_BWF, x_TF, rate_TH, log_decay_TH, w.tensors["convolution.weight"])
        memory_SHKU = memory_SHUK[batch["pasts"][first_B[: len(tree.parents[0])]]].mT
        parents = [torch.arange(len(memory_SHKU), device=x_TF.device), *tree.parents[1:]]
        last_chunks_S = tree.places_T[last_S] // self.chunk
        if "delta" in w.fast:
            outputs_BHCU, before_BHKU, errors_BHCU = scan.scan(parents, memory_SHKU, terms)
            memory_SHKU = scan.after(terms, before_BHKU, errors_BHCU, last_chunks_S)
        else:
            outputs_BHCU, memories_BHKU = recurrence.formula(parents, memory_SHKU, terms)
            memory_SHKU = memories_BHKU[last_chunks_S]
        recent_SWF = chunks.gather(x_TF, tree.recent_TW[last_S]) + chunks.from_the_past(recent_SWF, batch, last_S, 1)
        return self._gated(w, _by_token(outputs_BHCU, tree), gate_TF), [recent_SWF, memory_SHKU.mT]

    def remember(self, w: Weights, projected: list[Tensor], batch: Batch, capacity: int) -> list[Tensor]:
        nothing = [x.zero_() for x in GatedDelta.empty_state(self, 1, 0, projected[0].dtype, projected[0].device)]
        from_there = {"pasts": torch.zeros_like(batch["positions"]), "offsets": batch["positions"]}
        return self.extend(w, projected, batch | from_there, nothing)[1]

    def decode(self, w: Weights, projected: list[Tensor], batch: Batch, state: list[Tensor]) -> tuple[Tensor, Any]:
        """The rows that are not alive keep their state."""
        (x_SF, rate_SH, log_decay_SH, gate_SF), (recent_SWF, memory_SHUK) = projected, state
        seen_SWF = torch.cat([recent_SWF, x_SF[:, None]], 1)
        torch.where(batch["alive"][:, None, None], seen_SWF[:, 1:], seen_SWF[:, :-1], out=recent_SWF)
        q, k, v = self._qkv(w.tensors["convolution.weight"], seen_SWF)
        next_token = fused(_next_token, by_hand="delta_step:next_token") if "delta_step" in w.fast else _next_token
        return self._gated(w, next_token(memory_SHUK, q, k, v, rate_SH, log_decay_SH, batch["alive"]), gate_SF), state
