"""Derive one `Source` from another, by trained weights, an adapter, new tokens or rounding to 4 bits.

Nothing is loaded here. Each change is applied to a weight's rows when they are read.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import model
from puretune import vocab
from layers.decoder import Arch
from layers.weight_names import adapted_modules
from model import Shapes
from puretune.hf import storage
from puretune.hf.fingerprints import fingerprint
from puretune.hf.peft_folder import LowRank, TokenRows
from puretune.hf.source import Read, Source, architecture, with_settings
from puretune.quantized import four_bits
from safeio import require


class Changes(NamedTuple):
    """The changes to a base model, by the name of the weight. The three kinds are applied in this order."""

    whole: Mapping[str, Callable[[slice], Tensor]] = {}  # replaces the weight
    low_rank: Mapping[str, LowRank] = {}  # is added to the weight
    rows: Mapping[str, TokenRows] = {}  # replaces some tokens' rows


def _from_base(base: Source, shapes: Shapes, stored_as: storage.StoredAs, name: str, rows: slice) -> Tensor:
    """The base's weight. If the vocabulary has been resized, the weight is cut, or padded with zeros."""
    where = stored_as.get(name, name)
    if not isinstance(where, str) or base.shapes.get(where, shapes[name])[:1] == tuple(shapes[name][:1]):
        return storage.joined(base.read, shapes, stored_as, name, rows)
    first, end, _ = rows.indices(shapes[name][0])
    old = base.read(where, slice(first, end))
    return F.pad(old, (0, 0, 0, end - first - len(old)))


def _with_rows(weight: Tensor, first: int, own: TokenRows) -> Tensor:
    """Put the tokens' own rows into `weight`, which is a fresh copy of a table's rows from `first` on."""
    places = torch.tensor(own.ids) - first
    is_inside = (places >= 0) & (places < len(weight))
    if is_inside.any():
        weight[places[is_inside]] = own.read()[is_inside]
    return weight


def reader(base: Source | None, shapes: Shapes, stored_as: storage.StoredAs, changes: Changes) -> Read:
    """A reader for the changed model. It takes the weights' own names, and the names that they are stored under."""

    def read(name: str, rows: slice) -> Tensor:
        if name in changes.whole or base is None:
            weight = changes.whole[name](rows)
        else:
            weight = _from_base(base, shapes, stored_as, name, rows)
        if name in changes.low_rank:
            weight = weight + changes.low_rank[name].read(rows)
        if name in changes.rows:
            weight = _with_rows(weight, rows.indices(shapes[name][0])[0], changes.rows[name])
        return weight

    return storage.splitting(read, shapes, stored_as)


def still_packed(base: Source, stored_as: storage.StoredAs, changes: Changes) -> dict[str, four_bits.Packable]:
    """The base's 4-bit weights that are not replaced, each with its adapter beside it."""
    packed = dict(base.packed)
    for name in [*changes.whole, *changes.rows]:
        for stored in storage.pieces_of(name, stored_as):
            packed.pop(stored, None)
    for name, low_rank in changes.low_rank.items():
        for stored in packed.keys() & storage.pieces_of(name, stored_as):
            packed[stored] = packed[stored]._replace(added=(*packed[stored].added, low_rank.factors))
    return packed


def applied(base: Source, shapes: Shapes, stored_as: storage.StoredAs, changes: Changes) -> Source:
    """The base with the changes. `shapes` has the weights that change."""
    shapes = {**base.shapes, **shapes}
    return base._replace(
        shapes=storage.stored_shapes(shapes, stored_as) if base.shapes else {},
        read=reader(base, shapes, stored_as, changes),
        packed=still_packed(base, stored_as, changes),
    )


def _means(source: Source, table: str, pieces: list[list[int]]) -> Tensor:
    return torch.stack([torch.cat([source.read(table, slice(i, i + 1)) for i in ids]).mean(0) for ids in pieces])


def with_tokens(source: Source, tokens: Sequence[str], template: str) -> Source:
    """Add tokens. In the embedding and in the head, each starts as the mean of the pieces that it was split into.

    A token that the model already has keeps its rows, but those are trained too.
    """
    arch = architecture(source)
    files, pieces = vocab.with_tokens(source.files, tokens, template)
    size = max(arch.vocab, max(pieces) + 1)
    can_grow = size == arch.vocab or not arch.blocks[0].layer_inputs
    require(can_grow, "--model.add-tokens cannot grow a model with per-layer inputs; use its <unusedN> tokens")

    # A tokenizer may have more tokens than the model has rows. Such tokens get rows too, but cannot serve as pieces.
    ids = tuple(sorted({*pieces, *range(arch.vocab, size)}))
    starts = [[piece for piece in pieces.get(i, []) if piece < arch.vocab] or [0] for i in ids]
    shapes: Shapes = {f"{arch.names[table]}.weight": (size, arch.width) for table in ("embed", "head")}
    stored_as = storage.find(shapes, source.shapes, arch.aliases)
    rows = {}
    for name in shapes:
        table = str(stored_as.get(name, name))
        if source.shapes.get(table) == (arch.vocab, arch.width):
            rows[name] = TokenRows(ids, cache(partial(_means, source, table, starts)))

    grown = applied(source, {name: shapes[name] for name in rows}, stored_as, Changes(rows=rows))
    return with_settings(grown._replace(files=files), vocab_size=size)._replace(
        known_as=partial(fingerprint, source),
        trained_tokens=tuple(sorted({*source.trained_tokens, *ids})),
    )


def _quantizable(arch: Arch) -> Shapes:
    """The weights that --model.quantize rounds: the blocks' projections, and their experts."""
    shapes = model.layout(arch, model.LoraConfig(rank=1))[1]
    projections = {f"{module}.weight" for module in adapted_modules(shapes)}
    experts = {name for name, shape in shapes.items() if ".experts." in name and len(shape) == 3}
    return {name: shape for name, shape in shapes.items() if name in projections or name in experts}


def quantized(source: Source) -> Source:
    """The model rounded to NF4. A model that is already in four bits stays as it is."""
    four_bits.library()
    if source.packed:
        return source
    arch = architecture(source)
    matrices = _quantizable(arch)
    stored = storage.stored_shapes(matrices, storage.find(matrices, source.shapes, arch.aliases))
    transposed = arch.blocks[0].transposed
    packed = {name: four_bits.rounding(partial(source.read, name), shape, transposed) for name, shape in stored.items()}

    def read(name: str, rows: slice) -> Tensor:
        return packed[name].read(rows) if name in packed else source.read(name, rows)

    return source._replace(read=read, packed=packed, known_as=partial(fingerprint, source))
