"""Find bad rows by the size of their gradients: train a little, then take `torch.func.grad` of each row's loss.

    python examples/row_gradients.py --data.train my.jsonl --max-steps 10 -- custom.show=5

The first steps teach the model the data's form; a row that still pulls hard after them does not fit the others.
All the norms go to OUT/row_gradients.jsonl, largest first.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from puretune.grad import Batch, Params
from puretune.model import LoraConfig
from puretune.safeio import say, write_text
from torch import Tensor

from puretune import data, grad, hf, hooks, pack, train


def gradient_norm(net: hf.Model, params: Params, batch: Batch) -> float:
    def mean_loss(params: Params) -> Tensor:
        return -grad.compose(net.stages, params, batch).mean()

    grads = torch.func.grad(mean_loss)(params)
    return float(torch.stack([gradient.norm() for gradient in grads.values()]).norm())


def rank_rows(event: hooks.Event) -> None:
    if event.rank or not event.path:
        return
    job = train.plan(event.config)
    dataset, device = job.sets["train"], job.world.device
    net = hf.decoder(hf.open_source(hf.ModelConfig(str(event.path))), LoraConfig())
    params, found = {name: net.read(name, slice(None)).to(device) for name in net.shapes}, []
    for row in data.batch_at(dataset, len(dataset.members), None, 1):
        found.append((gradient_norm(net, params, pack.to_device(pack.pack([row]), device)), row.file, row.line))
    found.sort(reverse=True)
    lines = (json.dumps({"file": file, "line": line, "grad_norm": norm}) + "\n" for norm, file, line in found)
    write_text(Path(event.config.out, "row_gradients.jsonl"), "".join(lines))
    for norm, file, line in found[: event.config.custom.get("show", 5)]:
        say(f"gradient norm {norm:8.2f}  {file}:{line}")


if __name__ == "__main__":
    train.main(lambda config: train.train(config, [hooks.on(post_training=rank_rows)]))
