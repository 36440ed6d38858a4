"""A pretend `cuda:0` with real values, for a CPU build of torch. Import it before torch, or run a command on it:

    PYTHONPATH=tests python -m standin train.py [flags]
    PYTHONPATH=tests python -m standin -m recipes.grpo [flags]

Its tensors are on CUDA to autograd, torch.func and storages, so the product runs down its CUDA branches unpatched.
Mixed devices raise, new memory holds NaN, and `counting` tells of launches and waits. `playing` makes it another card.

It cannot show real kernels or their speed, races between streams, the caching allocator, which kernel SDPA chooses,
torch.compile or Triton, the CUDA profilers, or bitsandbytes' kernels. It needs g++.
"""

from standin import building  # isort: split

from standin import graphs, kernels, nccl
from standin.device import Counts, counting, playing
