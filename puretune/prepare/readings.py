"""The `Reading` for each kind of training: replies, pairs, prompts, and what a user's own `encode` function gives."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from puretune import chat, rows
from data import DataConfig
from pack import Tokens
from puretune.chat.prompts import already_rendered, mark_prompt
from puretune.chat.tokens import with_bos
from puretune.prepare.held_out import prompts_in
from puretune.prepare.producing import Draft, Reading
from puretune.rows import shapes
from puretune.rows.values import Keys
from puretune.template import Chat, with_reasoning
from safeio import UserError, read_pieces, require

Encode = Callable[[Chat, Any], list[Tokens]]  # a user's function: (chat, a record as the file has it) -> sequences
_TEXT_FOR_ENCODE = 2**22  # characters of a plain text file that a user's function gets at once

_NO_TARGET = "have no target"
_TOO_LONG = "are over --data.max-len"
_EMPTY = "have an empty prompt"
_PLAIN = "have no prompt column, so the words that both sides begin with are the prompt, with no chat template"
_IDENTICAL = "are pairs whose two sides are identical"
_IDENTICAL_WHEN_CUT = "are pairs whose two sides are identical when cut to --data.max-len"
_PAIRS_ADVICE = "pairs of chosen and rejected replies are for `python -m recipes.dpo` or `python -m recipes.reward`"
_PROMPTS_ADVICE = "prompts with no reply are for `python -m recipes.grpo`"
# How to tell each kind of row by its columns, and the command for it. The first that fits counts.
_ADVICE: dict[Callable[..., bool], str] = {
    shapes.has_sides: _PAIRS_ADVICE,
    rows.is_known: "rows with one reply, and plain text, are for `python train.py`",
    shapes.has_prompt: _PROMPTS_ADVICE,
}


def _is_overlong(config: DataConfig, draft: Draft) -> bool:
    return config.max_len is not None and any(len(ids) > config.max_len for ids, _ in draft.sequences)


def _cut_to(max_len: int | None, sequences: Iterable[Tokens]) -> list[Tokens]:
    """Cut the sequences, and keep those that still have a target."""
    cut = [Tokens(ids[:max_len], trained[:max_len]) for ids, trained in sequences]
    return [sequence for sequence in cut if sequence.trained.any()]


def _with_advice(error: UserError, row: Keys, fields: rows.Fields, tried: Callable[..., bool]) -> UserError:
    """The error, and the command to use if the row is of another kind than we `tried`."""
    kind = next((fits for fits in _ADVICE if fits(None, row.names)), tried)
    return error if kind is tried or tried(fields, row.names) else UserError(f"{error}; {_ADVICE[kind]}")


# Replies, for supervised training


def _mark_replies(config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    row = shapes.columns_of(record)
    notes: set[str] = set()
    try:
        said = shapes.read_row(row, config.fields, notes)
    except UserError as error:
        raise _with_advice(error, row, config.fields, tried=rows.is_known) from None
    if isinstance(said, str):
        row.report("column", notes)
        return Draft([chat.mark_text(tokenizer, said)] if said.strip() else [], notes)
    roles = [message["role"] for message in said.messages]
    if roles[-1] != "assistant" and shapes.side_columns(row.present()):
        raise UserError(f"the row ends with no reply; {_PAIRS_ADVICE}")
    require("assistant" in roles or config.train_on == "all", f"the row has no assistant turn; {_PROMPTS_ADVICE}")
    if not shapes.is_wanted(row):
        return Draft(dropped="are marked as bad or weightless (a label of false, or a weight of 0)")
    row.report("column", notes)
    marked, template_notes = chat.mark(tokenizer, said, config.train_on, config.reasoning)
    return Draft(marked, notes | template_notes, prompts=prompts_in(said.messages))


def _cut_or_drop(config: DataConfig, tokenizer: Chat, draft: Draft, needs_all: bool = False) -> Draft:
    """With `needs_all`, the row is dropped unless each of its sequences keeps a target."""
    overlong, sequences = _is_overlong(config, draft), _cut_to(config.max_len, draft.sequences)
    lacks_targets = not sequences or (needs_all and len(sequences) < len(draft.sequences))
    if lacks_targets or (overlong and config.overlong == "drop"):
        return draft._replace(dropped=_TOO_LONG if overlong else _NO_TARGET)
    return draft._replace(sequences=sequences, cut=overlong)


def _windows(config: DataConfig, tokenizer: Chat, path: Path) -> Iterator[tuple[int, Draft]]:
    require(config.max_len, "plain text needs --data.max-len")
    if any(piece.strip() for piece in read_pieces(path)):
        for line, window in chat.windows(tokenizer, read_pieces(path), config.max_len or 0):
            yield line, Draft([window])


REPLIES = Reading("replies", _mark_replies, _cut_or_drop, plain_text=_windows)


# Pairs of a chosen and a rejected side


def _mark_plain(tokenizer: Chat, shared: str, texts: list[str], notes: set[str]) -> Draft:
    """Two plain texts. Only what follows their `shared` start is trained."""
    if texts[0] == texts[1]:
        return Draft(notes=notes, dropped=_IDENTICAL)
    start, sides = len(with_bos(tokenizer, shared)), [chat.mark_text(tokenizer, text).text for text in texts]
    marked = [chat.Marked(text, [(start, len(text))]) for text in sides]
    return Draft(marked, notes | {_PLAIN}, {"chosen_sequences": 1}, prompts=(shared, shared))


def _mark_pair(config: DataConfig, tokenizer: Chat, record: Any, whole: bool = False) -> Draft:
    notes: set[str] = set()
    row = shapes.pair_columns(record, notes)
    if plain := shapes.plain_pair(row, config.fields):
        row.report("column", notes)
        return _mark_plain(tokenizer, plain[0], list(plain[1:]), notes)
    try:
        chosen, rejected = shapes.read_pair(row, config.fields, notes)
    except UserError as error:
        raise _with_advice(error, row, config.fields, tried=shapes.has_sides) from None
    row.report("column", notes)
    if chosen.messages == rejected.messages:
        return Draft(notes=notes, dropped=_IDENTICAL)
    sides, replies = [], "last" if config.train_on == "last" else "assistant"
    for said in (chosen, rejected):
        if not any(said.trained):
            return Draft(notes=notes, dropped=_NO_TARGET)
        marked, template_notes = chat.mark(tokenizer, said, "all" if whole else replies, config.reasoning)
        sides.append(marked)
        notes |= template_notes
    return Draft(sides[0] + sides[1], notes, {"chosen_sequences": len(sides[0])}, prompts=prompts_in(chosen.messages))


def _mark_scored_pair(config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    return _mark_pair(config, tokenizer, record, whole=True)


def _as_lists(side: list[Tokens]) -> list[Any]:
    return [(ids.tolist(), trained.tolist()) for ids, trained in side]


def _fit_pair(config: DataConfig, tokenizer: Chat, draft: Draft) -> Draft:
    count, overlong = int(draft.numbers["chosen_sequences"]), _is_overlong(config, draft)
    chosen = _cut_to(config.max_len, draft.sequences[:count])
    rejected = _cut_to(config.max_len, draft.sequences[count:])
    if not chosen or not rejected or (overlong and config.overlong == "drop"):
        return draft._replace(dropped=_TOO_LONG if overlong else _NO_TARGET)
    if _as_lists(chosen) == _as_lists(rejected):
        return draft._replace(dropped=_IDENTICAL_WHEN_CUT if overlong else _IDENTICAL)
    return Draft(chosen + rejected, draft.notes, {"chosen_sequences": len(chosen)}, overlong)


def _fit_scored_pair(config: DataConfig, tokenizer: Chat, draft: Draft) -> Draft:
    """Each side's one target is the last token that a cut leaves it."""
    sides = [Tokens(ids, np.arange(len(ids)) == len(ids[: config.max_len]) - 1) for ids, _ in draft.sequences]
    return _fit_pair(config, tokenizer, draft._replace(sequences=sides))._replace(numbers={})


