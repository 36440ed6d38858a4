"""Each fast path gives its formula's numbers, and gives way as soon as that formula is edited."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import wraps
from pathlib import Path

import kit
import kit_recipes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import grad
import model
import pack
from puretune import decoding, hf
from layers import formulas, recurrence
from layers.attention import Attention
from layers.delta import GatedDelta
from layers.fast import head, projections, pullbacks, varlen
from layers.rope import Llama3, Rope
from layers.scoring import Scoring
from layers.weights import Weights
from safeio import UserError


def opened(folder, rank=0, **options):
    net = hf.decoder(hf.open_source(hf.ModelConfig(str(folder))), model.LoraConfig(rank), **options)
    return net, {name: net.read(name, slice(None)) + 0.1 * ("lora_B" in name) for name in net.shapes}


def long_batch(net):
    """A row of several tiles and chunks, one that shares its start, and one that shares nothing."""
    ids = np.random.RandomState(0).randint(301, size=150)
    rows = [ids, np.concatenate([ids[:70], ids[:9]]), ids[1:10]]
    return pack.pack([pack.Row([pack.Tokens(row, np.ones(len(row), bool))]) for row in rows], reach=net.arch.reach)


def as_trained(net, params):
    _, [values], grads = grad.value_and_grad(net.stages, params, params, [long_batch(net)])
    return values, grads


def by_the_formulas(net, params):
    def loss(params):
        *body, last = net.stages
        carry = grad.compose(body, params, long_batch(net))
        carry = carry["x"] if isinstance(carry, dict) else carry
        values = last.fn({local: params[name] for local, name in last.names.items()}, carry, long_batch(net))
        return -values.sum(), values

    grads, values = torch.func.grad(loss, has_aux=True)(params)
    return values, grads


def assert_alike(ours, expected, limit=1e-4):
    torch.testing.assert_close(ours[0], expected[0], rtol=limit, atol=limit)
    floor = 1e-2 * max(float(x.norm()) for x in expected[1].values())  # some gradients are zero but for rounding
    for name, x in expected[1].items():
        assert (ours[1][name] - x).norm() <= limit * (x.norm() + floor), name


def assert_sampled_from_what_is_trained(net, params):
    prompts = [list(range(5, 145)), [*range(5, 100), 7], [9, 8]]
    replies = decoding.sample(net, params, prompts, [[0], [1], [2]], [], decoding.SampleConfig(6))
    for prompt, reply in zip(prompts, replies, strict=True):
        row = pack.Row([pack.Tokens(np.array(prompt + reply.ids), np.arange(len(prompt) + 6) >= len(prompt))])
        trained = grad.forward(net.stages, params, pack.pack([row]))
        torch.testing.assert_close(torch.tensor(reply.logprobs), trained, rtol=1e-3, atol=1e-3)


# The fast paths against their formulas


@pytest.fixture
def todays_digests(models, monkeypatch):
    """They count as tested here, so that the fast paths run even after an edit."""
    pieces = set().union(*(opened(models(family))[0].arch.pieces for family in kit.FAMILIES))
    digests = dict(sorted(formulas.digests(formulas.whole(vars(model), pieces)).items()))
    monkeypatch.setattr(formulas, "_TESTED", digests)
    monkeypatch.setattr(formulas, "_verdicts", {})
    return digests


def test_every_fast_path_gives_its_formulas_numbers_and_the_digests_are_of_these(models, todays_digests, request):
    for family in kit.FAMILIES:
        for rank in (0, 2):
            net, params = opened(models(family), rank)
            assert model.edits(net.arch).fast == formulas.FAST_PATHS.keys()
            assert_alike(as_trained(net, params), by_the_formulas(net, params), limit=5e-4)
    net, params = opened(models("llama3"))
    params["lm_head.weight"] = params["lm_head.weight"].bfloat16()  # the head has another pullback for half precision
    assert_alike(as_trained(net, params), by_the_formulas(net, params), limit=0.1)

    path = kit.ROOT / "layers/tested.json"
    if request.config.getoption("--record-formulas"):
        path.write_text(json.dumps(todays_digests, indent=0) + "\n")
    assert json.loads(path.read_text()) == todays_digests, "a formula has changed; see docs/hacking.md"


INTERPRETED = """
import torch
from layers import delta
from layers.fast import delta_step, fusing

torch.manual_seed(0)
alive = torch.tensor([True, False, True])
for heads, key_heads, values, keys in [(4, 2, 128, 128), (3, 3, 40, 24), (2, 1, 5, 1)]:
    memory, (q, k) = torch.randn(3, heads, values, keys), torch.randn(2, 3, key_heads, 1, keys) / keys**0.5
    v, rate = torch.randn(3, heads, 1, 2 * values)[..., :values], torch.rand(heads, 3).T  # neither is contiguous
    inputs, ours, exact = (q, k, v, rate, -torch.rand(3, heads), alive), memory.clone(), memory.clone()
    ours[1] = torch.nan  # it would reach the output if it were read
    torch.testing.assert_close(delta_step.next_token(ours, *inputs), delta._next_token(exact, *inputs))
    torch.testing.assert_close(ours[alive], exact[alive])
    assert ours[1].isnan().all() and exact[1].equal(memory[1])

