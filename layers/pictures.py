"""What a row keeps of a picture, and where that lies in a sequence and in a micro-batch.

In a sequence, all pictures repeat one id. For packing, each token of each picture gets an id of its own, above any
vocabulary. Equal ids then mean equal inputs again, and prefixes are shared as they are in text.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

_FIRST_ID = 2**31


@dataclass(frozen=True, order=True)
class Picture:
    """Two pictures with the same content are equal, wherever they come from."""

    digest: str  # of its file's bytes
    width: int
    height: int
    token: int  # the id that stands for it in a sequence
    count: int  # how many times
    columns: int  # its tokens are a grid that is this wide; 0 if the model gives them positions as it does to text
    source: str = field(compare=False)  # an absolute path, or a data URL


Pictures = tuple[Picture, ...]  # a row's, in the order in which each of its sequences shows them
FirstIds = dict[Picture, int]


def digests(pictures: Pictures) -> bytes:
    """The pictures' digests, joined. A row of text gives no bytes, so its own digest stays that of its tokens."""
    return "".join(picture.digest for picture in pictures).encode()


def placed(ids: np.ndarray, pictures: Pictures) -> list[tuple[Picture, np.ndarray]]:
    """The pictures that a sequence reaches, each with the places of its tokens.

    A model may sample the pictures' id, too. After the last picture, that is a token like any other.
    """
    found, start = [], 0
    for picture in pictures:
        places = np.flatnonzero(ids == picture.token)[start : start + picture.count]
        if len(places) < picture.count:
            break
        found.append((picture, places))
        start += picture.count
    return found


def first_ids(of_rows: Iterable[Pictures]) -> FirstIds:
    """For each distinct picture, the id of its first token."""
    firsts, free = {}, _FIRST_ID
    for picture in sorted({picture for pictures in of_rows for picture in pictures}):
        firsts[picture] = free
        free += picture.count
    return firsts


def with_own_ids(ids: np.ndarray, pictures: Pictures, firsts: FirstIds) -> np.ndarray:
    own = ids.astype(np.int64)
    for picture, places in placed(ids, pictures):
        own[places] = firsts[picture] + np.arange(picture.count)
    return own


def coordinates(ids: np.ndarray, pictures: Pictures) -> np.ndarray:
    """Each token's position in time, height and width: (tokens, 3). In text, the three are equal.

    A grid starts where the text has come to, and the text goes on after the grid's longer side.
    """
    result_L3 = np.arange(len(ids))[:, None].repeat(3, axis=1)
    for picture, places in placed(ids, pictures):
        if picture.columns:
            rows, columns = np.divmod(np.arange(picture.count), picture.columns)
            grid_P3 = np.stack([np.zeros_like(rows), rows, columns], axis=1)
            result_L3[places] = result_L3[places[0]] + grid_P3
            result_L3[places[-1] + 1 :] -= picture.count - (grid_P3.max() + 1)
    return result_L3


def lead(ids: Sequence[int], pictures: Pictures) -> int:
    """For a token after these: its index minus its coordinate. A picture has more tokens than coordinates."""
    return len(ids) - 1 - int(coordinates(np.asarray(ids), pictures).max()) if pictures else 0


def in_batch(
    own_ids_T: np.ndarray, firsts: FirstIds, sequences: Iterable[tuple[np.ndarray, Pictures, np.ndarray]]
) -> dict[str, Any]:
    """What pictures add to a micro-batch. Each sequence comes as (its ids, its row's pictures, its path).

    "pictures"        the distinct ones that are computed
    "picture_places"  which of the batch's tokens are theirs
    "picture_rows"    for each of those, its row in the pictures' features, when these are joined
    "coordinates"     for each of the batch's tokens
    "tokens"          with the model's id for a picture again
    """
    places = np.flatnonzero(own_ids_T >= _FIRST_ID)
    computed, rows = np.unique(own_ids_T[places], return_inverse=True)
    pictures = [picture for picture, first in firsts.items() if first in computed]
    coordinates_T3 = np.empty((len(own_ids_T), 3), np.int64)
    for ids, its_pictures, path in sequences:
        coordinates_T3[path] = coordinates(ids, its_pictures)[: len(path)]
    tokens_T = own_ids_T.copy()
    tokens_T[places] = next(iter(firsts)).token
    arrays = {"picture_places": places, "picture_rows": rows, "coordinates": coordinates_T3, "tokens": tokens_T}
    return {"pictures": pictures, **{name: torch.from_numpy(array) for name, array in arrays.items()}}
