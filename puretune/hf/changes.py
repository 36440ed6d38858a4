"""What a checkpoint, an adapter or new tokens change in a base model, applied to each weight as it is read."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Shapes
from puretune.hf import storage
from puretune.hf.peft_folder import LowRank, TokenRows
from puretune.hf.source import Read, Source
from puretune.quantized.four_bits import Packable


class Changes(NamedTuple):
    """Each by the name of the weight. They apply in this order."""

    whole: Mapping[str, Callable[[slice], Tensor]] = {}
    low_rank: Mapping[str, LowRank] = {}
    rows: Mapping[str, TokenRows] = {}


def _inherited(base: Source, shapes: Shapes, stored_as: storage.StoredAs, name: str, rows: slice) -> Tensor:
    """The base's weight. If the vocabulary has another size by now, it is cut, or ends in zeros."""
    where = stored_as.get(name, name)
    if not isinstance(where, str) or base.shapes.get(where, shapes[name])[:1] == tuple(shapes[name][:1]):
        return storage.joined(base.read, shapes, stored_as, name, rows)
    first, end, _ = rows.indices(shapes[name][0])
    old = base.read(where, slice(first, end))
    return F.pad(old, (0, 0, 0, end - first - len(old)))


def _with_rows(weight: Tensor, first: int, own: TokenRows) -> Tensor:
    """`weight` is a table's rows from `first` on. It was just read, so it may be written to."""
    places = torch.tensor(own.ids) - first
    is_inside = (places >= 0) & (places < len(weight))
    if is_inside.any():
        weight[places[is_inside]] = own.read()[is_inside]
    return weight


def reader(base: Source | None, shapes: Shapes, stored_as: storage.StoredAs, changes: Changes) -> Read:
    """Reads the changed model's weights, under their own names and under those that they are stored as."""

    def read(name: str, rows: slice) -> Tensor:
        if name in changes.whole or base is None:
            weight = changes.whole[name](rows)
        else:
            weight = _inherited(base, shapes, stored_as, name, rows)
        if name in changes.low_rank:
            weight = weight + changes.low_rank[name].read(rows)
        if name in changes.rows:
            weight = _with_rows(weight, rows.indices(shapes[name][0])[0], changes.rows[name])
        return weight

    return storage.splitting(read, shapes, stored_as)


def still_packed(base: Source, stored_as: storage.StoredAs, changes: Changes) -> dict[str, Packable]:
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
