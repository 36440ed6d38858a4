"""An export is a Hugging Face folder or a PEFT adapter. It replaces an earlier one, and keeps the user's files."""

import fnmatch
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import ckpt
from puretune import hf
from puretune.folder import STAMP, as_written, check_replaceable, read_stamp, unedited
from puretune.hf import peft_folder, peft_writing
from puretune.hf.source import architecture
from puretune.hf.writing import checked_cast, small_files, write_weights
from safeio import (
    UserError,
    atomic_folder,
    crc32,
    read_json,
    recover,
    require,
    to_json,
    warn,
    write_json,
)


def _write_adapter(checkpoint: hf.Source, folder: Path) -> None:
    assert checkpoint.folder
    weights, settings = peft_writing.contents(
        checkpoint.folder, checkpoint.read, checkpoint.json("config.json")["model_type"]
    )
    weights = {name: checked_cast(name, weight, torch.float32) for name, weight in weights.items()}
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
    stamp |= {key: info[key] for key in info.keys() & {"edited_formulas"}}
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
    if peft_writing.is_possible(checkpoint):
        tokenizer_files = {name: content for name, content in files.items() if name != "config.json"}
        with _replacing(adapter_out, stamp, tokenizer_files, more_files) as draft:
            _write_adapter(source, draft)
    with _replacing(out, stamp, files, more_files) as draft:
        if write:
            for name, weight in _each_weight(source):  # we cannot see what it writes, so check what it is given
                checked_cast(name, weight, getattr(torch, dtype))
            write(source, draft, getattr(torch, dtype))
        else:
            _write_source(source, draft, getattr(torch, dtype), file_bytes)


def copy_exactly(checkpoint: hf.Source, out: Path, notes: dict[str, Any]) -> None:
    """Export a checkpoint in float32, which changes no number. `notes` go into the stamp."""
    stamp = {**_stamp(checkpoint), "source_dtypes": dict(checkpoint.dtypes), **notes}
    with _replacing(out, stamp, _files(checkpoint, "float32")) as draft:
        _write_source(checkpoint, draft, torch.float32)


def merge_adapter(adapter: Path, out: Path, dtype: str | None) -> None:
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
