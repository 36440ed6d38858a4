"""What launch.json holds: all that it takes to repeat a launch, without its secrets."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import torch

from puretune.importing import ROOT

FORMAT_VERSION = 2  # of the run folder as a whole
# No pattern may scan a word of any length and then fail, or a long word in the diff would take quadratic time.
_SECRET_NAME = (
    r"(?:(?<![a-z]_)token|(?:hf|hub|api|auth|access)_token|secret|password|passwd|api[_-]?key|access[_-]?key)\b"
)
_SECRETS = re.compile(
    rf"""(?ix)
    ( {_SECRET_NAME} ["']? \]? \s* [=:] \s* ["']?  # name = value
    | -- [\w.-]{{0,64}} {_SECRET_NAME} \s+         # --name value
    | :// [^\s/:@]+ :                              # a password in a URL
    | bearer \s+
    ) [^\s"'@]{{6,}}
    | \b (?:hf_|sk-|gh[pous]_|wandb_v1_) [\w-]{{20,}}
    """
)


def _redact(text: str) -> str:
    """Blank what looks like a token or a key, and the values of environment variables that are named like one."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search(r"(TOKEN|SECRET|PASSWORD|KEY)$", name):
            text = text.replace(value, "[redacted]")
    return _SECRETS.sub(lambda match: f"{match[1] or ''}[redacted]", text)


def _git(*arguments: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        folder = ROOT if (ROOT / ".git").exists() else None  # once installed, it is the user's project that counts
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=30)
        return done.stdout.decode(errors="replace")
    return ""


def record(processes: int, device: torch.device) -> dict[str, Any]:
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
        "command": [_redact(argument) for argument in sys.orig_argv],
        "cwd": os.getcwd(),
        "git": {"commit": commit or None, "diff": _redact(diff)},
        "versions": versions,
        "hardware": machine | {"processes": processes},
        "slurm": {name.lower(): os.environ[f"SLURM_{name}"] for name in slurm if f"SLURM_{name}" in os.environ},
    }