arguments = memory, *inputs
assert fusing._difference(delta_step.next_token, delta._next_token, arguments) < 1e-5
assert fusing._difference(lambda *x: delta_step.next_token(*x[:-1], x[-1] | True), delta._next_token, arguments) > 0.1
"""


@pytest.mark.slow
def test_the_delta_rules_kernel_gives_its_formulas_numbers_and_skips_a_finished_row(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # Triton reads it as it is imported
    subprocess.run([sys.executable, "-c", INTERPRETED], cwd=kit.ROOT, check=True)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text", "gemma4_text"])
def test_plain_uses_no_fast_path_in_training_or_sampling(family, models, monkeypatch):
    expected = as_trained(*opened(models(family), 2))
    for owner, name in [(pullbacks._ByRule, "apply"), (varlen, "choose"), (projections, "linears"), (head, "logprobs")]:
        monkeypatch.setattr(owner, name, lambda *given, name=name: pytest.fail(name))
    net, params = opened(models(family), 2, plain=True)
    assert_alike(as_trained(net, params), expected, limit=5e-4)
    assert_sampled_from_what_is_trained(net, params)


@pytest.mark.parametrize("recipe", ["grpo", "distill", "dpo"])
def test_the_flag_reaches_teachers_references_and_reward_models(recipe, setups, monkeypatch):
    if recipe == "grpo":
        kit_recipes.run("reward", *setups["reward"], "--max-steps", 1, "--out", "judge")
    more = ["--grpo.reward", "judge/export", "--grpo.beta", 0.1] if recipe == "grpo" else []
    devices, choose = set(), varlen.choose
    monkeypatch.setattr(varlen, "choose", lambda *given: devices.add(given[4].type) or choose(*given))
    kit_recipes.run(recipe, *setups[recipe], *more, "--plain", "--max-steps", 1)
    assert devices <= {"meta"}  # where the memory is estimated
    assert "edited_formulas" not in json.loads(Path("run/export/puretune.json").read_text())
    with pytest.raises(UserError, match=r"--plain .* --compile"):
        kit_recipes.run(recipe, *setups[recipe], "--plain", "--compile")


# Patches at run time


def clipping(attend):
    return lambda self, w, q, k, v, positions: attend(self, w, *(x.clamp(-2, 2) for x in (q, k, v)), positions)


def masking_a_token(logits):
    @wraps(logits)  # it must not pass for what it wraps
    def masked(*given):
        return logits(*given).index_fill(1, torch.tensor([299]), -30.0)

    return masked


def scaled(function):
    return lambda *given, **options: 1.5 * function(*given, **options)


def only_for_keys(linear):
    return lambda self, name, x: linear(self, name, x) * (1.5 if name == "k" else 1)


def squashed_keys(rotate):
    return lambda *given, **options: [x.tanh() for x in rotate(*given, **options)]


def louder(formula):
    return lambda *given: (formula(*given)[0].tanh(), formula(*given)[1])


# The family, what is patched and how, and the fast paths that have to give way
PATCHES = {
    "clamped logits": ("llama", model, "logits", lambda logits: lambda *x: logits(*x).clamp(max=2), {"head"}),
    "a masked token": ("llama", model, "logits", masking_a_token, {"head"}),
    "clipped q, k and v": ("llama", Attention, "_attend", clipping, {"attention"}),
    "a window of 128": ("llama", Scoring, "sees", lambda _: lambda _, q, k: (k <= q) & (k > q - 128), {"attention"}),
    "outside the cache": ("llama", Attention, "_in_padded_groups", scaled, {"attention"}),
    "rope": ("llama", Rope, "rotate", squashed_keys, {"rope"}),
    "torch's own": ("llama", F, "rms_norm", scaled, {"norm"}),
    "one projection": ("llama", Weights, "linear", only_for_keys, {"projections", "gated", "head"}),
    "the delta rule": ("qwen3_5_text", recurrence, "formula", louder, {"delta"}),
    "what it calls": ("qwen3_5_text", GatedDelta, "_gated", scaled, {"delta", "delta_step"}),
    "the embedding": ("llama", model, "embed", scaled, {"embedding"}),
    "behind a cache": ("llama3", Llama3, "stretch", scaled, set()),
    "one with no fast path": ("llama", Attention, "finish", scaled, set()),
}


@pytest.mark.parametrize("is_late", [False, True], ids=["before the model is built", "after"])
@pytest.mark.parametrize("patch", PATCHES)
def test_a_patched_formula_is_named_trained_and_sampled(patch, is_late, models, monkeypatch, capsys):
    family, owner, name, change, slower = PATCHES[patch]
    net, params = opened(models(family), 2)
    unedited = as_trained(net, params)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    if not is_late:
        net, params = opened(models(family), 2)
    ours = as_trained(net, params)
    assert (ours[0] - unedited[0]).abs().max() > 1e-3
    assert_alike(ours, by_the_formulas(net, params), limit=5e-4)
    assert_sampled_from_what_is_trained(net, params)
    assert formulas.FAST_PATHS.keys() - model.edits(net.arch).fast == slower
    said = capsys.readouterr().err
    assert said.count("formulas are edited") == 1 and f".{name}" in said
    monkeypatch.undo()
    assert torch.equal(as_trained(*opened(models(family), 2))[0], unedited[0])


def test_new_code_in_an_old_function_counts_too(models, monkeypatch):
    """That is what a notebook's autoreload does."""
    net, _ = opened(models())
    monkeypatch.setattr(Scoring.sees, "__code__", (lambda self, queries, keys: keys == queries).__code__)
    assert model.edits(net.arch).functions == ("Scoring.sees",)


