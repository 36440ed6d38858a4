"""Turns a conversation or plain text into tokens and targets, with the model's own, unchanged chat template."""

from puretune.chat.replies import mark
from puretune.chat.tokens import Marked, mark_text, tokenize, windows
