"""The decoder as pure stages over a dict of tensors: embed, one stage for each block, head.

An `Arch` from families/ says what the blocks are made of, and layers/ has their mathematics. Weights keep their
Hugging Face names. A stage's carry is the residual stream; layers/carry.py has what some families add to it.

Shapes: T tokens computed, N targets, D width, V vocabulary, S sequences.
"""

import math
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from _internal import formulas
from _internal.traits import BUILT_IN, declare
from _internal.weight_names import adapted_modules, is_lora
from families import gpt2, llama
from grad import Batch, Carry, Params, Stage
from layers.carry import borrowed, own_inputs, passed_on, stream
from layers.decoder import Arch, Block, Mixer
from layers.experts import Experts
from layers.head import logprobs
from layers.inputs import look_up
from layers.mlp import ACTIVATIONS as ACTIVATIONS
from layers.weights import Linear, Modules, Weights, constant
from safeio.errors import require

Shapes = dict[str, tuple[int, ...]]
_VOCABULARY_BLOCK = 2048


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters."""

    rank: int = 0
    """Rank of the adapters; 0 trains every weight instead."""
    alpha: float | None = None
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
        require(self.rank >= 0, "--lora.rank cannot be negative")
        require(self.alpha is None or self.alpha > 0, "--lora.alpha must be above 0")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


def _complete(arch: Arch) -> Arch:
    """An Arch that was written by hand, with sizes alone, gets Llama's or GPT-2's blocks and names."""
    if arch.block:
        return arch
    family = gpt2 if arch.gpt2 else llama
    return replace(arch, block=family.block, names=family.NAMES)


# Weights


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
    arch = _complete(arch)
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
    for i, described in enumerate(arch.blocks):
        modules, its_names = described.modules(arch.width), usual_names | dict(described.names)
        if lora.rank and lora.experts and isinstance(described.mlp, Experts):
            modules["experts"] = described.mlp.with_adapters(arch.width, lora.rank)
        names.append(name_all(modules, its_names, f"{arch.names['block']}.{i}", described.transposed))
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


# The first stage


@declare(BUILT_IN)
def embed(arch: Arch, p: Params, _: None, batch: Batch) -> Carry:
    own_rows = (arch.trained_tokens, p["embed.rows"]) if arch.trained_tokens else None
    x_TD = look_up(p["embed.weight"], batch, arch.padding_id, arch.embed_scale, own_rows)
    if "position.weight" in p:
        x_TD = x_TD + F.embedding(batch["positions"], p["position.weight"])
    layer_inputs = _complete(arch).blocks[0].layer_inputs
    if layer_inputs:
        return {"x": x_TD, "inputs": layer_inputs.make(Weights(p), x_TD, batch, arch.padding_id)}
    return x_TD


# A block. Its two halves, before and after the mixer, work on each token alone, and can be compiled.


def _before(described: Block, empty: Weights, p: Params, *inputs: Any, **mode: Any) -> Any:
    return described.before(empty._replace(tensors=p, **mode), *inputs)


def _after(described: Block, empty: Weights, p: Params, *inputs: Tensor, **mode: Any) -> Any:
    return described.after(empty._replace(tensors=p, **mode), *inputs)


def _project(described: Block, before: Any, p: Params, carry: Carry, batch: Batch, angles: Any = None) -> list[Tensor]:
    angles = described.mixer.angles(batch) if angles is None else angles
    return before(p, stream(carry), angles) + borrowed(described, carry)


def _finish(
    arch: Arch, i: int, after: Any, p: Params, carry: Carry, projected: list[Tensor], mixed: Tensor, batch: Batch
) -> Carry:
    inputs = [stream(carry), mixed, *own_inputs(arch.blocks[i], carry)]
    if i == len(arch.blocks) - 1 and "predictors" in batch:  # from here on, only those positions matter
        inputs = [x.index_select(0, batch["predictors"]) for x in inputs]
    x_TD, measured = after(p, *inputs)
    return passed_on(arch, i, carry, x_TD, projected, measured)


def block(arch: Arch, i: int, halves: list[Any], p: Params, x_TD: Carry, batch: Batch) -> Carry:
    """Block i, on a packed batch."""
    arch = _complete(arch)
    before, after = (partial(half, staged=True) if "staged" in batch else half for half in halves)
    projected = _project(arch.blocks[i], before, p, x_TD, batch)
    mixed = arch.blocks[i].mixer.packed(Weights(p, formulas=arch.formulas), projected, batch)
    return _finish(arch, i, after, p, x_TD, projected, mixed, batch)


@declare(BUILT_IN)
@dataclass(frozen=True, eq=False)
class BlockFunction:
    """Block i as a stage's function. It can also decode, with a state that its caller keeps."""

    arch: Arch
    i: int
    halves: list[Any]

    @property
    def mixer(self) -> Mixer:
        return self.arch.blocks[self.i].mixer

    def __call__(self, p: Params, carry: Carry, batch: Batch) -> Carry:
        return block(self.arch, self.i, self.halves, p, carry, batch)

    def mixed_by(
        self, mix: Callable[[Weights, list[Tensor]], Tensor], p: Params, carry: Carry, batch: Batch, angles: Any = None
    ) -> Carry:
        """For sampling: the block with `mix` as its mixer, on a packed batch or on one token of each sequence."""
        mode = {"staged": True} if "predictors" in batch else {"decoding": True}
        before, after = (partial(half, **mode) for half in self.halves)
        projected = _project(self.arch.blocks[self.i], before, p, carry, batch, angles)
        mixed = mix(Weights(p, formulas=self.arch.formulas), projected)
        return _finish(self.arch, self.i, after, p, carry, projected, mixed, batch)

    def prefill(self, p: Params, carry: Carry, batch: Batch, capacity: int) -> tuple[Carry, Any]:
        """The block, and the state of each sequence, with room for `capacity` tokens."""
        batch, states = batch | {"staged": True}, []

        def mix(w: Weights, projected: list[Tensor]) -> Tensor:
            states.append(self.mixer.remember(w, projected, batch, capacity))
            return self.mixer.packed(w, projected, batch)

        return self.mixed_by(mix, p, carry, batch), states[0]

    def decode(self, p: Params, carry: Carry, batch: Batch, state: Any) -> tuple[Carry, Any]:
        """One more token of each sequence. It consumes `state`, and returns the next."""

        def mix(w: Weights, projected: list[Tensor]) -> Tensor:
            nonlocal state
            mixed, state = self.mixer.decode(w, projected, batch, state)
            return mixed

        return self.mixed_by(mix, p, carry, batch), state


