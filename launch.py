"""Starting a process: the run's own options, determinism, the debugger, users' files, and a record of the launch."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import torch
from tyro.conf import Suppress

from safeio.errors import UserError, require
from safeio.terminal import say, warn

FORMAT_VERSION = 1  # of the run folder as a whole
_SECRET_NAME = (
    r"[\w.-]*(?:(?<![a-z]_)token|(?:hf|hub|api|auth|access)_token|secret|password|passwd|api[_-]?key|access[_-]?key)\b"
)
_SECRETS = re.compile(
    rf"""(?i)(\b{_SECRET_NAME}["']?\]?\s*[=:]\s*["']?|--{_SECRET_NAME}\s+|://[^\s/:@]+:|bearer\s+)[^\s"'@]{{6,}}"""
    r"|\b(?:hf_|sk-|gh[pous]_|wandb_v1_)[\w-]{20,}"
)


@dataclass(frozen=True)
class RunConfig:
    out: str | None = None
    """The run folder; the same command with the same folder resumes. None: runs/NAME_OF_THE_DATA."""
    seed: int = 0
    """Seed for the order of the rows and for fresh weights."""
    epochs: int = 1
    """Passes over the training data."""
    max_steps: int | None = None
    """Train for this many steps, whatever --epochs says."""
    batch_size: int = 8
    """Rows in each update, over all processes."""
    micro_tokens: int | None = None
    """Tokens computed at once; it sets the memory used, never the result. None: 640 on a CPU, 4096 on a GPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type to compute in; trained weights are always kept in float32. auto: bfloat16 on a GPU."""
    remat: bool = False
    """Recompute each block in the backward pass: far less memory, about a third more time."""
    compile: bool = False
    """Compile the block with torch.compile."""
    shard: bool = False
    """Under torchrun, split weights, gradients and optimizer state over the processes."""
    hooks: tuple[str, ...] = ()
    """Your own hooks, each FILE.py:NAME."""
    dryrun: bool = False
    """Check everything and show what would be trained, without loading weights."""
    deterministic: bool = False
    """Use deterministic algorithms, with no compiling and no background loading."""
    debugger: bool = False
    """Make rank 0 wait for debugpy on 127.0.0.1:3002."""
    custom: Suppress[dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("epochs", "max_steps", "batch_size", "micro_tokens"):
            value = getattr(self, name)
            require(value is None or value >= 1, f"--{name.replace('_', '-')} must be at least 1")
        require(0 <= self.seed < 2**32, "--seed must be from 0 to 2**32 - 1")


def _tune_allocator(save_memory: bool) -> None:
    """Memory that glibc gives back has to be zeroed again at the next step, and memory that it keeps gets fragmented.

    So keep freed blocks of up to 16 MB, unless the user is short of memory; map larger ones afresh, in huge pages.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with suppress(OSError, AttributeError):
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**18 if save_memory else 2**24)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**24 if save_memory else 2**31 - 1)


def configure_process(config: RunConfig) -> None:
    """Call this before CUDA starts."""
    _tune_allocator(save_memory=config.shard or config.remat)
    torch.manual_seed(config.seed)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and our shapes rarely repeat
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "1"
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        torch.use_deterministic_algorithms(True, warn_only=True)
        if torch.cuda.device_count():  # in this mode the fused attention kernels only warn, and still vary
            torch.backends.cuda.enable_flash_sdp(False)
            torch.backends.cuda.enable_mem_efficient_sdp(False)
        if "PYTHONHASHSEED" not in os.environ:
            warn("PYTHONHASHSEED is not set, so sets in your own code may change order from run to run")
    if config.debugger and os.environ.get("RANK", "0") == "0":
        try:
            import debugpy
        except ImportError:
            raise UserError("--debugger needs `pip install debugpy`") from None
        debugpy.listen(("127.0.0.1", 3002))
        say("Waiting for a debugger on 127.0.0.1:3002")
        debugpy.wait_for_client()


@contextmanager
def advise_on_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            error.add_note(
                "Out of memory. These flags need less and give the same result: a lower --micro-tokens, --remat, and "
                "--shard under torchrun. These change the result: --lora.rank 16, and a lower --data.max-len."
            )
        raise


def load_function(address: str, flag: str) -> Any:
    """NAME from FILE.py. A file is run once, however many of its functions are named."""
    file, _, name = address.rpartition(":")
    require(file.endswith(".py") and name, f"{flag} takes FILE.py:NAME, not {address!r}")
    require(Path(file).is_file(), f"{flag}: there is no file {file}")
    key = re.sub(r"\W", "_", str(Path(file).resolve()))
    if key not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(key, file)
        sys.modules[key] = importlib.util.module_from_spec(spec)
        sys.path.append(str(Path(file).resolve().parent))  # so that it can import its neighbours
        spec.loader.exec_module(sys.modules[key])
    require(callable(getattr(sys.modules[key], name, None)), f"{flag}: {file} has no function {name}")
    return getattr(sys.modules[key], name)


def _redact(text: str) -> str:
    """Blank what looks like a token or a key, and the values of environment variables that are named like one."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search(r"(TOKEN|SECRET|PASSWORD|KEY)$", name):
            text = text.replace(value, "[redacted]")
    return _SECRETS.sub(lambda match: f"{match[1] or ''}[redacted]", text)


def _git(*arguments: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        code = Path(__file__).parent
        folder = code if (code / ".git").exists() else None  # once installed, it is the user's project that counts
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=30)
        return done.stdout.decode(errors="replace")
    return ""


def record(processes: int, device: torch.device) -> dict[str, Any]:
    """What it takes to repeat this launch."""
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
