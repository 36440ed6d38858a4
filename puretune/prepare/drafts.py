"""A `Reading` says how a record becomes a stored row. Each kind of training has one, and here is what they share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from puretune import files, rows
from data import DataConfig
from layers.pictures import Pictures
from pack import Tokens
from puretune.rows.pairs import has_sides
from puretune.rows.prompts import has_prompt
from puretune.rows.values import Keys
from puretune.template import Chat
from safeio import UserError, read_pieces

NO_TARGET = "have no target"
TOO_LONG = "are over --data.max-len"
REPLIES_FIT = "rows with one reply, and plain text, are for `python train.py`"
PAIRS_FIT = "pairs of chosen and rejected replies are for `python -m recipes.dpo` or `python -m recipes.reward`"
PROMPTS_FIT = "prompts with no reply are for `python -m recipes.grpo`"


class Draft(NamedTuple):
    """A row in the making. Its notes, and its reason to be dropped, complete the sentence "3 row(s) ..."."""

    sequences: Sequence[Any] = ()  # each a `chat.Marked` until it is tokenized, and then `Tokens`
    notes: Iterable[str] = ()
    numbers: Mapping[str, float] = {}  # stored with the row, as `Row.numbers`
    cut: bool = False
    dropped: str | None = None
    pictures: Pictures = ()


def lines_as_records(config: DataConfig, tokenizer: Chat, path: Path) -> Iterator[tuple[int, Any]]:
    """Each line of a plain text file that is not empty, as {"text": line}."""
    number, unfinished = 0, ""
    for piece in read_pieces(path):
        *lines, rest = piece.split("\n")
        for line in lines:
            line, unfinished, number = unfinished + line, "", number + 1
            if line.strip():
                yield number, {"text": line}
        unfinished += rest
    if unfinished.strip():
        yield number + 1, {"text": unfinished}


class Reading(NamedTuple):
    """Two steps, with the tokenizer between them, which works on many rows at once.

    Rows are cached under `name` and the source files of these functions, so they must depend on nothing else. With a
    closure or a partial among them, whose values we cannot see, rows are not cached.
    """

    name: str
    mark: Callable[[DataConfig, Chat, Any], Draft]  # a record to its texts; raises UserError for a bad one
    fit: Callable[[DataConfig, Chat, Draft], Draft]  # their tokens, cut to --data.max-len or dropped
    is_known: Callable[[rows.Fields, Iterable[str]], bool] = rows.is_known  # finds a table's header
    plain_text: Callable[[DataConfig, Chat, Path], Iterator[tuple[int, Any]]] = lines_as_records  # records or drafts
    stored: Callable[[Any], bytes] = files.to_json  # a record to `Row.record`


class Wrapper(Protocol):
    """Teaches any reading something more, such as pictures."""

    def around(self, reading: Reading) -> Reading: ...

    def key(self, config: DataConfig, reading: Reading, data_files: list[files.File]) -> Any:
        """All else that the rows depend on, so that they can still be cached."""


def is_overlong(config: DataConfig, draft: Draft) -> bool:
    return config.max_len is not None and any(len(ids) > config.max_len for ids, _ in draft.sequences)


def cut_to(max_len: int | None, sequences: Iterable[Tokens]) -> list[Tokens]:
    """The sequences that still have a target when they are cut."""
    cut = [Tokens(ids[:max_len], trained[:max_len]) for ids, trained in sequences]
    return [sequence for sequence in cut if sequence.trained.any()]


def with_advice(error: UserError, row: Keys, fields: rows.Fields, tried: str) -> UserError:
    """The error, with the command that fits the row if that is not the one that was `tried`: "replies" or "pairs"."""
    has_reply, is_pair = rows.is_known(fields, row.names), has_sides(fields, row.names) or has_sides(None, row.names)
    is_the_right_kind = has_reply if tried == "replies" else is_pair
    if is_the_right_kind:
        return error
    if is_pair:
        return UserError(f"{error}; {PAIRS_FIT}")
    if rows.is_known(None, row.names) and tried == "pairs":
        return UserError(f"{error}; {REPLIES_FIT}")
    if has_prompt(None, row.names) and not rows.is_known(None, row.names):
        return UserError(f"{error}; {PROMPTS_FIT}")
    return error
