"""The world around the core: users' files, Hugging Face folders, sampling, rewards, flags and the run folder.

`from puretune import NAME` gives any of our modules, the core and the commands too, in a checkout and once installed.
"""

import importlib
from typing import Any

from puretune import importing

__version__ = "0.2.0"

importing.offer_the_top_level(__path__)


def __getattr__(name: str) -> Any:
    if name not in importing.TOP_LEVEL:
        raise AttributeError(f"module 'puretune' has no attribute {name!r}")
    return importlib.import_module(f"puretune.{name}")
