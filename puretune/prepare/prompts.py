"""The reading for training on the model's own samples: a row is a prompt, and nothing in it is a target."""

from typing import Any

from data import DataConfig
from puretune.chat import Marked
from puretune.chat.marking import left_out, stops_inside
from puretune.chat.plain import with_bos
from puretune.chat.prompts import already_rendered, prompt_text
from puretune.chat.replies import without_reasoning_fields
from puretune.prepare.drafts import TOO_LONG, Draft, Reading, is_overlong
from puretune.rows.prompts import ADDED, has_prompt, read_prompt
from puretune.template import Chat

_EMPTY = "have an empty prompt"


def _mark(config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    notes: set[str] = set()
    said = read_prompt(record, config.fields, notes)
    if isinstance(said, str):
        return Draft([Marked(with_bos(tokenizer, said), [])], notes) if said.strip() else Draft(dropped=_EMPTY)
    if not any(message["content"].strip() for message in said.messages):
        return Draft(dropped=_EMPTY)
    if text := already_rendered(tokenizer, record, config.fields, said):
        return Draft([Marked(text, [])], {note for note in notes if not note.endswith(ADDED)})
    messages = [message if config.reasoning else without_reasoning_fields(message) for message in said.messages]
    text = prompt_text(tokenizer, messages, said.tools)
    without_tools = prompt_text(tokenizer, messages, None) if said.tools else None
    return Draft([Marked(text, [])], notes | left_out(said, [text], without_tools) | stops_inside(tokenizer, messages))


def _fit(config: DataConfig, tokenizer: Chat, draft: Draft) -> Draft:
    """A prompt that is cut would ask something else, and lose the opening of the reply."""
    return draft._replace(dropped=TOO_LONG) if is_overlong(config, draft) else draft


# One sequence: the rendered prompt, with the generation prompt.
PROMPTS = Reading("prompts", _mark, _fit, has_prompt)
