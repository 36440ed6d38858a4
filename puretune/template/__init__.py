"""A tokenizer and its chat template, run unchanged in a sandbox; and how that template ends a reply."""

from puretune.template.chat import MARK, PLAIN_TEMPLATE, Chat, common_start, decode, encode, make_chat, vocabulary
from puretune.template.sandbox import Message, Render
