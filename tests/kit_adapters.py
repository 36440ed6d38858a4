"""Adapters and 4-bit checkpoints as PEFT and transformers write them, and ways to compare with those."""

import json
import re
from pathlib import Path

import kit
import numpy as np
import peft
import torch
import transformers

import grad
import pack
import parallel
import train
from puretune import hf
from model import LoraConfig
from puretune.job import planning

IDS = np.random.RandomState(0).randint(3, 250, 40)
WORLD = parallel.World(0, 1, torch.device("cpu"))


def in_four_bits(folder, **settings):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", **settings}
    return kit.reference(folder, quantization_config=transformers.BitsAndBytesConfig(**settings))


def save_in_four_bits(folder, out="packed", **settings):
    in_four_bits(folder, **settings).save_pretrained(out)
    kit.make_tokenizer().save_pretrained(out)
    return Path(out).resolve()


def save_adapter(model, out="theirs", **settings):
    """PEFT's model, with all that it trains moved away from where it starts."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "target_modules": "all-linear", **settings}))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(out)
    return model.eval()


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def without_option(run, key):
    """Make a run's config that of a release which did not have this option."""
    path = Path(run, "config.toml")
    path.write_text(re.sub(rf"(?m)^{key} = .*\n", "", path.read_text()))


def plan(*flags):
    return planning.plan(train.parse([str(flag) for flag in flags]))


def open_net(source, **options):
    return hf.decoder(hf.open_source(hf.ModelConfig(str(source), **options)), LoraConfig())


def logits_of(net, ids=IDS):
    params = hf.load_weights(net, net.shapes, WORLD, torch.float32)
    batch = pack.pack([pack.Row([pack.Tokens(np.append(ids, 0), np.arange(len(ids) + 1) > 0)])])
    return grad.forward(
        [*net.stages[:-1], hf.logit_stage(net)], params, batch, parallel.transport(WORLD, torch.float32)
    )


def assert_same_logits(model, *ours, ids=IDS):
    """Each of `ours` is a model's folder, or a net."""
    with torch.no_grad():
        expected = model(input_ids=torch.tensor(ids)[None]).logits[0]
    for one in ours:
        net = one if isinstance(one, hf.Model) else open_net(one)
        torch.testing.assert_close(logits_of(net, ids), expected, rtol=1e-4, atol=3e-4)
