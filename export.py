"""A checkpoint or an adapter to a whole Hugging Face folder, and a checkpoint's LoRA weights to a PEFT adapter.

python export.py --model runs/demo/checkpoints/best --out best-model
"""

if __name__ == "__main__":
    import quick_help

    quick_help.if_asked()

import fnmatch
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from safetensors.torch import save_file
from torch import Tensor

import arch
import ckpt
import hf
import vocab
from _internal.adapters import peft_folder, writing
from _internal.folder.ownership import as_written, unedited
from _internal.folder.ownership import check_replaceable as check_replaceable
from _internal.folder.ownership import read_stamp as read_stamp
from _internal.folder.paths import STAMP as STAMP
from hf.source import architecture
from safeio.atomic import atomic_folder, crc32, recover, to_json, write_json
from safeio.errors import UserError, exit_on_user_error, require
from safeio.terminal import say, warn
from safeio.text import read_json


def _has_one_rope(config: dict[str, Any]) -> bool:
    if config.get("model_type") in ("llama", "mistral", "qwen2", "qwen3"):
        return True
    stated = config.get("rope_parameters") or {}  # the other families have defaults of their own
    return (
        config.get("model_type") in arch.model_types()
        and "rope_theta" in stated
        and "partial_rotary_factor" not in stated
    )


def small_files(source: hf.Source, template: str | None, stops: list[int]) -> dict[str, bytes]:
    """The source's config and tokenizer, with the template and stop tokens that are being trained."""
    config = source.json("config.json")
    if _has_one_rope(config):  # as transformers 4 and 5 each read it
        rope = arch.rope(config)
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = None if rope["rope_type"] == "default" else scaling
    return vocab.as_trained(source.files | {"config.json": to_json(config).encode()}, template, stops)


def _cast(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    require(ckpt.is_finite(weight), f"the weight {name} is not finite, so nothing is exported")
    cast = weight.to(dtype)
    require(
        ckpt.is_finite(cast),
        f"the weight {name} is too large for {str(dtype).removeprefix('torch.')}, so nothing is exported. The "
        "checkpoint is whole: give bfloat16 or float32 to --ckpt.export-dtype, or to export.py's --dtype.",
    )
    return cast


def write_weights(
    weights: Iterable[tuple[str, Tensor]],
    folder: Path,
    dtype: torch.dtype,
    limit: int = ckpt.FILE_BYTES,
    dtypes: Mapping[str, str] = {},
    carried: Collection[str] = (),
) -> None:
    """Write named tensors as transformers does. A file's worth of them is in memory at a time.

    Those in `dtypes` have a type of their own. `carried` ones need not be finite: a tower may store open bounds.
    """

    def converted(name: str, weight: Tensor) -> Tensor:
        its_dtype = getattr(torch, dtypes[name]) if name in dtypes else dtype
        if name in carried and not ckpt.is_finite(weight):
            return weight.to(its_dtype)
        return _cast(name, weight, its_dtype)

    cast = ((name, converted(name, weight)) for name, weight in weights)
    shards, size = [], 0
    for i, group in enumerate(ckpt.in_files(cast, limit)):
        save_file(group, folder / str(i), {"format": "pt"})
        shards.append(list(group))
        size += sum(weight.nbytes for weight in group.values())
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places = {}
    for i, names in enumerate(shards):
        file = f"model-{i + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(i)).rename(folder / file)
        places.update(dict.fromkeys(names, file))
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})


def _write_adapter(checkpoint: hf.Source, folder: Path) -> None:
    assert checkpoint.folder
    weights, settings = writing.contents(
        checkpoint.folder, checkpoint.read, checkpoint.json("config.json")["model_type"]
    )
    weights = {name: _cast(name, weight, torch.float32) for name, weight in weights.items()}
    save_file(weights, folder / peft_folder.WEIGHTS, {"format": "pt"})
    write_json(folder / peft_folder.CONFIG, settings)


