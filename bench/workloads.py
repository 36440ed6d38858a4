"""Published models' sizes, rows of known shapes, and transformers on them: what simulate.py and device.py share."""

from typing import Any

import harness  # noqa: F401  (it puts the checkout on the path)
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import pack

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA |= {"rope_theta": 5e5, "max_position_embeddings": 8192, "tie_word_embeddings": False}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers")
MODELS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": _LLAMA | dict(zip(_SIZES, (4096, 14336, 32), strict=True)),
    "Qwen3-8B": _LLAMA
    | dict(zip(_SIZES, (4096, 12288, 36), strict=True))
    | {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "rope_theta": 1e6},
    "Llama-3.2-1B": _LLAMA | dict(zip(_SIZES, (2048, 8192, 16), strict=True)) | {"tie_word_embeddings": True},
}
_QWEN3 = MODELS["Qwen3-8B"]
MODELS["Qwen3.5-4B"] = dict(zip(_SIZES, (2560, 9216, 32), strict=True)) | {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
MODELS["gpt-oss-20b"] = dict(zip(_SIZES, (2880, 2880, 24), strict=True)) | {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_attention_heads": 64,
    "num_local_experts": 32,
}
MODELS["Qwen3-30B-A3B"] = _QWEN3 | dict(zip(_SIZES, (2048, 6144, 48), strict=True))
MODELS["Qwen3-30B-A3B"] |= {"model_type": "qwen3_moe", "num_key_value_heads": 4, "norm_topk_prob": True}
MODELS["Qwen3-30B-A3B"] |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_1_7B = _QWEN3 | dict(zip(_SIZES, (2048, 6144, 28), strict=True))
QWEN3_1_7B |= {"num_attention_heads": 16, "tie_word_embeddings": True}
SMALL = MODELS["Qwen3-8B"] | dict(zip(_SIZES, (64, 128, 2), strict=True))
SMALL |= {"vocab_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}

# Each is 4,096 computed tokens. A group is a prefix's length, and how many tokens each of its rows adds to it.
SHAPES: dict[str, list[tuple[int, list[int]]]] = {
    "even": [(0, [2048, 2048])],
    "mixed": [(0, [1400, 900, 620, 410, 280, 190, 130, 80, 50, 36])],
    "tool calls": [(1900, [68] * 12 + [69] * 20)],
    "GRPO": [(256, [96] * 8)] * 4,
}


def rows(shape: str, vocab: int, shrink: int = 1) -> list[pack.Row]:
    """Random tokens. The second half of a row is trained, or all that follows a shared prefix."""
    generator, made = np.random.default_rng(0), list[pack.Row]()
    for shared, lengths in SHAPES[shape]:
        prefix = generator.integers(vocab, size=shared // shrink)
        for length in lengths:
            own = generator.integers(vocab, size=max(length // shrink, 1) + 1)  # the last is only a target
            own[0] = len(made)  # so that nothing more is shared by chance
            ids = np.concatenate([prefix, own])
            first_target = len(prefix) + 1 if shared else len(ids) // 2
            made.append(pack.Row([pack.Tokens(ids, np.arange(len(ids)) >= first_target)]))
    return made


def _padding_free(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any) -> tuple[Tensor, None]:
    """What transformers does with flash_attention_2, on the copy of that kernel that PyTorch has. Sinks are free."""
    q, k, v = (x[0].transpose(0, 1).to(v.dtype) for x in (q, k, v))  # under autocast, RoPE leaves float32
    offsets, longest = given["cu_seq_lens_q"], given["max_length_q"]
    plan = offsets, offsets, longest, longest, 0.0, True, False
    window = given.get("sliding_window")
    options = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward(q, k, v, *plan, scale=given["scaling"], **options)[0][None], None


def peer(config: dict[str, Any], lora: bool, remat: bool, device: torch.device, dtype: torch.dtype) -> Any:
    """transformers at its leanest: all its weights, PEFT's too, have `dtype`."""
    import peft
    import transformers

    transformers.AttentionInterface.register("padding_free", _padding_free)
    has_flash = device.type == "meta" or (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8)
    attention = "padding_free" if has_flash else "sdpa"
    with device:
        settings = transformers.AutoConfig.for_model(**config)
        net = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation=attention, dtype=dtype)
        if lora:
            linears = {name.split(".")[-1] for name, one in net.named_modules() if isinstance(one, torch.nn.Linear)}
            adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules=sorted(linears - {"lm_head"}))
            net = peft.get_peft_model(net, adapters, autocast_adapter_dtype=False)
            for weight in net.parameters():  # on the meta device, PEFT leaves its own in float32 whatever it is asked
                weight.data = weight.data.to(dtype)
    if remat:
        net.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    return net.train()


def peer_batches(given: list[pack.Row], budget: int, device: torch.device) -> list[dict[str, Any]]:
    """Whole rows end to end, `budget` tokens at a time, with logits only for the targets."""
    groups: list[list[pack.Tokens]] = [[]]
    for (sequence,) in (row.sequences for row in given):
        if groups[-1] and sum(len(ids) - 1 for ids, _ in [*groups[-1], sequence]) > budget:
            groups.append([])
        groups[-1].append(sequence)
    batches = []
    for group in groups:
        lengths = [len(ids) - 1 for ids, _ in group]
        arrays = {
            "input_ids": np.concatenate([ids[:-1] for ids, _ in group])[None],
            "position_ids": np.concatenate([np.arange(length) for length in lengths])[None],
            "logits_to_keep": np.flatnonzero(np.concatenate([trained[1:] for _, trained in group])),
            "targets": np.concatenate([ids[trained] for ids, trained in group]),
            "cu_seq_lens_q": np.cumsum([0, *lengths], dtype=np.int32),
        }
        tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        batches.append(tensors | {"max_length_q": max(lengths), "lengths": lengths})
    return batches


def peer_loss(net: Any, batch: dict[str, Any]) -> Tensor:
    inputs = {name: value for name, value in batch.items() if name not in ("targets", "lengths")}
    logits = net(**inputs, use_cache=False).logits[0]
    return F.cross_entropy(logits.float(), batch["targets"], reduction="sum")
