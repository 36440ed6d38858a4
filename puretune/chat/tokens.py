"""Marked texts to ids and targets. The tokenizer needs many bytes a character, so it gets a little at a time."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pack import Tokens
from puretune.template import Chat

PIECE = 2**16  # characters of one text that are tokenized at once
_BATCH = 2**18  # characters of many
_MARGIN = 1000  # text on both sides of a piece, so that the cuts do not change its tokens


class Marked(NamedTuple):
    """Text, and the character spans of it to train."""

    text: str
    spans: list[tuple[int, int]]


class Piece(NamedTuple):
    """A stretch of a long text, and the tokens that start in it."""

    start: int
    text: str
    ids: np.ndarray
    offsets: np.ndarray  # (tokens, 2): where each starts and ends in the whole text


def slices(text: str, size: int = PIECE) -> Iterator[str]:
    return (text[start : start + size] for start in range(0, len(text), size))


def pieces(chat: Chat, texts: Iterable[str], size: int = PIECE) -> Iterator[Piece]:
    """Tokenize one long text that arrives in parts, as if it were whole."""
    texts = iter(texts)
    before, ahead, start = "", "", 0  # `before` is tokenized already, and `ahead` begins at `start`
    while True:
        while len(ahead) < size + _MARGIN and (more := next(texts, None)) is not None:
            ahead += more
        if not ahead:
            return
        text, context, origin = ahead[:size], before + ahead[: size + _MARGIN], start - len(before)
        encoding = chat.tokenizer.encode(context)
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2) + origin
        starts, end = offsets[:, 0], start + len(text)
        inside = (starts >= start) & (starts < end)
        yield Piece(start, text, np.array(encoding.ids, np.int32)[inside], offsets[inside])
        # The next margin begins where a token does, or a long run of digits or dashes would be grouped otherwise.
        margin_start = starts[starts >= end - _MARGIN].min(initial=end)
        before, ahead, start = context[margin_start - origin : end - origin], ahead[size:], end


def _with_targets(ids: np.ndarray, offsets: Any, spans: list[tuple[int, int]]) -> Tokens:
    """A token is trained if any of it lies in a span. The first never is, since nothing predicts it."""
    trained = np.zeros(len(ids), bool)
    for start, stop in spans:
        first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
        end = bisect.bisect_left(offsets, stop, key=lambda offset: offset[0])
        trained[max(first, 1) : end] = True
    return Tokens(ids, trained)


def _tokenize_long(chat: Chat, marked: Marked, enough: int | None) -> Tokens:
    ids, offsets, count = [], [], 0
    for piece in pieces(chat, slices(marked.text)):
        ids.append(piece.ids)
        offsets.append(piece.offsets)
        count += len(piece.ids)
        if enough is not None and count >= enough:
            break
    return _with_targets(np.concatenate(ids), np.concatenate(offsets), marked.spans)


def _batches(marked: Iterable[Marked]) -> Iterator[list[Marked]]:
    batch: list[Marked] = []
    size = 0
    for one in marked:
        if batch and size + len(one.text) > _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(one)
        size += len(one.text)
    yield batch


def _tokenize_short(chat: Chat, marked: Iterable[Marked]) -> Iterator[Tokens]:
    for batch in _batches(marked):  # the tokenizer works through a batch in parallel
        encodings = chat.tokenizer.encode_batch([text for text, _ in batch])
        for (_, spans), encoding in zip(batch, encodings, strict=True):
            yield _with_targets(np.array(encoding.ids, np.int32), encoding.offsets, spans)


def tokenize(chat: Chat, marked: list[Marked], enough: int | None = None) -> list[Tokens]:
    """Each text's tokens, as they are in the whole text. A long one may be left off once it has `enough` of them."""
    short = _tokenize_short(chat, (one for one in marked if len(one.text) <= PIECE))
    return [next(short) if len(one.text) <= PIECE else _tokenize_long(chat, one, enough) for one in marked]
