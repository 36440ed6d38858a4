"""The sampler, against transformers' own warpers and against passes with no cache."""

import weakref
from functools import partial

import kit
import numpy as np
import pytest
import torch
import transformers
from test_grad import load

import decoding
import grad
import parallel
from decoding import SampleConfig

STOPS = [2, *range(250, 301)]
RANDOM = np.random.RandomState(0)
PROMPTS = [prompt for n in (9, 1, 30, 12, 12) for prompt in [RANDOM.randint(3, 200, n).tolist()] * (1 + n % 4)]
SEEDS = [[7, i] for i in range(len(PROMPTS))]


def ids_of(net, params, prompts=PROMPTS, seeds=SEEDS, **options):
    replies = decoding.sample(net, params, prompts, seeds, STOPS, SampleConfig(12, **options))
    return [reply.ids for reply in replies]


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.5}, {"top_k": 9, "top_p": 0.7}]
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_gives(options, models):
    config, count = SampleConfig(1, **options), 4000
    replies = decoding.sample(*load(models()), [PROMPTS[0]] * count, [[i] for i in range(count)], [2], config)
    scores = kit.reference(models())(torch.tensor([PROMPTS[0]])).logits[:, -1].detach() / config.temperature
    entropy = torch.distributions.Categorical(logits=scores).entropy().item()
    scores = transformers.TopKLogitsWarper(config.top_k or 301)(None, scores)
    expected = transformers.TopPLogitsWarper(config.top_p)(None, scores).softmax(-1)[0].numpy()
    found = np.bincount([reply.ids[0] for reply in replies], minlength=301) / count
    assert not found[expected == 0].any() and np.abs(found - expected).max() < 0.025
    assert replies[0].entropies == pytest.approx([entropy], rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_a_reply_depends_on_its_seed_and_not_on_its_neighbours_the_budget_or_the_cache(family, models):
    net, params = load(models(family))
    together = ids_of(net, params)
    assert len(set(map(len, together))) > 3 and all(ids[-1] in STOPS or len(ids) == 12 for ids in together)
    assert together == [ids_of(net, params, [prompt], [seed])[0] for prompt, seed in zip(PROMPTS, SEEDS, strict=True)]
    assert together == ids_of(net, params, cache_gb=4e-5)
    wrapped = [net.stages[0], net.stages[1]._replace(fn=partial(net.stages[1].fn)), *net.stages[2:]]
    assert together == ids_of(net._replace(stages=wrapped), params)


def test_a_prompt_is_computed_once_and_finished_rows_make_room(models, monkeypatch):
    (net, params), passes = load(models()), []
    first = net.stages[0]
    counting = first._replace(fn=lambda p, x, batch: passes.append(batch) or first.fn(p, x, batch))
    net = net._replace(stages=[counting, *net.stages[1:]])
    replies = ids_of(net, params, cache_gb=5e-5)
    prefills = [len(batch["tokens"]) for batch in passes if "longest" not in batch]
    decodes = [len(batch["tokens"]) for batch in passes if "longest" in batch]
    assert sum(prefills) == 9 + 1 + 30 + 12 + 12 and len(prefills) > 1 and max(decodes) < len(PROMPTS)
    assert sum(decodes) == sum(len(ids) - 1 for ids in replies)
    assert not any("cache" in batch for batch in passes)


@pytest.mark.parametrize("has_room", [True, False])
def test_weights_are_cast_once_where_memory_allows(has_room, models, monkeypatch):
    (net, params), casts = load(models()), []
    monkeypatch.setattr(decoding, "free_bytes", lambda device: 2**30 * has_room)

    def gather(weights):
        casts.extend(weights)
        return lambda: {name: weight.bfloat16() for name, weight in weights.items()}

    decoding.sample(net, params, PROMPTS, SEEDS, [], SampleConfig(5), grad.Transport(gather))
    assert len(casts) == 1 + len(params) if has_room else len(casts) > 5 * len(params)


@pytest.mark.parametrize("has_room", [True, False])
def test_packed_weights_are_unpacked_for_each_pass_and_not_kept(has_room, models, monkeypatch):
    (net, params), unpacked, most_alive = load(models()), [], []
    monkeypatch.setattr(decoding, "free_bytes", lambda device: 2**30 * has_room)

    class Packed:
        def __init__(self, weight):
            self.weight = weight

        def to(self, dtype):
            copy = self.weight.to(dtype, copy=True)
            unpacked.append(weakref.ref(copy))
            most_alive.append(sum(ref() is not None for ref in unpacked))
            return copy

    packed = {name: Packed(weight) for name, weight in params.items() if "q_proj" in name}
    transport = parallel.transport(parallel.find_world(), torch.float32)
    replies = decoding.sample(net, params | packed, PROMPTS, SEEDS, STOPS, SampleConfig(12), transport)
    assert [reply.ids for reply in replies] == ids_of(net, params)
    assert len(unpacked) >= 12 * len(packed) and max(most_alive) <= 2


def test_ranks_that_gather_for_every_pass_stay_in_step(flags):
    flags += ["--val.generate", 3, "--val.max-new-tokens", 5, "--val.at-start", "--max-steps", 1, "--optim.lr", 0]
    hook = kit.write_hook("import decoding\ndecoding.free_bytes = lambda device: 0")
    kit.cli(*flags, "--shard", "--hooks", hook, ranks=2)
    kit.run(*flags, "--out", "alone")
    replies = [[row["reply"] for row in kit.lines(f"{out}/conversations.jsonl")] for out in ("run", "alone")]
    assert replies[0] == replies[1] and len(replies[0]) == 6


def test_a_burst_of_tokens_between_two_looks_changes_nothing(models, monkeypatch):
    """This is how a GPU decodes."""
    expected = ids_of(*load(models()), cache_gb=5e-5)
    monkeypatch.setattr(decoding, "_BURST", {"cpu": 5})
    assert ids_of(*load(models()), cache_gb=5e-5) == expected


def test_a_reply_ends_with_the_context(models):
    [reply] = decoding.sample(*load(models("gpt2")), [[5] * 509], [[0]], [], SampleConfig(9))
    assert len(reply.ids) == 3 and not reply.stopped
