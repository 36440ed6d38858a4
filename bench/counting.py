"""Count operators on the meta device, and model the time that an H100 and its host would take for them."""

from functools import cache
from typing import Any

import harness  # noqa: F401  (it puts the checkout on the path)
import torch

from puretune.capacity.counting import LiveBytes, tensors_in

PEAK_FLOPS = 989e12  # an H100 SXM's in bfloat16, by its data sheet
# Assumed rates, a second: large products, those in float32, FlashAttention 2, memory, and NVLink from each card.
PRODUCT_FLOPS, FLOAT32_FLOPS, ATTENTION_FLOPS, MEMORY_BYTES, LINK_BYTES = 700e12, 40e12, 330e12, 3e12, 370e9
HOST_SECONDS = 20e-6  # for one launch from Python
KERNEL_SECONDS = 3e-6  # the least that a kernel takes on the device
_QUEUE = 1024  # launches by which the host can be ahead
_FREE = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "_unsafe_view",
    "set_",
    "_sparse_coo_tensor_with_dims_and_tensors",
}
_LOOKING_UP = {"embedding", "index_select", "index", "gather", "nll_loss_forward"}  # they read only what they return
_WRITING_INTO = {"index_add_", "scatter_", "index_put_"}  # they touch only as much as they are given
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_ATTENTION_PRODUCTS = {"_flash_attention_forward": 2, "_flash_attention_backward": 5}


def size_of(tensors: list[torch.Tensor]) -> int:
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)  # one may be expanded


@cache
def _pairs(sizes: tuple[tuple[int, int], ...], window: int | None) -> int:
    """Of a query and a key that it sees, in runs of (queries, keys)."""
    return sum(min(seen, window or seen) for queries, keys in sizes for seen in range(keys - queries + 1, keys + 1))


class Counter(LiveBytes):
    """`run_sizes` has the (queries, keys) of each sequence in an attention call; the meta device cannot tell.

    The host launches kernels one after another, and the device starts each once it is launched and the last has ended.
    """

    def __init__(self, host_seconds: float = HOST_SECONDS) -> None:
        super().__init__()
        self.run_sizes: list[tuple[int, int]] = []
        self.flops = self.moved = 0
        self.host_seconds, self.host, self.ends = host_seconds, 0.0, list[float]()

    @property
    def seconds(self) -> float:
        return self.ends[-1] if self.ends else 0.0

    def launch(self, seconds: float) -> None:
        self.host = max(self.host, self.ends[-_QUEUE] if len(self.ends) >= _QUEUE else 0) + self.host_seconds
        self.ends.append(max(self.host, self.seconds) + max(seconds, KERNEL_SECONDS))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        name, inputs, outputs = operator.overloadpacket.__name__, tensors_in(args), tensors_in(result)
        if operator.is_view or name in _FREE or not any(tensor.is_meta for tensor in inputs + outputs):
            return result
        moved, flops, rate = size_of(inputs) + size_of(outputs), 0, PRODUCT_FLOPS
        if name in _LOOKING_UP:
            moved = 2 * size_of(outputs)
        elif name in _WRITING_INTO:
            moved = 3 * size_of(inputs[1:])
        elif name == "_fused_adamw_":  # it writes the weights and moments back, and the gradients if it scales them
            moved += size_of(tensors_in(args[:4])) - (0 if kwargs.get("grad_scale") is not None else size_of(args[1]))
        elif name.startswith("_foreach") and operator._schema.is_mutable:
            moved += size_of(args[0])
        elif name in _PRODUCTS:
            flops = 2 * outputs[0].numel() * inputs[-1].shape[-2]
            rate = FLOAT32_FLOPS if inputs[-1].dtype == torch.float32 else rate
        elif name == "_grouped_mm":  # each row meets one matrix, or adds to one
            flops = 2 * inputs[0].numel() * inputs[1].shape[-1]
        elif name in _ATTENTION_PRODUCTS:
            left = (kwargs or {}).get("window_size_left")
            pairs = _pairs(tuple(self.run_sizes), None if left is None else left + 1)
            flops, rate = 2 * _ATTENTION_PRODUCTS[name] * pairs * inputs[0][0].numel(), ATTENTION_FLOPS
        self.flops += flops
        self.moved += 0 if flops else moved
        self.launch(max(flops / rate, moved / MEMORY_BYTES))
        return result
