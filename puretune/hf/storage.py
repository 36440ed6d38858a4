"""Translate between a model's weights, named as transformers holds them in memory, and the tensors in its files.

A weight may be stored under another name, or in pieces. All of a block's experts are one weight here, but most files
have a matrix for each expert. Such pieces have equal shapes, and their rows in order are the rows of the experts.
"""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from model import Shapes
from puretune.hf.source import Read, in_pieces

StoredAs = Mapping[str, str | list[str]]  # a weight's name -> its name in the files, or the names of its pieces
# For each weight that holds all the experts, the ways in which files name the pieces of one expert.
_PIECES = {"gate_up_proj": [["gate_proj", "up_proj"], ["w1", "w3"]], "down_proj": [["down_proj"], ["w2"]]}


def find(shapes: Shapes, stored: Collection[str], aliases: tuple[tuple[str, str], ...] = ()) -> StoredAs:
    """Find the weights that are stored under another name or in pieces. Other weights are left out of the result."""
    found: dict[str, str | list[str]] = {}
    for name, shape in shapes.items():
        if name in stored:
            continue
        for spelling in [name, *(name.replace(ours, theirs, 1) for ours, theirs in aliases)]:
            module, _, last = spelling.rpartition(".")
            if spelling in stored:
                found[name] = spelling
            for parts in _PIECES.get(last, []):
                if f"{module}.0.{parts[0]}.weight" in stored:
                    found[name] = [f"{module}.{i}.{part}.weight" for i in range(shape[0]) for part in parts]
    return found


def pieces_of(name: str, stored_as: StoredAs) -> list[str]:
    where = stored_as.get(name, name)
    return [where] if isinstance(where, str) else where


def stored_shapes(shapes: Shapes, stored_as: StoredAs) -> Shapes:
    """The names and shapes of the tensors that these weights are stored as."""
    result = {}
    for name, shape in shapes.items():
        where = stored_as.get(name, name)
        if isinstance(where, str):
            result[where] = shape
        else:
            result.update(dict.fromkeys(where, (shape[0] * shape[1] // len(where), shape[2])))
    return result


def joined(read_stored: Read, shapes: Shapes, stored_as: StoredAs, name: str, rows: slice) -> Tensor:
    """Read some rows of a weight from the tensors that it is stored as."""
    where = stored_as.get(name, name)
    if isinstance(where, str):
        return read_stored(where, rows)
    experts, *matrix = shapes[name]
    each = len(where) // experts
    first, stop, _ = rows.indices(experts)
    pieces = [read_stored(piece, slice(None)) for piece in where[first * each : stop * each]]
    return torch.cat(pieces).view(-1, *matrix) if pieces else torch.empty(0, *matrix)


def splitting(read: Read, shapes: Shapes, stored_as: StoredAs) -> Read:
    """The reverse of `joined`: extend a reader of weights so that it also takes the names of the stored tensors."""
    places = {piece: (name, i) for name in stored_as for i, piece in enumerate(pieces_of(name, stored_as))}

    def read_stored(stored: str, rows: slice) -> Tensor:
        name, i = places.get(stored, (stored, 0))
        if stored not in places or isinstance(stored_as[name], str):
            return read(name, rows)
        each = len(stored_as[name]) // shapes[name][0]
        expert, part = divmod(i, each)
        return read(name, slice(expert, expert + 1))[0].chunk(each)[part][rows]

    return read_stored


def are_equal(a: Callable[[slice], Tensor], b: Callable[[slice], Tensor], shape: tuple[int, ...]) -> bool:
    """Are two weights the same, in as many rows as `shape` has?"""
    return all(torch.equal(a(rows), b(rows)) for rows in in_pieces(shape))
