"""Muon for the blocks' matrices, and AdamW for the rest, as one `(init, update)` pair.

    python examples/muon.py --data.train my.jsonl -- custom.momentum=0.95

The update is scaled to the size of AdamW's (torch.optim.Muon's "match_rms_adamw"), so one --optim.lr serves both.
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from puretune.grad import Params
from torch import Tensor

from puretune import optim, train


def orthogonalize(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps push every singular value towards 1."""
    tall = len(matrix) > matrix.shape[1]
    x = (matrix.T if tall else matrix).bfloat16()
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).float()


def whole_matrix_step(direction: Any) -> Tensor:
    """Under --shard a direction is a DTensor: gather it, and let each rank keep its rows of the result."""
    if not hasattr(direction, "full_tensor"):
        return orthogonalize(direction)
    from torch.distributed.tensor import distribute_tensor

    whole = orthogonalize(direction.full_tensor()).contiguous()
    return distribute_tensor(whole, direction.device_mesh, direction.placements, src_data_rank=None)


def muon(config: optim.OptimConfig, momentum: float = 0.95) -> optim.Optimizer:
    adamw = optim.adamw(config)

    def split(params: Params) -> tuple[Params, Params]:
        inner = {name: p for name, p in params.items() if p.ndim == 2 and (".layers." in name or ".h." in name)}
        return inner, {name: p for name, p in params.items() if name not in inner}

    def init(params: Params) -> Params:
        matrices, rest = split(params)
        return {f"momentum/{name}": torch.zeros_like(p) for name, p in matrices.items()} | (
            adamw.init(rest) if rest else {}
        )

    def update(grads: Params, state: Params, params: Params, lr: float) -> tuple[Params, Params]:
        matrices, rest = split(params)
        for name, param in matrices.items():
            average = state[f"momentum/{name}"].lerp_(grads[name], 1 - momentum)
            step = whole_matrix_step(grads[name].lerp(average, momentum))  # Nesterov
            param.mul_(1 - lr * config.weight_decay).sub_(step, alpha=lr * 0.2 * max(param.shape) ** 0.5)
        return params, adamw.update(grads, state, rest, lr)[1] if rest else state

    return optim.Optimizer(init, update)


if __name__ == "__main__":
    train.main(lambda config: train.train(config, optimizer=muon(config.optim, config.custom.get("momentum", 0.95))))
