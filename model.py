"""The decoder as pure stages over a dict of tensors: embed, one stage for each block, head. LoRA lives here too.

One decoder serves Llama, Mistral, Qwen2, Qwen3 and GPT-2; an `Arch` says which. Weights keep their Hugging Face names.

Shapes: T tokens computed, N targets, D width, V vocabulary, H heads, K head size, S sequences, Q queries, L keys.
"""

import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from grad import Batch, Params, Stage
from safeio.errors import require

Shapes = dict[str, tuple[int, ...]]
_VOCABULARY_BLOCK = 2048


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters."""

    rank: int = 0
    """Rank of the adapters; 0 trains every weight instead."""
    alpha: float | None = None
    """An adapter's output is scaled by alpha / rank. None: twice the rank."""
    targets: tuple[str, ...] = ()
    """Projections to adapt, such as q_proj v_proj. None given: all of a block's."""

    def __post_init__(self) -> None:
        require(self.rank >= 0, "--lora.rank cannot be negative")
        require(self.alpha is None or self.alpha > 0, "--lora.alpha must be above 0")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


@dataclass(frozen=True)
class Arch:
    vocab: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each block, how far back attention sees
    context: int
    eps: float
    activation: str
    tied: bool
    gpt2: bool = False  # LayerNorm, learned positions, one qkv matrix, no gate, matrices stored as (in, out)
    biased: tuple[str, ...] = ()  # projections with a bias
    qk_norm: bool = False
    rope_base: float = 10000.0
    rope_llama3: tuple[float, float, float, float] | None = None  # factor, low, high, original context
    padding_id: int | None = None


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}

