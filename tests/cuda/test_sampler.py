"""The sampler on the device: the full pass's numbers, from graphs, with few kernels and waits."""

import importlib
import sys
from dataclasses import replace
from types import SimpleNamespace

import kit
import kit_recipes
import pytest
import torch
from kit_cuda import KINDS, casting, counted, fresh, moved, standin
from kit_sampling import assert_as_the_full_pass, converse, full_pass, tree_of_prompts

import model
from puretune import decoding
from layers import delta
from layers.attention import Attention
from layers.formulas import FAST_PATHS
from puretune.decoding import SampleConfig, attention, cache
from puretune.decoding.pages import Run
from puretune.decoding.sessions import Session

BFLOAT16 = casting(torch.bfloat16)
QWEN3 = {"model_type": "qwen3", "num_hidden_layers": 28}
QWEN3_5 = {"model_type": "qwen3_5_text", "num_hidden_layers": 32, "linear_num_key_heads": 1}
QWEN3_5 |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
EXPERTS = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 16, "moe_intermediate_size": 16}
GROUPS = [[5] * 40 + [i // 4] * 40 for i in range(8)]


def sampled(net, params, tokens, transport=BFLOAT16):
    return decoding.sample(net, params, GROUPS, [[i] for i in range(8)], [], SampleConfig(tokens), transport)


def gap(net, params, prompts, replies):
    """In bfloat16, one token's error may be that of fifty others, so each counts only up to a limit."""
    errors = [full_pass(net, params, p, r) - torch.tensor(r.logprobs) for p, r in zip(prompts, replies, strict=True)]
    return torch.cat(errors).abs().clamp(max=0.5).mean()


@pytest.mark.parametrize("family", [family for family in KINDS if family != "phi3"])
def test_each_kind_of_layer_converses_as_the_full_pass(family, aligned, monkeypatch, capsys):
    monkeypatch.setattr(cache, "page_size", lambda device: [8, 32, 256][KINDS.index(family) % 3])
    (net, params), prompts, config = aligned(family), tree_of_prompts(KINDS.index(family)), SampleConfig(7)
    for turn in converse(net, moved(params), prompts, config, rewritten=KINDS.index(family) % 2 * 3, turns=2):
        assert_as_the_full_pass(net, params, *turn)
    ours, on_cpu = (converse(net, p, prompts, config, turns=2, transport=BFLOAT16)[1] for p in (moved(params), params))
    assert gap(net, params, *ours) < 2.5 * gap(net, params, *on_cpu) and "warning: " not in capsys.readouterr().err


def test_many_rows_shrink_through_the_sizes_of_batch_as_they_end(aligned):
    (net, params), prompts = aligned("qwen3_5_moe_text"), [[7] * 30] * 20
    replies = decoding.sample(net, moved(params), prompts, [[i] for i in range(20)], range(285, 301), SampleConfig(40))
    assert sum(len(reply.ids) > 17 for reply in replies) in range(1, 17)
    assert_as_the_full_pass(net, params, prompts, replies)


def test_a_batch_has_few_sizes_and_many_rows_have_little_padding(aligned):
    (net, params), prompts = aligned("llama"), [[7] * 30] * 130
    sizes = list(map(cache.Cache(net.stages, 0, torch.bfloat16, torch.device("cuda")).batch_size, range(1, 1025)))
    assert sorted(set(sizes)) == [8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024]
    assert all(live <= size < (1.5 * live if live > 128 else 129) for live, size in enumerate(sizes, 1))
    replies = decoding.sample(net, moved(params), prompts, [[i] for i in range(130)], [], SampleConfig(3))
    assert_as_the_full_pass(net, params, prompts[::43], replies[::43])


@counted
def test_flash_reads_a_shared_page_once_for_a_block_of_queries_and_one_key_of_a_finished_row(monkeypatch):
    mixer, rows, flash, calls = Attention(4, 2, 16), 100, torch.ops.aten._flash_attention_forward, []
    seen = [(Run(0, 200, 1), Run(200, 456, 2 + row), Run(456, 712, 200 + row)) for row in range(rows)]
    positions_S, alive_S = torch.full((128,), 460), torch.arange(128) < 10
    plan = attention.plan(mixer, attention.flash, seen, positions_S.numpy(), 16, 4)
    plan = moved({name: torch.as_tensor(array) for name, array in plan.items()})
    attend = attention.for_a_step(mixer, attention.flash, plan, 256, positions_S.cuda(), alive_S.cuda())
    pages, q, k = ([torch.ones(*x, 16, dtype=torch.bfloat16).cuda()] for x in [(300, 256, 2), (128, 4), (128, 2)])

    def spy(*given, **options):
        calls.append((given[3].diff().cpu(), given[5], options["seqused_k"].cpu()))
        return flash(*given, **options)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", spy)
    attend(pages * 2, *q, *k, *k)
    [(queries, most_queries, keys)] = calls
    assert queries.max() == most_queries == 128 and keys[(queries > 0) & (keys > 1)].sum() == 2 * 200 + 10 * (256 + 5)


def test_without_flash_a_finished_row_reads_none_of_its_pages():
    mixer, positions_S, alive_S = Attention(4, 2, 16), torch.tensor([5, 5]), torch.tensor([True, False])
    plan = attention.plan(mixer, attention.anywhere, [(Run(0, 8, 1),), (Run(0, 8, 2),)], positions_S.numpy(), 1, 1)
    plan = moved({name: torch.as_tensor(array) for name, array in plan.items()})
    attend = attention.for_a_step(mixer, attention.anywhere, plan, 8, positions_S.cuda(), alive_S.cuda())
    pages, (q, k) = torch.ones(2, 3, 8, 2, 16), (torch.ones(2, heads, 16).cuda() for heads in (4, 2))
    pages[:, 2] = torch.nan
    assert attend(list(pages.cuda()), q, k, k).isfinite().all()


def test_rows_with_their_own_settings_outgrow_a_small_cache_and_are_computed_again(aligned, monkeypatch, capsys):
    monkeypatch.setattr(cache, "page_size", lambda device: 8)
    monkeypatch.setattr(decoding, "_LEAST_ROOM", 1)
    (net, params), seeds = aligned("llama"), [[i] for i in range(8)]
    configs = [SampleConfig(30, *how, cache_gb=1e-4) for how in [(0,), (1,), (0.7, 0.8), (1, 1, 3)] * 2]
    ours, on_cpu = (decoding.sample(net, p, GROUPS, seeds, [], configs) for p in (moved(params), params))
    assert [reply.ids for reply in ours] == [reply.ids for reply in on_cpu] and "warning" not in capsys.readouterr().err


def for_a_token(net, params):
    """The counts for 16 more tokens, over 16."""
    net, params, totals = net._replace(session=Session(lasting_bytes=torch.inf)), moved(params), []
    sampled(net, params, 18)
    for tokens in (2, 18):
        with standin.counting() as counts:
            sampled(net, params, tokens)
        totals.append(torch.tensor([counter.total() for counter in counts]))
    return standin.Counts(*((totals[1] - totals[0]) / 16).tolist())


@counted
@pytest.mark.parametrize(("config", "rank", "kernels"), [(QWEN3, 0, 850), (QWEN3, 2, 1100), (QWEN3_5, 0, 1450)])
def test_a_token_is_one_replay_of_few_kernels(config, rank, kernels):
    """The stand-in has no compiler, so these are the counts without fusing."""
    counts = for_a_token(*fresh(config, rank))
    assert counts.launches <= 2 and 500 < counts.replayed <= kernels and counts.waits <= 1 / 16 and not counts.faults


@counted
@pytest.mark.parametrize("card", ["A100", "H100"])
def test_experts_never_wait_for_a_token(card, capsys):
    net, params = fresh(EXPERTS)
    with standin.playing(card):
        counts = for_a_token(net, params)
        assert gap(net, params, GROUPS, sampled(net, moved(params), 4)) < 0.01
    assert counts.waits <= 1 / 16 and counts.replayed < 160 and not capsys.readouterr().err


@counted
def test_under_deterministic_no_write_takes_the_kernel_that_sorts_and_copies():
    net, params = fresh(QWEN3 | {"num_hidden_layers": 2})
    modes = []

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.overloadpacket.__name__ in ("index_put_", "index_copy_", "scatter_"):
                modes.append(torch.are_deterministic_algorithms_enabled())
            return operator(*args, **kwargs or {})

    sampled(net, moved(params), 2)  # the checks at first use also run training's kernels
    torch.use_deterministic_algorithms(True, warn_only=True)
    with Watching():
        sampled(net._replace(session=Session(graphs_failed=True)), moved(params), 3)  # as a capture sees them
    assert modes and not any(modes) and torch.is_deterministic_algorithms_warn_only_enabled()


@pytest.fixture
def captures(monkeypatch):
    made, graph = [], torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(graph()) or made[-1])
    return made


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_graph_sees_updated_weights_and_never_writes_into_the_callers(dtype, aligned, captures):
    net, params = aligned("llama")
    lasting, on_device, transport = (
        net._replace(session=Session(lasting_bytes=torch.inf)),
        moved(params),
        casting(dtype),
    )
    for _ in range(2):
        assert sampled(lasting, on_device, 5, transport) == sampled(net, on_device, 5, transport)
        torch._foreach_mul_(list(on_device.values()), 1.5)
    assert len(captures) == 1 + 2
    before = {name: weight.clone() for name, weight in on_device.items()}
    assert sampled(lasting, moved(params), 5, transport) == sampled(net, moved(params), 5, transport)
    assert all(map(torch.equal, on_device.values(), before.values()))


@counted
@pytest.mark.parametrize("fault", ["differs", "raises"])
def test_a_graph_that_goes_wrong_is_said_and_done_without(fault, aligned, monkeypatch, capsys):
    net, params = aligned("qwen3_5_moe_text")
    expected = sampled(net, moved(params), 5)
    wrong = {"differs": ("replay", lambda self: None), "raises": ("capture_begin", lambda self: torch.empty(-1))}
    monkeypatch.setattr(torch.cuda.CUDAGraph, *wrong[fault])
    net = net._replace(session=Session())
    assert sampled(net, moved(params), 5) == sampled(net, moved(params), 5) == expected
    assert capsys.readouterr().err.count("sampling goes on without CUDA graphs") == 1


@counted
def test_flash_decoding_that_is_wrong_is_not_used(monkeypatch, capsys):
    flash, (net, params) = attention.flash, fresh(QWEN3 | {"num_hidden_layers": 2})

    def with_other_pages(mixer, page_size, plan):
        return flash(mixer, page_size, plan | {"runs": plan["runs"].flip(1)})

    monkeypatch.setattr(attention, "flash", with_other_pages)
    assert gap(net, params, GROUPS, sampled(net, moved(params), 4)) < 0.01
    assert capsys.readouterr().err.count("flash decoding is not used") == 1


@pytest.mark.parametrize("more", [[], ["--lora.rank", 2, "--model.quantize", "nf4"]], ids=str)
def test_grpo_captures_once_for_a_run_and_samples_from_what_it_trains(more, setups, captures, capsys):
    rows = kit.write_rows("rows.jsonl", [{"prompt": f"why {word}", "n": 0} for word in "abcdefgh"])
    flags = [*setups["grpo"], *more, "--data.train", rows, "--data.val", "--batch-size", 2, "--dtype", "float32"]
    kit_recipes.run("grpo", *flags)
    gaps = kit.curve("run", "train/logprob_gap")
    assert (
        len(gaps) == 4 and max(gaps.values()) < 1e-4 and len(captures) == 1 and "graphs" not in capsys.readouterr().err
    )


def test_a_graph_does_not_outlive_an_edit(aligned, captures, monkeypatch):
    net, params = aligned("llama")
    net, on_device, angles = net._replace(session=Session(lasting_bytes=torch.inf)), moved(params), Attention.angles
    for factor in (None, 0.5, 0.25):
        if factor:
            monkeypatch.setattr(Attention, "angles", lambda *given, factor=factor: factor * angles(*given))
        assert_as_the_full_pass(net, params, GROUPS, sampled(net, on_device, 4, casting(torch.float32)))
    assert len(captures) == 3


def test_an_edit_to_a_weight_is_not_hidden_by_the_joined_one(aligned, monkeypatch):
    (net, params), block = aligned("llama"), model.block

    def with_halved_keys(parts, w, *others):
        return block(parts, w._replace(tensors=w.tensors | {"k.weight": w.tensors["k.weight"] / 2}), *others)

    monkeypatch.setattr(model, "block", with_halved_keys)
    assert_as_the_full_pass(net, params, GROUPS, sampled(net, moved(params), 4, casting(torch.float32)))


def test_the_delta_rules_kernel_gives_way_to_an_edit(aligned, monkeypatch, capsys):
    (net, params), formula, calls = aligned("qwen3_5_moe_text"), delta._next_token, []
    kernel = importlib.import_module("layers.fast.delta_step").next_token
    monkeypatch.setattr(sys.modules["layers.fast.delta_step"], "next_token", lambda *x: calls.append(x) or kernel(*x))
    sampled(net, moved(params), 3)
    assert calls and not capsys.readouterr().err
    calls.clear()
    monkeypatch.setattr(delta, "_next_token", lambda *given: formula(*given).clamp(max=100))  # no check would see it
    sampled(net, moved(params), 3)
    assert not calls and "delta._next_token" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["differs", "cannot be imported"])
