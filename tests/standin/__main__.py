import os
import runpy
import sys
from pathlib import Path

os.environ["LOCAL_RANK"] = "0"  # under torchrun, as on machines with one card each
if sys.argv[1] == "-m":
    sys.argv, sys.path[0] = sys.argv[2:], os.getcwd()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv, sys.path[0] = sys.argv[1:], str(Path(sys.argv[1]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
