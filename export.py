"""Export a checkpoint or an adapter as a Hugging Face folder. A LoRA checkpoint also gives a PEFT adapter.

python export.py --model runs/demo/checkpoints/best --out best-model
"""

from functools import partial
from pathlib import Path
from typing import Literal

import ckpt
from puretune.folder import check_replaceable
from puretune.hf import peft_folder
from puretune.hf.exports import export, merge_adapter, small_files, write_weights
from puretune.options.parsing import cli
from safeio import exit_on_user_error, explaining_failed_writes, recover, require, say

__all__ = ["small_files", "write_weights"]  # for a loop of your own, as in examples/minimal.py


def run(
    model: Path, out: Path, dtype: Literal["float32", "bfloat16", "float16"] | None = None, ignore_history: bool = False
) -> None:
    """Export a checkpoint, or merge a PEFT adapter into its base.

    Args:
        model: A checkpoint folder, such as runs/demo/checkpoints/best, or an adapter's folder.
        out: The folder to write. A LoRA checkpoint's adapter goes beside it, as OUT-adapter.
        dtype: The type of the exported weights. None: the source's, or float32 if rounding would lose the update.
        ignore_history: Merge an adapter into its base as that is now, even if it was trained on other or 4-bit weights.
    """
    out = out.resolve()
    folders, adapter_out = [out], out.with_name(f"{out.name}-adapter")
    if peft_folder.is_adapter(model):
        adapter = peft_folder.read(str(model.resolve()), model.resolve())
        base, write = adapter.base, partial(merge_adapter, adapter, out, dtype, ignore_history)
    else:
        problem = ckpt.damage(model)
        require(not problem, f"{model} is not a whole checkpoint: {problem}")
        require(not ignore_history, "--ignore-history is for an adapter's folder; a checkpoint is exported as trained")
        base, write = ckpt.read_info(model)["base"], partial(export, model, out, adapter_out, dtype)
        folders += [adapter_out] if peft_folder.can_hold(model) else []
    needed = [Path(path).expanduser().resolve() for path in (model, base) if path]
    for folder in folders:
        require(folder not in needed, f"--out {out} would replace {model} or its base")
        recover(folder)
        check_replaceable(folder)
    with explaining_failed_writes(out, lambda: f"{model}, and any earlier export, are untouched."):
        write()
    say(f"Wrote {' and '.join(map(str, folders))}")


def main() -> None:
    with exit_on_user_error():
        cli(run)


if __name__ == "__main__":
    main()