def test_a_delta_kernel_that_goes_wrong_is_said_and_done_without(fault, aligned, monkeypatch, capsys):
    wrong = SimpleNamespace(next_token=lambda *given: 1.1 * delta._next_token(*given))
    monkeypatch.setitem(sys.modules, "layers.fast.delta_step", wrong if fault == "differs" else None)
    net, params = aligned("qwen3_5_moe_text")
    assert_as_the_full_pass(net, params, GROUPS, sampled(net, moved(params), 4, casting(torch.float32)))
    assert capsys.readouterr().err.count("kernels are not fused") == 1


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_plain_takes_no_graph_kernel_or_joined_weight(family, aligned, captures, monkeypatch):
    net, params = aligned(family)
    arch = replace(net.arch, formulas=frozenset(FAST_PATHS))
    net = net._replace(arch=arch, stages=model.stages(arch, model.LoraConfig()))
    monkeypatch.setattr(attention, "for_a_step", lambda *given: pytest.fail("our attention"))
    monkeypatch.setattr(delta, "fused", lambda *given, **options: pytest.fail("the fused delta rule"))
    with decoding.session(net) as net:
        replies = sampled(net, moved(params), 4, casting(torch.float32))
        assert not captures and not any("+" in name for p in net.session.network.ready for name in p)
    assert_as_the_full_pass(net, params, GROUPS, replies)
