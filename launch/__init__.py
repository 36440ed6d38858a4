"""Starting a process: the run's own options, the process's settings, users' files, and a record of the launch."""

from launch.functions import load_function, load_named
from launch.options import RunConfig
from launch.process import advise_on_memory, configure_process
from launch.provenance import FORMAT_VERSION, record
from safeio.errors import UserError, require
