"""A conversation or plain text to tokens and targets, by the model's own, unchanged chat template."""

from puretune.chat.marking import mark
from puretune.chat.plain import mark_text, windows
from puretune.chat.tokens import Marked, tokenize
