"""Granite: Llama with multipliers on the embeddings, the attention scores, each residual branch and the logits."""

from dataclasses import replace
from functools import partial

from families import Config, llama, setting
from layers.decoder import Arch, Block


def _block(config: Config, arch: Arch, i: int) -> Block:
    attention = replace(llama.attention(arch, i), scale=setting(config, "attention_multiplier", float, 1.0))
    branch_scale = setting(config, "residual_multiplier", float, 1.0)
    return replace(llama.block(arch, i), mixer=attention, branch_scale=branch_scale)


def describe(config: Config) -> Arch:
    return replace(
        llama.describe(config),
        embed_scale=setting(config, "embedding_multiplier", float, 1.0),
        logit_scale=1 / setting(config, "logits_scaling", float, 1.0),
        block=partial(_block, config),
    )
