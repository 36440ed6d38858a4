"""Import this first, on a machine that has only torch and transformers: device.py needs no flags and writes no TOML."""

import importlib.util
import sys
from unittest.mock import MagicMock

import torch

for name in ("tyro", "tomli_w", "nvtx"):
    if importlib.util.find_spec(name) is None:
        stand_in = sys.modules[name] = MagicMock()
        if name == "tyro":
            sys.modules["tyro.conf"] = stand_in.conf
        if name == "nvtx" and torch.cuda.is_available():
            stand_in.annotate = torch.cuda.nvtx.range
