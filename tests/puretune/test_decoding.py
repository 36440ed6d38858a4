"""The sampler, against transformers' own warpers and against passes with no cache."""

import pickle
import weakref
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial, wraps

import kit
import kit_sampling
import numpy as np
import pytest
import torch
import transformers
from kit_models import load
from kit_sampling import assert_as_the_full_pass, converse, counting_tokens, tree_of_prompts

import grad
import model
import parallel
from puretune import decoding, hf
from layers.attention import Attention
from layers.weights import Linear
from puretune.decoding import SampleConfig, cache, network, pages, prefill
from puretune.decoding.sessions import Session
from safeio import UserError

STOPS = [2, *range(250, 301)]
RANDOM = np.random.RandomState(0)
PROMPTS = [prompt for n in (9, 1, 30, 12, 12) for prompt in [RANDOM.randint(3, 200, n).tolist()] * (1 + n % 4)]
SEEDS = [[7, i] for i in range(len(PROMPTS))]


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(cache, "page_size", lambda device: 4)
    monkeypatch.setattr(decoding, "_LEAST_ROOM", 2)
    for module in (cache, pages):
        monkeypatch.setattr(module, "LEAST_SHARED", 2)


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


def test_a_prompt_is_computed_once_and_a_finished_row_no_further(models):
    net, params = load(models())
    net, passes = counting_tokens(net)
    replies = ids_of(net, params)
    assert sum(tokens for decodes, tokens in passes if not decodes) == 9 + 1 + 30 + 12 + 12
    assert sum(tokens for decodes, tokens in passes if decodes) == sum(len(ids) - 1 for ids in replies)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_5_text", "phi3"])
def test_replies_start_without_room_for_their_limit_and_are_computed_again_if_it_runs_out(family, models):
    (net, params), prompts, config = load(models(family)), [[5, 6, 7]] * 8, SampleConfig(40)
    (counting, passes), seeds = counting_tokens(net), SEEDS[:8]
    with decoding.session(net) as within:
        roomy = decoding.sample(within, params, prompts, seeds, [], config)
        budget = 0.55 * within.session.cache.bytes_for(within.session.cache.sizes)
    with decoding.session(counting) as within:
        tight = decoding.sample(within, params, prompts, seeds, [], replace(config, cache_gb=budget / 1e9))
        assert within.session.cache.bytes_for(within.session.cache.sizes) <= budget
    for one, other in zip(tight, roomy, strict=True):
        assert one.ids == other.ids and one.logprobs == pytest.approx(other.logprobs, abs=2e-4)
    if family == "llama":  # the others also keep a window or a state, of which each row needs all at once
        assert passes[1] == (True, 8) and max(tokens for decodes, tokens in passes if not decodes) > 40


def test_the_size_that_an_earlier_step_left_the_cache_at_changes_no_bit(models):
    (net, params), tight = load(models("qwen2")), SampleConfig(30, cache_gb=4e-5)
    lasting = net._replace(session=Session(lasting_bytes=np.inf))
    decoding.sample(lasting, params, PROMPTS, SEEDS, [], SampleConfig(30))
    fresh, used = (decoding.sample(one, params, PROMPTS, SEEDS, STOPS[:9], tight) for one in (net, lasting))
    assert fresh == used


CONFIGS = [SampleConfig(9), SampleConfig(5, 0), SampleConfig(12, 0.7, top_k=4), SampleConfig(7, 1.5, top_p=0.6)]


def test_each_prompt_may_have_its_own_settings(models):
    (net, params), configs = load(models()), (CONFIGS * 3)[: len(PROMPTS)]
    together = decoding.sample(net, params, PROMPTS, SEEDS, [], configs)
    for prompt, seed, config, reply in zip(PROMPTS, SEEDS, configs, together, strict=True):
        [alone] = decoding.sample(net, params, [prompt], [seed], [], config)
        assert reply.ids == alone.ids and reply.logprobs == pytest.approx(alone.logprobs, abs=2e-4)


