"""A record in any of the usual shapes to one form: OpenAI-style messages with their tools, or plain text.

One rule holds throughout: every value reaches a message, or has a meaning that docs/data.md gives, or is reported.
The readers keep it by taking each key that they use from a `Keys`, and reporting what is left.
"""

from puretune.rows.shapes import Conversation, Fields, is_known, parse, unused_columns
