"""The small files in a run folder: write new ones, read what they tell, and set damaged ones aside."""

import json
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import ckpt
from puretune import folder
from puretune.folder import RunFolder, is_cut_config, is_written_config, looks_like_ours
from safeio import say, warn, write_json, write_text


def check(out: Path) -> None:
    """Refuse a folder in which a run would write over a file of the user's."""
    folder.check_records(RunFolder(out), config_path(out))


def config_path(out: Path) -> Path:
    """config.toml, unless that is the user's."""
    usual = out / "config.toml"
    return usual if not usual.exists() or is_written_config(usual) else out / "config.resolved.toml"


def trained_options(out: Path) -> dict[str, Any] | None:
    """The options of the last launch that trained, if its config is still as we wrote it."""
    path = config_path(out)
    return tomllib.loads(path.read_bytes().decode()) if is_written_config(path) else None


def set_damaged_aside(out: Path) -> None:
    """A record that was cut short is written anew. The logs need none of this: they drop their own broken lines."""
    if not folder.was_launched(RunFolder(out)):
        return
    damaged = [out / name for name in ("launch.json", "data.json", "wandb.json", "preview.jsonl")]
    damaged = [path for path in damaged if path.exists() and looks_like_ours(path) is None]
    damaged = [path for path in damaged if path.stat().st_size or path.suffix != ".jsonl"]
    damaged += filter(is_cut_config, [out / name for name in folder.CONFIGS])
    for path in damaged:
        with tempfile.NamedTemporaryFile(prefix=f"{path.name}.damaged_", dir=out, delete=False) as unused:
            path.replace(unused.name)
        warn(f"{path} is damaged, and will be written anew. It is set aside as {Path(unused.name).name}.")


def _launches(out: Path) -> list[dict[str, Any]]:
    """The record of each launch so far, oldest first. The newest holds the others."""
    path = RunFolder(out).launch
    if not looks_like_ours(path):
        return []
    last = json.loads(path.read_bytes())
    return [*last.pop("earlier", []), last]


def first_day(out: Path) -> str | None:
    """The date that the run in this folder has shown its template, from whichever record still has it."""
    infos = list(ckpt.infos(RunFolder(out).checkpoints).values())
    if not infos:
        return None
    if "date" in infos[-1]:
        return infos[-1]["date"]
    for path in (config_path(out), out / "config.toml"):
        if is_written_config(path) is not None:
            table = tomllib.loads(path.read_bytes().decode()).get("data")
            if isinstance(table, dict) and table.get("date", "None") != "None":
                return str(table["date"])
    return next((str(launch["time"])[:10] for launch in _launches(out)), None)


def validation_changes(out: Path) -> list[dict[str, Any]]:
    """For each resume that changed the validation sets or the scoring: `from_step`, and digests as `was` and `now`."""
    return [launch["validation_change"] for launch in _launches(out) if "validation_change" in launch]


def _with_earlier(launch: dict[str, Any], earlier: list[dict[str, Any]]) -> dict[str, Any]:
    """The new record, with the old ones inside it. A diff is kept once, by the latest launch that had it."""
    for old in earlier:
        if old["git"]["diff"] and old["git"]["diff"] == launch["git"]["diff"]:
            old["git"] = {"commit": old["git"]["commit"], "diff": None, "same_diff_as": launch["time"]}
    return launch | {"earlier": earlier}


def write(
    out: Path, launch: dict[str, Any], config: str, statistics: dict[str, Any], preview: list[Any], resumed: bool
) -> None:
    earlier = _launches(out) if resumed else []
    write_json(RunFolder(out).launch, _with_earlier(launch, earlier) if earlier else launch)
    if config_path(out).name != "config.toml":
        say(f"{out / 'config.toml'} is not as puretune writes it, so it stays, and the config is in {config_path(out)}")
    write_text(config_path(out), config)
    write_json(out / "data.json", statistics)
    write_text(out / "preview.jsonl", "".join(json.dumps(entry) + "\n" for entry in preview))
