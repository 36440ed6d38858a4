"""How much memory a process may use."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_VERSIONS = [("", "memory.max", ["anon ", "shmem "]), ("memory", "memory.limit_in_bytes", ["total_rss "])]


def _processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _number_in(path: Path, name: str) -> int:
    return int(re.findall(rf"^{name}\s*(\d+)", path.read_text(), re.MULTILINE)[0])


def _limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of each control group that caps this process, as a container's or a SLURM job's does."""
    memberships = Path("/proc/self/cgroup").read_text()
    for controller, limit_file, fields in _CGROUP_VERSIONS:
        for own in re.findall(rf"^\d+:{controller}:/(.*)", memberships, re.MULTILINE):
            folder = _CGROUP / controller / own
            for limit in (group / limit_file for group in (folder, *folder.parents)):
                if limit.exists() and limit.read_text().strip() != "max":
                    stat = limit.with_name("memory.stat")
                    yield _number_in(limit, ""), sum(_number_in(stat, name) for name in fields)


def free_host_bytes() -> int:
    """This process's share of the memory that is free now. Files that the system has cached count as free."""
    available = 1024 * _number_in(Path("/proc/meminfo"), "MemAvailable:")
    return min([available, *(limit - used for limit, used in _limits())]) // _processes_here()


def give_back_freed_blocks() -> None:
    """Return freed memory to the system. glibc would keep it for reuse, and it would still count as this process's."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes(device: torch.device) -> int:
    """The memory that is free now. On a GPU, that includes what torch has reserved and does not use."""
    if device.type != "cuda":
        return free_host_bytes()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@cache
def device_bytes(device: torch.device, memory_gb: float | None) -> float:
    """The device's whole memory. Unlike free memory, this leads a command to the same choices each time."""
    if memory_gb:
        return 1e9 * memory_gb
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    installed = 1024 * _number_in(Path("/proc/meminfo"), "MemTotal:")
    return min([installed, *(limit for limit, _ in _limits())]) / _processes_here()