@pytest.mark.parametrize(("family", "plain"), [("mistral", False), ("qwen3_5_text", False), ("llama", True)])
def test_requests_join_and_leave_a_batch_that_is_under_way(family, plain, models):
    (net, params), heard = load(models(family), plain=plain), {}
    asked = list(zip(PROMPTS[1::2], SEEDS, CONFIGS * 2, strict=False))
    with decoding.session(net, has_turns=True) as within:
        sampler, later = decoding.Sampler(within, params, [], SampleConfig()), iter(asked)
        sampler.add(*asked[0]).cancel()
        while (one := next(later, None)) or sampler.is_busy:
            heard |= {sampler.add(*one): []} if one else {}
            for request, token, logprob in sampler.advance() + sampler.advance():
                heard[request].append((token, logprob))
            if len(next(iter(heard.values()))) >= 3:
                next(iter(heard)).cancel()
    for i, ((request, tokens), (prompt, seed, config)) in enumerate(zip(heard.items(), asked, strict=True)):
        [alone], reply = decoding.sample(net, params, [prompt], [seed], [], config), request.reply()
        assert tokens == list(zip(reply.ids, reply.logprobs, strict=True))
        assert reply.ids == alone.ids[: None if i else len(tokens)] and (i or 3 <= len(tokens) <= 4)


@pytest.mark.parametrize("has_room", [True, False])
def test_weights_are_cast_once_where_memory_allows(has_room, models, monkeypatch):
    (net, params), casts = load(models()), []
    monkeypatch.setattr(network, "free_bytes", lambda device: 2**30 * has_room)

    def gather(weights):
        casts.extend(weights)
        return lambda: {name: weight.bfloat16() for name, weight in weights.items()}

    net = net._replace(session=Session(spare_bytes=0))
    decoding.sample(net, params, PROMPTS, SEEDS, [], SampleConfig(5), grad.Transport(gather))
    assert len(casts) == 1 + len(params) if has_room else len(casts) > 5 * len(params)


@pytest.mark.parametrize(("spare_bytes", "once"), [(None, 0), (5000, 1), (10**6, 2)])
def test_packed_weights_are_unpacked_once_as_far_as_a_run_has_room_and_otherwise_not_kept(spare_bytes, once, models):
    (net, params), unpacked, most_alive = load(models()), [], []

    class Packed:
        def __init__(self, weight):
            self.weight, self.numel = weight, weight.numel

        def to(self, dtype):
            copy = self.weight.to(dtype, copy=True)
            unpacked.append((self, weakref.ref(copy)))
            most_alive.append(sum(ref() is not None for _, ref in unpacked))
            return copy

    packed = {name: Packed(weight) for name, weight in params.items() if "q_proj" in name}
    transport, config = parallel.transport(parallel.find_world(), torch.float32), SampleConfig(12)
    replies = decoding.sample(
        net._replace(session=Session(spare_bytes)), params | packed, PROMPTS, SEEDS, STOPS, config, transport
    )
    assert [reply.ids for reply in replies] == ids_of(net, params)
    times = Counter(weight for weight, _ in unpacked).values()
    assert sum(count == 1 for count in times) == once and max(most_alive) <= 2


def test_ranks_that_gather_for_every_pass_stay_in_step(flags):
    flags += ["--val.generate", 3, "--val.max-new-tokens", 5, "--val.at-start", "--max-steps", 1, "--optim.lr", 0]
    hook = kit.write_hook("from puretune.decoding import network\nnetwork.free_bytes = lambda device: 0")
    said = kit.cli(*flags, "--shard", "--hooks", hook, ranks=2).stderr
    assert said.count("each sampled token gathers 0.000102 GB of weights") == 1 and "--shard-over" in said
    kit.run(*flags, "--out", "alone")
    replies = [[row["reply"] for row in kit.lines(f"{out}/conversations.jsonl")] for out in ("run", "alone")]
    assert replies[0] == replies[1] and len(replies[0]) == 6


def test_a_reply_ends_with_the_context(models):
    [reply] = decoding.sample(*load(models("gpt2")), [[5] * 509], [[0]], [], SampleConfig(9))
    assert len(reply.ids) == 3 and not reply.stopped


# The cache

STEADY = [family for family in kit.FAMILIES if family not in ("dynamic", "phi3")]  # these two turn by a row's length


@pytest.mark.parametrize("family", STEADY)
def test_turns_that_go_on_from_the_cache_equal_the_full_pass(family, models, monkeypatch):
    (net, params), seed = load(models(family)), STEADY.index(family)
    monkeypatch.setattr(prefill, "TOKENS_IN_A_PASS", [2048, 30][seed % 2])
    for prompts, replies in converse(net, params, tree_of_prompts(seed), SampleConfig(9), rewritten=seed % 3 * 2):
        assert_as_the_full_pass(net, params, prompts, replies)


