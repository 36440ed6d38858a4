"""Supervised fine-tuning on one page: the model, packing, the gradient and the optimizer, with nothing around them.

    python examples/minimal.py --rows examples/demo/train.jsonl --out runs/minimal

In float32 on one device, its losses are train.py's. That adds processes, validation, checkpoints and hooks.
"""

import sys
from datetime import date
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import tyro
from puretune.model import LoraConfig
from puretune.safeio import exit_on_user_error, require

from puretune import data, export, grad, hf, optim, pack, prepare


def main(
    rows: str,
    out: Path | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    epochs: int = 3,
    batch_size: int = 8,
    lr: float = 2e-4,
) -> None:
    """Train `model` on the file `rows`, and write it to `out`, a new folder."""
    require(not out or not out.exists(), f"--out {out} is there already")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    # A model is a chain of pure functions, `net.stages`. Its weights are a dict of tensors.
    source = hf.open_source(hf.ModelConfig(model))
    net = hf.decoder(source, LoraConfig())
    params = {name: net.read(name, slice(None)).to(device) for name in net.shapes}
    frozen = {name: params.pop(name) for name in net.buffers}
    assert net.arch

    # A row is token ids, and a flag for each that says whether it is a target.
    chat = hf.open_chat(source, source.template, {}, date.today())
    reading = data.DataConfig(train=(rows,), max_len=min(2048, net.arch.context))
    dataset = prepare.load_sets(reading, chat, encode=None, seed=0, max_val_rows=None)["train"]
    steps_per_epoch = data.steps_per_epoch(dataset, batch_size)
    total_steps = epochs * steps_per_epoch

    config = optim.OptimConfig(lr=lr)
    optimizer = optim.adamw(config)
    opt_state = optimizer.init(params)
    for step in range(1, total_steps + 1):
        # Micro-batches of about 1,024 tokens, with no padding, in which a shared prefix is computed once.
        dealt = pack.deal(data.batch_at(dataset, batch_size, seed=0, step=step), 1024, reach=net.arch.reach)
        batches = [pack.to_device(batch, device) for batch in dealt]
        # The loss and its gradient are sums over all targets, and are divided once.
        sums, _, grads = grad.value_and_grad(net.stages, frozen | params, params, batches, grad.token_loss)
        norm = sum(float(g.flatten() @ g.flatten()) for g in grads.values()) ** 0.5 / sums["count"]
        scale = min(config.clip / (norm + 1e-6), 1.0) / sums["count"]
        rate = optim.learning_rate(config, total_steps, steps_per_epoch, step)
        params, opt_state = optim.scaled_update(optimizer, scale, grads, opt_state, params, rate)
        del grads  # before the next are made
        print(f"step {step}/{total_steps}  loss {float(sums['loss']) / sums['count']:.6f}", flush=True)

    if out:
        out.mkdir(parents=True)
        export.write_weights((frozen | params).items(), out, getattr(torch, source.dtype))
        for name, content in export.small_files(source, chat.template, chat.stops).items():
            (out / name).write_bytes(content)


if __name__ == "__main__":
    with exit_on_user_error():
        tyro.cli(main)
