"""Models as Hugging Face stores them: finding one, turning it into stages, and exporting it again."""

from puretune.hf.network import Model, decoder, load_weights, logit_stage
from puretune.hf.opening import ModelConfig, open_source
from puretune.hf.source import Read, Source, fingerprint, fingerprint_like, open_chat
