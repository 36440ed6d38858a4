"""What `torch.cuda` answers, and the count of what the host asks of the device."""

import contextlib
import ctypes
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from standin.building import library

LAUNCH, WAIT, FAULT = range(3)
_CARDS = {
    "V100": ("Tesla V100-SXM2-32GB", 7, 34e9),
    "A100": ("NVIDIA A100-SXM4-80GB", 8, 85e9),
    "H100": ("NVIDIA H100 80GB HBM3", 9, 85e9),
    "B200": ("NVIDIA B200", 10, 191e9),
}
card = SimpleNamespace(minor=0, multi_processor_count=132)


def _become(name):
    card.name, card.major, memory = _CARDS[name]
    card.total_memory = int(memory)


@contextlib.contextmanager
def playing(name):
    """Be another card than an H100. What the product has remembered about the device is the caller's to clear."""
    _become(name)
    try:
        yield
    finally:
        _become("H100")


# Counting


class Counts(NamedTuple):
    launches: Counter  # operators that the host has started, but not views or allocations. A graph's replay is one.
    replayed: Counter  # operators within replays
    waits: Counter  # for the device, by source line
    faults: Counter  # calls that would go wrong on some GPU, by source line


_listening = []  # the innermost counts; None while nothing is to be counted


def _caller():
    frame = sys._getframe(2)
    while frame and {"torch", "standin"} & set(Path(frame.f_code.co_filename).parts):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}" if frame else "backward"


def note(name, kind=LAUNCH):
    if counts := current():
        counts.launches[name] += 1
        if kind != LAUNCH:
            (counts.waits if kind == WAIT else counts.faults)[f"{_caller()} {name}"] += 1


_listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int)(lambda name, kind: note(name.decode(), kind))


def current():
    return _listening[-1] if _listening else None


@contextlib.contextmanager
def _listened_to_by(counts):
    _listening.append(counts)
    library.listen_with(_listener if counts else None)
    try:
        yield counts
    finally:
        _listening.pop()
        library.listen_with(_listener if current() else None)


def counting():
    """`with counting() as counts`. An outer count does not hear what an inner one does."""
    return _listened_to_by(Counts(Counter(), Counter(), Counter(), Counter()))


def quietly():
    return _listened_to_by(None)


# torch.cuda


def _resize(storage, size, on_the_cpu=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return on_the_cpu(storage, size)
    library.resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def _in_place_of_triton(*arguments):
    return sys.modules["layers.delta"]._next_token(*arguments)


_ANSWERS = {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "get_device_capability": lambda: (card.major, card.minor),
    "get_device_name": lambda: card.name,
    "get_device_properties": lambda: card,
    "mem_get_info": lambda: (int(0.85 * card.total_memory), card.total_memory),
    **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], lambda: 0),
    **dict.fromkeys(["memory_reserved", "memory_allocated", "max_memory_allocated"], lambda: 0),
    **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "manual_seed_all"], lambda: None),
    **dict.fromkeys(["empty_cache", "reset_peak_memory_stats"], lambda: None),
}

with contextlib.suppress(ImportError):
    import bitsandbytes  # noqa: F401  (imported while there is no GPU, it takes its kernels in plain torch)

_become("H100")
torch.compile = lambda function, **options: function  # there is no compiler for this device
sys.modules["layers.fast.delta_step"] = SimpleNamespace(next_token=_in_place_of_triton)
torch.UntypedStorage.resize_ = _resize
for _name, _answer in _ANSWERS.items():
    setattr(torch.cuda, _name, lambda *arguments, _answer=_answer, **options: _answer())
