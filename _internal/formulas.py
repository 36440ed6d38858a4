"""Hold each pullback that is written by hand to its plain formula, so that an edit to the formula is what trains.

Each kind of block in a model is made tiny, given random weights, and run on a CPU both ways, with the head behind it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import grad
import pack
from layers.attention import Attention
from layers.decoder import Arch, Block
from layers.delta import GatedDelta
from layers.experts import Experts
from layers.mlp import Mlp
from safeio.terminal import warn

# What `Weights.by_hand` is asked about -> the formula that its pullback stands in for.
FORMULAS = {
    "attention": "Attention._attend in layers/attention.py",
    "delta": "formula in layers/_recurrence.py",
    "rope": "Rope.rotate in layers/rope.py",
    "norm": "Norm in layers/norm.py",
    "projections": "Weights.linear in layers/weights.py",
    "gated": "Weights.gated_linear in layers/weights.py",
    "head": "logits and head in model.py",
}
_SIZE, _VOCAB = 16, 64
_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 1e-1}  # of the relative difference; rounding stays far below

Build = Callable[[Arch], tuple[list[grad.Stage], dict[str, tuple[int, ...]]]]  # its stages, and its weights' shapes


def _tiny_block(block: Block) -> Block:
    """It needs nothing from other blocks, and no rounding can change which experts it takes."""
    mixer, mlp = block.mixer, block.mlp
    if isinstance(mixer, Attention):
        makes = "qkv" if block.borrows else mixer.makes
        mixer = replace(mixer, heads=4, kv_heads=2, window=mixer.window and 8, makes=makes)
    if isinstance(mixer, GatedDelta):
        mixer = replace(mixer, heads=2, key_heads=1)
    if isinstance(mlp, Mlp | Experts):
        mlp = replace(mlp, hidden=_SIZE, count=2, chosen=2) if isinstance(mlp, Experts) else replace(mlp, hidden=_SIZE)
    return replace(block, mixer=mixer, mlp=mlp, layer_inputs=None, lends=None, borrows=None)


def _tiny_arch(arch: Arch, block: Block) -> Arch:
    sizes = {"vocab": _VOCAB, "width": _SIZE, "windows": (None,), "tied": False, "trained_tokens": ()}
    return replace(arch, **sizes, block=lambda *_: block, logit_count=None)  # type: ignore[arg-type]


def _batch(arch: Arch) -> grad.Batch:
    """A row of more than one tile of attention, one that shares its start, and one that shares nothing."""
    ids = np.random.RandomState(0).randint(_VOCAB, size=80)[: arch.context]
    rows = [ids, np.concatenate([ids[: len(ids) // 2], ids[:5]]), ids[1:10]]
    return pack.pack([pack.Row([pack.Tokens(row, np.ones(len(row), bool))]) for row in rows], reach=arch.reach)


def _results(build: Build, arch: Arch, batch: grad.Batch, head_dtype: torch.dtype, by_hand: set[str]) -> list[Tensor]:
    """The targets' log-probabilities and every weight's gradient, with only these pullbacks in use."""
    stages, shapes = build(replace(arch, formulas=frozenset(FORMULAS.keys() - by_hand)))
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    params = {name: 0.2 * draw(shape) + (len(shape) == 1) for name, shape in shapes.items()}
    embedding, head = stages[0].names["embed.weight"], stages[-1].names["head.weight"]
    params[embedding] *= 0.1  # as small as a real one, so that a norm's epsilon counts
    params[head] = params[head].to(head_dtype)
    leaves = [weight.requires_grad_() for weight in params.values()]
    values = grad.compose(stages, params, batch | {"staged": True})
    grads = torch.autograd.grad(values, leaves, draw(values.shape), materialize_grads=True)
    return [values.detach(), *(gradient.to_dense().float() for gradient in grads)]


def _differing(results: Callable[[set[str]], list[Tensor]], names: set[str], limit: float) -> set[str]:
    """Raising an error is a result too. Where both ways do, as a part of the user's own may, nothing is known."""

    def attempt(by_hand: set[str]) -> list[Tensor] | None:
        with suppress(Exception):
            return results(by_hand)
        return None

    def agree(ours: list[Tensor] | None, plain: list[Tensor] | None) -> bool:
        if ours is None or plain is None:
            return ours is plain
        floor = 1e-2 * max(float(x.norm()) for x in plain[1:])  # some gradients are zero but for rounding
        return all((a - b).norm() <= limit * (b.norm() + floor) for a, b in zip(ours, plain, strict=True))

    plain = attempt(set())
    if agree(attempt(names), plain):
        return set()
    return {name for name in names if not agree(attempt({name}), plain)} or names


def checked(arch: Arch, build: Build) -> Arch:
    """The Arch, with `formulas` naming the pullbacks that must not be used."""
    if arch.formulas is not None:
        return arch
    found: set[str] = set()
    with torch.inference_mode(False), torch.enable_grad():
        for i, block in enumerate(dict.fromkeys(map(_tiny_block, arch.blocks))):
            tiny = _tiny_arch(arch, block)
            results = partial(_results, build, tiny, _batch(tiny))
            found |= _differing(partial(results, torch.float32), set(FORMULAS), _LIMITS[torch.float32])
            if i == 0:  # the head has another pullback for half precision
                found |= _differing(partial(results, torch.bfloat16), {"head"}, _LIMITS[torch.bfloat16])
    for name in sorted(found):
        warn(
            f"{FORMULAS[name]} no longer gives what its hand-written pullback gives, so the formula is trained. "
            "That may take more time and memory, until the pullback is changed to match."
        )
    return replace(arch, formulas=frozenset(found))
