"""These run where there is a `cuda:0`: on a GPU, or under `pytest -p standin`, as test_cuda_path.py starts them."""

from contextlib import nullcontext

import kit
import pytest
import torch
from kit_cuda import ALIGNED, standin
from kit_models import load

from layers.fast import fusing, varlen
from puretune.decoding import attention

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(autouse=True)
def _no_call_that_fails_on_some_gpu():
    varlen.choose.cache_clear()  # a test may play another card
    attention.choose.cache_clear()
    fusing._verdicts.clear()
    fusing._compiled.cache_clear()
    with standin.counting() if standin else nullcontext() as counts:
        yield
    torch.use_deterministic_algorithms(False)
    assert not counts or not counts.faults


@pytest.fixture(scope="session")
def aligned(tmp_path_factory):
    made = {}

    def get(family):
        changes = {"gpt2": {}, "phi3": {}, "gemma4_text": ALIGNED | {"global_head_dim": 24}}.get(family, ALIGNED)
        if family not in made:
            made[family] = kit.save_model(family, tmp_path_factory.mktemp(family), **changes)
        return load(made[family])

    return get
