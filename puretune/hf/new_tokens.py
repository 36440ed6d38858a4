"""Give a model new tokens. Each starts, in the embedding and in the head, as the mean of the pieces that it was."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from puretune import vocab
from model import Shapes
from puretune.hf import changes, storage
from puretune.hf.fingerprints import fingerprint
from puretune.hf.peft_folder import TokenRows
from puretune.hf.source import Source, architecture, with_settings
from safeio import require


def _means(source: Source, table: str, pieces: list[list[int]]) -> Tensor:
    return torch.stack([torch.cat([source.read(table, slice(i, i + 1)) for i in ids]).mean(0) for ids in pieces])


def with_tokens(source: Source, tokens: Sequence[str], template: str) -> Source:
    """A token that the model has already keeps its rows. They are trained all the same."""
    arch = architecture(source)
    files, pieces = vocab.with_tokens(source.files, tokens, template)
    size = max(arch.vocab, max(pieces) + 1)
    can_grow = size == arch.vocab or not arch.blocks[0].layer_inputs
    require(can_grow, "--model.add-tokens cannot grow a model with per-layer inputs; use its <unusedN> tokens")

    # A tokenizer may have had more tokens than the model had rows. Those are no pieces, and need rows too.
    ids = tuple(sorted({*pieces, *range(arch.vocab, size)}))
    starts = [[piece for piece in pieces.get(i, []) if piece < arch.vocab] or [0] for i in ids]
    shapes: Shapes = {f"{arch.names[table]}.weight": (size, arch.width) for table in ("embed", "head")}
    stored_as = storage.find(shapes, source.shapes, arch.aliases)
    rows = {}
    for name in shapes:
        table = str(stored_as.get(name, name))
        if source.shapes.get(table) == (arch.vocab, arch.width):
            rows[name] = TokenRows(ids, cache(partial(_means, source, table, starts)))

    grown = changes.applied(source, {name: shapes[name] for name in rows}, stored_as, changes.Changes(rows=rows))
    return with_settings(grown._replace(files=files), vocab_size=size)._replace(
        known_as=partial(fingerprint, source),
        trained_tokens=tuple(sorted({*source.trained_tokens, *ids})),
    )
