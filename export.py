"""A checkpoint to a whole Hugging Face folder, and its LoRA weights to a PEFT adapter.

python export.py --model runs/demo/checkpoints/best --out best-model
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from safetensors.torch import save_file

import arch
import ckpt
import hf
import vocab
from safeio.atomic import atomic_folder, to_json, write_json
from safeio.errors import exit_on_user_error, require
from safeio.terminal import say
from safeio.text import read_json

STAMP = "puretune.json"  # marks a folder as ours to replace, and says which step it holds


def small_files(source: hf.Source, template: str | None, stops: list[int]) -> dict[str, bytes]:
    """The source's config and tokenizer, with the template and stop tokens that are being trained."""
    config = source.json("config.json")
    if config.get("model_type") in ("llama", "mistral", "qwen2", "qwen3"):  # as transformers 4 and 5 each read it
        rope = arch.rope(config)
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = None if rope["rope_type"] == "default" else scaling
    return vocab.as_trained(source.files | {"config.json": to_json(config).encode()}, template, stops)


def _write_weights(source: hf.Source, folder: Path, dtype: torch.dtype, limit: int) -> None:
    """A file's worth of weights is in memory at a time."""
    weights = ((name, source.read(name, slice(None)).to(dtype)) for name in source.shapes)
    shards, size = [], 0
    for i, group in enumerate(ckpt.in_files(weights, limit)):
        save_file(group, folder / str(i), {"format": "pt"})
        shards.append(list(group))
        size += sum(weight.nbytes for weight in group.values())
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for i, name in enumerate(names):
        (folder / str(i)).rename(folder / (name if len(shards) > 1 else "model.safetensors"))
    if len(shards) > 1:
        places = {weight: name for name, shard in zip(names, shards, strict=True) for weight in shard}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})


def _write_adapter(checkpoint: Path, info: dict[str, Any], folder: Path) -> None:
    stored = ckpt.tensors(checkpoint, "params/")
    weights = {f"base_model.model.{name}": ckpt.read(where) for name, where in stored.items()}
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    adapted = [name.removesuffix(".lora_A.weight") for name in stored if name.endswith(".lora_A.weight")]
    rank, kinds = stored[f"{adapted[0]}.lora_A.weight"].shape[0], sorted({name.split(".")[-1] for name in adapted})
    in_every_block = len(adapted) == sum(name.split(".")[-2] in kinds for name in info["shapes"])
    base, _, revision = (info["base"], "", "") if Path(info["base"]).is_absolute() else info["base"].partition("@")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": info["lora_scale"] * rank,
        "target_modules": kinds if in_every_block else adapted,
        "fan_in_fan_out": read_json(checkpoint / "config.json")["model_type"] == "gpt2",
    }
    write_json(folder / "adapter_config.json", settings)


def check_replaceable(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free or (folder / STAMP).exists(), f"{folder} is in the way, and puretune did not write it")


@contextmanager
def _replacing(folder: Path, info: dict[str, Any], files: dict[str, bytes]) -> Iterator[Path]:
    """A draft for the weights. It then gets `files`, the stamp, and whatever the user has added to the old folder."""
    with atomic_folder(folder) as draft:
        yield draft
        for name, content in files.items():
            (draft / name).write_bytes(content)
        stamp = {key: info[key] for key in ("format_version", "step", "identity")}
        write_json(draft / STAMP, stamp | {"files": sorted([*os.listdir(draft), STAMP])})
        if (folder / STAMP).exists():
            ours = [*read_json(folder / STAMP)["files"], *os.listdir(draft)]
            shutil.copytree(folder, draft, True, lambda at, _: ours if Path(at) == folder else [], dirs_exist_ok=True)


def export(
    checkpoint: Path,
    out: Path,
    adapter_out: Path,
    dtype: str | None = None,
    base: hf.Source | None = None,
    write: Callable[[hf.Source, Path, torch.dtype], None] | None = None,
    file_bytes: int = ckpt.FILE_BYTES,
) -> None:
    """Write the model, with any adapters merged in float32; and those adapters by themselves. Each is atomic."""
    info, source = ckpt.read_info(checkpoint), hf.from_checkpoint(checkpoint, base)
    dtype = dtype or source.dtype
    files = source.files | ({"chat_template.jinja": source.template.encode()} if source.template else {})
    if any(".lora_" in name for name in info["shapes"]):
        with _replacing(adapter_out, info, {name: files[name] for name in files.keys() - {"config.json"}}) as draft:
            _write_adapter(checkpoint, info, draft)
    files["config.json"] = to_json(source.json("config.json") | {"dtype": dtype, "torch_dtype": dtype}).encode()
    with _replacing(out, info, files) as draft:
        (write or partial(_write_weights, limit=file_bytes))(source, draft, getattr(torch, dtype))


def main(model: Path, out: Path, dtype: Literal["float32", "bfloat16", "float16"] | None = None) -> None:
    """Export a checkpoint.

    Args:
        model: A checkpoint folder, such as runs/demo/checkpoints/best.
        out: The folder to write. A LoRA checkpoint's adapter goes beside it, as OUT-adapter.
        dtype: The type of the exported weights. None: the source's.
    """
    require(not (damage := ckpt.damage(model)), f"{model} is not a whole checkpoint: {damage}")
    out = out.resolve()
    folders = out, out.with_name(f"{out.name}-adapter")
    for folder in folders:
        check_replaceable(folder)
    export(model, *folders, dtype)
    say(f"Wrote {' and '.join(str(folder) for folder in folders if folder.exists())}")


if __name__ == "__main__":
    with exit_on_user_error():
        tyro.cli(main)
