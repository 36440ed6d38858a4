"""A tokenizer and its chat template, run unchanged in a sandbox; and how that template ends a reply."""

from _internal.templates.sandbox import Message, Render
from safeio.errors import UserError, require
from template._chat import MARK, PLAIN_TEMPLATE, Chat, common_start, decode, encode, make_chat, vocabulary
