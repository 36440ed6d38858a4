"""The decoder as a chain of pure functions over a dict of tensors: embed, one stage for each block, head.

An `Arch` from families/ says what the blocks are made of, and layers/ has the mathematics of those pieces. Weights keep
their Hugging Face names. Edit any formula here or there, and it is what trains: see layers/formulas.py.

A tensor's name ends in its shape: T tokens computed, N targets, D width, V vocabulary, K head size.
"""

import math
import re
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from grad import Batch, Carry, Params, Stage
from layers import formulas
from layers.carry import borrowed, own_input, passed_on, stream
from layers.decoder import Arch, Block, Mixer
from layers.experts import Experts
from layers.fast import compiling
from layers.fast import head as fast_head
from layers.inputs import look_up
from layers.traits import BUILT_IN, declare, traits_of
from layers.weight_names import adapted_modules, is_lora
from layers.weights import Linear, Modules, Weights, constant
from safeio import FloatAbove0, IntFrom0, check_types, require

Shapes = dict[str, tuple[int, ...]]


# The formulas


@declare(BUILT_IN)
def embed(arch: Arch, p: Params, _: None, batch: Batch) -> Carry:
    own_rows = (arch.trained_tokens, p["embed.rows"]) if arch.trained_tokens else None
    sparse = "embedding" in _weights(arch, p, batch).fast  # its gradient then has only the rows that were looked up
    x_TD = look_up(p["embed.weight"], batch["tokens"], sparse, arch.padding_id, arch.embed_scale, own_rows)
    if "position.weight" in p:
        x_TD = x_TD + F.embedding(batch["positions"], p["position.weight"])
    if layer_inputs := arch.blocks[0].layer_inputs:  # Gemma 4 also gives each block an input of its own
        return {"x": x_TD, "inputs": layer_inputs.make(Weights(p), x_TD, batch["tokens"], sparse, arch.padding_id)}
    return x_TD


