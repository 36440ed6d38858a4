"""Causal attention with grouped heads and an optional window: over a packed batch, and for decoding with a cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grad import Batch
from layers.fast import varlen
from layers.norm import Norm
from layers.rope import Rope
from layers.scoring import Scoring, spelled_out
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
    scale: float | None = None  # of the scores. None: 1 / sqrt(head_size)
    norm_spans_heads: bool = False  # `qk_norm` takes all of a token's heads as one vector
    value_eps: float | None = None  # values get an RMSNorm without a weight
    makes: str = "qkv"  # "qk": the keys' projection gives the values too. "q": both are borrowed from another block
    gated: bool = False  # the queries' projection also makes a gate for each head's output
    cap: float | None = None  # scores are squeezed into (-cap, cap)
    sinks: bool = False  # each head has a learned score for attending to nothing

    def _sizes(self) -> dict[str, int]:
        q_size, kv_size = self.heads * self.head_size, self.kv_heads * self.head_size
        sizes = {"q": 2 * q_size if self.gated else q_size, "k": kv_size, "v": kv_size}
        return {name: sizes[name] for name in self.makes}

    def modules(self, width: int) -> Modules:
        sizes = {"qkv": sum(self._sizes().values())} if self.fused else self._sizes()
        modules: Modules = {name: Linear(width, size, name in self.biased) for name, size in sizes.items()}
        modules["o"] = Linear(self.heads * self.head_size, width, "o" in self.biased)
        for name, size in self._sizes().items():
            if self.qk_norm and name != "v":
                modules[f"{name}_norm"] = self.qk_norm.shapes(size if self.norm_spans_heads else self.head_size)
        if self.sinks:
            modules["attention"] = {"sinks": (self.heads,)}
        return modules

    def angles(self, batch: Batch) -> Tensor | None:
        return self.rope.angles(batch) if self.rope else None

    def _normed(self, w: Weights, name: str, x_THK: Tensor) -> Tensor:
        if self.qk_norm and self.norm_spans_heads:
            return self.qk_norm(w, name, rearrange(x_THK, "t h k -> t (h k)")).view_as(x_THK)
        return self.qk_norm(w, name, x_THK) if self.qk_norm else x_THK

    def project(self, w: Weights, x_TD: Tensor, angles_TK: Any) -> list[Tensor]:
        """Queries, keys and values, each (T, H, K); and then the gate, if there is one."""
        if self.fused:
            flat = list(w.linear("qkv", x_TD).split(list(self._sizes().values()), -1))
        else:
            flat = w.linears(self.makes, x_TD)
        by_head = (rearrange(x, "t (h k) -> t h k", k=self.head_size) for x in flat)
        made = dict(zip(self.makes, by_head, strict=True))
        if self.gated:
            made["q"], made["gate"] = rearrange(made["q"], "t (h two) k -> t h two k", two=2).unbind(2)
        if self.makes == "qk":
            made["v"] = made["k"]
        if self.value_eps is not None and "v" in made:
            made["v"] = F.rms_norm(made["v"], (self.head_size,), eps=self.value_eps)
        turned = [self._normed(w, f"{name}_norm", made[name]) for name in "qk" if name in made]
        if self.rope:
            turned = self.rope.rotate(angles_TK, *turned, staged="rope" in w.fast)
        return turned + [made[name] for name in ("v", "gate") if name in made]

    def around(self, w: Weights, projected: list[Tensor], attend: Callable[..., Tensor]) -> Tensor:
        """Call `attend(q, k, v, *sinks)`, and join and gate its heads."""
        mixed = attend(*projected[:3], *self._sinks(w)).flatten(1)
        return mixed * projected[3].sigmoid().flatten(1) if self.gated else mixed

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.head_size**-0.5 if self.scale is None else self.scale, self.window, self.cap)

    def kernel(self, device: torch.device, dtype: torch.dtype) -> varlen.Kernel:
        """The fast path that suits this device."""
        return varlen.choose(self.scoring, self.heads, self.kv_heads, self.head_size, device, dtype, self.sinks)

    def packed(self, w: Weights, projected: list[Tensor], batch: Batch) -> Tensor:
        if "attention" in w.fast:
            kernel = self.kernel(projected[0].device, projected[0].dtype)
            return self.around(w, projected, partial(varlen.with_pullback, kernel, self.scoring, batch))
        return self.around(w, projected, lambda q, k, v, *_: self._in_padded_groups(w, q, k, v, batch))

    def _in_padded_groups(self, w: Weights, q_THK: Tensor, k_THK: Tensor, v_THK: Tensor, batch: Batch) -> Tensor:
        """Call `_attend` for each group of sequences of like length. Each sequence gets its own copy of its prefix."""
        groups = batch["groups"]
        query_counts = [sequences * queries for sequences, queries, _, _ in groups]
        key_counts = [sequences * keys for sequences, _, keys, _ in groups]
        queries = q_THK.index_select(0, batch["queries"]).split(query_counts)
        keys = k_THK.index_select(0, batch["keys"]).split(key_counts)
        values = v_THK.index_select(0, batch["keys"]).split(key_counts)
        outputs = []
        for i, (sequences, _, _, positions_SQ) in enumerate(groups):
            q, k, v = (rearrange(x[i], "(s l) h k -> s h l k", s=sequences) for x in (queries, keys, values))
            outputs.append(rearrange(self._attend(w, q, k, v, positions_SQ), "s h q k -> (s q) (h k)"))
        return torch.cat(outputs).index_select(0, batch["outputs"])

    def _attend(
        self, w: Weights, q_SHQK: Tensor, k_SHLK: Tensor, v_SHLK: Tensor, positions_SQ: Tensor | None
    ) -> Tensor:
        """The formula. Queries at the given positions (None: 0, 1, 2, ...) attend to keys at positions 0, 1, 2, ..."""
        positions_L = torch.arange(k_SHLK.shape[2], device=q_SHQK.device)
        positions_SQ = positions_L[None] if positions_SQ is None else positions_SQ
        mask = self.scoring.sees(positions_SQ[:, None, :, None], positions_L)  # (S, 1, Q, L)
        if self.cap or self.sinks:  # PyTorch's kernels have neither
            added = torch.where(mask, 0.0, -torch.inf)
            return spelled_out(self.scoring, added, q_SHQK, k_SHLK, v_SHLK, *self._sinks(w))
        if q_SHQK.is_cuda:  # the kernel that takes a mask wants a key head for each query head
            k_SHLK, v_SHLK = (x.repeat_interleave(self.heads // self.kv_heads, dim=1) for x in (k_SHLK, v_SHLK))
        grouped = q_SHQK.shape[1] != k_SHLK.shape[1]
        return F.scaled_dot_product_attention(q_SHQK, k_SHLK, v_SHLK, mask, scale=self.scale, enable_gqa=grouped)

    def _sinks(self, w: Weights) -> list[Tensor]:
        return [w.tensors["attention.sinks"]] if self.sinks else []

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
        """The state of decoding is each sequence's keys and values, with room for more.

        This and the next two serve a subclass, an edited formula and --plain. Otherwise the sampler has its own pool.
        """
        shape = (sequences, self.kv_heads, capacity, self.head_size)
        return [torch.empty(shape, dtype=dtype, device=device) for _ in "kv"]

    def remember(self, w: Weights, projected: list[Tensor], batch: Batch, capacity: int) -> list[Tensor]:
        paths_SL = pad_sequence(batch["paths"].split(batch["lengths"]), batch_first=True)
        paths_SL = F.pad(paths_SL, (0, capacity - paths_SL.shape[1]))  # replies write over the padding
        return [rearrange(x_THK[paths_SL], "s l h k -> s h l k") for x_THK in projected[1:3]]

    def decode(self, w: Weights, projected: list[Tensor], batch: Batch, state: list[Tensor]) -> tuple[Tensor, Any]:
        positions_S1 = batch["positions"][:, None]
        for kept_SHLK, new_SHK in zip(state, projected[1:3], strict=True):
            kept_SHLK.scatter_(2, positions_S1[..., None, None].expand_as(new_SHK[:, :, None]), new_SHK[:, :, None])
        k_SHLK, v_SHLK = (x[:, :, : batch["longest"]] for x in state)
        mixed = self.around(w, projected, lambda q, *_: self._attend(w, q[:, :, None], k_SHLK, v_SHLK, positions_S1))
        return mixed, state
