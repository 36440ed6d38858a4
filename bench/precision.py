"""How far bfloat16 strays from float32 in full fine-tuning: ours, and transformers under autocast, as TRL runs it.

python bench/precision.py FILE [--steps 6] [train.py flags]

A CPU without bfloat16 products takes minutes for one step. There they are made as the hardware would make them: from
bfloat16 inputs, summed in float32, and rounded once.
"""

import argparse
import statistics
import tempfile
from contextlib import nullcontext
from typing import Any

import harness
import peers
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import parallel
import train

_ATEN = torch.ops.aten
_ATTENTION = (
    _ATEN._scaled_dot_product_flash_attention_for_cpu,
    _ATEN._scaled_dot_product_flash_attention_for_cpu_backward,
)


class SummedInFloat32(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = operator.overloadpacket, kwargs or {}
        if kind not in (_ATEN.mm, _ATEN.addmm, _ATEN.addmm_, _ATEN.bmm, *_ATTENTION) or args[0].dtype != torch.bfloat16:
            return operator(*args, **kwargs)
        result = operator(*(x.float() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
        if kind is _ATTENTION[0]:
            return result[0].bfloat16(), result[1]
        if kind is _ATTENTION[1]:
            return tuple(gradient.bfloat16() for gradient in result)
        return args[0].copy_(result) if kind is _ATEN.addmm_ else result.bfloat16()


def ours(flags: list[str], dtype: str) -> list[float]:
    losses: list[float] = []

    def note(event: Any) -> None:
        if event.name == "post_training_step":
            losses.append(event.metrics["train/loss"])

    with tempfile.TemporaryDirectory() as out:
        train.train(train.parse([*flags, "--dtype", dtype, "--out", out, "--log.no-tensorboard"]), [note])
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file")
    parser.add_argument("--steps", type=int, default=6)
    args, flags = parser.parse_known_args()
    flags = ["--data.train", args.file, "--max-steps", str(args.steps), "--optim.schedule", "constant", *flags]
    exact = ours(flags, "float32")
    has_products = parallel.compute_dtype("auto", parallel.find_world().device) == torch.bfloat16
    with nullcontext() if has_products else SummedInFloat32():
        job = harness.peer_job(flags) | {"peer": "loop", "bfloat16": True}
        curves = {"puretune": ours(flags, "bfloat16"), "autocast": peers.run_loop(job)["losses"]}
    rows = [{"": "float32", "losses": " ".join(f"{loss:.4f}" for loss in exact), "mean distance": ""}]
    for name, curve in curves.items():
        distance = statistics.mean(abs(a - b) for a, b in zip(curve, exact, strict=True))
        rows.append({"": name, "losses": " ".join(f"{loss:.4f}" for loss in curve), "mean distance": f"{distance:.4f}"})
    harness.table(rows)


if __name__ == "__main__":
    main()
