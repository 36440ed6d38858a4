"""Turn a record of any usual shape into one form: OpenAI-style messages with their tools, or plain text.

One rule holds throughout: every value reaches a message, or has a meaning that docs/data.md gives, or is reported.
To keep that rule, the code takes each key that it uses from a `Keys`, and reports the keys that are left.
"""

from puretune.rows.columns import Conversation
from puretune.rows.shapes import Fields, is_known, parse, prompt_as_text, prompt_of, question_of
from puretune.rows.values import Hidden, hidden