def block(
    parts: Block,
    w: Weights,
    x_TD: Tensor,
    attend: Callable[[list[Tensor]], Tensor],
    angles_TK: Any,
    wanted_N: Tensor | None,
    own_input_TP: Tensor | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """x + attention(norm(x)), and then x + mlp(norm(x)). It also returns what a mixture of experts has measured.

    Only `attend` lets tokens see each other: within a packed batch in training, and through a cache in sampling.
    """
    qkv = parts.mixer.project(w, parts.normed(w, "attn_norm", x_TD), angles_TK)
    attended = attend(qkv)
    if wanted_N is not None:  # in the last block, only the tokens that predict a target go on
        x_TD, attended = x_TD.index_select(0, wanted_N), attended.index_select(0, wanted_N)
    x_TD = x_TD + parts.branch(w, "attn_out_norm", parts.mixer.finish(w, attended))

    y_TD, measured = parts.mlp_with_measures(w, parts.normed(w, "mlp_norm", x_TD))
    x_TD = x_TD + parts.branch(w, "mlp_out_norm", y_TD)

    if parts.layer_inputs and own_input_TP is not None:  # these two are Gemma 4's
        x_TD = x_TD + parts.layer_inputs(w, x_TD, own_input_TP)
    if parts.scaled:
        x_TD = x_TD * w.tensors["whole.layer_scalar"]
    return x_TD, measured


def final_hidden(arch: Arch, p: Params, carry: Carry, batch: Batch) -> Tensor:
    """Each target's hidden state after the last norm, (N, D): what any head starts from. `p` is the last stage's."""
    return arch.blocks[-1].norm(_weights(arch, p, batch), "norm", stream(carry))


def _tempered(x: Tensor, batch: Batch) -> Tensor:
    """Divide by each row's temperature, if the rows have one."""
    if "temperature" not in batch:
        return x
    rows_N = batch["target_row"][batch.get("chunk", slice(None))]
    return (x / batch["temperature"][rows_N, None]).to(x.dtype)


def _head_input(arch: Arch, p: Params, carry: Carry, batch: Batch) -> Tensor:
    """The hidden state, scaled as the logits are to be, which is far less work than scaling those."""
    x_ND = final_hidden(arch, p, carry, batch)
    if arch.logit_scale != 1:
        x_ND = x_ND * arch.logit_scale
    return x_ND if arch.logit_cap else _tempered(x_ND, batch)  # a cap has to come before the temperature


@declare(BUILT_IN._replace(head="logits"))
def logits(arch: Arch, p: Params, x_ND: Carry, batch: Batch) -> Tensor:
    x_ND = _head_input(arch, p, x_ND, batch)
    logits_NV = _weights(arch, p, batch).linear("head", x_ND).float()
    if arch.trained_tokens:  # --model.add-tokens: their rows are weights of their own
        ids_R = constant(arch.trained_tokens, x_ND.device)
        logits_NV = logits_NV.index_copy(1, ids_R, F.linear(x_ND.to(p["head.rows"].dtype), p["head.rows"]).float())
    if arch.logit_cap:
        logits_NV = _tempered(arch.logit_cap * torch.tanh(logits_NV / arch.logit_cap), batch)
    return logits_NV[:, : arch.logit_count] if arch.logit_count else logits_NV


@declare(BUILT_IN._replace(head="logprobs"))
def head(arch: Arch, p: Params, x_ND: Carry, batch: Batch) -> Tensor:
    """The log-probability of each target. The sampler has no targets, so it calls `logits` and not this."""
    labels_N = batch["labels"][batch.get("chunk", slice(None))]
    is_one_product = not (arch.logit_cap or arch.trained_tokens or arch.logit_count)
    if is_one_product and "head" in _weights(arch, p, batch).fast:
        return fast_head.logprobs(_head_input(arch, p, x_ND, batch), p["head.weight"], labels_N)
    return -F.cross_entropy(logits(arch, p, x_ND, batch), labels_N, reduction="none")


@declare(BUILT_IN)
def head_with_entropy(arch: Arch, p: Params, x_ND: Carry, batch: Batch) -> Tensor:
    """(N, 2): each target's log-probability, and the entropy of the distribution that it is from."""
    labels_N = batch["labels"][batch.get("chunk", slice(None))]
    logprobs_NV = logits(arch, p, x_ND, batch).log_softmax(-1)
    return torch.cat([logprobs_NV.gather(1, labels_N[:, None]), -(logprobs_NV.exp() * logprobs_NV).sum(1, True)], 1)


@declare(BUILT_IN._replace(head="scores"))
def score(arch: Arch, p: Params, x_ND: Carry, batch: Batch) -> Tensor:
    """A reward model's number for each marked token. Its head has one row."""
    return F.linear(final_hidden(arch, p, x_ND, batch).float(), p["head.weight"].float())[:, 0]


# The chain


def bound(name: str, arch: Arch) -> Callable[[Params, Carry, Batch], Carry]:
    """A formula above as a stage's function. It is looked up at each call, so that a later patch to it counts too."""
    return partial(declare(traits_of(globals()[name]))(lambda *inputs: globals()[name](*inputs)), arch)


def edits(arch: Arch) -> formulas.Edits:
    """Which of this model's formulas are edited, and which fast paths may be used, by that and by --plain."""
    found = formulas.edits(globals(), arch.pieces)
    return found._replace(fast=found.fast - arch.formulas)


def _weights(arch: Arch, p: Params, batch: Batch) -> Weights:
    """A stage's weights, with the batch's mode: decoding, training, or the formulas alone, as for `grad.compose`."""
    if "decoding" in batch:  # the sampler asks `edits` once, and not for each token
        return Weights(p, decoding=True, fast=batch["decoding"])
    return Weights(p, fast=edits(arch).fast) if "staged" in batch else Weights(p)


@declare(BUILT_IN)
@dataclass(frozen=True, eq=False)
class BlockStage:
    """Block i as a stage's function: it finds `block`'s inputs in the carry and the batch, and makes the next carry."""

    arch: Arch
    i: int
    lora_scale: float
    compiled: Callable[..., Any] | None = None  # `block` under torch.compile

    @property
    def mixer(self) -> Mixer:
        return self.arch.blocks[self.i].mixer

    def __call__(self, p: Params, carry: Carry, batch: Batch, mix: Any = None, angles_TK: Any = None) -> Carry:
        """The sampler passes `mix(w, qkv)` in place of the mixer's own, and the angles if it has them already."""
        parts, is_last = self.arch.blocks[self.i], self.i == len(self.arch.blocks) - 1
        w = _weights(self.arch, p, batch)._replace(lora_scale=self.lora_scale, transposed=parts.transposed)
        projected: list[Tensor] = []  # later blocks may borrow its keys and values

        def attend(qkv: list[Tensor]) -> Tensor:
            projected.extend(qkv + borrowed(parts, carry))
            return mix(w, projected) if mix else parts.mixer.packed(w, projected, batch)

        angles_TK = parts.mixer.angles(batch) if angles_TK is None else angles_TK
        wanted_N = batch.get("predictors") if is_last else None
        inputs = stream(carry), attend, angles_TK, wanted_N, own_input(parts, carry, wanted_N)
        x_TD, measured = (self.compiled or block)(parts, w, *inputs)
        return passed_on(self.arch, self.i, carry, x_TD, projected, measured)


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters."""

    rank: IntFrom0 = 0
    """Rank of the adapters; 0 trains every weight instead."""
    alpha: FloatAbove0 | None = None
    """An adapter's output is scaled by alpha / rank. None: twice the rank."""
    targets: tuple[str, ...] = ()
    """Projections to adapt, such as q_proj v_proj. None given: all of a block's."""
    adapter: str | None = None
    """A PEFT folder to go on training. It brings its own rank, alpha and targets."""
    also_train: tuple[str, ...] = ()
    """Train the weights whose names match these patterns in full, beside the adapters: such as '*norm*' 'lm_head*'."""
    experts: bool = False
    """Adapt the routed experts too: each gets an adapter of this rank for each of its two matrices."""

    def __post_init__(self) -> None:
        check_types(self, "lora.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


def stages(arch: Arch, lora: LoraConfig, max_logits: int = 2**25, compile: bool = False) -> list[Stage]:
    """The chain. The head makes at most `max_logits` numbers at a time."""
    first, *middle, last = layout(arch, lora)[0]
    chain, compiled = [Stage(bound("embed", arch), first)], compiling.compiled(block) if compile else None
    for i, names in enumerate(middle):
        compiles = compile and not isinstance(arch.blocks[i].mlp, Experts)  # their product compiles in bfloat16 only
        fast = BlockStage(arch, i, lora.scale, compiled) if compiles else None
        chain.append(Stage(BlockStage(arch, i, lora.scale), names, compiled=fast))
    chain.append(Stage(bound("head", arch), last, chunk=max(max_logits // arch.vocab, 1)))
    return chain


def as_under_autocast(chain: list[Stage], trained: Collection[str]) -> list[Stage]:
    """The chain with its embeddings and norms in float32, where they are trained. The residual stream then is too."""

    def exact(stage: Stage) -> tuple[str, ...]:
        pattern = r"(embed|position)\.weight|\w*norm\.(weight|bias)"
        return tuple(local for local, name in stage.names.items() if name in trained and re.fullmatch(pattern, local))

    return [stage._replace(exact=exact(stage)) for stage in chain]


# The weights: their names, shapes and first values


def _linear_shapes(linear: Linear, lora_rank: int, transposed: bool) -> Shapes:
    shapes: Shapes = {"weight": (linear.inputs, linear.outputs) if transposed else (linear.outputs, linear.inputs)}
    if linear.bias:
        shapes["bias"] = (linear.outputs,)
    if lora_rank:
        shapes["lora_A"] = (lora_rank, linear.inputs)
        shapes["lora_B"] = (linear.outputs, lora_rank)
    return shapes


def layout(arch: Arch, lora: LoraConfig) -> tuple[list[dict[str, str]], Shapes]:
    """For each stage, what it calls its weights -> their names in the model; and every weight's shape."""
    require(arch.block and arch.names, "this Arch has no `block` or `names`; start from families.llama.plain(config)")
    usual_names = {**arch.names, "head": arch.names["embed" if arch.tied else "head"]}
    shapes: Shapes = {}
    projections = set()

    def name_all(
        modules: Modules, module_names: dict[str, str], prefix: str = "", transposed: bool = False
    ) -> dict[str, str]:
        names = {}
        for local, module in modules.items():
            if isinstance(module, Linear):
                kind = module_names[local].split(".")[-1]
                projections.add(kind)
                is_adapted = not lora.targets or kind in lora.targets
                module = _linear_shapes(module, lora.rank if is_adapted else 0, transposed)
            for part, shape in module.items():
                name = ".".join(filter(None, [prefix, module_names[local], part]))
                name += ".weight" if "lora_" in part else ""  # as PEFT names them
                names[f"{local}.{part}"] = name
                shapes[name] = shape
        return names

    table: Shapes = {"weight": (arch.vocab, arch.width)}
    if arch.trained_tokens:
        table["rows"] = (len(arch.trained_tokens), arch.width)
    embeddings: Modules = {"embed": table}
    if "position" in arch.names:
        embeddings["position"] = {"weight": (arch.context, arch.width)}
    if arch.blocks[0].layer_inputs:
        embeddings.update(arch.blocks[0].layer_inputs.first_modules(arch.width))
    names = [name_all(embeddings, usual_names)]
    for i, parts in enumerate(arch.blocks):
        modules, its_names = parts.modules(arch.width), usual_names | dict(parts.names)
        if lora.rank and lora.experts and isinstance(parts.mlp, Experts):
            modules["experts"] = parts.mlp.with_adapters(arch.width, lora.rank)
        names.append(name_all(modules, its_names, f"{arch.names['block']}.{i}", parts.transposed))
    final_norm = arch.blocks[-1].norm.shapes(arch.width)
    names.append(name_all({"norm": final_norm, "head": table}, usual_names))

    known = ", ".join(sorted(projections))
    require(set(lora.targets) <= projections, f"--lora.targets: this model's projections are {known}")
    return names, shapes


def initial(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """A fresh weight: a function of its name and the seed, so every process draws the same one."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if adapted_modules([name]):  # an adapter's A, as PEFT draws it
        return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])
    if is_lora(name) or name.endswith("bias"):
        return torch.zeros(shape)
    return torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape, generator=generator)