@pytest.mark.parametrize("seed", range(12))
def test_no_budget_window_or_rewriting_changes_a_conversation(seed, tmp_path):
    """Windows that a conversation outgrows at some turn, and budgets that hold some of its rows."""
    random = np.random.RandomState(seed)
    changes = [("qwen2", {"sliding_window": int(random.randint(60, 150))}), ("qwen3_5_text", {}), ("phi3", {})][
        seed % 3
    ]
    net, params = load(kit.save_model(changes[0], tmp_path, **changes[1]))
    config = SampleConfig(9, cache_gb=random.choice([5e-5, 2e-4, 1]))
    for turn, (prompts, replies) in enumerate(
        converse(net, params, tree_of_prompts(seed), config, random.choice([0, 3, 20]))
    ):
        for i, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            [alone] = decoding.sample(net, params, [prompt], [[turn, i]], kit_sampling.STOPS, SampleConfig(9))
            assert reply.ids == alone.ids and reply.logprobs == pytest.approx(alone.logprobs, abs=2e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize("rewritten", [0, 3])
def test_a_turn_computes_only_what_is_new(family, rewritten, models):
    net, params = load(models(family))
    (net, passes), prompts = counting_tokens(net), [RANDOM.randint(3, 200, 200).tolist()] * 2
    converse(net, params, prompts, SampleConfig(6), rewritten)
    first, *later = (tokens for decodes, tokens in passes if not decodes)
    most = 1 + 5 if not rewritten else 6 + 5 + 16 * (family != "llama")  # a state goes back to its bookmark
    assert first == 200 and len(later) == 2 and max(later) <= 2 * most


def test_the_cache_is_not_used_after_an_update(models):
    net, params = load(models())
    net, prompts = net._replace(session=Session(lasting_bytes=np.inf)), tree_of_prompts(0)
    for _ in range(2):
        replies = decoding.sample(net, params, prompts, [[0]] * len(prompts), [], SampleConfig(16))
        assert_as_the_full_pass(net, params, prompts, replies)
        torch._foreach_mul_(list(params.values()), 1.1)


def test_a_prefix_is_stored_once_and_a_window_layer_keeps_only_its_window(models):
    opening, own = RANDOM.randint(3, 200, 200).tolist(), [[3 + i] * 100 for i in range(4)]
    (net, params), prompts = load(models("qwen2")), [opening + one for one in own for _ in range(8)]
    with decoding.session(net) as net:
        decoding.sample(net, params, prompts, [[i] for i in range(32)], [], SampleConfig(21))
        whole, in_windows = (len(pool.pages()) - 1 for pool in net.session.cache.pools.values())
    assert whole == (200 + 4 * 100 + 32 * 20) / 4 and in_windows == 32 * 2


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "phi3"])
def test_adapters_on_some_projections_are_sampled_from_joined_and_packed_weights(family, models, monkeypatch):
    monkeypatch.setattr(network, "_WORTH_PACKING", 0)
    lora = model.LoraConfig(2, targets=("qkv_proj",) if family == "phi3" else ("v_proj", "o_proj"))
    net = hf.decoder(hf.open_source(hf.ModelConfig(str(models(family)))), lora)
    params = {name: net.read(name, slice(None)) + 0.1 * ("lora_B" in name) for name in net.shapes}
    with decoding.session(net) as net:
        replies = decoding.sample(net, params, PROMPTS, SEEDS, STOPS, SampleConfig(16))
        assert "o.packed" in net.session.network.ready[1] or not torch.backends.mkl.is_available()
    assert_as_the_full_pass(net, params, PROMPTS, replies)


def halved(tensors, name):
    return tensors | {name: tensors[name] / 2}


def with_halved_keys(block):
    return lambda parts, w, *others: block(parts, w._replace(tensors=halved(w.tensors, "k.weight")), *others)


def with_a_halved_head(logits):
    return wraps(logits)(lambda arch, p, *others: logits(arch, halved(p, "head.weight"), *others))


def with_halved_angles(project):
    return lambda self, w, x, angles: project(self, w, x, angles / 2)


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (model, "block", with_halved_keys),
        (model, "logits", with_a_halved_head),
        (Attention, "angles", lambda angles: lambda *given: angles(*given) / 2),
        (Attention, "project", with_halved_angles),
    ],
)
def test_an_edit_to_the_weights_or_angles_that_a_fast_path_gets_is_sampled(owner, name, change, models, monkeypatch):
    monkeypatch.setattr(network, "_WORTH_PACKING", 0)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    net, params = load(models())
    assert_as_the_full_pass(net, params, PROMPTS, decoding.sample(net, params, PROMPTS, SEEDS, STOPS, SampleConfig(16)))


