"""Causal attention with grouped heads and an optional window: over a packed batch, and for decoding with a cache."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grad import Batch
from layers.norm import Norm
from layers.rope import Rope
from layers.weights import Linear, Modules, Weights


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None  # how many positions a query sees, its own among them
    rope: Rope | None = None
    qk_norm: Norm | None = None
    fused: bool = False  # one matrix makes queries, keys and values
    biased: tuple[str, ...] = ()  # the projections that have a bias

    def _sizes(self) -> dict[str, int]:
        kv_size = self.kv_heads * self.head_size
        return {"q": self.heads * self.head_size, "k": kv_size, "v": kv_size}

    def modules(self, width: int) -> Modules:
        sizes = {"qkv": sum(self._sizes().values())} if self.fused else self._sizes()
        modules: Modules = {name: Linear(width, size, name in self.biased) for name, size in sizes.items()}
        modules["o"] = Linear(self.heads * self.head_size, width, "o" in self.biased)
        if self.qk_norm:
            modules["q_norm"] = modules["k_norm"] = self.qk_norm.shapes(self.head_size)
        return modules

    def angles(self, batch: Batch) -> Tensor | None:
        return self.rope.angles(batch) if self.rope else None

    def project(self, w: Weights, x_TD: Tensor, angles_TK: Any) -> list[Tensor]:
        """Queries, keys and values, each (T, H, K)."""
        if self.fused:
            flat = list(w.linear("qkv", x_TD).split(list(self._sizes().values()), -1))
        else:
            flat = [w.linear(name, x_TD) for name in "qkv"]
        q, k, v = (x.unflatten(-1, (-1, self.head_size)) for x in flat)
        if self.qk_norm:
            q, k = self.qk_norm(w, "q_norm", q), self.qk_norm(w, "k_norm", k)
        if self.rope:
            q, k = self.rope.rotate(angles_TK, q, k)
        return [q, k, v]

    def packed(self, w: Weights, projected: list[Tensor], batch: Batch) -> Tensor:
        """Gather each sequence's keys and values, its shared prefix among them: one call for each length group."""
        q_THK, k_THK, v_THK = projected
        groups = batch["groups"]
        query_counts = [sequences * queries for sequences, queries, _, _ in groups]
        key_counts = [sequences * keys for sequences, _, keys, _ in groups]
        queries = q_THK.index_select(0, batch["queries"]).split(query_counts)
        keys = k_THK.index_select(0, batch["keys"]).split(key_counts)
        values = v_THK.index_select(0, batch["keys"]).split(key_counts)
        outputs = []
        for i, (sequences, _, _, positions_SQ) in enumerate(groups):
            q, k, v = (x[i].unflatten(0, (sequences, -1)).transpose(1, 2) for x in (queries, keys, values))
            outputs.append(rearrange(self._attend(q, k, v, positions_SQ), "s h q k -> (s q) (h k)"))
        return torch.cat(outputs).index_select(0, batch["outputs"])

    def _attend(self, q_SHQK: Tensor, k_SHLK: Tensor, v_SHLK: Tensor, positions_SQ: Tensor | None) -> Tensor:
        """Queries at the given positions (None: 0, 1, 2, ...) attend to keys at positions 0, 1, 2, ..."""
        length = k_SHLK.shape[2]
        if positions_SQ is None and self.window and self.window < length:
            positions_SQ = torch.arange(length, device=q_SHQK.device)[None]
        mask = None if positions_SQ is None else self._mask(positions_SQ, length)
        if q_SHQK.is_cuda and (mask is not None or q_SHQK.dtype == torch.float32):
            # Flash attention takes neither; the memory-efficient kernel does, but wants a key head for each query head.
            k_SHLK, v_SHLK = (x.repeat_interleave(self.heads // self.kv_heads, dim=1) for x in (k_SHLK, v_SHLK))
        grouped = q_SHQK.shape[1] != k_SHLK.shape[1]
        return F.scaled_dot_product_attention(q_SHQK, k_SHLK, v_SHLK, mask, is_causal=mask is None, enable_gqa=grouped)

    def _mask(self, positions_SQ: Tensor, length: int) -> Tensor:
        """Which keys each query sees: (S, 1, Q, L)."""
        keys_L, queries_S1Q1 = torch.arange(length, device=positions_SQ.device), positions_SQ[:, None, :, None]
        seen = keys_L <= queries_S1Q1
        return seen & (keys_L > queries_S1Q1 - self.window) if self.window else seen

    def finish(self, w: Weights, mixed: Tensor) -> Tensor:
        return w.linear("o", mixed)

    def flops(self, batch: Batch) -> int:
        """Two products for each key that a computed token sees."""
        pairs = batch["pairs"]
        if self.window:  # the token at position n does not see the first n + 1 - window
            for length, shared in zip(batch["lengths"], batch["shared"], strict=True):
                pairs -= sum(range(max(shared - self.window, 0) + 1, length - self.window + 1))
        return 4 * self.heads * self.head_size * pairs

    def empty_state(self, sequences: int, capacity: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """The state of decoding is each sequence's keys and values, with room for more."""
        shape = (sequences, self.kv_heads, capacity, self.head_size)
        return [torch.empty(shape, dtype=dtype, device=device) for _ in "kv"]

    def remember(self, w: Weights, projected: list[Tensor], batch: Batch, capacity: int) -> list[Tensor]:
        paths_SL = pad_sequence(batch["paths"].split(batch["lengths"]), batch_first=True)
        paths_SL = F.pad(paths_SL, (0, capacity - paths_SL.shape[1]))  # replies write over the padding
        return [x_THK[paths_SL].transpose(1, 2) for x_THK in projected[1:]]

    def decode(self, w: Weights, projected: list[Tensor], batch: Batch, state: list[Tensor]) -> tuple[Tensor, Any]:
        q_SHK, k_SHK, v_SHK = projected
        positions_S, length = batch["positions"], batch["longest"]
        each_S = torch.arange(len(positions_S), device=positions_S.device)
        keys, values = state
        keys[each_S, :, positions_S] = k_SHK
        values[each_S, :, positions_S] = v_SHK
        # The heads that share a key head are passed as its queries, so that its cache is read once.
        queries = q_SHK.unflatten(1, (self.kv_heads, -1))
        mask = self._mask(positions_S[:, None], length)
        mixed = F.scaled_dot_product_attention(queries, keys[:, :, :length], values[:, :, :length], mask)
        return mixed.flatten(1), [keys, values]
