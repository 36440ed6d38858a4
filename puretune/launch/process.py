"""Settings of the whole process: the allocator, determinism and the debugger."""

import ctypes
import os
import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from puretune.options import Config
from safeio import import_extra, say, warn


def _tune_allocator(save_memory: bool) -> None:
    """Memory that glibc gives back has to be zeroed again at the next step, and memory that it keeps gets fragmented.

    So keep freed blocks of up to 16 MB, unless the user is short of memory; map larger ones afresh, in huge pages.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with suppress(OSError, AttributeError):
        trim_threshold, mmap_threshold = -1, -3  # mallopt's numbers for these settings
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**18 if save_memory else 2**24)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**24 if save_memory else 2**31 - 1)


def _tune_gpu_allocator() -> None:
    """No two micro-batches have the same size, so blocks of fixed sizes would leave ever more gaps."""
    is_set = os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"}
    if not is_set and "microsoft" not in platform.release().lower():  # under WSL2, expanding segments fails
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def _make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "1"
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    if torch.cuda.device_count():  # an image tower's fused attention would only warn, and still vary
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
    if "PYTHONHASHSEED" not in os.environ:
        warn("PYTHONHASHSEED is not set, so sets in your own code may change order from run to run")


def _wait_for_debugger() -> None:
    debugpy = import_extra("debugpy", "--debugger", "debugpy")
    debugpy.listen(("127.0.0.1", 3002))
    say("Waiting for a debugger on 127.0.0.1:3002")
    debugpy.wait_for_client()


def seed_random(seed: int) -> None:
    """Seed Python's and numpy's global generators. Only users' code draws from those."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    seed_random(seed)


def configure_process(config: Config) -> None:
    """Call this before CUDA starts."""
    _tune_allocator(save_memory=config.shard or bool(config.remat))
    _tune_gpu_allocator()
    seed_all(config.seed)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each shape, and our shapes rarely repeat
    if config.deterministic:
        _make_deterministic()
    if config.debugger and os.environ.get("RANK", "0") == "0":
        _wait_for_debugger()


@contextmanager
def advise_on_memory() -> Iterator[None]:
    """Add the flags that help to an out-of-memory error."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            error.add_note(
                "Out of memory. These flags need less and give the same result: a lower --micro-tokens, --remat, and "
                "--shard under torchrun. These change the result: --lora.rank 16, and a lower --data.max-len."
            )
        raise
