"""`delta._next_token` in Triton: one pass over a live row's memory, and none over a finished row's.

torch.compile cannot skip a row. Importing this file needs Triton, which comes with a GPU's build of torch.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 32  # of a head's U values. Each value has a row of the memory to itself.


@triton.jit
@no_type_check
def _kernel(out, memory, q, k, v, rate, log_decay, alive, U, K, group, B: tl.constexpr, padded_K: tl.constexpr):
    """It updates and reads one block of one head of one row."""
    row = tl.program_id(0).to(tl.int64)
    head = row * tl.num_programs(1) + tl.program_id(1)  # among those of all rows
    values_B1, keys_1K = tl.program_id(2) * B + tl.arange(0, B)[:, None], tl.arange(0, padded_K)[None, :]
    has_value_B1, has_key_1K = values_B1 < U, (keys_1K < K) & tl.load(alive + row)
    at_value_B1, at_key_1K = head * U + values_B1, head // group * K + keys_1K
    at_memory_BK, has_memory_BK = at_value_B1 * K + keys_1K, has_value_B1 & has_key_1K

    q_1K, k_1K = tl.load(q + at_key_1K, has_key_1K, 0.0), tl.load(k + at_key_1K, has_key_1K, 0.0)
    memory_BK = tl.load(memory + at_memory_BK, has_memory_BK, 0.0) * tl.exp(tl.load(log_decay + head))
    error_B1 = tl.load(v + at_value_B1, has_value_B1, 0.0) - tl.sum(memory_BK * k_1K, 1, keep_dims=True)
    memory_BK += tl.load(rate + head) * error_B1 * k_1K
    tl.store(memory + at_memory_BK, memory_BK, has_memory_BK)
    tl.store(out + at_value_B1, tl.sum(memory_BK * q_1K, 1, keep_dims=True), has_value_B1)


def next_token(memory_SHUK: Tensor, q_SG1K: Tensor, *others: Tensor) -> Tensor:
    assert memory_SHUK.is_contiguous()
    rows, heads, values, keys = memory_SHUK.shape
    out_SHU, inputs = memory_SHUK.new_empty(rows, heads, values), [x.contiguous() for x in (q_SG1K, *others)]
    sizes = values, keys, heads // q_SG1K.shape[1], _BLOCK, triton.next_power_of_2(keys)
    _kernel[rows, heads, triton.cdiv(values, _BLOCK)](out_SHU, memory_SHUK, *inputs, *sizes)
    return out_SHU
