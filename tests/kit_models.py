"""Our model loaded whole, rows to give it, and ways to compare it with transformers."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import kit
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import grad
import model
import pack
from puretune import hf
from safeio import UserError

TOKENS = np.random.RandomState(0).randint(0, 300, 150)
# They part inside a chunk and at its edge, one is another's prefix, and they lie on both sides of an original context.
SEQUENCES = [
    TOKENS[:140],
    np.r_[TOKENS[:64], TOKENS[:45]],
    np.r_[TOKENS[:9], 5, TOKENS[30:50]],
    TOKENS[:21],
    TOKENS[:21],
    TOKENS[99:102],
]
ROWS = [pack.Row([pack.Tokens(ids, np.arange(len(ids)) > len(ids) // 3)]) for ids in SEQUENCES]


def load(source, lora=0, **settings):
    net = hf.decoder(hf.open_source(hf.ModelConfig(str(source))), model.LoraConfig(lora), **settings)
    return net, {name: net.read(name, slice(None)) for name in net.shapes}


def logits(net, params, ids=TOKENS[:30]):
    batch = pack.pack([pack.Row([pack.Tokens(ids, np.ones(len(ids), bool))])], lag=0, reach=net.arch.reach)
    return grad.forward([*net.stages[:-1], hf.logit_stage(net)], params, batch)


def assert_close(got, expected, what=""):
    assert (got - expected).norm() <= 1e-4 * expected.norm() + 1e-4, what


def assert_close_logits(theirs, source):
    assert_close(logits(*load(source)), theirs(torch.tensor(TOKENS[None, :30])).logits[0])


def one_step(source, *more):
    rows = ["--data.train", kit.write_rows("rows.jsonl", 2), "--batch-size", 2, "--max-steps", 1]
    return ["--model.source", source, "--out", "run", *rows, "--optim.lr", 1e-2, "--log.no-tensorboard", *more]


def random_rows(seed):
    """Rows that share prefixes, repeat each other, and are prefixes of each other; some have two sequences."""
    rng, sequences = np.random.RandomState(seed), []
    for _ in range(9):
        base = sequences[rng.randint(len(sequences))].ids if sequences and rng.rand() < 0.8 else np.empty(0, int)
        kept = base if rng.rand() < 0.4 else base[: rng.randint(len(base) + 1)]
        ids = np.concatenate([kept, rng.randint(0, 9, rng.choice([0, 2, 25]) + 2 * (len(kept) < 2))])
        trained = rng.rand(len(ids)) < 0.5
        trained[rng.randint(1, len(ids))], trained[0] = True, False
        sequences.append(pack.Tokens(ids, trained))
    return [pack.Row(sequences[a:b]) for a, b in [(0, 1), (1, 3), (3, 4), (4, 5), (5, 7), (7, 8), (8, 9)]]


IDS = np.random.RandomState(0).randint(0, 300, 70)


def from_the_hub(name, weights=True):
    """A real model's folder, by our loader. Its refusal fails the test, unless the hub's own client finds no files."""
    try:
        return hf.open_source(hf.ModelConfig(name), download_weights=weights).folder
    except UserError:
        for file in ["config.json", "tokenizer.json", *["model.safetensors"] * weights]:
            _skip_unless_the_hub_gives(name, file)
        raise


def _skip_unless_the_hub_gives(name, file):
    if isinstance(huggingface_hub.try_to_load_from_cache(name, file), str):
        return
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, file))
    except Exception as error:  # the HTTP library's errors as well as the client's
        pytest.skip(f"{name}/{file} is not in the cache, and the hub does not give it: {error}")


def our_logits(source, ids=IDS):
    net, params = load(source)
    batch = pack.pack([pack.Row([pack.Tokens(np.append(ids, 0), np.arange(len(ids) + 1) > 0)])])
    return grad.forward([*net.stages[:-1], hf.logit_stage(net)], params, batch)


def assert_same_logits(model, source, ids=IDS, tolerance=2e-4):
    with torch.no_grad():
        expected = model(torch.tensor(ids)[None]).logits[0]
    torch.testing.assert_close(our_logits(source, ids), expected, rtol=1e-4, atol=tolerance)


def edited(source, **changes):
    folder = Path(shutil.copytree(source, "edited"))
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
    return folder


def reference_steps(model, rows, batch_size, lr):
    """transformers and AdamW, a row at a time."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim > 1) == wide], "weight_decay": 0.1 * wide} for wide in (1, 0)]
    optimizer, history = torch.optim.AdamW(groups, lr), []
    for start in range(0, len(rows), batch_size):
        step, total = rows[start : start + batch_size], 0
        for row in step:
            ids = torch.tensor([row["tokens"]])
            labels = ids.masked_fill(torch.tensor([row["trained"]]) == 0, -100)
            loss = model(ids, labels=labels, num_items_in_batch=sum(sum(r["trained"]) for r in step)).loss
            loss.backward()
            total += loss.item()
        history.append((total, torch.nn.utils.clip_grad_norm_(trained, 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history


PLAIN = ["--data.no-shuffle", "--data.preview", 99, "--optim.schedule", "constant", "--optim.weight-decay", 0.1]


def edit_weights(folder, change):
    weights = load_file(Path(folder, "model.safetensors"))
    change(weights)
    save_file(weights, Path(folder, "model.safetensors"))