def damage(folder: Path) -> str | None:
    """What is missing or cut short in an export, if anything. The user may have edited it, so that is no damage."""
    stamp = read_stamp(folder)
    if not stamp:
        return f"its {STAMP} is missing or unreadable"
    for path in (folder / str(name) for name in stamp["files"]):
        try:
            require(path.exists(), "it is missing")
            if path.suffix == ".safetensors":
                ckpt.index([path])
            elif path.suffix == ".json":
                read_json(path)
        except UserError:
            return f"{path.name} is missing or cut short"
    return None


def _keep_edits(folder: Path, draft: Path) -> None:
    """Ours take the place of files that the user has edited, and theirs go beside them."""
    for name, is_same in (as_written(folder, "small") | as_written(folder, "offered")).items():
        if not is_same and (draft / name).exists() and crc32(draft / name) != crc32(folder / name):
            kept = f"{name}.edited-{crc32(folder / name):08x}"
            shutil.copy(folder / name, draft / kept)
            warn(f"{folder / name} had been edited, and is written anew. The edited one is kept as {kept}.")


def _giving_way(folder: Path, offered: Mapping[str, bytes]) -> dict[str, bytes]:
    """Where the user has a file of the same name, or has edited ours, ours goes beside it as puretune.NAME."""
    taken = {name for name in offered if os.path.lexists(folder / name)} - set(unedited(folder))
    taken -= {name for name in taken if (folder / name).is_file() and (folder / name).read_bytes() == offered[name]}
    return {f"puretune.{name}" if name in taken else name: content for name, content in offered.items()}


@contextmanager
def _replacing(
    folder: Path, stamp: dict[str, Any], files: dict[str, bytes], offered: Mapping[str, bytes] = {}
) -> Iterator[Path]:
    """A draft for the weights. It then gets `files`, the stamp, and whatever the user has added to the old folder.

    The model does not need the `offered` files, and the user may edit or delete them.
    """
    with atomic_folder(folder) as draft:
        yield draft
        for name, content in files.items():
            (draft / name).write_bytes(content)
        needed, offered = sorted([*os.listdir(draft), STAMP]), _giving_way(folder, offered)
        for name, content in offered.items():
            (draft / name).write_bytes(content)
        checksums = {name: crc32(draft / name) for name in offered}
        small = {name: crc32(draft / name) for name in files}
        write_json(draft / STAMP, stamp | {"files": needed, "offered": checksums, "small": small})
        if folder.exists():
            old_weights = fnmatch.filter(os.listdir(folder), "model*.safetensors*")
            ours = [*read_stamp(folder).get("files", old_weights), *unedited(folder), *os.listdir(draft)]

            def left_behind(at: str, names: list[str]) -> list[str]:
                return ours if Path(at) == folder else []

            shutil.copytree(folder, draft, symlinks=True, ignore=left_behind, dirs_exist_ok=True)
            _keep_edits(folder, draft)


def _stamp(source: hf.Source) -> dict[str, Any]:
    assert source.folder
    info = ckpt.read_info(source.folder)  # an adapter has none
    stamp = {"format_version": ckpt.FORMAT_VERSION, "step": info.get("step", 0), "identity": info.get("identity", {})}
    return {**stamp, "was_in_four_bits": True} if source.packed else stamp


def _files(source: hf.Source, dtype: str) -> dict[str, bytes]:
    files = dict(source.files)
    config = source.json("config.json")
    parts = [part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict)]
    for part in parts:  # the text's settings, or a tower's
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    config.update(dtype=dtype, torch_dtype=dtype)
    files["config.json"] = to_json(config).encode()
    if source.template:
        files["chat_template.jinja"] = source.template.encode()
    return files


def _each_weight(source: hf.Source) -> Iterator[tuple[str, Tensor]]:
    return ((name, source.read(name, slice(None))) for name in source.shapes)


def _write_source(source: hf.Source, folder: Path, dtype: torch.dtype, file_bytes: int = ckpt.FILE_BYTES) -> None:
    assert source.folder
    carried = ckpt.read_info(source.folder).get("carried", {})
    write_weights(_each_weight(source), folder, dtype, file_bytes, source.dtypes, carried)


