"""Write a Hugging Face folder or a PEFT adapter. An export replaces an earlier one, but keeps the user's files in it.

Each export has a manifest, puretune.json, which says what step it holds and which of its files puretune wrote.
"""

import fnmatch
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import ckpt
import families
from puretune import vocab
from parallel import dtype_name
from puretune.folder import MANIFEST, read_manifest
from puretune.hf import peft_folder
from puretune.hf.changes import merged
from puretune.hf.opening import ModelConfig, from_checkpoint, open_base, start_of
from puretune.hf.source import INDEX, Source, in_pieces, open_chat
from safeio import UserError, atomic_folder, crc32, read_json, require, say, to_json, warn, write_json

_MOST_LOST = 0.1  # of an update, by rounding

# The dtype. A small update is lost if the trained weights are rounded back to the source's 16 bits.


def _survives_rounding(model: Source, start: Source) -> bool:
    """Compare two norms over all weights: of what rounding would change, and of what training has changed."""
    error = update = 0.0
    for name in [name for name in model.shapes if name not in model.dtypes]:
        shape = model.shapes[name]
        is_comparable = name in start.shapes and start.shapes[name][1:] == shape[1:]  # a user's model may reshape it
        for rows in in_pieces(min(shape, start.shapes[name]) if is_comparable else shape):  # tables may have grown
            weight = model.read(name, rows)
            error += float((weight - weight.to(getattr(torch, model.dtype))).square().nansum())
            if is_comparable:
                update += float((weight - start.read(name, rows)).square().nansum())
    return error**0.5 <= _MOST_LOST * update**0.5


def _export_dtype(model: Source, start: Source | None) -> str:
    """The source's dtype, unless rounding to it would lose too much of the update, or that cannot be measured."""
    if model.dtype == "float32":
        return "float32"
    if not (start and start.folder and start.folder.exists()):  # it may have been deleted while the run trained
        why = "may lose what training changed, and the weights from before training are not at hand to tell"
    elif _survives_rounding(model, start):
        return model.dtype
    else:
        why = f"would lose over {_MOST_LOST:.0%} of what training changed"
    say(f"The export is float32, because rounding to {model.dtype} {why}.")
    return "float32"


# The files of a model


def _has_one_rope(config: dict[str, Any]) -> bool:
    if config.get("model_type") in ("llama", "mistral", "qwen2", "qwen3"):
        return True
    stated = config.get("rope_parameters") or {}  # other families have their own defaults for what is not stated
    is_known = config.get("model_type") in families.model_types()
    return is_known and "rope_theta" in stated and "partial_rotary_factor" not in stated


def small_files(source: Source, template: str | None, stops: list[int]) -> dict[str, bytes]:
    """The source's config and tokenizer, with the template and stop tokens that are being trained."""
    config = source.json("config.json")
    if _has_one_rope(config):  # write it in the layouts of both transformers 4 and 5
        rope = families.rope_settings(config)
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = None if rope["rope_type"] == "default" else scaling
    return vocab.as_trained(source.files | {"config.json": to_json(config).encode()}, template, stops)


def _checked_cast(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    require(ckpt.is_finite(weight), f"the weight {name} is not finite, so nothing is exported")
    cast = weight.to(dtype)
    advice = "The checkpoint is whole: give bfloat16 or float32 to --ckpt.export-dtype, or to export.py's --dtype."
    require(ckpt.is_finite(cast), f"the weight {name} is too large for {dtype_name(dtype)}. {advice}")
    return cast


def write_weights(
    weights: Iterable[tuple[str, Tensor]],
    folder: Path,
    dtype: torch.dtype,
    limit: int = ckpt.FILE_BYTES,
    dtypes: Mapping[str, str] = {},
    carried: Collection[str] = (),
) -> None:
    """Write named tensors as transformers does. Only one file of `limit` bytes is in memory at a time.

    Tensors in `dtypes` keep their own dtype. Those in `carried` need not be finite: a tower may store infinite bounds.
    """

    def converted(name: str, weight: Tensor) -> Tensor:
        its_dtype = getattr(torch, dtypes[name]) if name in dtypes else dtype
        if name in carried and not ckpt.is_finite(weight):
            return weight.to(its_dtype)
        return _checked_cast(name, weight, its_dtype)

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
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})


