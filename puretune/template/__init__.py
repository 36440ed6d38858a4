"""A `Chat`: a model's tokenizer together with its chat template, which runs unchanged in a sandbox."""

from puretune.template.chat import Chat, decode, encode, load_tokenizer, make_chat, vocabulary, with_variables
from puretune.template.dialects import MARK
from puretune.template.sandbox import Message, Render