def test_a_subclass_of_the_block_is_sampled_as_it_trains(models):
    class Halved(model.BlockStage):
        def __call__(self, p, carry, batch):
            return super().__call__(halved(p, "k.weight"), carry, batch)

    net, params = load(models())
    first, block, *rest = net.stages
    net = net._replace(stages=[first, block._replace(fn=Halved(**vars(block.fn))), *rest])
    replies = decoding.sample(net, params, PROMPTS[:2], SEEDS[:2], STOPS, SampleConfig(4))
    assert_as_the_full_pass(net, params, PROMPTS[:2], replies)


def test_plain_packs_and_joins_no_weight(models, monkeypatch):
    monkeypatch.setattr(network, "_WORTH_PACKING", 0)
    net, params = load(models(), plain=True)
    with decoding.session(net) as net:
        decoding.sample(net, params, PROMPTS, SEEDS, STOPS, SampleConfig(16))
        assert [p.keys() for p in net.session.network.ready] == [stage.names.keys() for stage in net.stages]


@dataclass(frozen=True)
class RunningMean:
    """A mixer that knows only the released protocol. Its state has room for each token."""

    def modules(self, width):
        return {"v": Linear(width, width), "o": Linear(width, width)}

    def angles(self, batch):
        return None

    def project(self, w, x, angles):
        return [w.linear("v", x)]

    def packed(self, w, projected, batch):
        mixed = torch.empty_like(projected[0])
        for path in batch["paths"].split(batch["lengths"]):
            mixed[path] = projected[0][path].cumsum(0) / (1 + batch["positions"][path, None])
        return mixed

    def finish(self, w, mixed):
        return w.linear("o", mixed)

    def empty_state(self, sequences, capacity, dtype, device):
        return {"values": torch.empty(sequences, capacity, 32, dtype=dtype, device=device)}

    def remember(self, w, projected, batch, capacity):
        paths = batch["paths"].split(batch["lengths"])
        return {
            "values": torch.stack(
                [torch.nn.functional.pad(projected[0][p], (0, 0, 0, capacity - len(p))) for p in paths]
            )
        }

    def decode(self, w, projected, batch, state):
        state["values"][torch.arange(len(projected[0])), batch["positions"]] = projected[0]
        return state["values"][:, : batch["longest"]].sum(1) / (1 + batch["positions"][:, None]), state


class Louder(Attention):
    def packed(self, *given):
        return 2 * super().packed(*given)

    def decode(self, *given):
        mixed, (keys, values) = super().decode(*given)
        return 2 * mixed, [keys, values]


@pytest.mark.parametrize("own", [lambda _: RunningMean(), lambda mixer: Louder(**vars(mixer))])
def test_a_mixer_of_the_released_protocol_samples_beside_ours(own, models):
    net, params = load(models("mistral"))
    blocks = [replace(net.arch.blocks[0], mixer=own(net.arch.blocks[0].mixer)), net.arch.blocks[1]]
    mixed, lora = replace(net.arch, block=lambda _, i: blocks[i]), model.LoraConfig()
    params = {
        name: 10 * model.initial(name, shape, 0) / 10 ** (len(shape) == 1)
        for name, shape in model.layout(mixed, lora)[1].items()
    }
    net = net._replace(arch=mixed, stages=model.stages(mixed, lora))
    for prompts, replies in converse(net, params, tree_of_prompts(1), SampleConfig(9, cache_gb=1e-4), turns=2):
        assert_as_the_full_pass(net, params, prompts, replies)


def test_a_reply_ends_with_the_token_that_completes_a_stop_text(models):
    (net, params), to_text = load(models()), kit.make_tokenizer().decode
    [free] = decoding.sample(net, params, PROMPTS[:1], [[3]], [], SampleConfig(30))
    start = next(i for i in range(5, 25) if to_text(free.ids[i : i + 2]).isascii())
    config = SampleConfig(30, stop=("never said", to_text(free.ids[start : start + 2])))
    with decoding.session(net, to_text) as within:
        [reply] = decoding.sample(within, params, PROMPTS[:1], [[3]], [], config)
    assert (
        reply.stopped and reply.words == reply.ids == free.ids[: start + 2] == pickle.loads(pickle.dumps(reply)).words
    )
    with pytest.raises(UserError, match=r"decoding\.session"):
        decoding.sample(net, params, PROMPTS[:1], [[3]], [], config)
