"""A model folder's tokenizer files: read as transformers reads them, and written with what was trained."""

from puretune.vocab.adding import with_tokens
from puretune.vocab.folder import as_trained, open_chat, pad_id, stop_ids
from puretune.vocab.settings import Files, check
