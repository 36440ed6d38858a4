"""What passes from block to block. For most families that is the residual stream, one tensor. For others it is a dict:

"x"       the residual stream
"inputs"  an input of its own for each block that is still to come
"added"   what is added to the output of each of the next few blocks: Qwen3-VL's deeper features of a picture
"lent"    keys and values that later blocks borrow, by name
"means"   measures of the experts' routing, which grad.py passes around the head
"""

from torch import Tensor

from grad import Carry
from layers.decoder import Arch, Block
from layers.experts import Experts


def stream(carry: Carry) -> Tensor:
    return carry["x"] if isinstance(carry, dict) else carry


def own_input(parts: Block, carry: Carry, wanted_N: Tensor | None) -> Tensor | None:
    """The block's own input, if it has one: for all tokens, or for those that are wanted."""
    if not parts.layer_inputs:
        return None
    return carry["inputs"][0] if wanted_N is None else carry["inputs"][0].index_select(0, wanted_N)


def borrowed(parts: Block, carry: Carry) -> list[Tensor]:
    """The keys and values that the block does not make itself, or none."""
    return carry["lent"][parts.borrows] if parts.borrows else []


def _add_means(arch: Arch, so_far: dict[str, Tensor], measured: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add one block's measures to their means over the blocks that have experts."""
    blocks = sum(isinstance(parts.mlp, Experts) for parts in arch.blocks)
    if arch.balance:
        measured = {**measured, "loss": arch.balance * measured["balance_loss"]}
    return {name: so_far.get(name, 0.0) + value / blocks for name, value in measured.items()}


def passed_on(
    arch: Arch, i: int, carry: Carry, x_TD: Tensor, projected: list[Tensor], measured: dict[str, Tensor]
) -> Carry:
    """The carry after block i. It holds only what is still needed."""
    before = carry if isinstance(carry, dict) else {}
    lent = dict(before.get("lent", {}))
    if arch.blocks[i].lends:
        lent[arch.blocks[i].lends] = projected[1:3]
    if "added" in before:
        x_TD = x_TD + before["added"][0]
    extras = {
        "added": before.get("added", [])[1:],
        "inputs": before.get("inputs", [])[1:],
        "lent": {name: lent[name] for name in lent if any(later.borrows == name for later in arch.blocks[i + 1 :])},
        "means": _add_means(arch, before.get("means", {}), measured) if measured else before.get("means"),
    }
    extras = {name: extra for name, extra in extras.items() if extra}
    return {"x": x_TD, **extras} if extras else x_TD
