"""Tiny models, data and ways to run, for all the tests."""

import copy
import importlib.util
import json
import os
import random
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import kit_fork
import tokenizers
import torch
from kit_families import NEWER
from safetensors.torch import load_file

import train

ROOT = Path(__file__).resolve().parent.parent
HF_HOME = os.environ.get("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser()))
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "runs", "sleeps", "the", "a", "quickly", "why", "seven", "é", "猫"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True, "pad_token_id": 2, "rope_theta": 300.0}),
    "llama3": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_theta": 500.0}
        | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    ),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    **NEWER,
}
UNSUPPORTED = {"starcoder2": ("starcoder2", {})}


def make_tokenizer(special=(), template=CHATML, add_bos=False):
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=301,
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS) + " user assistant system\n\n"], trainer)
    backend.add_special_tokens(list(special))
    if add_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


def auto_class(config):
    import transformers

    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def save_model(family, folder, **changes):
    """Weights are large, and norms are not 1, so that a wrong RoPE or norm shows."""
    import transformers

    kind, settings = copy.deepcopy((FAMILIES | UNSUPPORTED)[family])
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 50, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 301, "bos_token_id": 0, "eos_token_id": 2}
    if "text_config" in settings:
        settings["text_config"], sizes = sizes | settings["text_config"], {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | settings | changes)
    model = auto_class(config).from_config(config)
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for weight in [*model.parameters(), *scalars]:
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="40KB" if family == "mistral" else "1GB")
    make_tokenizer().save_pretrained(folder)
    return folder


def reference(folder, **options):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type in NEWER:  # only the plain kernels have caps on scores, and take experts of any size
        options |= {"attn_implementation": "eager", "experts_implementation": "eager"}
    loaded = auto_class(config).from_pretrained(folder, dtype=torch.float32, **options)
    for layer in (loaded[0] if options.get("output_loading_info") else loaded).modules():
        if type(layer).__name__ == "Linear4bit":
            layer.forward = partial(_four_bit_linear, layer)
    return loaded


@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its plain code anew for each shape
def dequantized(codes, state):
    """By bitsandbytes' plain code. With AVX-512, its native kernel is wrong on rows that end within a block."""
    from bitsandbytes import functional
    from bitsandbytes.backends.default.ops import _dequantize_4bit_compute

    scales = (
        functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    )
    codes = codes.view(torch.uint8).flatten()
    return _dequantize_4bit_compute(codes, scales, state.code, state.blocksize, state.shape, torch.float32)


def _four_bit_linear(layer, x):
    """The layer's own `forward` would also repack it for a bfloat16 kernel, on a CPU that has one."""
    return torch.nn.functional.linear(x, dequantized(layer.weight.data, layer.weight.quant_state), layer.bias)


def chat_rows(count, seed=0):
    rng = random.Random(seed)

    def turn(role):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(1, 9)))}

    system = {"role": "system", "content": "the cat runs quickly"}
    return [
        {"messages": [system] * (i % 3 > 0) + [turn(role) for role in ["user", "assistant"] * rng.randint(1, 2)]}
        for i in range(count)
    ]


def write_rows(path, rows, seed=0):
    rows = chat_rows(rows, seed) if isinstance(rows, int) else rows
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(*flags, hooks=(), **parts):
    return train.train(train.parse([str(flag) for flag in flags]), hooks, **parts)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(*flags, script="train.py", ranks=1, launcher=()):
    if ranks > 1 or launcher:
        launcher = launcher or ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *launcher]
    return [sys.executable, *launcher, str(ROOT / script), *map(str, flags)]


def cli(*flags, status=0, env=(), script="train.py", ranks=1, launcher=()):
    """In processes of its own. A new Python, or torchrun itself, is started only where that could matter."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | dict(env)
    is_read_at_start = any(name.startswith(("PYTHON", "TORCH", "OMP")) for name in dict(env))
    if is_read_at_start or launcher or status not in ((0, 1, 2) if ranks == 1 else (0,)):
        words = command(*flags, script=script, ranks=ranks, launcher=launcher)
        done = subprocess.run(words, capture_output=True, text=True, timeout=300, env=environment)
    else:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        group |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
        each = [environment | group | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks)]
        done = kit_fork.run([str(ROOT / script), *map(str, flags)], each if ranks > 1 else [environment], timeout=300)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def curve(out, name="train/loss"):
    """A metric by step. No step may have it twice."""
    found = [(line["step"], line[name]) for line in lines(Path(out, "metrics.jsonl")) if name in line]
    assert len(found) == len(dict(found))
    return dict(found)


def weights(out):
    return {k: v for path in Path(out, "export").glob("*.safetensors") for k, v in load_file(path).items()}


def assert_identical(a, b):
    assert weights(a) and weights(a).keys() == weights(b).keys()
    assert all(torch.equal(tensor, weights(b)[name]) for name, tensor in weights(a).items())
    assert curve(a) == curve(b)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in Path(folder).rglob("*")}


def at(step, answer, name="post_training_step"):
    """A hook that gives an answer, or calls a function, at one event of one step."""

    def hook(event):
        if (event.name, event.step) == (name, step):
            return answer() if callable(answer) else answer
        return None

    return hook


def write_hook(body, name="hook.py"):
    header = "import os, signal, time, pathlib\nimport hooks\ndef hook(event):\n"
    Path(name).write_text(header + "".join(f"    {line}\n" for line in body.strip().splitlines()))
    return f"{name}:hook"
