"""Compile device.cpp, once for each torch, and load it."""

import ctypes
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

assert "torch" not in sys.modules, "import standin before torch, which asks for the CUDA hooks only once"

_SOURCE = Path(__file__).with_name("device.cpp")
_TORCH = Path(importlib.util.find_spec("torch").origin).parent


def _built():
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{_TORCH} {importlib.metadata.version('torch')}".encode())
    path = _SOURCE.parent / "__pycache__" / f"device-{key.hexdigest()[:12]}.so"
    path.parent.mkdir(exist_ok=True)
    with _SOURCE.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests start side by side
        if not path.exists():
            flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{_TORCH}/include"]
            links = [f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *flags, _SOURCE, "-o", path.with_suffix(".partial"), *links], check=True)
            path.with_suffix(".partial").replace(path)
    return path


library = ctypes.CDLL(str(_built()))