def _files(source: Source, dtype: str) -> dict[str, bytes]:
    """The source's small files and its template, with the export's dtype in the config."""
    config = source.json("config.json")
    parts = [part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict)]
    for part in parts:  # text_config, vision_config and the like
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    config.update(dtype=dtype, torch_dtype=dtype)
    files = source.files | {"config.json": to_json(config).encode()}
    if source.template:
        files["chat_template.jinja"] = source.template.encode()
    return files


def _each_weight(source: Source) -> Iterator[tuple[str, Tensor]]:
    return ((name, source.read(name, slice(None))) for name in source.shapes)


def _write_adapter(checkpoint: Path, source: Source, folder: Path) -> None:
    weights, settings = peft_folder.contents(checkpoint, source.read, source.json("config.json")["model_type"])
    weights = {name: _checked_cast(name, weight, torch.float32) for name, weight in weights.items()}
    save_file(weights, folder / peft_folder.WEIGHTS, {"format": "pt"})
    write_json(folder / peft_folder.CONFIG, settings)


# Replacing a folder


def damage(folder: Path) -> str | None:
    """What is missing or cut short in an export, if anything. A file that the user has edited is not damage."""
    manifest = read_manifest(folder)
    if not manifest:
        return f"its {MANIFEST} is missing or unreadable"
    for path in (folder / str(name) for name in manifest["files"]):
        try:
            require(path.exists(), "it is missing")
            if path.suffix == ".safetensors":
                ckpt.index([path])
            elif path.suffix == ".json":
                read_json(path)
        except UserError:
            return f"{path.name} is missing or cut short"
    return None


def _as_written(folder: Path) -> dict[str, bool]:
    """For each file whose checksum an export's puretune.json lists: is the file still as we wrote it?"""
    manifest, checksums = read_manifest(folder), {}
    for listed in (manifest.get("small"), manifest.get("offered")):
        checksums.update(listed if isinstance(listed, dict) else {})
    paths = [path for path in folder.glob("*") if path.name in checksums and path.is_file()]
    return {path.name: crc32(path) == checksums[path.name] for path in paths}


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _keep_users_files(folder: Path, draft: Path, as_written: dict[str, bool]) -> None:
    """Copy what the user has added to the old folder. An edited file that would be lost is kept under another name."""
    old = read_manifest(folder).get("files", fnmatch.filter(os.listdir(folder), "model*.safetensors*"))
    ours = [*old, *(name for name, is_same in as_written.items() if is_same), *os.listdir(draft)]
    shutil.copytree(
        folder, draft, symlinks=True, ignore=lambda at, _: ours if Path(at) == folder else [], dirs_exist_ok=True
    )
    for name, is_same in as_written.items():
        if not is_same and not _holds(draft / name, (folder / name).read_bytes()):
            kept = f"{name}.edited-{crc32(folder / name):08x}"
            shutil.copy(folder / name, draft / kept)
            warn(f"{folder / name} had been edited, and its folder is written anew. The edited file is kept as {kept}.")


@contextmanager
def _replacing(
    folder: Path, manifest: dict[str, Any], files: dict[str, bytes], extras: Mapping[str, bytes] = {}
) -> Iterator[Path]:
    """Yield a draft folder for the weights. Then add `files`, the manifest and what the user added to the old folder.

    `extras` are files that the model does not need, such as its card. The user may edit or delete them. One is called
    puretune.NAME if the user has made or edited a file of its name.
    """
    with atomic_folder(folder) as draft:
        yield draft
        for name, content in files.items():
            (draft / name).write_bytes(content)
        needed, as_written, offered = sorted([*os.listdir(draft), MANIFEST]), _as_written(folder), {}
        for name, content in extras.items():
            is_free = not os.path.lexists(folder / name) or as_written.get(name) or _holds(folder / name, content)
            path = draft / (name if is_free else f"puretune.{name}")
            path.write_bytes(content)
            offered[path.name] = crc32(path)
        small = {name: crc32(draft / name) for name in files}
        write_json(draft / MANIFEST, manifest | {"files": needed, "offered": offered, "small": small})
        if folder.exists():
            _keep_users_files(folder, draft, as_written)


