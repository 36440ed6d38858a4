"""Starting a process: its settings, and users' own functions."""

from puretune.launch.functions import code_at, load_function, load_named
from puretune.launch.process import advise_on_memory, configure_process, seed_all, seed_random
