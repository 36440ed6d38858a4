"""A reply that is asked for, and what has been drawn of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from layers.pictures import FirstIds, Pictures, lead, placed, with_own_ids
from pack import Reach

ID_BITS = 32
FIRST_PICTURE_ID = 2**31
_OPENER = 16  # tokens: more than any template's opening of a reply


@dataclass(eq=False)
class Request:
    prompt: np.ndarray
    pictures: Pictures
    limit: int  # on its reply's length
    uniforms: np.ndarray  # in (0, 1], one for each token
    reach: Reach | None
    # Tokens have equal keys only if they are computed alike. As in pack.py, a picture's have ids of their own, and
    # above its id each has the reach of RoPE.
    prompt_keys: np.ndarray
    lead: int  # how far a token's position is ahead of its coordinates: 0, but after a picture that is a grid
    # A template may write a finished turn otherwise than it opens one. So a state that cannot be cut back is also
    # kept as it was after this many tokens.
    bookmark: int = 0
    drawn: list[tuple[int, float, float]] = field(default_factory=list)  # (id, entropy, log-probability)
    length: int | None = None  # of the reply, once that has ended. A device may have drawn a few more.
    ending: str | None = None  # "token" or "text"; None if it was cut off

    @property
    def keys(self) -> np.ndarray:
        """Of the tokens that the cache holds, or is about to: all but the last that was drawn."""
        ids = np.array([token for token, _, _ in self.drawn[:-1]], np.int64)
        if self.reach:
            ids += np.array([self.reach(len(self.prompt) + i + 1) for i in range(len(ids))], np.int64) << ID_BITS
        return np.concatenate([self.prompt_keys, ids])

    @property
    def left(self) -> int:
        return self.limit - len(self.drawn) if self.length is None else 0

    def outside_pictures(self, length: int) -> int:
        """The nearest length from here down that does not cut a picture."""
        while length and (self.prompt_keys[length - 1 : length + 1] % 2**ID_BITS >= FIRST_PICTURE_ID).all():
            length -= 1
        return length


def request(
    ids: Sequence[int], pictures: Pictures, seed: Sequence[int], room: int, reach: Reach | None, firsts: FirstIds
) -> Request:
    """`firsts` gains the pictures that are new to it."""
    prompt, limit = np.asarray(ids, np.int64), max(room, 1)
    shown = tuple(picture for picture, _ in placed(prompt, pictures))  # a row may have more, after its prompt
    for picture in shown:
        firsts.setdefault(picture, FIRST_PICTURE_ID + sum(known.count for known in firsts))
    keys = with_own_ids(prompt, shown, firsts) + ((reach(len(prompt)) if reach else 0) << ID_BITS)
    # NumPy keeps RandomState's stream fixed for good, and it is the same on every device.
    uniforms = (1 - np.random.RandomState(seed).random_sample(limit)).astype(np.float32)
    made = Request(prompt, shown, limit, uniforms, reach, keys, lead(ids, shown))
    made.bookmark = made.outside_pictures(max(len(prompt) - _OPENER, 0))
    return made