# What the stages call a module -> its Hugging Face name.
_LLAMA_NAMES = {
    **{"embed": "model.embed_tokens", "block": "model.layers", "norm": "model.norm"},
    **{"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GPT2_NAMES = {
    **{"embed": "transformer.wte", "position": "transformer.wpe", "block": "transformer.h", "norm": "transformer.ln_f"},
    **{"attn_norm": "ln_1", "qkv": "attn.c_attn", "o": "attn.c_proj"},
    **{"mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
}


def layout(arch: Arch, lora: LoraConfig) -> tuple[list[dict[str, str]], Shapes]:
    """For each stage, what it calls its weights -> their names in the model; and every weight's shape."""
    hf, shapes = _GPT2_NAMES if arch.gpt2 else _LLAMA_NAMES, {}
    width, q, kv = arch.width, arch.heads * arch.head_size, arch.kv_heads * arch.head_size

    def module(local: str, name: str, **parts: tuple[int, ...]) -> dict[str, str]:
        suffixes = {part: f"{part}.weight" if part.startswith("lora") else part for part in parts}
        shapes.update({f"{name}.{suffixes[part]}": shape for part, shape in parts.items()})
        return {f"{local}.{part}": f"{name}.{suffixes[part]}" for part in parts}

    def norm(local: str, prefix: str = "", size: int = width) -> dict[str, str]:
        return module(local, prefix + hf[local], weight=(size,), **({"bias": (size,)} if arch.gpt2 else {}))

    def linear(local: str, prefix: str, inputs: int, outputs: int) -> dict[str, str]:
        parts: Shapes = {"weight": (inputs, outputs) if arch.gpt2 else (outputs, inputs)}
        if local in arch.biased:
            parts["bias"] = (outputs,)
        if lora.rank and (not lora.targets or hf[local].split(".")[-1] in lora.targets):
            parts |= {"lora_A": (lora.rank, inputs), "lora_B": (outputs, lora.rank)}
        return module(local, prefix + hf[local], **parts)

    linears = {"qkv": (width, 3 * q)} if arch.gpt2 else {"q": (width, q), "k": (width, kv), "v": (width, kv)}
    linears |= {"o": (q, width), "up": (width, arch.mlp_width), "down": (arch.mlp_width, width)}
    linears |= {} if arch.gpt2 else {"gate": (width, arch.mlp_width)}
    known = sorted({hf[local].split(".")[-1] for local in linears})
    require(set(lora.targets) <= set(known), f"--lora.targets: this model's projections are {', '.join(known)}")

    names = [module("embed", hf["embed"], weight=(arch.vocab, width))]
    if arch.gpt2:
        names[0] |= module("position", hf["position"], weight=(arch.context, width))
    for i in range(len(arch.windows)):
        prefix = f"{hf['block']}.{i}."
        names.append(norm("attn_norm", prefix) | norm("mlp_norm", prefix))
        for local, (inputs, outputs) in linears.items():
            names[-1] |= linear(local, prefix, inputs, outputs)
        if arch.qk_norm:
            names[-1] |= norm("q_norm", prefix, arch.head_size) | norm("k_norm", prefix, arch.head_size)
    names.append(norm("norm") | module("head", hf["embed"] if arch.tied else "lm_head", weight=(arch.vocab, width)))
    return names, shapes


def initial(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """A fresh weight: a function of its name and the seed, so every process draws the same one."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if "lora_B" in name or name.endswith("bias"):
        return torch.zeros(shape)
    if "lora_A" in name:  # as PEFT draws it
        return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])
    return torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape, generator=generator)


def _linear(arch: Arch, lora_scale: float, p: Params, name: str, x: Tensor) -> Tensor:
    weight = p[f"{name}.weight"]
    y = F.linear(x, weight.T if arch.gpt2 else weight, p.get(f"{name}.bias"))
    if f"{name}.lora_A" in p:
        y = torch.addmm(y, F.linear(x, p[f"{name}.lora_A"]), p[f"{name}.lora_B"].T, alpha=lora_scale)
    return y


def _norm(arch: Arch, p: Params, name: str, x: Tensor) -> Tensor:
    if arch.gpt2:
        return F.layer_norm(x, x.shape[-1:], p[f"{name}.weight"], p[f"{name}.bias"], arch.eps)
    return F.rms_norm(x, x.shape[-1:], p[f"{name}.weight"], arch.eps)


@cache
def _rope_frequencies(arch: Arch, device: torch.device) -> Tensor:
    frequency = 1.0 / arch.rope_base ** (torch.arange(0, arch.head_size, 2).float() / arch.head_size)
    if arch.rope_llama3:  # slow waves are stretched by `factor`, fast ones are kept, and those between are blended
        factor, low, high, context = arch.rope_llama3
        kept = ((context * frequency / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequency = kept * frequency + (1 - kept) * frequency / factor
    return torch.cat([frequency, frequency]).to(device)


def _rotate(x_THK: Tensor, cos_T1K: Tensor, signed_sin_T1K: Tensor) -> Tensor:
    return torch.addcmul(x_THK * cos_T1K, x_THK.roll(x_THK.shape[-1] // 2, -1), signed_sin_T1K)


def _attention_inputs(arch: Arch, lora_scale: float, p: Params, x_TD: Tensor, angles_TK: Tensor) -> list[Tensor]:
    linear, x_TD = partial(_linear, arch, lora_scale, p), _norm(arch, p, "attn_norm", x_TD)
    qkv = linear("qkv", x_TD).chunk(3, -1) if arch.gpt2 else [linear(name, x_TD) for name in "qkv"]
    q, k, v = (x.unflatten(-1, (-1, arch.head_size)) for x in qkv)
    if arch.qk_norm:
        q, k = _norm(arch, p, "q_norm", q), _norm(arch, p, "k_norm", k)
    if arch.gpt2:
        return [q, k, v]
    sin_left, sin_right = angles_TK.sin().chunk(2, -1)
    cos, sin = (wave[:, None].to(q.dtype) for wave in (angles_TK.cos(), torch.cat([-sin_left, sin_right], -1)))
    return [_rotate(q, cos, sin), _rotate(k, cos, sin), v]


def _sdpa(q_SQHK: Tensor, k_SLHK: Tensor, v_SLHK: Tensor, positions_SQ: Tensor | None, window: int | None) -> Tensor:
    """Attention for queries at the given positions (None: 0, 1, 2, ...) over keys at positions 0, 1, 2, ..."""
    q, k, v = (x.transpose(1, 2) for x in (q_SQHK, k_SLHK, v_SLHK))
    mask = None
    if positions_SQ is not None or (window and window < k.shape[2]):
        keys_L = torch.arange(k.shape[2], device=q.device)
        queries_SQ1 = (keys_L[None] if positions_SQ is None else positions_SQ)[..., None]
        mask = keys_L <= queries_SQ1
        mask = (mask & (keys_L > queries_SQ1 - window) if window else mask)[:, None]
    if q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # Flash attention takes neither; the memory-efficient kernel does, but wants a key head for each query head.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1])
    return rearrange(out, "s h q k -> (s q) (h k)")


def _attend_packed(q_THK: Tensor, k_THK: Tensor, v_THK: Tensor, batch: Batch, window: int | None) -> Tensor:
    """Gather each sequence's keys and values, its shared prefix among them: one batched call for each length group."""
    groups = batch["groups"]
    queries = q_THK.index_select(0, batch["queries"]).split([s * q for s, q, _, _ in groups])
    keys, values = (x.index_select(0, batch["keys"]).split([s * n for s, _, n, _ in groups]) for x in (k_THK, v_THK))
    outputs = [
        _sdpa(q.unflatten(0, (s, -1)), k.unflatten(0, (s, -1)), v.unflatten(0, (s, -1)), positions, window)
        for (s, _, _, positions), q, k, v in zip(groups, queries, keys, values, strict=True)
    ]
    return torch.cat(outputs).index_select(0, batch["outputs"])


def _attend_cached(q_THK: Tensor, k_THK: Tensor, v_THK: Tensor, batch: Batch, window: int | None, i: int) -> Tensor:
    """Decoding: write the new keys and values into block i's cache, and attend to all that it holds."""
    count, capacity, filled = batch["cache_shape"]
    positions_SQ = batch["positions"].view(count, -1)
    if i not in batch["cache"]:
        batch["cache"][i] = [k_THK.new_zeros(count, capacity, *k_THK.shape[1:]) for _ in "kv"]
    for cached, new in zip(batch["cache"][i], (k_THK, v_THK), strict=True):
        cached[torch.arange(count, device=new.device)[:, None], positions_SQ] = new.unflatten(0, (count, -1))
    keys, values = (cached[:, :filled] for cached in batch["cache"][i])
    return _sdpa(q_THK.unflatten(0, (count, -1)), keys, values, positions_SQ, window)


def _after_attention(arch: Arch, lora_scale: float, p: Params, x_TD: Tensor, attended: Tensor) -> Tensor:
    linear = partial(_linear, arch, lora_scale, p)
    x_TD = x_TD + linear("o", attended)
    y_TD, activation = _norm(arch, p, "mlp_norm", x_TD), ACTIVATIONS[arch.activation]
    hidden = activation(linear("up", y_TD)) if arch.gpt2 else activation(linear("gate", y_TD)) * linear("up", y_TD)
    return x_TD + linear("down", hidden)


def embed(arch: Arch, p: Params, _: None, batch: Batch) -> Tensor:
    x_TD = F.embedding(batch["tokens"], p["embed.weight"], sparse=True)
    if arch.padding_id is not None:  # transformers gives this row no gradient as an input
        x_TD = torch.where((batch["tokens"] == arch.padding_id)[:, None], x_TD.detach(), x_TD)
    return x_TD + F.embedding(batch["positions"], p["position.weight"]) if arch.gpt2 else x_TD


def block(arch: Arch, i: int, halves: list[Any], p: Params, x_TD: Tensor, batch: Batch) -> Tensor:
    """Block i. Its two halves, before and after attention, work on each token alone."""
    before, after = halves
    q, k, v = before(p, x_TD, batch["positions"][:, None] * _rope_frequencies(arch, x_TD.device))
    attend = partial(_attend_cached, i=i) if "cache" in batch else _attend_packed
    attended = attend(q, k, v, batch, arch.windows[i])
    if i == len(arch.windows) - 1:  # from here on, only the positions that predict a target matter
        x_TD, attended = (x.index_select(0, batch["predictors"]) for x in (x_TD, attended))
    return after(p, x_TD, attended)


def logits(arch: Arch, p: Params, x_ND: Tensor, batch: Batch) -> Tensor:
    return F.linear(_norm(arch, p, "norm", x_ND), p["head.weight"]).float()


class _BlockwiseLogprobs(torch.autograd.Function):
    """log softmax(x W^T)[label], a block of the vocabulary at a time.

    On a CPU a block stays in the cache, and nothing else as large as the logits is made.
    """

    @staticmethod
    def forward(x_ND: Tensor, weight_VD: Tensor, labels_N: Tensor) -> tuple[Tensor, ...]:
        blocks = [rows @ x_ND.T for rows in weight_VD.split(_VOCABULARY_BLOCK)]
        peaks = torch.stack([block.amax(0) for block in blocks])
        sums = torch.stack([block.sub_(peak).exp_().sum(0) for block, peak in zip(blocks, peaks, strict=True)])
        log_total = (sums.log() + peaks).logsumexp(0)
        return (x_ND * weight_VD[labels_N]).sum(1) - log_total, (peaks - log_total).exp(), *blocks

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs, *outputs[1:])
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy_N: Tensor, *_: None) -> tuple[Tensor, Tensor | None, None]:
        x_ND, weight_VD, labels_N, to_probability, *blocks = ctx.saved_tensors
        dx_ND, dw_VD = dy_N[:, None] * weight_VD[labels_N], torch.empty_like(weight_VD)
        for i, block in enumerate(blocks):
            rows = slice(i * _VOCABULARY_BLOCK, (i + 1) * _VOCABULARY_BLOCK)
            dlogits = block * (-dy_N * to_probability[i])
            dx_ND.addmm_(dlogits.T, weight_VD[rows])
            if ctx.needs_input_grad[1]:
                dw_VD[rows].addmm_(dlogits, x_ND, beta=0)
        return dx_ND, dw_VD.index_add_(0, labels_N, dy_N[:, None] * x_ND) if ctx.needs_input_grad[1] else None, None


def head(arch: Arch, p: Params, x_ND: Tensor, batch: Batch) -> Tensor:
    """The log-probability of each target."""
    labels_N = batch["labels"][batch["chunk"]]
    if x_ND.is_cpu and x_ND.dtype == torch.float32:
        return _BlockwiseLogprobs.apply(_norm(arch, p, "norm", x_ND), p["head.weight"], labels_N)[0]
    return -F.cross_entropy(logits(arch, p, x_ND, batch), labels_N, reduction="none")


def _compile(half: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for any number of tokens. Attention stays outside, because its list of groups differs for each batch."""
    compiled = torch.compile(half, fullgraph=True)

    def call(p: Params, *tensors: Tensor) -> Any:
        if len(tensors[0]) == 1:  # the compiler would make a special case of it
            return half(p, *tensors)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(p, *tensors)

    return call


def stages(arch: Arch, lora: LoraConfig, max_logits: int = 2**25, compile: bool = False) -> list[Stage]:
    """The chain. The head makes at most `max_logits` numbers at a time."""
    first, *blocks, last = layout(arch, lora)[0]
    halves = [partial(half, arch, lora.scale) for half in (_attention_inputs, _after_attention)]
    compiled = [_compile(half) for half in halves] if compile else None
    chain = [Stage(partial(embed, arch), first)]
    for i, names in enumerate(blocks):
        fast = partial(block, arch, i, compiled) if compiled else None
        chain.append(Stage(partial(block, arch, i, halves), names, compiled=fast))
    return [*chain, Stage(partial(head, arch), last, chunk=max(max_logits // arch.vocab, 1))]


def flops(arch: Arch, lora: LoraConfig, trained: Iterable[str], remat: bool) -> Callable[[Batch], float]:
    """Count the matrix-product operations that training really spends on a micro-batch."""
    (_, *blocks, last), shapes = layout(arch, lora)
    trained = set(trained)

    def per_token(names: dict[str, str], forwards: int, only: tuple[str, ...] = ("",)) -> int:
        matrices = [name for local, name in names.items() if len(shapes[name]) == 2 and local.startswith(only)]
        return sum(2 * math.prod(shapes[name]) * (forwards + 1 + (name in trained)) for name in matrices)

    tail = per_token(blocks[-1], 1 + remat, ("o.", "gate.", "up.", "down."))
    token, target = sum(per_token(names, 1 + remat) for names in blocks) - tail, tail + per_token(last, 1)
    pair = 4 * arch.heads * arch.head_size * len(blocks) * (3 + remat)
    return lambda batch: token * len(batch["tokens"]) + target * len(batch["labels"]) + pair * batch["pairs"]