# The last stage, in its forms


def final_hidden(arch: Arch, p: Params, carry: Carry, batch: Batch) -> Tensor:
    """Each target's hidden state after the last norm, (N, D): what any head starts from. `p` is the last stage's."""
    w = Weights(p, staged="staged" in batch, formulas=arch.formulas)
    return _complete(arch).blocks[-1].norm(w, "norm", stream(carry))


def _tempered(x: Tensor, batch: Batch) -> Tensor:
    if "temperature" not in batch:
        return x
    rows_N = batch["target_row"][batch.get("chunk", slice(None))]
    return (x / batch["temperature"][rows_N, None]).to(x.dtype)


def _head_input(arch: Arch, p: Params, carry: Carry, batch: Batch) -> Tensor:
    """To scale this is to scale the logits, and far less work. Only a cap has to come before the temperature."""
    x_ND = final_hidden(arch, p, carry, batch)
    if arch.logit_scale != 1:
        x_ND = x_ND * arch.logit_scale
    return x_ND if arch.logit_cap else _tempered(x_ND, batch)


@declare(BUILT_IN._replace(head="logits"))
def logits(arch: Arch, p: Params, x_ND: Carry, batch: Batch) -> Tensor:
    w = Weights(p, decoding="longest" in batch)
    x_ND = _head_input(arch, p, x_ND, batch)
    logits_NV = w.linear("head", x_ND).float()
    if arch.trained_tokens:
        ids_R = constant(arch.trained_tokens, x_ND.device)
        logits_NV = logits_NV.index_copy(1, ids_R, F.linear(x_ND.to(p["head.rows"].dtype), p["head.rows"]).float())
    if arch.logit_cap:
        logits_NV = _tempered(arch.logit_cap * torch.tanh(logits_NV / arch.logit_cap), batch)
    return logits_NV[:, : arch.logit_count] if arch.logit_count else logits_NV


@declare(BUILT_IN._replace(head="logprobs"))
def head(arch: Arch, p: Params, x_ND: Carry, batch: Batch) -> Tensor:
    """The log-probability of each target."""
    labels_N, weight_VD = batch["labels"][batch.get("chunk", slice(None))], p["head.weight"]
    has_pullback = not arch.logit_cap and not arch.trained_tokens and not arch.logit_count
    if "staged" in batch and has_pullback and "head" not in (arch.formulas or ()):
        return logprobs(_head_input(arch, p, x_ND, batch), weight_VD, labels_N, _VOCABULARY_BLOCK)
    return -F.cross_entropy(logits(arch, p, x_ND, batch), labels_N, reduction="none")


@declare(BUILT_IN)
def head_with_entropy(arch: Arch, p: Params, x_ND: Carry, batch: Batch) -> Tensor:
    """(N, 2): each target's log-probability, and the entropy of the distribution that it is from."""
    logprobs_NV, labels_N = (
        logits(arch, p, x_ND, batch).log_softmax(-1),
        batch["labels"][batch.get("chunk", slice(None))],
    )
    return torch.cat([logprobs_NV.gather(1, labels_N[:, None]), -(logprobs_NV.exp() * logprobs_NV).sum(1, True)], 1)


