"""Run the tests in cuda/ on the stand-in. It has to be there before torch is, so they get a pytest of their own."""

import shutil
import subprocess
import sys

import kit
import pytest
import torch

FILES = sorted(path.name for path in (kit.ROOT / "tests" / "cuda").glob("test_*.py"))


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="the stand-in needs a CPU build of torch")
@pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in needs g++")
@pytest.mark.parametrize("file", FILES)
def test_on_the_stand_in(file, tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "standin",
        f"--basetemp={tmp_path}/all",
        f"tests/cuda/{file}",
    ]
    done = subprocess.run(command, cwd=kit.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