# For DPO. A row has the chosen side's sequences, numbers["chosen_sequences"] of them, and then the rejected side's.
PAIRS = Reading("pairs", _mark_pair, _fit_pair, shapes.has_sides)
# For reward models. A row has two whole conversations, chosen and rejected, with only their last tokens marked.
SCORED_PAIRS = Reading("scored pairs", _mark_scored_pair, _fit_scored_pair, shapes.has_sides)


# Prompts, for training on the model's own samples


def _mark_prompt(config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    notes: set[str] = set()
    said = shapes.read_prompt(record, config.fields, notes)
    if isinstance(said, str):
        marked = chat.Marked(with_bos(tokenizer, said), [])
        return Draft([marked], notes) if said.strip() else Draft(dropped=_EMPTY)
    if not any(message["content"].strip() for message in said.messages):
        return Draft(dropped=_EMPTY)
    prompts = prompts_in(said.messages)
    if text := already_rendered(tokenizer, record, config.fields, said):
        notes = {note for note in notes if not note.endswith(shapes.ADDED)}
        return Draft([chat.Marked(text, [])], notes, prompts=prompts)
    messages = [message if config.reasoning else with_reasoning(message, "") for message in said.messages]
    text, template_notes = mark_prompt(tokenizer, said._replace(messages=messages))
    return Draft([chat.Marked(text, [])], notes | template_notes, prompts=prompts)


def _fit_prompt(config: DataConfig, tokenizer: Chat, draft: Draft) -> Draft:
    """A long prompt is never cut, since it would ask something else, and lose its generation prompt."""
    return draft._replace(dropped=_TOO_LONG) if _is_overlong(config, draft) else draft


# A row has one sequence, with no targets: the rendered prompt, followed by the generation prompt.
PROMPTS = Reading("prompts", _mark_prompt, _fit_prompt, shapes.has_prompt)


# A user's own `encode` function


def _checked_sequence(sequence: Any) -> Tokens:
    """One of a user's sequences, in the form that the store and the packer rely on."""
    try:
        ids, trained = map(np.asarray, sequence)
    except (TypeError, ValueError):
        raise UserError("encode should return a list of Tokens(ids, trained)") from None
    shapes = f"ids of shape {ids.shape} and a mask of shape {trained.shape}"
    require(ids.ndim == 1 and ids.shape == trained.shape, f"encode gave {shapes}; both should be flat, and as long")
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
    return Draft([_checked_sequence(sequence) for sequence in sequences])


def _passages(path: Path) -> Iterator[tuple[int, str]]:
    """Yield (line number, text): the whole file, or if it is large, passages that end at line breaks."""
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
            yield line, error  # it is raised, or counted, as the error of a bad record is
            continue
        if len(draft.sequences) != 1 or not config.max_len or not _is_overlong(config, draft):
            yield line, draft
            continue
        ids, trained = draft.sequences[0]
        for start in range(0, len(ids) - 1, config.max_len - 1):
            window = slice(start, start + config.max_len)
            yield line, Draft([_checked_sequence((ids[window], trained[window]))])


def own_reading(encode: Encode) -> Reading:
    fit = partial(_cut_or_drop, needs_all=True)  # a user's sequences may be a pair
    return Reading("own", partial(_encoded, encode), fit, plain_text=partial(_encoded_windows, encode))
