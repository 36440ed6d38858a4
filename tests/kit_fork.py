"""Fresh processes that need not load torch again: forks of a server that has loaded it, and nothing of ours."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_FIRST = ["standin"] if "standin" in sys.modules else []
_TORCH = ["torch", "torch._dynamo", "torch.distributed.tensor", "torch.utils.tensorboard"]
# Not huggingface_hub, which reads its settings from the environment as it is imported.
_LIBRARIES = ["einops", "jinja2.sandbox", "matplotlib.figure", "pydantic.main", "safetensors", "tokenizers", "tyro"]
_CONTEXT.set_forkserver_preload([*_FIRST, *_TORCH, *_LIBRARIES, "kit_fork"])


def spare_needless_work():
    """The garbage collector runs less often and skips what has been imported, and no write waits for the disk.

    A test cannot cut the power, so it cannot tell a file that is on the disk from one that is in the page cache.
    """
    gc.freeze()
    gc.set_threshold(5000, 10, 100)
    os.fsync = os.fstat  # which still refuses a descriptor that is not open


def _become(arguments, environment, folder, printed):
    import torch

    spare_needless_work()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    for descriptor, name in [(1, "out"), (2, "err")]:
        os.dup2(os.open(Path(printed, name), os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = arguments
    sys.path.insert(0, str(Path(arguments[0]).parent))
    runpy.run_path(arguments[0], run_name="__main__")


def run(arguments, environments, timeout):
    """`python ARGUMENTS` once in each environment, side by side. The status is the first that is not 0."""
    with tempfile.TemporaryDirectory() as printed:
        files = [Path(printed, name) for name in ("out", "err")]
        for file in files:
            file.touch()
        children = [
            _CONTEXT.Process(target=_become, args=[arguments, env, os.getcwd(), printed]) for env in environments
        ]
        for child in children:
            child.start()
        for child in children:
            child.join(timeout)
            child.kill()
            child.join()
        status = next((child.exitcode for child in children if child.exitcode), 0)
        return subprocess.CompletedProcess(arguments, status, *(file.read_text() for file in files))
