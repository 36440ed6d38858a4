"""A run's records, such as config.toml and launch.json: write them, read them back, and set damaged ones aside."""

import json
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

import ckpt
from puretune.folder import (
    CONFIGS,
    RunFolder,
    begins_as_ours,
    config_path,
    has_trained,
    is_damaged,
    is_run,
    written_config,
)
from puretune.redacting import redacted
from safeio import aside, say, warn, write_json, write_text


def trained_options(out: Path) -> dict[str, Any] | None:
    """The options of the last launch that trained, if its config is still as we wrote it."""
    return written_config(config_path(RunFolder(out)))


def stored_options(folder: RunFolder) -> dict[str, Any]:
    """The options of the last launch, even if the user has since added a comment to them. Empty if they are lost."""
    for path in (config_path(folder), folder.root / "config.toml"):
        with suppress(OSError, ValueError, RecursionError):
            table = tomllib.loads(path.read_bytes().decode())
            if "format_version" in table:
                return table
    return {}


def set_damaged_aside(out: Path) -> None:
    """Rename each record that cannot be read. The logs are not among these, since they drop their own broken lines."""
    if not is_run(RunFolder(out)):
        return
    for path in filter(is_damaged, [out / name for name in ("launch.json", "data.json", "wandb.json", *CONFIGS)]):
        with tempfile.NamedTemporaryFile(prefix=f"{path.name}.damaged_", dir=out, delete=False) as unused:
            path.replace(unused.name)
        warn(f"{path} is damaged, and will be written anew. It is set aside as {Path(unused.name).name}.")


def _launches(out: Path) -> list[dict[str, Any]]:
    """The record of each launch so far, oldest first. In the file, the newest record holds the others."""
    path = RunFolder(out).launch
    if not begins_as_ours(path) or is_damaged(path):
        return []
    last = json.loads(path.read_bytes())
    return [*last.pop("earlier", []), last]


def first_day(out: Path) -> str | None:
    """The date that the run in this folder has given its chat template. Earlier releases stored it in other places."""
    folder = RunFolder(out)
    infos = list(ckpt.infos(folder.checkpoints).values())
    if not infos:
        return None
    if "date" in infos[-1]:
        return infos[-1]["date"]
    if (day := stored_options(folder).get("data", {}).get("date", "None")) != "None":
        return str(day)
    return next((str(launch["time"])[:10] for launch in _launches(out)), None)


def validation_changes(out: Path) -> list[dict[str, Any]]:
    """For each resume that changed the validation sets or the scoring: `from_step`, and digests as `was` and `now`."""
    return [launch["validation_change"] for launch in _launches(out) if "validation_change" in launch]


def _with_earlier(launch: dict[str, Any], earlier: list[dict[str, Any]]) -> dict[str, Any]:
    """The new record, with the old ones inside it. A git diff is kept once, by the latest launch that had it."""
    for old in earlier:
        if old["git"]["diff"] and old["git"]["diff"] == launch["git"]["diff"]:
            old["git"] = {"commit": old["git"]["commit"], "diff": None, "same_diff_as": launch["time"]}
    return launch | {"earlier": earlier}


def write_config(folder: RunFolder, options: dict[str, Any]) -> None:
    """The config keeps its secrets, since it must repeat the run. So if it has any, only the user may read it."""
    if redacted(options) != options:
        aside(config_path(folder)).touch(0o600)
    write_text(config_path(folder), tomli_w.dumps(options))


def write(
    folder: RunFolder, launch: dict[str, Any], options: dict[str, Any], statistics: dict[str, Any], preview: list[Any]
) -> None:
    """Write launch.json, the config, data.json and preview.jsonl. A launch that never trained is not remembered."""
    out, path = folder.root, config_path(folder)
    earlier = _launches(out) if has_trained(folder) else []
    write_json(folder.launch, _with_earlier(launch, earlier) if earlier else launch)
    if path.name != "config.toml":
        say(f"{out / 'config.toml'} is not as puretune writes it, so it stays, and the config is in {path}")
    write_config(folder, options)
    write_json(out / "data.json", statistics)
    write_text(out / "preview.jsonl", "".join(json.dumps(entry) + "\n" for entry in preview))
