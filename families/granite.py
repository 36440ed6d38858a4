"""Granite: Llama with multipliers on the embeddings, the attention scores, each residual branch and the logits."""

from dataclasses import replace

from families import Config, llama, setting
from layers.decoder import Arch, Block


def describe(config: Config) -> Arch:
    def block(arch: Arch, i: int) -> Block:
        usual = llama.block(arch, i, scale=setting(config, "attention_multiplier", float, 1.0))
        return replace(usual, branch_scale=setting(config, "residual_multiplier", float, 1.0))

    embed_scale = setting(config, "embedding_multiplier", float, 1.0)
    logit_scale = 1 / setting(config, "logits_scaling", float, 1.0)
    return replace(llama.describe(config), embed_scale=embed_scale, logit_scale=logit_scale, block=block)
