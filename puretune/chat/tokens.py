"""Turns marked texts into ids and targets, and a document of plain text into windows of tokens.

The tokenizer needs many bytes of memory for each character, so it is given only a little text at a time.
"""

import bisect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pack import Tokens
from puretune.template import Chat, decode, encode

_T = TypeVar("_T")
_PIECE = 2**16  # characters of one text that are tokenized at once
_BATCH = 2**18  # characters of short texts that are tokenized at once
_MARGIN = 1000  # characters on both sides of a piece, so that cutting the text does not change its tokens


class Marked(NamedTuple):
    """Text, and the character spans of it to train."""

    text: str
    spans: list[tuple[int, int]]


class Apart(Marked):
    """A text that ends on a reply, which is tokenized apart from its prompt, as it is at inference."""


def _pieces(chat: Chat, texts: Iterable[str], size: int) -> Iterator[tuple[int, str, np.ndarray, np.ndarray]]:
    """Tokenize one long text that arrives in parts, as if it were whole.

    Each piece is its start, its text, the ids that start in it, and where each of those starts and ends in the whole.
    """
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
        yield start, text, np.array(encoding.ids, np.int32)[inside], offsets[inside]
        # The next margin begins where a token does, or a long run of digits or dashes would be split differently.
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
    slices = (marked.text[start : start + _PIECE] for start in range(0, len(marked.text), _PIECE))
    ids, offsets = [], []
    for _, _, new_ids, new_offsets in _pieces(chat, slices, _PIECE):
        ids.append(new_ids)
        offsets.append(new_offsets)
        if enough is not None and sum(map(len, ids)) >= enough:
            break
    return _with_targets(np.concatenate(ids), np.concatenate(offsets), marked.spans)


def batches(items: Iterable[_T], size_of: Callable[[_T], int], limit: int) -> Iterator[list[_T]]:
    """Group items, in order, so that a group's sizes add up to at most `limit`. A larger item is a group by itself."""
    batch: list[_T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    yield batch


def _tokenize_short(chat: Chat, marked: Iterable[Marked]) -> Iterator[Tokens]:
    for batch in batches(marked, lambda one: len(one.text), _BATCH):  # the tokenizer encodes a batch in parallel
        encodings = chat.tokenizer.encode_batch([text for text, _ in batch])
        for (_, spans), encoding in zip(batch, encodings, strict=True):
            yield _with_targets(np.array(encoding.ids, np.int32), encoding.offsets, spans)


def _parts(marked: Marked, lead: str) -> list[Marked]:
    if not isinstance(marked, Apart):
        return [marked]
    *earlier, (start, _) = sorted(marked.spans)
    return [Marked(marked.text[:start], earlier), Marked(lead + marked.text[start:], [])]


def tokenize(chat: Chat, marked: list[Marked], enough: int | None = None) -> list[Tokens]:
    """Each text's ids and targets. The rest of a long text may be skipped once there are `enough` tokens."""
    # Some tokenizers put a space before a text. For those, a reply on its own follows a character that we then drop.
    has_apart = any(isinstance(one, Apart) for one in marked)
    lead = "\0" if has_apart and chat.tokenizer.encode("a").tokens != ["a"] else ""
    parts = [part for one in marked for part in _parts(one, lead)]
    short = _tokenize_short(chat, (part for part in parts if len(part.text) <= _PIECE))
    tokens = (next(short) if len(part.text) <= _PIECE else _tokenize_long(chat, part, enough) for part in parts)

    def joined(prompt: Tokens, reply: Tokens) -> Tokens:
        ids = reply.ids[len(encode(chat, lead)) :]
        return Tokens(np.append(prompt.ids, ids), np.append(prompt.trained, np.ones(len(ids), bool)))

    return [joined(next(tokens), next(tokens)) if isinstance(one, Apart) else next(tokens) for one in marked]


def with_bos(chat: Chat, text: str) -> str:
    bos = decode(chat, chat.bos)
    return bos + text.removeprefix(bos)


def _with_bos_and_eos(chat: Chat, texts: Iterable[str]) -> Iterator[str]:
    """Add BOS and EOS to a document that arrives in parts. Some text is held back, since it may prove to be the end."""
    texts = iter(texts)
    held = with_bos(chat, next(texts, ""))
    for text in texts:
        yield held[:-_MARGIN]
        held = held[-_MARGIN:] + text
    yield held.rstrip() if held.rstrip().endswith(chat.stop_texts) else held + chat.variables["eos_token"]


def mark_text(chat: Chat, text: str) -> Marked:
    """Plain text between one BOS, if the tokenizer uses one, and one EOS; all of it is trained."""
    text = "".join(_with_bos_and_eos(chat, [text]))
    return Marked(text, [(0, len(text))])


def windows(chat: Chat, texts: Iterable[str], length: int, piece: int = _PIECE) -> Iterator[tuple[int, Tokens]]:
    """Cut a document that arrives in parts into windows, each with its first line's number.

    A window starts on the last token of the window before, so that every token is predicted once.
    """
    ids, lines, line = np.zeros(0, np.int32), np.zeros(0, np.int64), 1
    for start, text, new_ids, offsets in _pieces(chat, _with_bos_and_eos(chat, texts), piece):
        breaks = [start + match.start() for match in re.finditer("\n", text)]
        ids = np.concatenate([ids, new_ids])
        lines = np.concatenate([lines, line + np.searchsorted(breaks, offsets[:, 0])])
        line += len(breaks)
        while len(ids) >= length:
            yield int(lines[0]), Tokens(ids[:length], np.arange(length) > 0)
            ids, lines = ids[length - 1 :], lines[length - 1 :]
    if len(ids) > 1:
        yield int(lines[0]), Tokens(ids, np.arange(len(ids)) > 0)
