"""Memory under LoRA with and without --model.quantize nf4: measured on a random model, and counted for Qwen3-8B.

    python bench/quantized.py [--layers 22] [--tokens 64] [--dtype auto]

The random model has TinyLlama's sizes, and 1.1 billion weights with its 22 layers.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent))  # it is also loaded as a file of hooks

import harness
import torch

import families
import model
from puretune import hf
from hooks import Event
from puretune.capacity.counting import placeholders
from puretune.hf import exports
from puretune.hf.changes import in_four_bits

LORA = model.LoraConfig(rank=16)
RANDOM = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


def peak_so_far(event: Event) -> dict[str, float] | None:
    return {"peak_gb": harness.peak_gb()} if event.name == "pre_training_step" else None


def write_random_model(folder: Path, config: dict[str, Any]) -> None:
    shapes = model.layout(families.from_config(config), model.LoraConfig())[1]
    weights = ((name, model.initial(name, shape, 0)) for name, shape in shapes.items())
    exports.write_weights(weights, folder, torch.bfloat16, limit=2**26)
    files = hf.open_source(hf.ModelConfig("scratch")).files | {"config.json": json.dumps(config).encode()}
    for name, content in files.items():
        (folder / name).write_bytes(content)


def measure(folder: Path, tokens: int, dtype: str, quantize: str) -> harness.Result:
    (folder / "a.txt").write_text("A byte is a token. " * tokens)
    flags = f"--model.source {folder} --model.quantize {quantize} --lora.rank {LORA.rank} --dtype {dtype} "
    flags += f"--data.train {folder}/a.txt --data.max-len {tokens} --batch-size 1 --max-steps 2 "
    result = harness.run_ours([*flags.split(), "--hooks", f"{__file__}:peak_so_far", f"{harness.__file__}:clock"])
    loaded, stepped = (metrics["train/peak_gb"] for metrics in result["steps"])
    return {
        "--model.quantize": quantize,
        "peak GB, loaded": f"{loaded:.2f}",
        "after a step": f"{stepped:.2f}",
        "after the export": f"{result['peak_gb']:.2f}",
        "seconds a step": f"{result['steps'][-1]['train/step_seconds']:.1f}",
    }


def count(config: dict[str, Any], quantize: bool) -> harness.Result:
    """The bytes of the very objects that a run would hold, made on the meta device."""
    scratch = hf.open_source(hf.ModelConfig("scratch"))
    shapes = model.layout(families.from_config(config), model.LoraConfig())[1]
    source = scratch._replace(files={"config.json": json.dumps(config).encode()}, shapes=shapes)
    net = hf.decoder(in_four_bits(source) if quantize else source, LORA)
    held = placeholders(net, net.shapes, torch.bfloat16)
    in_blocks = [held[name] for name in shapes if ".layers." in name]
    blocks, in_bfloat16 = sum(weight.nbytes for weight in in_blocks), sum(2 * weight.numel() for weight in in_blocks)
    others = sum(held[name].nbytes for name in shapes) - blocks
    adapters = sum(16 * held[name].numel() for name in held.keys() - shapes.keys())  # with gradients and moments
    unpacked = 3 * in_bfloat16 / config["num_hidden_layers"] * quantize  # in the backward pass; see grad._tape
    parts = {"blocks": blocks, "embedding and head": others, "adapters": adapters, "unpacked": unpacked}
    gigabytes = {name: f"{size / 1e9:.2f}" for name, size in {**parts, "in all": sum(parts.values())}.items()}
    return {"4 bits": quantize, "blocks over bfloat16": f"{blocks / in_bfloat16:.3f}", **gigabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    harness.table([count(QWEN3_8B, quantize) for quantize in (False, True)])
    with tempfile.TemporaryDirectory() as name:
        write_random_model(Path(name), {**RANDOM, "num_hidden_layers": options.layers})
        harness.table([measure(Path(name), options.tokens, options.dtype, kind) for kind in ("None", "nf4")])


if __name__ == "__main__":
    main()
