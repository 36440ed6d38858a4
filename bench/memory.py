"""Peak memory against the length of a row, with a 150,000-token vocabulary, with and without --remat.

    python bench/memory.py

The model is a random 8-block Llama of width 128, so that the logits would dwarf everything else if they were held.
"""

import tempfile
from pathlib import Path

import harness
import transformers

from puretune import hf

with tempfile.TemporaryDirectory() as folder:
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 8}
    config = transformers.AutoConfig.for_model("llama", vocab_size=150_000, max_position_embeddings=8192, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name, content in hf.open_source(hf.ModelConfig("scratch")).files.items():
        if name.startswith("tokenizer"):
            Path(folder, name).write_bytes(content)
    Path(folder, "a.txt").write_text("A byte is a token. " * 1000)
    rows = []
    for length in (1024, 2048, 4096, 8192):
        flags = f"--model.source {folder} --data.train {folder}/a.txt --data.no-shuffle --data.max-len {length} "
        flags += "--batch-size 1 --max-steps 1 --dtype float32"
        peaks = [harness.run_ours([*flags.split(), option])["peak_gb"] for option in ("--remat", "--no-remat")]
        row = {"tokens": length, "peak GB, --remat": f"{peaks[0]:.2f}", "without": f"{peaks[1]:.2f}"}
        rows.append(row | {"the logits alone would take": f"{length * 150_000 * 4 / 1e9:.2f}"})
    harness.table(rows)
