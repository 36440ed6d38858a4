"""Readings for preferences: a pair's replies for DPO, and its two whole conversations for a reward model."""

from typing import Any

from puretune import chat
from data import DataConfig
from pack import Tokens, marked_at_the_end
from puretune.chat.plain import with_bos
from puretune.prepare.drafts import NO_TARGET, TOO_LONG, Draft, Reading, cut_to, is_overlong, with_advice
from puretune.prepare.replies import seam_notes, stop_notes
from puretune.rows.pairs import has_sides, pair_columns, plain_pair, read_pair
from puretune.template import Chat
from safeio import UserError

_PLAIN = "have no prompt column, so the words that both sides begin with are the prompt, with no chat template"
_IDENTICAL = "are pairs whose two sides are identical"
_IDENTICAL_WHEN_CUT = "are pairs whose two sides are identical when cut to --data.max-len"


def _mark_plain(tokenizer: Chat, shared: str, texts: list[str], notes: set[str]) -> Draft:
    if texts[0] == texts[1]:
        return Draft(notes=notes, dropped=_IDENTICAL)
    start, sides = len(with_bos(tokenizer, shared)), [chat.mark_text(tokenizer, text).text for text in texts]
    return Draft([chat.Marked(text, [(start, len(text))]) for text in sides], notes | {_PLAIN}, {"chosen_sequences": 1})


def _mark(config: DataConfig, tokenizer: Chat, record: Any, train_on: str) -> Draft:
    notes: set[str] = set()
    row = pair_columns(record, notes)
    if plain := plain_pair(row, config.fields):
        row.report("column", notes)
        return _mark_plain(tokenizer, plain[0], list(plain[1:]), notes)
    try:
        chosen, rejected = read_pair(row, config.fields, notes)
    except UserError as error:
        raise with_advice(error, row, config.fields, tried="pairs") from None
    row.report("column", notes)
    if chosen.messages == rejected.messages:
        return Draft(notes=notes, dropped=_IDENTICAL)
    sides = []
    for said in (chosen, rejected):
        if not any(said.trained):
            return Draft(notes=notes, dropped=NO_TARGET)
        marked, template_notes = chat.mark(tokenizer, said, train_on, config.reasoning)
        sides.append(marked)
        notes |= template_notes | seam_notes(tokenizer, marked)
    return Draft(sides[0] + sides[1], notes, {"chosen_sequences": len(sides[0])})


def _mark_replies(config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    return _mark(config, tokenizer, record, "last" if config.train_on == "last" else "assistant")


def _mark_whole(config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    return _mark(config, tokenizer, record, "all")


def _as_lists(side: list[Tokens]) -> list[Any]:
    return [(ids.tolist(), trained.tolist()) for ids, trained in side]


def _why_dropped(config: DataConfig, chosen: list[Tokens], rejected: list[Tokens], overlong: bool) -> str | None:
    if overlong and config.overlong == "drop":
        return TOO_LONG
    if not chosen or not rejected:
        return TOO_LONG if overlong else NO_TARGET
    if _as_lists(chosen) == _as_lists(rejected):
        return _IDENTICAL_WHEN_CUT if overlong else _IDENTICAL
    return None


def _fit_replies(config: DataConfig, tokenizer: Chat, draft: Draft) -> Draft:
    count, overlong = int(draft.numbers["chosen_sequences"]), is_overlong(config, draft)
    chosen, rejected = cut_to(config.max_len, draft.sequences[:count]), cut_to(config.max_len, draft.sequences[count:])
    notes = {*draft.notes, *stop_notes(tokenizer, draft.sequences, config.max_len)}
    dropped = _why_dropped(config, chosen, rejected, overlong)
    return Draft(chosen + rejected, notes, {"chosen_sequences": len(chosen)}, overlong, dropped)


def _fit_whole(config: DataConfig, tokenizer: Chat, draft: Draft) -> Draft:
    overlong = is_overlong(config, draft)
    chosen, rejected = (marked_at_the_end(ids[: config.max_len]) for ids, _ in draft.sequences)
    dropped = _why_dropped(config, [chosen], [rejected], overlong)
    return Draft([chosen, rejected], draft.notes, cut=overlong, dropped=dropped)


# The chosen side's sequences, then the rejected side's; numbers["chosen_sequences"] says where they part.
PAIRS = Reading("pairs", _mark_replies, _fit_replies, has_sides)
# Two sequences, chosen and rejected. Each is a whole rendered chat, with only its last token marked.
SCORED_PAIRS = Reading("scored pairs", _mark_whole, _fit_whole, has_sides)
