"""How much memory a process may use."""

import os
import re
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")
_USABLE_SHARE = 0.9  # the rest is for what no count sees: the libraries' own memory, and gaps between blocks


def _processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _limiting_groups() -> list[Path]:
    """The control groups that cap this process's memory, as a container's or a SLURM job's does."""
    own = re.search("^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    folder = _CGROUP / (own[1] if own else "")
    limits = [group / "memory.max" for group in (folder, *folder.parents)]
    return [limit.parent for limit in limits if limit.exists() and limit.read_text().strip() != "max"]


def _figure(path: Path, name: str) -> int:
    return int(re.findall(rf"^{name}\s*(\d+)", path.read_text(), re.MULTILINE)[0])


def free_host_bytes() -> int:
    """This process's share of the memory that is free now. Files that the system has cached count as free."""
    free = [1024 * _figure(Path("/proc/meminfo"), "MemAvailable:")]
    for group in _limiting_groups():
        used = _figure(group / "memory.stat", "anon ") + _figure(group / "memory.stat", "shmem ")
        free.append(_figure(group / "memory.max", "") - used)
    return min(free) // _processes_here()


def device_bytes(device: torch.device, memory_gb: float | None) -> float:
    """All that there is, not what is free, so that a command comes to the same choices each time."""
    if memory_gb:
        return 1e9 * memory_gb
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    installed = 1024 * _figure(Path("/proc/meminfo"), "MemTotal:")
    return min([installed, *(_figure(group / "memory.max", "") for group in _limiting_groups())]) / _processes_here()


def fits(needed: float, there_is: float) -> bool:
    return needed <= _USABLE_SHARE * there_is