def _manifest(source: Source) -> dict[str, Any]:
    assert source.folder
    info = ckpt.read_info(source.folder)  # an adapter has none
    manifest = {"format_version": ckpt.FORMAT_VERSION, "step": 0, "identity": {}}
    manifest |= {key: info[key] for key in ("step", "identity", "edited_formulas") if key in info}
    return {**manifest, "was_in_four_bits": True} if source.packed else manifest


# Exports


def export(
    checkpoint: Path,
    out: Path,
    adapter_out: Path,
    dtype: str | None = None,
    base: Source | None = None,
    start: Source | None = None,
    write: Callable[[Source, Path, torch.dtype], None] | None = None,
    file_bytes: int = ckpt.FILE_BYTES,
    more_files: Mapping[str, bytes] = {},
    notes: Mapping[str, Any] = {},
) -> None:
    """Write the whole model to `out`, with any adapters merged in float32, and the adapters alone to `adapter_out`.

    Each folder is replaced atomically. Both get `more_files`, and `notes` in their manifests. A run passes the `base`
    that has its untrained weights, and the model at its `start`; otherwise they are opened as the checkpoint says.
    """
    source = from_checkpoint(checkpoint, base)
    dtype = dtype or _export_dtype(source, start or start_of(checkpoint))
    manifest = {**_manifest(source), "dtype": dtype, **notes}
    files = _files(source, dtype)
    if peft_folder.can_hold(checkpoint):
        tokenizer_files = {name: content for name, content in files.items() if name != "config.json"}
        with _replacing(adapter_out, manifest, tokenizer_files, more_files) as draft:
            _write_adapter(checkpoint, source, draft)
    with _replacing(out, manifest, files, more_files) as draft:
        if write:
            for name, weight in _each_weight(source):  # we cannot check the output of `write`, so check its input
                _checked_cast(name, weight, getattr(torch, dtype))
            write(source, draft, getattr(torch, dtype))
        else:
            carried = ckpt.read_info(checkpoint).get("carried", {})
            write_weights(_each_weight(source), draft, getattr(torch, dtype), file_bytes, source.dtypes, carried)


def copy_exactly(source: Source, out: Path, notes: dict[str, Any]) -> None:
    """Export a checkpoint in float32, which changes no number. `notes` go into the manifest."""
    manifest = {**_manifest(source), "source_dtypes": dict(source.dtypes), **notes}
    with _replacing(out, manifest, _files(source, "float32")) as draft:
        write_weights(_each_weight(source), draft, torch.float32, dtypes=source.dtypes, carried=source.shapes)


def merge_adapter(adapter: peft_folder.Adapter, out: Path, dtype: str | None, ignore_history: bool) -> None:
    """Export a PEFT adapter's base, with the adapter merged in."""
    base = open_base(adapter, ModelConfig(ignore_history=ignore_history))
    source = merged(base, adapter)
    went_on_from_another = "--lora.adapter" in read_manifest(adapter.folder).get("identity", {})
    dtype = dtype or _export_dtype(source, None if went_on_from_another else base)
    stops = open_chat(source, source.template, {}, date.today()).stops
    source = source._replace(files=small_files(source, source.template, stops))
    carried = [name for pattern in source.architecture().carried for name in fnmatch.filter(source.shapes, pattern)]
    with _replacing(out, _manifest(source), _files(source, dtype)) as draft:
        write_weights(_each_weight(source), draft, getattr(torch, dtype), dtypes=source.dtypes, carried=carried)