def export(
    checkpoint: Path,
    out: Path,
    adapter_out: Path,
    dtype: str | None = None,
    base: hf.Source | None = None,
    write: Callable[[hf.Source, Path, torch.dtype], None] | None = None,
    file_bytes: int = ckpt.FILE_BYTES,
    more_files: Mapping[str, bytes] = {},
    notes: Mapping[str, Any] = {},
) -> None:
    """Write the model, with any adapters merged in float32; and those adapters by themselves. Each is atomic.

    Both folders get `more_files`, and `notes` in their stamps.
    """
    source = hf.from_checkpoint(checkpoint, base)
    stamp = {**_stamp(source), **notes}
    dtype = dtype or source.dtype
    files = _files(source, dtype)
    if writing.is_possible(checkpoint):
        tokenizer_files = {name: content for name, content in files.items() if name != "config.json"}
        with _replacing(adapter_out, stamp, tokenizer_files, more_files) as draft:
            _write_adapter(source, draft)
    with _replacing(out, stamp, files, more_files) as draft:
        if write:
            for name, weight in _each_weight(source):  # we cannot see what it writes, so check what it is given
                _cast(name, weight, getattr(torch, dtype))
            write(source, draft, getattr(torch, dtype))
        else:
            _write_source(source, draft, getattr(torch, dtype), file_bytes)


def copy_exactly(checkpoint: hf.Source, out: Path, notes: dict[str, Any]) -> None:
    """Export a checkpoint in float32, which changes no number. `notes` go into the stamp."""
    stamp = {**_stamp(checkpoint), "source_dtypes": dict(checkpoint.dtypes), **notes}
    with _replacing(out, stamp, _files(checkpoint, "float32")) as draft:
        _write_source(checkpoint, draft, torch.float32)


def _merge_adapter(adapter: Path, out: Path, dtype: str | None) -> None:
    base = Path(peft_folder.read(str(adapter), adapter).base).expanduser()
    require(out not in (adapter.resolve(), base.resolve()), f"--out {out} would replace the adapter or its base")
    recover(out)
    check_replaceable(out)
    source = hf.open_source(hf.ModelConfig(str(adapter.resolve())))
    stops = hf.open_chat(source, source.template, {}, date.today()).stops
    source, dtype = source._replace(files=small_files(source, source.template, stops)), dtype or source.dtype
    carried = [name for pattern in architecture(source).carried for name in fnmatch.filter(source.shapes, pattern)]
    with _replacing(out, _stamp(source), _files(source, dtype)) as draft:
        write_weights(_each_weight(source), draft, getattr(torch, dtype), dtypes=source.dtypes, carried=carried)


def main(model: Path, out: Path, dtype: Literal["float32", "bfloat16", "float16"] | None = None) -> None:
    """Export a checkpoint, or merge a PEFT adapter into its base.

    Args:
        model: A checkpoint folder, such as runs/demo/checkpoints/best, or an adapter's folder.
        out: The folder to write. A LoRA checkpoint's adapter goes beside it, as OUT-adapter.
        dtype: The type of the exported weights. None: the source's.
    """
    out = out.resolve()
    if peft_folder.is_adapter(model):
        with ckpt.explaining_failed_writes(out, lambda: "The adapter, and any earlier export, are untouched."):
            _merge_adapter(model, out, dtype)
        say(f"Wrote {out}")
        return
    problem = ckpt.damage(model)
    require(not problem, f"{model} is not a whole checkpoint: {problem}")
    folders = out, out.with_name(f"{out.name}-adapter")
    for folder in folders:
        recover(folder)
        check_replaceable(folder)
    with ckpt.explaining_failed_writes(out, lambda: "The checkpoint, and any earlier export, are untouched."):
        export(model, *folders, dtype)
    say(f"Wrote {' and '.join(str(folder) for folder in folders if folder.exists())}")


if __name__ == "__main__":
    with exit_on_user_error():
        tyro.cli(main)
