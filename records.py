"""The small files in a run folder: tell ours from the user's, set damaged ones aside, and write new ones."""

import json
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

import ckpt
from safeio.atomic import write_json, write_text
from safeio.errors import require
from safeio.terminal import say, warn


def _first_line(path: Path) -> Any:
    with open(path, "rb") as file:
        return json.loads(file.readline(2**26))


def _whole(path: Path) -> Any:
    with open(path, "rb") as file:
        return json.loads(file.read(2**28))


def _names_metrics(line: dict[str, Any]) -> bool:
    return "step" in line and all(name.startswith(("train/", "val/")) for name in line.keys() - {"step"})


class _Sign(NamedTuple):
    """How a file that a run writes is known for ours."""

    read: Callable[[Path], Any]
    is_shown_by: Callable[[Any], bool]
    opening: bytes = b""  # one that cannot be read is a damaged one of ours if it begins like this


_SIGNS = {
    "launch.json": _Sign(_whole, lambda record: record.keys() >= {"format_version", "command", "versions"}),
    "wandb.json": _Sign(_whole, lambda note: note.keys() >= {"format_version", "id"}),
    "data.json": _Sign(_whole, lambda sets: sets["train"].keys() >= {"kept", "targets"}, b'{\n  "train": {'),
    "preview.jsonl": _Sign(_first_line, lambda line: line.keys() == {"file", "line", "tokens", "trained"}, b'{"file"'),
    "metrics.jsonl": _Sign(_first_line, _names_metrics, b'{"step"'),
    "conversations.jsonl": _Sign(_first_line, lambda line: line.keys() >= {"step", "split"}, b'{"step"'),
}


def _begins_like(path: Path, opening: bytes) -> bool:
    """As far as it goes. A crash can leave a file short, or full of zeros."""
    with open(path, "rb") as file:
        return opening.startswith(file.read(len(opening)).rstrip(b"\0"))


def _looks_like_ours(path: Path) -> bool | None:
    """None if it may be ours, and damaged."""
    sign = _SIGNS[path.name]
    try:
        return sign.is_shown_by(sign.read(path))
    except (AttributeError, KeyError, TypeError, OSError):
        return False
    except (ValueError, RecursionError):
        return None if _begins_like(path, sign.opening) else False


def _is_ours(out: Path) -> bool:
    """Has a launch of ours been here? It writes launch.json before any other file."""
    has_checkpoint = any(map(ckpt.is_checkpoint, ckpt.find(out / "checkpoints").values()))
    return has_checkpoint or bool(_looks_like_ours(out / "launch.json"))


def check(out: Path) -> None:
    """Refuse a folder in which a run would write over a file of the user's."""
    is_ours = _is_ours(out)
    for path in (out / name for name in _SIGNS):
        if path.exists():
            is_free = is_ours and _looks_like_ours(path) is not False
            require(is_free, f"{path} is in the way, and puretune did not write it; choose another --out")
    path = config_path(out)
    is_free = not path.exists() or _is_written_config(path) or (is_ours and _is_cut_config(path))
    require(is_free, f"{path} is in the way, and puretune did not write it; choose another --out")


def _is_written_config(path: Path) -> bool | None:
    """Is this a config exactly as we write one? With a comment of the user's it is not. None if it cannot be read."""
    try:
        text = path.read_bytes().decode()
        table = tomllib.loads(text)
    except (OSError, ValueError, RecursionError):
        return None
    return text.startswith("format_version = ") and "profile" in table and tomli_w.dumps(table) == text


def config_path(out: Path) -> Path:
    """config.toml, unless that is the user's."""
    usual = out / "config.toml"
    return usual if not usual.exists() or _is_written_config(usual) else out / "config.resolved.toml"


def _is_cut_config(path: Path) -> bool:
    """It begins as ours do, and is unreadable or breaks off within a line."""
    if not path.is_file() or not _begins_like(path, b"format_version = "):
        return False
    content = path.read_bytes()
    return _is_written_config(path) is None or not (content.endswith(b"\n") or b"[profile]" in content)


