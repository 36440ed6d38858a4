"""A `Model` is what the trainer runs. `decoder` makes one from model.py's stages and a source's weights."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ckpt
import families
import model
import parallel
from puretune import quantized
from grad import Batch, Carry, Params, Stage, exact_names
from layers.decoder import Arch
from layers.experts import Experts
from layers.formulas import FAST_PATHS
from layers.weight_names import SCORE, is_lora
from parallel import World
from puretune.hf import storage
from puretune.hf.source import Read, Source
from safeio import require, say

_RECOMPUTED = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # old files store them, and nothing reads them


class Model(NamedTuple):
    """What the trainer needs to know of a model. Build one to train your own."""

    stages: list[Stage]
    shapes: model.Shapes  # of every weight that the stages name
    read: Read  # reads the weights' initial values
    arch: Arch | None = None  # only model.py's decoder has one; sampling needs it
    write: Callable[[Source, Path, torch.dtype], None] | None = None  # exports the weights, if renaming is not enough
    fresh: tuple[str, ...] = ()  # weights that are new to the model: trained, under LoRA too
    buffers: tuple[str, ...] = ()  # weights that are never trained
    carried: tuple[str, ...] = ()  # the source's tensors that no stage uses; they go into the export as they are
    stored_as: Mapping[str, str | list[str]] = {}  # a weight's name in the source and the export, or its pieces' names
    logits: Callable[[Params, Carry, Batch], Tensor] | None = None  # a last stage's function that gives logits
    config: Mapping[str, Any] = {}  # what changes in the exported config.json
    tower: tuple[str, ...] = ()  # the image tower's weights: trained only if asked, and then under LoRA too
    packed: Mapping[str, quantized.Packable] = {}  # the weights that are loaded in four bits
    session: Any = None  # what the sampler keeps from call to call; see `decoding.session`
    tower_keeps: float = 0  # for a picture's token, its pullback keeps so many times its matrices' inputs and outputs


def logit_stage(net: Model) -> Stage:
    """The last stage, giving each target's logits rather than its log-probability."""
    function = net.logits or (net.arch and model.bound("logits", net.arch))
    assert function, "this model declares no logits"
    return net.stages[-1]._replace(fn=function, compiled=None)


