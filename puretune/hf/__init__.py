"""Models as Hugging Face stores them: where one comes from, and how it becomes stages. export.py goes back."""

from puretune.hf.fingerprints import fingerprint, fingerprint_like
from puretune.hf.network import Model, decoder, load_weights, logit_stage
from puretune.hf.opening import ModelConfig, from_checkpoint, open_source
from puretune.hf.source import Read, Source, open_chat, stop_ids
