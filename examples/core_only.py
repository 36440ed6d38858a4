"""The core and nothing else: build a small Llama, teach it to count, and keep its best checkpoints.

    python examples/core_only.py runs/core_only

It needs only model.py, data.py, hooks.py, ckpt.py, grad.py, pack.py, optim.py, parallel.py, safeio.py, layers/ and
families/. Copy those and this file into an empty folder, and it runs there. The same command resumes a stopped run.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch

import ckpt
import data
import families
import grad
import hooks
import model
import optim
import pack
import parallel

STEPS, SAVE_EVERY, BATCH_SIZE, LR = 40, 10, 8, 3e-3
LLAMA = {  # as in a Hugging Face config.json
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
}


def counting(report: dict[str, object]) -> list[data.Prepared]:
    """Rows of ids, such as 5 6 7 8 9 10 11 12. Each id but the first is a target."""
    sequences = [pack.Tokens(ids=np.arange(first, first + 8), trained=np.arange(8) > 0) for first in range(24)]
    return [data.Prepared([tokens], file=0, line=i + 1, record=b"{}", cut=False) for i, tokens in enumerate(sequences)]


def show_loss(event: hooks.Event) -> None:
    print(f"step {event.step}  loss {event.metrics['train/loss']:.4f}")


def main(out: Path) -> None:
    world = parallel.World(rank=0, size=1, device=torch.device("cpu"))
    dataset = data.store(counting, files=["counting"], cache_dir=None, key=None)

    # The model is a chain of pure functions, and its weights are a dict of tensors.
    arch, no_lora = families.from_config(LLAMA), model.LoraConfig()
    stages, (_, shapes) = model.stages(arch, no_lora), model.layout(arch, no_lora)
    params = {name: model.initial(name, shape, seed=0) for name, shape in shapes.items()}
    optimizer = optim.adamw(optim.OptimConfig())
    state = optim.TrainState(0, params, optimizer.init(params))
    if latest := ckpt.latest(world, out):
        state, _ = ckpt.load(world, latest, state)

    with hooks.running([hooks.on(post_training_step=show_loss)], hooks.Event("", state.step, epoch=1)) as emit:
        for step in range(state.step + 1, STEPS + 1):
            batch = pack.pack(data.batch_at(dataset, BATCH_SIZE, seed=0, step=step))
            # The loss and its gradient are sums over all targets, and are divided once.
            sums, _, grads = grad.value_and_grad(stages, state.params, state.params, [batch])
            updated = optim.scaled_update(optimizer, 1 / sums["count"], grads, state.opt_state, state.params, LR)
            state = optim.TrainState(step, *updated)

            metrics = {"train/loss": float(grad.averages(sums)["loss"])}
            emit("post_training_step", metrics, step=step)
            if step % SAVE_EVERY == 0:
                ckpt.save(world, out, ckpt.own_parts(world, state), {"step": step, "metrics": metrics})
                ckpt.prune(out, ckpt.CkptConfig(metric="train:loss", keep_top_k=2))

    best, metrics = ckpt.load(world, out / "best", state)
    print(f"The best checkpoint is that of step {best.step}, with a loss of {metrics['train/loss']:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/core_only"))
