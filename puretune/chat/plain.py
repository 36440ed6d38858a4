"""Plain text: it stands between one BOS and one EOS, all of it is trained, and a document is cut into windows."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from pack import Tokens
from puretune.chat.replies import special_stops
from puretune.chat.tokens import PIECE, Marked, pieces, slices
from puretune.template import Chat, decode

_EDGE = 1000  # enough characters at either end of a document to see a BOS or a stop token there


def with_bos(chat: Chat, text: str) -> str:
    bos = decode(chat, chat.bos)
    return bos + text.removeprefix(bos)


def _with_eos(chat: Chat, text: str) -> str:
    if text.rstrip().endswith(special_stops(chat)):
        return text.rstrip()
    return text + chat.variables["eos_token"]


def mark_text(chat: Chat, text: str) -> Marked:
    """Plain text between one BOS, if the tokenizer uses one, and one EOS; all of it is trained."""
    text = _with_eos(chat, with_bos(chat, text))
    return Marked(text, [(0, len(text))])


def _framed(chat: Chat, texts: Iterable[str]) -> Iterator[str]:
    """`mark_text` for a document that arrives in parts. Its end is held back, since only the last part shows it."""
    held, begun = "", False
    for text in texts:
        held += text
        if len(held) > 2 * _EDGE:
            ready, held = held[:-_EDGE], held[-_EDGE:]
            yield ready if begun else with_bos(chat, ready)
            begun = True
    yield _with_eos(chat, held if begun else with_bos(chat, held))


def _window(ids: np.ndarray) -> Tokens:
    return Tokens(ids, np.arange(len(ids)) > 0)


def streamed_windows(chat: Chat, texts: Iterable[str], length: int, size: int = PIECE) -> Iterator[tuple[int, Tokens]]:
    """`windows` for a document that arrives in parts. Only one piece of it is held at a time."""
    ids, lines, line = np.zeros(0, np.int32), np.zeros(0, np.int64), 1
    for piece in pieces(chat, _framed(chat, texts), size):
        breaks = [piece.start + match.start() for match in re.finditer("\n", piece.text)]
        ids = np.concatenate([ids, piece.ids])
        lines = np.concatenate([lines, line + np.searchsorted(breaks, piece.offsets[:, 0])])
        line += len(breaks)
        while len(ids) >= length:
            yield int(lines[0]), _window(ids[:length])
            ids, lines = ids[length - 1 :], lines[length - 1 :]
    if len(ids) > 1:
        yield int(lines[0]), _window(ids)


def windows(chat: Chat, document: str, length: int, piece: int = PIECE) -> Iterator[tuple[int, Tokens]]:
    """Cut a document into (line, window). A window starts on the last token of the one before, so each is predicted."""
    return streamed_windows(chat, slices(document), length, piece)
