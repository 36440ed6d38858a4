"""speed.py for the newer families, on random weights. They borrow the default model's tokenizer and template.

python bench/family_speed.py FILE [--models qwen3.5 gemma3 qwen3-moe] [speed.py's flags]
"""

import argparse
import subprocess
import sys
import tempfile
from typing import Any

import harness
import torch
import transformers

from puretune import options

MODELS: dict[str, dict[str, Any]] = {
    # Qwen3.5-0.8B, with 4 of its 24 layers: three of the delta rule and one of attention.
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    # Gemma 3 270M, whole.
    "gemma3": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    # Two layers of Qwen3-30B-A3B at half its width, with a quarter of its experts.
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "moe_intermediate_size": 768,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}


def save(name: str, folder: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.Config().model.source)
    tokens = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(**MODELS[name], **tokens, tie_word_embeddings=True)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    args, flags = parser.parse_known_args()
    for name in args.models:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            save(name, folder)
            speed = [sys.executable, str(harness.ROOT / "bench" / "speed.py"), args.file]
            subprocess.run([*speed, "--model.source", folder, *flags], check=True)


if __name__ == "__main__":
    main()
