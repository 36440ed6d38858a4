"""A conversation or plain text to tokens and targets, by the model's own, unchanged chat template."""

from _internal.chat.marking import mark
from _internal.chat.plain import mark_text, windows
from _internal.chat.tokens import Marked, tokenize
from pack import Tokens
from rows import Conversation
from safeio.errors import UserError, require
from template import MARK, Chat, Message, common_start, decode
