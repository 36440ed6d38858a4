"""The only values that are real: the host computes small integer tensors, such as lengths, and the sampled ids.

Attention's cost depends on the first, and a reply's end on the second. Whatever is not known counts as zeros.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

SMALL = 2**21  # bytes
STOP, MEAN_REPLY = 2, float(os.environ["NULLCUDA_MEAN_REPLY"])
MOVES = {"_to_copy", "copy_", "clone", "cat", "stack", "index_copy_", "index_put_"}  # they may carry ids as floats
library = ctypes.CDLL("libcuda.so.1")
known = weakref.WeakKeyDictionary[Any, Any]()  # a storage on the device -> its copy on the host


class Counts(ctypes.Structure):
    """What null.cpp counts."""

    _fields_ = [(name, ctypes.c_long) for name in ("launches", "captured", "waits", "replays", "captures", "blocks")]


counts = Counts.in_dll(library, "null_counts")


def is_known(x: Tensor) -> bool:
    return x.untyped_storage() in known


def on_host(x: Tensor, keep: bool = False) -> Tensor:
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    if (copy := known.get(storage)) is None:
        copy = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
        if not x.is_floating_point():  # another thread, which is not watched, may have sent it
            library.null_uploaded(*map(ctypes.c_size_t, (copy.data_ptr(), storage.data_ptr(), storage.nbytes())))
    if keep:
        known[storage] = copy
    return torch.empty(0, dtype=x.dtype).set_(copy, x.storage_offset(), x.shape, x.stride())


def is_draw(name: str, inputs: list[Tensor]) -> bool:
    is_choice = name in ("searchsorted", "argmax", "multinomial") and inputs[0].is_floating_point()
    return is_choice and inputs[0].ndim == 2 and inputs[0].shape[1] > 30000


def draw(ids: Tensor) -> None:
    """Ordinary tokens, and the stop token by chance. A row's chances do not depend on padding or on captures."""
    generator = torch.Generator().manual_seed(counts.replays - counts.captures)
    ends = torch.rand(ids.shape, generator=generator) < 1 / MEAN_REPLY
    ids.random_(1000, 30000, generator=generator).masked_fill_(ends, STOP)


def follow(
    op: Any, name: str, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]
) -> Callable[[], None] | None:
    """A function that does on the host what this operator has to do on the device, or None."""
    if is_draw(name, inputs):
        ids = on_host(outputs[0], keep=True)
        return lambda: draw(ids)
    if not outputs or any(x.untyped_storage().nbytes() > SMALL for x in inputs + outputs):
        return None
    has_floats = any(x.is_floating_point() for x in inputs + outputs)
    if has_floats and not (name in MOVES and any(map(is_known, inputs))):
        return None
    targets = [on_host(x, keep=True) for x in outputs]
    args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))
    kwargs = {key: value for key, value in kwargs.items() if key not in ("device", "pin_memory")}

    def compute() -> None:
        with suppress(RuntimeError, IndexError):  # zeros may be no valid input
            results = op(*args, **kwargs)
            results = results if isinstance(results, tuple | list) else [results]
            for target, result in zip(targets, results, strict=False):
                if result is not None and result is not target:
                    target.copy_(result)

    return compute
