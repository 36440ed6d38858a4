"""Starting a process: its settings, users' own functions, and the record of the launch."""

from puretune.launch.functions import code_at, load_function, load_named
from puretune.launch.process import advise_on_memory, configure_process, seed_all, seed_random
from puretune.launch.provenance import record
