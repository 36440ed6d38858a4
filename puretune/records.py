"""A run's records, such as config.toml and launch.json: write them, and read them back."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tomllib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomli_w
import torch

from puretune.folder import RunFolder, begins_as_ours, config_path, has_trained, is_damaged
from puretune.importing import ROOT
from puretune.privacy import redacted
from safeio import aside, say, write_json, write_text


def stored_options(folder: RunFolder) -> dict[str, Any]:
    """The options of the last launch, even if the user has since added a comment to them. Empty if they are lost."""
    for path in (config_path(folder), folder.root / "config.toml"):
        with suppress(OSError, ValueError, RecursionError):
            table = tomllib.loads(path.read_bytes().decode())
            if "format_version" in table:
                return table
    return {}


def _launches(out: Path) -> list[dict[str, Any]]:
    """The record of each launch so far, oldest first. In the file, the newest record holds the others."""
    path = RunFolder(out).launch
    if not begins_as_ours(path) or is_damaged(path):
        return []
    last = json.loads(path.read_bytes())
    return [*last.pop("earlier", []), last]


def first_day(out: Path) -> str | None:
    """The day of the first launch. It stands in for the date of a version 1 run whose config is lost."""
    return next((str(launch["time"])[:10] for launch in _launches(out)), None)


def validation_changes(out: Path) -> list[dict[str, Any]]:
    """For each resume that changed the validation sets or the scoring: `from_step`, and digests as `was` and `now`."""
    return [launch["validation_change"] for launch in _launches(out) if "validation_change" in launch]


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
    for old in earlier:  # a git diff is kept once, by the latest launch that had it
        if old["git"]["diff"] and old["git"]["diff"] == launch["git"]["diff"]:
            old["git"] = {"commit": old["git"]["commit"], "diff": None, "same_diff_as": launch["time"]}
    write_json(folder.launch, launch | {"earlier": earlier} if earlier else launch)
    if path.name != "config.toml":
        say(f"{out / 'config.toml'} is not as puretune writes it, so it stays, and the config is in {path}")
    write_config(folder, options)
    write_json(out / "data.json", statistics)
    write_text(out / "preview.jsonl", "".join(json.dumps(entry) + "\n" for entry in preview))


# launch.json has all that it takes to repeat a launch, without its secrets

FORMAT_VERSION = 2  # of the run folder as a whole


def _git(*arguments: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        folder = ROOT if (ROOT / ".git").exists() else None  # once installed, it is the user's project that counts
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=30)
        return done.stdout.decode(errors="replace")
    return ""


def of_launch(options: dict[str, Any], processes: int, device: torch.device) -> dict[str, Any]:
    """This launch's entry in launch.json. folder.py knows that file by its first three keys."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    for package in ("tokenizers", "safetensors", "jinja2", "numpy", "huggingface_hub", "tyro"):
        versions[package] = importlib.metadata.version(package)
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    machine = {"host": platform.node(), "platform": platform.platform(), "cpus": os.cpu_count(), "gpu": gpu}
    commit, diff = _git("rev-parse", "HEAD").strip(), _git("diff", "--no-ext-diff", "HEAD")
    slurm = ("JOB_ID", "JOB_NAME", "JOB_NODELIST", "ARRAY_TASK_ID", "RESTART_COUNT")
    return {
        "format_version": FORMAT_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": redacted(sys.orig_argv, options),
        "cwd": os.getcwd(),
        "git": {"commit": commit or None, "diff": redacted(diff, options)},
        "versions": versions,
        "hardware": machine | {"processes": processes},
        "slurm": {name.lower(): os.environ[f"SLURM_{name}"] for name in slurm if f"SLURM_{name}" in os.environ},
    }
