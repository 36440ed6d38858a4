"""A tokenizer and its chat template, run unchanged in a sandbox; and how that template ends a reply."""

from safeio.errors import UserError, require
from template._chat import MARK, PLAIN_TEMPLATE, Chat, common_start, decode, encode, make_chat, vocabulary
from template._sandbox import Message, Render
