"""LFM2's mixer: a short causal convolution of each channel, between two gates.

Shapes: W tokens that the convolution sees, its own among them; S sequences.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grad import Batch
from layers import chunks
from layers.weights import Linear, Modules, Weights


@dataclass(frozen=True)
class ShortConvolution:
    width: int
    length: int  # W
    biased: bool = False

    def modules(self, width: int) -> Modules:
        kernel = {"weight": (width, 1, self.length), **({"bias": (width,)} if self.biased else {})}
        return {
            "in": Linear(width, 3 * width, self.biased),
            "convolution": kernel,
            "o": Linear(width, width, self.biased),
        }

    def angles(self, batch: Batch) -> None:
        """None: this mixer has no RoPE."""

    def project(self, w: Weights, x_TD: Tensor, angles_TK: Any) -> list[Tensor]:
        """The convolution's input, and the gate on its output."""
        before_TD, after_TD, x_TD = w.linear("in", x_TD).chunk(3, -1)
        return [before_TD * x_TD, after_TD]

    def _seen(self, x_TD: Tensor, batch: Batch) -> Tensor:
        """For each token, the inputs along its own sequence that end with it; zeros before the sequence's start."""
        return chunks.gather(x_TD, chunks.tree(batch["runs"], len(x_TD), self.length, x_TD.device).recent_TW[:-1])

    def _mixed(self, w: Weights, seen_TWD: Tensor, gate_TD: Tensor) -> Tensor:
        y_TD = (seen_TWD * w.tensors["convolution.weight"][:, 0].T).sum(1)
        return gate_TD * (y_TD + w.tensors["convolution.bias"] if self.biased else y_TD)

    def packed(self, w: Weights, projected: list[Tensor], batch: Batch) -> Tensor:
        return self._mixed(w, self._seen(projected[0], batch), projected[1])

    def finish(self, w: Weights, mixed: Tensor) -> Tensor:
        return w.linear("o", mixed)

    def flops(self, batch: Batch) -> int:
        return 2 * len(batch["tokens"]) * self.length * self.width

    def empty_state(self, sequences: int, capacity: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The state of decoding is the latest W inputs."""
        return torch.empty(sequences, self.length, self.width, dtype=dtype, device=device)

    def remember(self, w: Weights, projected: list[Tensor], batch: Batch, capacity: int) -> Tensor:
        return self._seen(projected[0], batch)[chunks.last_tokens(batch)]

    def extend(self, w: Weights, projected: list[Tensor], batch: Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        """`packed` and `remember` at once, for sequences that go on from some rows of a state."""
        tokens_T = torch.arange(len(projected[0]), device=state.device)
        seen_TWD = self._seen(projected[0], batch) + chunks.from_the_past(state, batch, tokens_T, 1)
        return self._mixed(w, seen_TWD, projected[1]), seen_TWD[chunks.last_tokens(batch)]

    def decode(self, w: Weights, projected: list[Tensor], batch: Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        seen_SWD = torch.cat([state[:, 1:], projected[0][:, None]], 1)
        return self._mixed(w, seen_SWD, projected[1]), torch.where(batch["alive"][:, None, None], seen_SWD, state)
