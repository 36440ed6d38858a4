"""What goes into the sampler and what comes out: its settings, a request for one reply, and the finished reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from layers.pictures import FirstIds, Pictures, lead, placed, with_own_ids
from pack import Reach
from safeio import FloatAbove0, FloatFrom0, IntFrom0, IntFrom1, check_types, require

ID_BITS = 32
_FIRST_PICTURE_ID = 2**31
_REPLY_OPENING = 16  # more tokens than any chat template writes to open a reply

Ids = Sequence[int]
Seed = Sequence[int]  # of 32-bit numbers


@dataclass(frozen=True)
class SampleConfig:
    """How replies are sampled."""

    max_new_tokens: IntFrom1 = 256
    """The most tokens that a reply may have."""
    temperature: FloatFrom0 = 1.0
    """Divides the logits; 0 always takes the likeliest token."""
    top_p: float = 1.0
    """Draw only from the likeliest tokens that together have this probability."""
    top_k: IntFrom0 = 0
    """Draw only from this many of the likeliest tokens; 0 for all."""
    cache_gb: FloatAbove0 | None = None
    """GB of cache for the replies that are sampled at once. None: 2 on a CPU, and on a GPU what the job leaves free."""
    stop: tuple[str, ...] = ()
    """A reply also ends with the token that completes one of these texts."""

    def __post_init__(self) -> None:
        check_types(self, "sample.")
        require(0 < self.top_p <= 1, "--sample.top-p must be above 0 and at most 1")
        require(all(self.stop), "--sample.stop cannot be empty text")


class Reply(NamedTuple):
    """Entropies and log-probabilities are taken at the sampling temperature, or at 1 for 0, before top-k and top-p."""

    ids: list[int]  # with the stop token, if the reply ends on one
    entropies: list[float]  # of the distribution that each token was drawn from
    stopped: bool  # False if a limit on its length cut the reply off
    logprobs: Sequence[float] = ()  # of each token
    stopped_by_text: bool = False  # by one of --sample.stop, which stays in the reply

    @property
    def words(self) -> list[int]:
        """The ids without the stop token."""
        return self.ids[:-1] if self.stopped and not self.stopped_by_text else self.ids


class Request:
    """A reply while it is being sampled."""

    def __init__(
        self,
        ids: Ids,
        pictures: Pictures,
        seed: Seed,
        config: SampleConfig,
        context: int,
        reach: Reach | None,
        firsts: FirstIds,
    ) -> None:
        """`firsts` has the first id of each picture that is known so far. This prompt's pictures are added to it."""
        self.prompt, self.config, self.reach = np.asarray(ids, np.int64), config, reach
        self.pictures = tuple(picture for picture, _ in placed(self.prompt, pictures))  # a row may have more, later on
        for picture in self.pictures:
            firsts.setdefault(picture, _FIRST_PICTURE_ID + sum(known.count for known in firsts))
        self.size = len(ids)  # of the prompt and the reply so far. The cache holds all of those tokens but the newest.
        self.limit = max(min(config.max_new_tokens, context - len(ids)), 1)  # the most tokens that the reply may have
        self._keys = np.pad(with_own_ids(self.prompt, self.pictures, firsts) + self._high_bits(), (0, self.limit))
        # A token's position minus its RoPE coordinate. It is 0 except after a picture with grid coordinates.
        self.lead = lead(ids, self.pictures)
        # A template may rewrite the end of a prompt once the reply is there, and a recurrent state cannot be rewound.
        # So the cache also keeps a bookmark: a copy of the state after this many tokens of the prompt.
        self.bookmark = self.outside_pictures(max(len(ids) - _REPLY_OPENING, 0))

        # A number in (0, 1] for each token. NumPy promises never to change RandomState's, and no device affects them.
        self.uniforms = (1 - np.random.RandomState(seed).random_sample(self.limit)).astype(np.float32)
        self.drawn: list[tuple[int, float, float]] = []  # (id, entropy, log-probability)
        self.length: int | None = None  # set when the reply ends. A GPU may have drawn a few tokens beyond that.
        self.ending: Literal["token", "text"] | None = None  # the kind of stop; None if the reply was cut off

    def _high_bits(self) -> int:
        return self.reach(self.size) << ID_BITS if self.reach else 0

    @property
    def keys(self) -> np.ndarray:
        """The cache matches tokens by these, which are equal only for tokens that are computed alike.

        The low bits are the token's id, where each picture has ids of its own, as in pack.py. The high bits are RoPE's
        reach when the token was first computed.
        """
        return self._keys[: self.size]

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.prompt, self.keys[len(self.prompt) :] % 2**ID_BITS])

    def append(self, token: int, entropy: float, logprob: float) -> None:
        self.drawn.append((token, entropy, logprob))
        self.size += 1
        self._keys[self.size - 1] = token + self._high_bits()

    def cancel(self) -> None:
        """End the reply where it is."""
        self.length = self.length or len(self.drawn)

    @property
    def left(self) -> int:
        return self.limit - len(self.drawn) if self.length is None else 0

    def outside_pictures(self, length: int) -> int:
        """The longest start of the prompt, up to `length` tokens, that does not end inside a picture."""
        while length and (self.keys[length - 1 : length + 1] % 2**ID_BITS >= _FIRST_PICTURE_ID).all():
            length -= 1
        return length

    def reply(self) -> Reply:
        kept: list[Any] = self.drawn[: self.length]
        ids, entropies, logprobs = ([one[i] for one in kept] for i in range(3))
        return Reply(ids, entropies, self.ending is not None, logprobs, stopped_by_text=self.ending == "text")