def set_damaged_aside(out: Path) -> None:
    """A record that was cut short is written anew. The logs need none of this: they drop their own broken lines."""
    if not _is_ours(out):
        return
    damaged = [out / name for name in ("launch.json", "data.json", "wandb.json", "preview.jsonl")]
    damaged = [path for path in damaged if path.exists() and _looks_like_ours(path) is None]
    damaged = [path for path in damaged if path.stat().st_size or path.suffix != ".jsonl"]
    damaged += filter(_is_cut_config, [out / "config.toml", out / "config.resolved.toml"])
    for path in damaged:
        with tempfile.NamedTemporaryFile(prefix=f"{path.name}.damaged_", dir=out, delete=False) as unused:
            path.replace(unused.name)
        warn(f"{path} is damaged, and will be written anew. It is set aside as {Path(unused.name).name}.")


def first_day(out: Path) -> str | None:
    """The date that the run in this folder has shown its template, from whichever record still has it."""
    infos = list(ckpt.infos(out / "checkpoints").values())
    if not infos:
        return None
    if "date" in infos[-1]:
        return infos[-1]["date"]
    for path in (config_path(out), out / "config.toml"):
        if _is_written_config(path) is not None:
            table = tomllib.loads(path.read_bytes().decode()).get("data")
            if isinstance(table, dict) and table.get("date", "None") != "None":
                return str(table["date"])
    if _looks_like_ours(out / "launch.json"):
        launch = _whole(out / "launch.json")
        return str([*launch.get("earlier", []), launch][0]["time"])[:10]
    return None


def _options(out: Path) -> dict[str, Any] | None:
    """Those of the last launch that trained, if its config is still as we wrote it."""
    path = config_path(out)
    return tomllib.loads(path.read_bytes().decode()) if _is_written_config(path) else None


def _note_export(out: Path, config: ckpt.CkptConfig) -> None:
    """Record the export options of a launch that trains nothing, so that the config gives that export again."""
    options = _options(out)
    if options:
        options["ckpt"] |= {"export": config.export, "export_dtype": config.export_dtype or "None"}
        if config.export == "best":
            options["ckpt"] |= {"metric": config.metric, "higher_is_better": config.higher_is_better}
        write_text(config_path(out), tomli_w.dumps(options))


def validation_changes(out: Path) -> list[dict[str, Any]]:
    """For each resume that changed the validation sets: `from_step`, and their fingerprints as `was` and `now`."""
    if not _looks_like_ours(out / "launch.json"):
        return []
    last = _whole(out / "launch.json")
    launches = [*last.get("earlier", []), last]
    return [launch["validation_change"] for launch in launches if "validation_change" in launch]


def _with_earlier(launch: dict[str, Any], last: dict[str, Any]) -> dict[str, Any]:
    """The new record, with the old ones inside it. A diff is kept once, by the latest launch that had it."""
    earlier = [*last.pop("earlier", []), last]
    for old in earlier:
        if old["git"]["diff"] and old["git"]["diff"] == launch["git"]["diff"]:
            old["git"] = {"commit": old["git"]["commit"], "diff": None, "same_diff_as": launch["time"]}
    return launch | {"earlier": earlier}


def write(
    out: Path, launch: dict[str, Any], config: str, statistics: dict[str, Any], preview: list[Any], resumed: bool
) -> None:
    if resumed and (out / "launch.json").exists():
        launch = _with_earlier(launch, _whole(out / "launch.json"))
    write_json(out / "launch.json", launch)
    if config_path(out).name != "config.toml":
        say(f"{out / 'config.toml'} is not as puretune writes it, so it stays, and the config is in {config_path(out)}")
    write_text(config_path(out), config)
    write_json(out / "data.json", statistics)
    write_text(out / "preview.jsonl", "".join(json.dumps(entry) + "\n" for entry in preview))
