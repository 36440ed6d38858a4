"""A `Chat`: a model's tokenizer together with its chat template, which runs unchanged in a sandbox."""

from puretune.template.chat import MARK, Chat, decode, encode, load_tokenizer, make_chat, with_reasoning, with_variables
from puretune.template.sandbox import Message, Render
