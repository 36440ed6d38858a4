"""Optimizers as `(init, update)` pairs, and the learning rate as a function of the step."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as _torch_adamw

from grad import Params
from safeio import FloatFrom0, IntFrom0, check_types, require

USUAL_RATE = 5e-5


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer and its schedule. Give at most one of the warm-up options."""

    lr: FloatFrom0 | None = None
    """Peak learning rate. None: the recipe's own, which is higher with LoRA."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's decay rates for the gradient and its square."""
    eps: FloatFrom0 = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: FloatFrom0 = 0.0
    """Decoupled decay; never applied to norms and biases."""
    clip: FloatFrom0 = 1.0
    """Largest global gradient norm; 0 turns clipping off."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """After warm-up, constant holds the rate, and linear and cosine lower it to zero. wsd holds it, and lowers it
    linearly over the last fifth."""
    warmup_steps: IntFrom0 | None = None
    """Warm up over this many steps."""
    warmup_epochs: FloatFrom0 | None = None
    """Warm up over this many epochs; fractions are fine."""
    warmup_ratio: FloatFrom0 | None = None
    """Warm up over this share of all steps."""

    def __post_init__(self) -> None:
        check_types(self, "optim.")
        given = [name for name in ("steps", "epochs", "ratio") if getattr(self, f"warmup_{name}") is not None]
        require(len(given) < 2, f"give only one of {' and '.join(f'--optim.warmup-{name}' for name in given)}")
        require((self.warmup_ratio or 0) <= 1, "--optim.warmup-ratio cannot exceed 1")
        require(all(0 <= beta < 1 for beta in self.betas), "--optim.betas must be at least 0 and below 1")


class TrainState(NamedTuple):
    step: int  # how many have been taken
    params: Params  # the trained weights, in float32; frozen ones stay outside
    opt_state: Params
    feed_state: Any = None  # what the feed remembers: dicts and lists of JSON values and tensors


class Optimizer(NamedTuple):
    """Two functions. The state is a flat dict of tensors, so that every optimizer is saved and sharded in one way."""

    init: Callable[[Params], Params]  # params -> state
    # Returns the new params and state.
    update: Callable[[Params, Params, Params, float], tuple[Params, Params]]  # (grads, state, params, lr)


def _local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that --shard has made a DTensor; any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def scaled_update(
    optimizer: Optimizer, scale: float, grads: Params, state: Params, params: Params, lr: float
) -> tuple[Params, Params]:
    """Multiply the gradients by `scale`, in place, and update. An `update` with a `grad_scale` does both at once."""
    update: Any = optimizer.update
    if "grad_scale" in inspect.signature(update, follow_wrapped=False).parameters:
        return update(grads, state, params, lr, grad_scale=scale)
    torch._foreach_mul_([_local(grad) for grad in grads.values()], scale)
    return update(grads, state, params, lr)


def adamw(config: OptimConfig) -> Optimizer:
    """m <- b1 m + (1 - b1) g;  v <- b2 v + (1 - b2) g^2;  p <- p - lr (m' / (sqrt(v') + eps) + decay p).

    m' and v' are m and v over (1 - b^count). `update` writes into its params and state.
    """

    def init(params: Params) -> Params:
        moments = {f"{moment}/{name}": torch.zeros_like(param) for name, param in params.items() for moment in "mv"}
        return moments | {"count": torch.zeros((), device=next(iter(params.values())).device)}

    def update(grads: Params, state: Params, params: Params, lr: float, grad_scale: float = 1) -> tuple[Params, Params]:
        divisor = None if grad_scale == 1 else torch.full_like(state["count"], 1 / grad_scale)
        for is_matrix in (True, False):
            names = [name for name, param in params.items() if (param.ndim > 1) == is_matrix and _local(param).numel()]
            _torch_adamw(
                [_local(params[name]) for name in names],
                [_local(grads[name]) for name in names],
                [_local(state[f"m/{name}"]) for name in names],
                [_local(state[f"v/{name}"]) for name in names],
                [],
                list(state["count"].repeat(len(names))),  # the kernel wants a counter for each, and advances them
                fused=True,
                grad_scale=divisor,  # the kernel divides by it, and writes the gradient back
                amsgrad=False,
                maximize=False,
                beta1=config.betas[0],
                beta2=config.betas[1],
                lr=lr,
                weight_decay=config.weight_decay if is_matrix else 0.0,
                eps=config.eps,
            )
        return params, state | {"count": state["count"] + 1}

    return Optimizer(init, update)


def warmup_steps(config: OptimConfig, total_steps: int, steps_per_epoch: int) -> int:
    steps = config.warmup_steps or (config.warmup_epochs or 0) * steps_per_epoch
    return math.ceil(round(steps or (config.warmup_ratio or 0) * total_steps, 6))  # 0.07 * 100 is a little over 7


def learning_rate(config: OptimConfig, total_steps: int, steps_per_epoch: int, step: int) -> float:
    """The rate for a step, counted from 1. It peaks on the last warm-up step, and no step has a rate of zero."""
    lr = USUAL_RATE if config.lr is None else config.lr
    peak = max(warmup_steps(config, total_steps, steps_per_epoch), 1)
    if step <= peak:
        return lr * step / peak
    done = (step - peak) / (total_steps - peak + 1)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "wsd": 5 * (1 - done)}
    return lr * min(shares[config.schedule], 1)
