"""A model folder's tokenizer files: read as transformers reads them, and written with what was trained."""

from vocab._adding import with_tokens
from vocab._folder import as_trained, open_chat, pad_id, stop_ids
from vocab._settings import Files, check
