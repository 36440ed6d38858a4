"""The cache of a reference model's log-probabilities."""

from pathlib import Path

import kit
import pytest
from kit_recipes import run

FORWARD_OPTIONS = [
    [],
    ["--lora.rank", 2],
    ["--lora.rank", 2, "--model.quantize", "nf4"],
    ["--lora.rank", 2, "--model.quantize", "nf4", "--lora.also-train", "*mlp*"],
    ["--model.freeze", "*norm*"],
    ["--model.add-tokens", "zebra"],
    ["--micro-tokens", 40],
    ["--remat"],
    ["--dtype", "float32"],
    ["--batch-size", 3],
]


@pytest.mark.slow
def test_a_reference_from_the_cache_has_the_bits_of_a_new_one_whatever_ran_before(setups):
    base = kit.save_model("llama", Path("base").resolve(), hidden_size=64, intermediate_size=64)
    flags = [*setups["dpo"], "--model.source", base, "--dtype", "bfloat16", "--max-steps", 1]
    for i, more in enumerate(FORWARD_OPTIONS):
        run("dpo", *flags, *more, "--out", f"warm{i}")
        run("dpo", *flags, *more, "--out", f"cold{i}", "--data.no-cache")
        for name in ("train/loss", "train/margin", "val/margin"):
            assert kit.curve(f"warm{i}", name) == kit.curve(f"cold{i}", name), more
        assert kit.curve(f"warm{i}", "train/margin")[1] == 0, more