def _matching(names: Iterable[str], patterns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def _token_rows(stages: list[Stage]) -> set[str]:
    """The weights that hold the trained tokens' rows of the embedding and the head."""
    return {name for stage in stages for local, name in stage.names.items() if local.endswith(".rows")}


def _check_weights(source: Source, net: Model, needs_head: bool) -> None:
    """The source must have every tensor that the model loads, and none that would be ignored."""
    not_loaded = {*(set(net.fresh) - source.shapes.keys()), *_token_rows(net.stages), *filter(is_lora, net.shapes)}
    loaded = {name: shape for name, shape in net.shapes.items() if name not in not_loaded}
    expected = storage.stored_shapes(loaded, net.stored_as) | {name: source.shapes[name] for name in net.carried}
    [embedding] = storage.pieces_of(net.stages[0].names["embed.weight"], net.stored_as)
    for name, shape in expected.items():
        require(name in source.shapes, f"{source.folder} lacks the tensor {name}")
        found = source.shapes[name]
        require(found == shape, f"{source.folder}: {name} has the shape {found}, where config.json implies {shape}")
    for name in sorted(source.shapes.keys() - expected.keys()):
        is_a_tied_head = name in ("lm_head.weight", "language_model.lm_head.weight")
        require(
            is_a_tied_head or name.endswith(_RECOMPUTED),
            f"{source.folder} has the tensor {name}, which its config.json gives no use for. If it is a weight of "
            "your own, name the function that builds your model: --build FILE.py:NAME for sample.py and "
            "evaluate.py, or train.train's `model`",
        )
        if is_a_tied_head and needs_head:
            head, table, shape = partial(source.read, name), partial(source.read, embedding), source.shapes[name]
            are_equal = shape == source.shapes[embedding] and storage.are_equal(head, table, shape)
            advice = "set tie_word_embeddings to false there to use both"
            require(are_equal, f"{source.folder}: config.json ties {name} to the embedding, but they differ; {advice}")


def score_config(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that make transformers load the export as a classifier with one label."""
    names = config.get("architectures") or []
    stems = [re.sub(r"(Text)?For[A-Z]\w+$|LMHeadModel$", "", str(name)) for name in names]
    if config["model_type"].endswith("_text"):
        stems = [f"{stem}Text" for stem in stems]
    return {
        "architectures": [f"{stem}ForSequenceClassification" for stem in stems] or None,
        "id2label": {"0": "LABEL_0"},
        "label2id": {"LABEL_0": 0},
    }


def _with_adapters_of(
    halves: Mapping[str, ckpt.Stored], stages: list[Stage], shapes: model.Shapes
) -> tuple[list[Stage], model.Shapes]:
    """Keep only the adapters that --lora.adapter has, since it may leave out some blocks or projections."""
    why = "only the blocks' projections and experts are adapted. As --model.source it is merged, and can be trained"
    for name in halves:
        require(name in shapes, f"--lora.adapter has {name}, but {why}.")
    shapes = {name: shape for name, shape in shapes.items() if not is_lora(name) or name in halves}
    kept = [{local: name for local, name in stage.names.items() if name in shapes} for stage in stages]
    return [stage._replace(names=names) for stage, names in zip(stages, kept, strict=True)], shapes


def _packable(source: Source, shapes: model.Shapes, stored_as: storage.StoredAs) -> dict[str, quantized.Packable]:
    """The weights that can stay in four bits, because all their pieces are in four bits in the source."""
    found = {}
    for name, shape in shapes.items():
        stored = storage.pieces_of(name, stored_as)
        if all(piece in source.packed for piece in stored):
            pieces = [source.packed[piece] for piece in stored]
            found[name] = pieces[0] if pieces[0].shape == shape else quantized.joined(pieces, shape)
    return {name: packable for name, packable in found.items() if packable}


def with_score_head(net: Model, source: Source, seed: int) -> Model:
    """Replace the language model's head by one with a single output. It is random, unless the source has one."""
    assert net.arch
    head = model.initial(SCORE, (1, net.arch.width), seed)
    names = {local: name for local, name in net.stages[-1].names.items() if local != "head.rows"}
    shapes = {name: shape for name, shape in net.shapes.items() if not name.startswith("lm_head.")}

    def read(name: str, rows: slice) -> Tensor:
        if name != SCORE:
            return net.read(name, rows)
        return source.read(name, rows) if name in source.shapes else head[rows].clone()

    return net._replace(
        stages=[*net.stages[:-1], Stage(model.bound("score", net.arch), names | {"head.weight": SCORE})],
        shapes=shapes | {SCORE: tuple(head.shape)},
        read=read,
        fresh=(*net.fresh, SCORE),
        stored_as={name: stored for name, stored in net.stored_as.items() if name in shapes},
        config={**score_config(source.json("config.json")), **net.config},
        packed={name: packed for name, packed in net.packed.items() if name in shapes},
    )


def decoder(
    source: Source,
    lora: model.LoraConfig,
    seed: int = 0,
    *,
    fresh: Mapping[str, Tensor] | None = None,
    score: bool = False,
    balance: float = 0.0,
    plain: bool = False,
    **options: Any,
) -> Model:
    """model.py's decoder over a source's weights, with new adapters or the source's.

    `fresh` declares weights of your own, with the values that they start from unless the source has them.
    `score` puts a head with one output in place of the language model's.
    `balance` weighs the experts' balancing loss, and `plain` turns every fast path off.
    `options` go to `model.stages`.
    """
    config, fresh = source.json("config.json"), dict(fresh or {})
    if SCORE in source.shapes:
        uses = "--grpo.reward takes it as a reward, and the reward recipe with --val.only evaluates it"
        require(score, f"{source.folder} is a reward model, not a language model; {uses}")
        names = config.get("architectures") or []
        config["architectures"] = [name.replace("ForSequenceClassification", "ForCausalLM") for name in names]
    arch = replace(families.from_config(config), balance=balance, trained_tokens=source.trained_tokens)
    arch = replace(arch, formulas=frozenset(FAST_PATHS)) if plain else arch
    has_experts = any(isinstance(block.mlp, Experts) for block in arch.blocks)
    require(has_experts or not balance, "--model.balance-loss is for a model with experts, and this one has none")
    require(has_experts or not lora.experts, "--lora.experts is for a model with experts, and this one has none")
    halves = source.adapter.halves if source.adapter and lora.rank else {}
    lora = replace(lora, targets=()) if halves else lora
    stages = model.stages(arch, lora, **options)
    model.edits(arch)  # reports any edited formula now, so that a dry run does too
    shapes = model.layout(arch, lora)[1]
    if halves:
        stages, shapes = _with_adapters_of(halves, stages, shapes)
    shapes |= {name: tuple(value.shape) for name, value in fresh.items()}
    token_rows, stored_as = _token_rows(stages), storage.find(shapes, source.shapes, arch.aliases)
    unused = source.shapes.keys() - storage.stored_shapes(shapes, stored_as).keys()

    def read(name: str, rows: slice) -> Tensor:
        if name in fresh and name not in source.shapes:
            return (fresh[name][rows] if fresh[name].ndim else fresh[name]).to(torch.float32, copy=True)
        if name in token_rows:
            table = name.removesuffix("rows") + "weight"
            return torch.cat([read(table, slice(i, i + 1)) for i in source.trained_tokens])[rows]
        if name in halves:
            return ckpt.read(halves[name], rows)
        if is_lora(name):
            return model.initial(name, shapes[name], seed)[rows]
        return storage.joined(source.read, shapes, stored_as, name, rows)

    net = Model(
        stages,
        shapes,
        read,
        arch,
        fresh=tuple(fresh),
        buffers=_matching(shapes, arch.buffers),
        carried=_matching((name for name in source.shapes if name in unused), arch.carried),
        stored_as=stored_as,
        packed=_packable(source, shapes, stored_as),
    )
    if score:
        net = with_score_head(net, source, seed)
    if source.shapes:
        _check_weights(source, net, needs_head=not score)
    else:
        say("The weights are not downloaded yet, so their names and shapes are not checked.")
    return net


def load_weights(net: Model, names: Iterable[str], world: World, dtype: torch.dtype) -> Params:
    """Load the initial values of some of a model's weights. Under --shard, a rank reads only its own rows.

    A 4-bit weight is not sharded, and stays packed until a `Transport` gathers it.
    """
    weights: dict[str, Any] = {}
    exact = exact_names(net.stages)  # these stay in float32, so that a reference model matches the trained one
    for name in names:
        if name in net.packed:
            weights[name] = quantized.load(net.packed[name], world.device)
            continue
        shape = net.shapes[name]
        require(shape or not world.mesh, f"--shard cannot split the scalar weight {name}")
        part = net.read(name, parallel.own_rows(world, ckpt.row_count(shape)))
        its_dtype = torch.float32 if name in exact else dtype
        part = part.to(world.device, its_dtype, copy=not net.arch)  # a user's `read` may hand out its own tensor
        weights[name] = parallel.from_rows(world, part, shape)
    return weights
