"""Direct preference optimisation as a bare `encode` and `loss`. recipes/dpo.py is the faster, fuller one.

    python examples/dpo.py --data.train pairs.json --data.val-fraction 0.1 --optim.lr 5e-6 \\
        --ckpt.metric val:accuracy --ckpt.higher-is-better -- custom.beta=0.1

A row becomes two sequences, which share their prompt. The reference is the starting model, held whole on each rank.
"""

import sys
from functools import cache
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from puretune.model import LoraConfig
from puretune.pack import Tokens
from puretune.safeio import require
from torch import Tensor

from puretune import chat, grad, hf, parallel, prepare, train
from puretune.template import Chat


def encode(tokenizer: Chat, record: Any) -> list[Tokens]:
    marked = []
    for said in prepare.pair_of(record):
        only_the_last = [False] * (len(said.messages) - 1) + [True]
        marked += chat.mark(tokenizer, said._replace(trained=only_the_last), train_on="last")[0]
    require(len(marked) == 2, "chosen or rejected is empty")
    return chat.tokenize(tokenizer, marked)


def dpo_loss(config: train.Config) -> grad.Loss:
    """-log sigmoid(beta (r_chosen - r_rejected)), where r = log p(reply) - log p_reference(reply)."""
    beta = config.custom.get("beta", 0.1)
    require(not config.lora.adapter and not config.model.add_tokens, "for an adapter or new tokens, use recipes/dpo.py")

    @cache
    def reference(device: torch.device) -> tuple[list[grad.Stage], grad.Params]:
        net, dtype = (
            hf.decoder(hf.open_source(config.model), LoraConfig()),
            parallel.compute_dtype(config.dtype, device),
        )
        return net.stages, {name: net.read(name, slice(None)).to(device, dtype) for name in net.shapes}

    def loss(logprobs: Tensor, batch: grad.Batch) -> tuple[Tensor, int, grad.Sums]:
        ratios = logprobs - grad.forward(*reference(logprobs.device), batch)
        by_sequence = ratios.new_zeros(len(batch["sequences"])).index_add(0, batch["target_sequence"], ratios)
        chosen, rejected = by_sequence.view(-1, 2).unbind(1)
        margins = beta * (chosen - rejected)
        metrics = {"accuracy": (margins > 0).sum(), "margin": margins.sum()}
        return -torch.nn.functional.logsigmoid(margins).sum(), len(margins), metrics

    return loss


if __name__ == "__main__":
    train.main(lambda config: train.train(config, encode=encode, loss=dpo_loss(config)))
