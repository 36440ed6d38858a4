"""These run where there is a `cuda:0`: on a GPU, or under `pytest -p standin`, as test_cuda_path.py starts them."""

from contextlib import nullcontext

import pytest
import torch
from kit_cuda import standin

from layers import varlen

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(autouse=True)
def _no_call_that_fails_on_some_gpu():
    varlen.choose.cache_clear()  # a test may play another card
    with standin.counting() if standin else nullcontext() as counts:
        yield
    torch.use_deterministic_algorithms(False)
    assert not counts or not counts.faults