def test_a_subclass_that_overrides_a_formula_trains_its_own(models):
    class Clipped(Attention):
        _attend = clipping(Attention._attend)

    def block(arch, i):
        usual = net.arch.block(arch, i)
        return replace(usual, mixer=Clipped(**vars(usual.mixer)))

    net, params = opened(models())
    arch = replace(net.arch, block=block)
    own = net._replace(arch=arch, stages=model.stages(arch, model.LoraConfig()))
    assert not torch.allclose(as_trained(own, params)[0], as_trained(net, params)[0], atol=1e-3)
    assert_alike(as_trained(own, params), by_the_formulas(own, params))
    assert_sampled_from_what_is_trained(own, params)


def test_validation_follows_an_edit_to_the_head(flags, monkeypatch):
    flags += ["--val.at-start", "--max-steps", 1]
    kit.run(*flags, "--out", "usual")
    monkeypatch.setattr(F, "cross_entropy", scaled(F.cross_entropy))
    kit.run(*flags)
    assert kit.curve("run", "val/loss")[0] == pytest.approx(1.5 * kit.curve("usual", "val/loss")[0])
    assert kit.curve("run")[1] == pytest.approx(1.5 * kit.curve("usual")[1])


def test_an_export_names_an_edit_that_was_made_before_a_resume(flags, monkeypatch, capsys):
    with monkeypatch.context() as patching:
        patching.setattr(Attention, "_attend", clipping(Attention._attend))
        kit.run(*flags, "--lora.rank", 2, "--max-steps", 1)
    capsys.readouterr()
    kit.run(*flags, "--lora.rank", 2, "--max-steps", 2)
    assert "edited formulas, which other programs do not have: Attention._attend" in capsys.readouterr().out
    for folder in (Path("run/export"), Path("run/adapter")):
        assert json.loads((folder / "puretune.json").read_text())["edited_formulas"] == ["Attention._attend"]
        assert "Edited formulas" in (folder / "README.md").read_text()


# Edits in the files


@pytest.mark.slow
def test_an_edit_in_a_file_trains_as_transformers_does_with_the_same_edit(flags, models):
    for name in ("layers", "families", "puretune"):
        shutil.copytree(kit.ROOT / name, Path("copy", name))
    for path in kit.ROOT.glob("*.py"):
        shutil.copy(path, "copy")

    def edit(name, old, new):
        text = Path("copy", name).read_text()
        assert text.count(old) == 1
        Path("copy", name).write_text(text.replace(old, new))

    edit("model.py", '.linear("head", x_ND).float()', '.linear("head", x_ND).float().clamp(max=2)')
    edit(
        "layers/rope.py",
        '"""Channel k is paired',
        '# A comment moves every line.\n        """Or so. Channel k is paired',
    )
    edit("layers/norm.py", "name: str, x: Tensor) -> Tensor:", "name: object, x: Tensor):")
    done = kit.cli(*flags, "--batch-size", 10, "--data.preview", 10, script=Path("copy/train.py").resolve())
    assert "now read: model.logits. These fast paths are off, which takes more time and memory: head." in done.stderr
    assert json.loads(Path("run/export/puretune.json").read_text())["edited_formulas"] == ["model.logits"]

    theirs, losses = kit.reference(models()), []
    for row in kit.lines("run/preview.jsonl"):
        ids, is_target = torch.tensor(row["tokens"]), torch.tensor(row["trained"][1:], dtype=torch.bool)
        logits = theirs(ids[None]).logits[0, :-1].clamp(max=2)
        losses.append(F.cross_entropy(logits, ids[1:], reduction="none")[is_target])
    assert kit.curve("run")[1] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


@pytest.mark.slow
def test_an_edit_that_is_undone_while_the_process_starts_still_counts():
    """As when a sweep edits a file, starts a run, and at once restores the file."""
    for name in ("layers", "families"):
        shutil.copytree(kit.ROOT / name, name)
    for name in ("model", "grad", "safeio"):
        shutil.copy(kit.ROOT / f"{name}.py", ".")
    Path("layers/scoring.py").write_text(
        Path("layers/scoring.py").read_text().replace("keys <= queries", "keys < queries")
    )
    program = f"""
import shutil, families, model
shutil.copy({str(kit.ROOT / "layers/scoring.py")!r}, "layers")
sizes = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
print(model.edits(families.from_config(sizes | dict(model_type="llama"))).functions)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "('Scoring.sees',)\n"
