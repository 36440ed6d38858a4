"""Starting a process: the run's own options, the process's settings, users' files, and a record of the launch."""

from puretune.launch.functions import load_function, load_named
from puretune.launch.process import advise_on_memory, configure_process
from puretune.launch.provenance import FORMAT_VERSION, record
