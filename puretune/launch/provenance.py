"""What launch.json holds: all that it takes to repeat a launch, without its secrets."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import torch

from puretune.importing import ROOT
from puretune.redacting import redacted

FORMAT_VERSION = 2  # of the run folder as a whole


def _git(*arguments: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        folder = ROOT if (ROOT / ".git").exists() else None  # once installed, it is the user's project that counts
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=30)
        return done.stdout.decode(errors="replace")
    return ""


def record(options: dict[str, Any], processes: int, device: torch.device) -> dict[str, Any]:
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
