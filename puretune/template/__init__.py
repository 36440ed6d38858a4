"""A `Chat`: a model's tokenizer together with its chat template, which runs unchanged in a sandbox."""

from puretune.template.chat import MARK, Chat, common_start, decode, encode, load_tokenizer, make_chat, vocabulary
from puretune.template.sandbox import Message, Render
