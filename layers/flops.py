"""Count the operations that training really spends on a micro-batch, in matrix products and in the mixers."""

import math
from collections.abc import Callable, Collection

from grad import Batch
from layers.decoder import Arch


def counter(
    arch: Arch,
    layout: tuple[list[dict[str, str]], dict[str, tuple[int, ...]]],
    trained: Collection[str],
    remat_blocks: int,
    head_rows: int | None = None,
) -> Callable[[Batch], float]:
    """`layout` is `model.layout`'s. The first `remat_blocks` are recomputed. `head_rows` is 1 for a reward model."""
    (names, shapes), learning = layout, set(trained)
    lowest = min((i for i, stage in enumerate(names) if learning & set(stage.values())), default=0)

    per_token, per_target, mixers = 0, 0, []
    if arch.blocks[0].layer_inputs:  # the first stage projects the embeddings
        projection, embedding = names[0]["layer_project.weight"], names[0]["embed.weight"]
        passes = 2 if remat_blocks and lowest == 0 else 1
        gradients = len(learning & {projection, embedding})
        per_token += 2 * math.prod(shapes[projection]) * (passes + gradients)
    for i, parts in enumerate(arch.blocks, 1):
        is_pulled_back = i >= lowest
        passes = 2 + (i <= remat_blocks) if is_pulled_back else 1  # forward, perhaps again, and backward to its input
        after_mixing = {"o", *parts.later_modules(arch.width)}
        for local, name in names[i].items():
            cost = 2 * parts.products(local, shapes[name]) * (passes + (name in learning))
            if i == len(arch.blocks) and local.split(".")[0] in after_mixing:
                per_target += cost
            else:
                per_token += cost
        mixers.append((parts.mixer, passes + is_pulled_back))  # both sides of its products need a gradient

    head_is_trained = names[-1]["head.weight"] in learning or head_rows is not None
    per_target += 2 * (head_rows or arch.vocab) * arch.width * (2 + head_is_trained)

    def count(batch: Batch) -> float:
        mixing = sum(mixer.flops(batch) * passes for mixer, passes in mixers)
        return per_token * len(batch["tokens"]) + per_target * len(batch["labels"]) + mixing

    return count