@declare(BUILT_IN._replace(head="scores"))
def score(arch: Arch, p: Params, x_ND: Carry, batch: Batch) -> Tensor:
    """A reward model's number for each marked token. Its head has one row."""
    return F.linear(final_hidden(arch, p, x_ND, batch).float(), p["head.weight"].float())[:, 0]


# The chain


def _compile(half: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for any number of tokens. The mixer stays outside, because its plan differs for each batch.

    The compiler is given the plain formulas, and decides for itself what to fuse and what to keep.
    """
    compiled = torch.compile(half, fullgraph=True)

    def call(p: Params, x_TD: Tensor, *others: Tensor | None, staged: bool = False) -> Any:
        if len(x_TD) == 1:  # the compiler would make a special case of it
            return half(p, x_TD, *others)
        for tensor in (x_TD, *others):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(p, x_TD, *others)

    return call


def _checked(arch: Arch, lora: LoraConfig) -> Arch:
    """Wherever a formula has been edited, and its hand-written pullback has not, the formula is to be trained."""
    tiny = LoraConfig(rank=2 if lora.rank else 0)
    return formulas.checked(arch, lambda arch: (stages(arch, tiny), layout(arch, tiny)[1]))


def stages(arch: Arch, lora: LoraConfig, max_logits: int = 2**25, compile: bool = False) -> list[Stage]:
    """The chain. The head makes at most `max_logits` numbers at a time."""
    arch = _checked(_complete(arch), lora)
    first, *middle, last = layout(arch, lora)[0]
    chain = [Stage(partial(embed, arch), first)]
    halves: dict[Block, list[Any]] = {}  # blocks that are alike share theirs, and so are compiled once
    compiled: dict[Block, list[Any]] = {}
    for i, (described, names) in enumerate(zip(arch.blocks, middle, strict=True)):
        compiles = compile and not isinstance(described.mlp, Experts)  # a grouped product compiles in bfloat16 only
        if described not in halves:
            empty = Weights({}, lora.scale, described.transposed, formulas=arch.formulas)
            halves[described] = [partial(half, described, empty) for half in (_before, _after)]
            compiled[described] = [_compile(half) for half in halves[described]] if compiles else []
        fast = partial(block, arch, i, compiled[described]) if compiles else None
        chain.append(Stage(BlockFunction(arch, i, halves[described]), names, compiled=fast))
    chain.append(Stage(partial(head, arch), last, chunk=max(max_logits // arch.vocab, 1)))
    return chain


def as_under_autocast(chain: list[Stage], trained: Collection[str]) -> list[Stage]:
    """The chain with its embeddings and norms in float32, where they are trained. The residual stream then is too."""

    def exact(stage: Stage) -> tuple[str, ...]:
        wanted = [
            local for local in stage.names if re.fullmatch(r"(embed|position)\.weight|\w*norm\.(weight|bias)", local)
        ]
        return tuple(local for local in wanted if stage.names[local] in trained)

    return [stage._replace(exact=exact(stage)) for stage in chain]


def flops(
    arch: Arch, lora: LoraConfig, trained: Iterable[str], remat: bool, head_rows: int | None = None
) -> Callable[[Batch], float]:
    """Count the operations that training really spends on a micro-batch, in matrix products and in the mixers."""
    arch, learning = _complete(arch), set(trained)
    names, shapes = layout(arch, lora)
    lowest = min((i for i, stage in enumerate(names) if learning & set(stage.values())), default=0)

    per_token, per_target, mixers = 0, 0, []
    if arch.blocks[0].layer_inputs:  # the first stage projects the embeddings
        projection, embedding = names[0]["layer_project.weight"], names[0]["embed.weight"]
        passes = 2 if remat and lowest == 0 else 1
        gradients = len(learning & {projection, embedding})
        per_token += 2 * math.prod(shapes[projection]) * (passes + gradients)
    for i, described in enumerate(arch.blocks, 1):
        is_pulled_back = i >= lowest
        passes = 2 + remat if is_pulled_back else 1  # forward, perhaps again, and for the gradient of the input
        after_mixing = {"o", *described.later_modules(arch.width)}
        for local, name in names[i].items():
            cost = 2 * described.products(local, shapes[name]) * (passes + (name in learning))
            if i == len(arch.blocks) and local.split(".")[0] in after_mixing:
                per_target += cost
            else:
                per_token += cost
        mixers.append((described.mixer, passes + is_pulled_back))  # both sides of its products need a gradient

    head_is_trained = names[-1]["head.weight"] in learning or head_rows is not None
    per_target += 2 * (head_rows or arch.vocab) * arch.width * (2 + head_is_trained)

    def count(batch: Batch) -> float:
        mixing = sum(mixer.flops(batch) * passes for mixer, passes in mixers)
        return per_token * len(batch["tokens"]) + per_target * len(batch["labels"]) + mixing

    return count
