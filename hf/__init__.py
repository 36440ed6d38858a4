"""Models as Hugging Face stores them: where one comes from, and how it becomes stages. export.py goes back."""

from grad import Stage
from hf.fingerprints import fingerprint, fingerprint_like
from hf.network import Model, decoder, logit_stage
from hf.opening import ModelConfig, from_checkpoint, open_source
from hf.source import Read, Source, open_chat, stop_ids
from safeio.errors import UserError, require
from template import Chat, make_chat
