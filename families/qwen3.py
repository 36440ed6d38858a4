"""Qwen3: Qwen2 with a norm on each head's queries and keys, in place of the biases."""

from dataclasses import replace

from families import Config, llama, qwen2
from layers.decoder import Arch


def describe(config: Config) -> Arch:
    config = qwen2.DEFAULTS | {"head_dim": 128} | config
    biased = llama.attention_biases(config)
    return replace(llama.plain(config), windows=qwen2.windows(config), biased=biased, qk_norm=True)
