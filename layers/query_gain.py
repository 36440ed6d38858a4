"""RoPE after which queries grow with their position, as in Llama 4 and Ministral 3.

A query is multiplied by 1 + growth * log(1 + the number of whole spans before it).
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grad import Batch
from layers.rope import Rope


@dataclass(frozen=True, kw_only=True)
class RopeWithQueryGain(Rope):
    growth: float
    span: int

    @property
    def _plain(self) -> Rope:
        return Rope(self.size, self.base, self.scaling)

    def _gain(self, batch: Batch) -> Tensor:
        return 1 + self.growth * (batch["positions"][:, None] // self.span).log1p()

    def angles(self, batch: Batch) -> Tensor:
        """The gain travels as one more column."""
        return torch.cat([self._plain.angles(batch), self._gain(batch)], 1)

    def made_once(self, batch: Batch, size: int, dtype: torch.dtype) -> Any:
        return self._plain.made_once(batch, size, dtype), self._gain(batch).to(dtype)

    def rotate(self, angles_TK: Any, *heads_THK: Tensor, staged: bool = False) -> list[Tensor]:
        angles, gain_T1 = angles_TK if isinstance(angles_TK, tuple) else (angles_TK[:, :-1], angles_TK[:, -1:])
        q_THK, *others = self._plain.rotate(angles, *heads_THK, staged=staged)
        return [q_THK * gain_T1[:, None].to(q_THK.dtype), *others]
