"""Build and call the kernels in cpu.c. A CPU's token is many small operators, and torch.compile makes it no faster."""

import ctypes
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from layers.fast.fusing import gap, may_use

MAY_BUILD = sys.platform == "linux"  # torch there has gcc's OpenMP, so the kernels run on torch's own threads
_FOR_THIS_CPU = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-lm"]
# Sums may be reordered. -ffast-math would also let NaNs vanish, and make the whole process flush tiny numbers to 0.
_WITH_VECTORS = ["-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math", "-fno-math-errno"]


@cache
def library(**constants: int) -> ctypes.CDLL:
    """It takes less than a second to build, so it is not kept, and never reaches another kind of CPU."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("cpu.c"), f"{folder}/cpu.so"
        flags = [*_FOR_THIS_CPU, *_WITH_VECTORS, *(f"-D{name}={value}" for name, value in constants.items())]
        # In a group of its own, gcc outlives a signal that only asks the run to save and stop.
        done = subprocess.run(["gcc", source, "-o", built, *flags], capture_output=True, text=True, process_group=0)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return ctypes.CDLL(built)


def _for_c(x: Tensor | float) -> Any:
    if not isinstance(x, Tensor):
        return ctypes.c_float(x)
    strides, rank = x.stride(), x.ndim
    is_readable = x.is_cpu and x.itemsize == 4 and strides[-1] == 1
    return struct.pack(f"{2 + 2 * rank}q", x.data_ptr(), rank, *x.shape, *strides) if is_readable else None


def for_c(*arguments: Tensor | float) -> Any:
    """A kernel's arguments as it takes them, or None if it cannot read one of the tensors."""
    passed = list(map(_for_c, arguments))
    return None if None in passed else passed


def in_c(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, or the kernel of its name wherever that suits and gives the same numbers. It has no gradient.

    The result is like the first argument, whose dimensions are the rows, perhaps heads, and the numbers of each.
    """

    @wraps(function)
    def call(*arguments: Any) -> Tensor:
        out = torch.empty_like(arguments[0])
        passed: Any = MAY_BUILD and out.ndim in (2, 3) and for_c(out, *arguments)

        def kernel() -> Tensor:
            getattr(library(), function.__name__)(*passed)
            return out

        is_used = passed and may_use((function, out.shape[1:]), lambda: gap(function(*arguments), kernel()))
        return kernel() if is_used else function(*arguments)

    return call
