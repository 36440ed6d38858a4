"""GPT-2: learned positions, LayerNorm, one matrix for queries, keys and values, no gate, and transposed matrices."""

from families import Config, layer_count, setting
from layers.attention import Attention
from layers.decoder import Arch, Block
from layers.mlp import Mlp
from layers.norm import Norm

NAMES = {
    "embed": "transformer.wte",
    "position": "transformer.wpe",
    "block": "transformer.h",
    "attn_norm": "ln_1",
    "qkv": "attn.c_attn",
    "o": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "norm": "transformer.ln_f",
    "head": "lm_head",
}
_DEFAULTS = {"n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}


def block(arch: Arch, i: int) -> Block:
    attention = Attention(arch.heads, arch.kv_heads, arch.head_size, arch.windows[i], fused=True, biased=arch.biased)
    mlp = Mlp(arch.mlp_width, arch.activation, gated=False, biased=arch.biased)
    return Block(attention, mlp, Norm(arch.eps, centered=True), transposed=True)


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    width, heads = setting(config, "n_embd", int), setting(config, "n_head", int)
    return Arch(
        vocab=setting(config, "vocab_size", int),
        width=width,
        mlp_width=setting(config, "n_inner", int, 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        windows=(None,) * layer_count(config, "n_layer"),
        context=setting(config, "n_positions", int),
        eps=setting(config, "layer_norm_epsilon", float, 1e-5),
        activation=setting(config, "activation_function", str, "gelu_new"),
        tied=setting(config, "tie_word_embeddings", bool, True),
        gpt2=True,
        biased=("qkv", "o", "up", "down"),
        block=block,
        names=NAMES,
    )
