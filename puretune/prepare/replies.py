"""Readings for supervised training: a conversation's replies or plain text, or what a user's own function makes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from puretune import chat
from data import DataConfig
from pack import Tokens
from puretune.chat.plain import streamed_windows
from puretune.chat.replies import joins_its_reply
from puretune.prepare.drafts import (
    NO_TARGET,
    PAIRS_FIT,
    PROMPTS_FIT,
    TOO_LONG,
    Draft,
    Reading,
    cut_to,
    is_overlong,
    with_advice,
)
from puretune.rows.pairs import side_columns
from puretune.rows.shapes import columns_of, is_wanted, read_row
from puretune.template import Chat
from safeio import UserError, read_pieces, require

Encode = Callable[[Chat, Any], list[Tokens]]  # a user's own: (chat, a record as it is in the file) -> its sequences
_TEXT_FOR_ENCODE = 2**22  # characters of a plain text file that a user's function gets at once
_JOINED = (
    "have a prompt whose last tokens change when the reply follows, so at inference the model meets tokens that it was "
    "not trained after; use a --data.template whose prompt ends in a special token or in one line break"
)


def _mark(config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    row = columns_of(record)
    notes: set[str] = set()
    try:
        said = read_row(row, config.fields, notes)
    except UserError as error:
        raise with_advice(error, row, config.fields, tried="replies") from None
    if isinstance(said, str):
        row.report("column", notes)
        return Draft([chat.mark_text(tokenizer, said)] if said.strip() else [], notes)
    roles = [message["role"] for message in said.messages]
    require(roles[-1] == "assistant" or not side_columns(row.present()), f"the row ends with no reply; {PAIRS_FIT}")
    require("assistant" in roles or config.train_on == "all", f"the row has no assistant turn; {PROMPTS_FIT}")
    if not is_wanted(row):
        return Draft(dropped="are marked as bad or weightless (a label of false, or a weight of 0)")
    row.report("column", notes)
    marked, template_notes = chat.mark(tokenizer, said, config.train_on, config.reasoning)
    return Draft(marked, notes | template_notes | seam_notes(tokenizer, marked))


def seam_notes(tokenizer: Chat, marked: list[chat.Marked]) -> set[str]:
    joined = any(joins_its_reply(tokenizer, text, start) for text, spans in marked for start, _ in spans if start)
    return {_JOINED} if joined else set()


def stop_notes(tokenizer: Chat, sequences: Iterable[Tokens], max_len: int | None) -> set[str]:
    """Text can look like a stop token and be tokenized as something else, so it is the ids that are checked."""
    for ids, trained in sequences:
        if max_len is not None and len(ids) > max_len:
            ids, trained = ids[: max_len + 1], trained[: max_len + 1]  # the cut is reported, and ends no reply
        else:
            trained = np.append(trained, False)
        last_targets = np.flatnonzero(trained[:-1] & ~trained[1:])
        if not set(ids[last_targets].tolist()) <= set(tokenizer.stops):
            return {"have a reply that does not end on a stop token, so the model will not learn to stop there"}
    return set()


def _fit(config: DataConfig, draft: Draft, together: bool) -> Draft:
    """With `together`, the row is of no use unless each of its sequences keeps a target."""
    overlong, sequences = is_overlong(config, draft), cut_to(config.max_len, draft.sequences)
    lacks_targets = not sequences or (together and len(sequences) < len(draft.sequences))
    if lacks_targets or (overlong and config.overlong == "drop"):
        return draft._replace(dropped=TOO_LONG if overlong else NO_TARGET)
    return draft._replace(sequences=sequences, cut=overlong)


def _fit_replies(config: DataConfig, tokenizer: Chat, draft: Draft) -> Draft:
    # Where every token is trained, a sequence ends where its window or its template does.
    replies = [sequence for sequence in draft.sequences if not sequence.trained[1:].all()]
    notes = {*draft.notes, *stop_notes(tokenizer, replies, config.max_len)}
    return _fit(config, draft._replace(notes=notes), together=False)


def _windows(config: DataConfig, tokenizer: Chat, path: Path) -> Iterator[tuple[int, Draft]]:
    require(config.max_len, "plain text needs --data.max-len")
    if any(piece.strip() for piece in read_pieces(path)):
        for line, window in streamed_windows(tokenizer, read_pieces(path), config.max_len or 0):
            yield line, Draft([window])


REPLIES = Reading("replies", _mark, _fit_replies, plain_text=_windows)


def _checked(sequence: Any) -> Tokens:
    """One of a user's sequences, in the form that the store and the packer rely on."""
    try:
        ids, trained = map(np.asarray, sequence)
    except (TypeError, ValueError):
        raise UserError("encode should return a list of Tokens(ids, trained)") from None
    same_shape = ids.ndim == 1 and ids.shape == trained.shape
    require(
        same_shape,
        f"encode gave ids of shape {ids.shape} and a mask of shape {trained.shape}; both should be flat, and as long",
    )
    if len(ids):
        are_ids = ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < 2**31
        require(are_ids, "encode gave ids that are not all whole numbers from 0 up")
        is_mask = trained.dtype.kind in "biuf" and np.isin(trained, (0, 1)).all()
        require(is_mask, "encode gave a mask with other values than true and false")
    predicted = np.arange(len(ids)) > 0  # nothing comes before the first token
    return Tokens(ids.astype(np.int32), trained.astype(bool) & predicted)


def _encoded(encode: Encode, config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    sequences = encode(tokenizer, record)
    is_list = isinstance(sequences, (list, tuple)) and not isinstance(sequences, Tokens)
    require(is_list, f"encode should return a list of Tokens(ids, trained), not {type(sequences).__name__}")
    return Draft([_checked(sequence) for sequence in sequences])


def _fit_encoded(config: DataConfig, tokenizer: Chat, draft: Draft) -> Draft:
    return _fit(config, draft, together=True)  # a user's sequences may be a pair


def _passages(path: Path) -> Iterator[tuple[int, str]]:
    """A text file with its first line: whole, or if it is large, in passages that end where lines do."""
    line, text = 1, ""
    for piece in read_pieces(path):
        text += piece
        if len(text) > _TEXT_FOR_ENCODE:
            end = text.rfind("\n") + 1 or len(text)
            yield line, text[:end]
            line, text = line + text.count("\n", 0, end), text[end:]
    if text.strip():
        yield line, text


def _encoded_windows(encode: Encode, config: DataConfig, tokenizer: Chat, path: Path) -> Iterator[tuple[int, Any]]:
    """A user's function gets plain text as {"text": ...}. If it makes one sequence, that is cut into windows."""
    for line, text in _passages(path):
        try:
            draft = _encoded(encode, config, tokenizer, {"text": text})
        except UserError as error:
            yield line, error
            continue
        if len(draft.sequences) != 1 or not config.max_len or not is_overlong(config, draft):
            yield line, draft
            continue
        ids, trained = draft.sequences[0]
        for start in range(0, len(ids) - 1, config.max_len - 1):
            window = slice(start, start + config.max_len)
            yield line, Draft([_checked((ids[window], trained[window]))])


def own_reading(encode: Encode) -> Reading:
    return Reading("own", partial(_encoded, encode), _fit_encoded, plain_text=partial(_encoded_windows, encode))
