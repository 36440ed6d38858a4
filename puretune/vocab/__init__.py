"""A model folder's tokenizer files: read as transformers reads them, and written back as they were trained."""

from puretune.vocab.folder import as_trained, open_chat, pad_id, stop_ids
from puretune.vocab.tokenizer import with_tokens
