"""The decoder as pure stages over a dict of tensors: embed, one stage for each block, head.

An `Arch` from families/ says what the blocks are made of, and layers/ has their mathematics. Weights keep their
Hugging Face names.

Shapes: T tokens computed, N targets, D width, V vocabulary, S sequences.
"""

import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from families import gpt2, llama
from grad import Batch, Params, Stage
from layers.decoder import Arch, Block, Mixer
from layers.head import blockwise_logprobs
from layers.mlp import ACTIVATIONS as ACTIVATIONS
from layers.weights import Linear, Modules, Weights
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
    module_names = {**arch.names, "head": arch.names["embed" if arch.tied else "head"]}
    shapes: Shapes = {}
    projections = set()

    def declare(modules: Modules, prefix: str = "", transposed: bool = False) -> dict[str, str]:
        names = {}
        for local, module in modules.items():
            if isinstance(module, Linear):
                kind = module_names[local].split(".")[-1]
                projections.add(kind)
                is_adapted = not lora.targets or kind in lora.targets
                module = _linear_shapes(module, lora.rank if is_adapted else 0, transposed)
            for part, shape in module.items():
                name = f"{prefix}{module_names[local]}.{part}"
                name += ".weight" if part.startswith("lora_") else ""  # as PEFT names them
                names[f"{local}.{part}"] = name
                shapes[name] = shape
        return names

    embeddings: Modules = {"embed": {"weight": (arch.vocab, arch.width)}}
    if "position" in arch.names:
        embeddings["position"] = {"weight": (arch.context, arch.width)}
    names = [declare(embeddings)]
    for i, described in enumerate(arch.blocks):
        names.append(declare(described.modules(arch.width), f"{arch.names['block']}.{i}.", described.transposed))
    final_norm = arch.blocks[-1].norm.shapes(arch.width)
    names.append(declare({"norm": final_norm, "head": {"weight": (arch.vocab, arch.width)}}))

    known = ", ".join(sorted(projections))
    require(set(lora.targets) <= projections, f"--lora.targets: this model's projections are {known}")
    return names, shapes


def initial(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """A fresh weight: a function of its name and the seed, so every process draws the same one."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if "lora_B" in name or name.endswith("bias"):
        return torch.zeros(shape)
    if "lora_A" in name:  # as PEFT draws it
        return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])
    return torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape, generator=generator)


# The first stage


def embed(arch: Arch, p: Params, _: None, batch: Batch) -> Tensor:
    tokens_T = batch["tokens"]
    x_TD = F.embedding(tokens_T, p["embed.weight"], sparse="staged" in batch)
    if arch.padding_id is not None:  # transformers gives this row no gradient as an input
        x_TD = torch.where((tokens_T == arch.padding_id)[:, None], x_TD.detach(), x_TD)
    if "position.weight" in p:
        x_TD = x_TD + F.embedding(batch["positions"], p["position.weight"])
    return x_TD


# A block. Its two halves, before and after the mixer, work on each token alone, and can be compiled.


def _before(described: Block, lora_scale: float, p: Params, x_TD: Tensor, angles: Any, decoding: bool = False) -> Any:
    w = Weights(p, lora_scale, described.transposed, decoding)
    return described.mixer.project(w, described.norm(w, "attn_norm", x_TD), angles)


def _after(described: Block, lora_scale: float, p: Params, x_TD: Tensor, mixed: Tensor, decoding: bool = False) -> Any:
    w = Weights(p, lora_scale, described.transposed, decoding)
    x_TD = x_TD + described.mixer.finish(w, mixed)
    return x_TD + described.mlp(w, described.norm(w, "mlp_norm", x_TD))


def _mix(arch: Arch, i: int, after: Any, p: Params, x_TD: Tensor, projected: list[Tensor], batch: Batch) -> Tensor:
    mixed = arch.blocks[i].mixer.packed(Weights(p), projected, batch)
    if i == len(arch.blocks) - 1:  # from here on, only the positions that predict a target matter
        x_TD = x_TD.index_select(0, batch["predictors"])
        mixed = mixed.index_select(0, batch["predictors"])
    return after(p, x_TD, mixed)


def block(arch: Arch, i: int, halves: list[Any], p: Params, x_TD: Tensor, batch: Batch) -> Tensor:
    """Block i, on a packed batch."""
    arch, (before, after) = _complete(arch), halves
    projected = before(p, x_TD, arch.blocks[i].mixer.angles(batch))
    return _mix(arch, i, after, p, x_TD, projected, batch)


@dataclass(frozen=True, eq=False)
class BlockFunction:
    """Block i as a stage's function. It can also decode, with a state that its caller keeps."""

    arch: Arch
    i: int
    halves: list[Any]

    @property
    def mixer(self) -> Mixer:
        return self.arch.blocks[self.i].mixer

    def __call__(self, p: Params, x_TD: Tensor, batch: Batch) -> Tensor:
        return block(self.arch, self.i, self.halves, p, x_TD, batch)

    def prefill(self, p: Params, x_TD: Tensor, batch: Batch, capacity: int) -> tuple[Tensor, Any]:
        """The same, and the state of each sequence, with room for `capacity` tokens."""
        before, after = self.halves
        projected = before(p, x_TD, self.mixer.angles(batch))
        state = self.mixer.remember(Weights(p), projected, batch, capacity)
        return _mix(self.arch, self.i, after, p, x_TD, projected, batch), state

    def decode(self, p: Params, x_SD: Tensor, batch: Batch, state: Any) -> tuple[Tensor, Any]:
        """One more token of each sequence. It consumes `state`, and returns the next."""
        before, after = self.halves
        projected = before(p, x_SD, self.mixer.angles(batch), decoding=True)
        mixed, state = self.mixer.decode(Weights(p), projected, batch, state)
        return after(p, x_SD, mixed, decoding=True), state


# The last stage, in three forms


def _head_input(arch: Arch, p: Params, x_ND: Tensor, batch: Batch) -> Tensor:
    x_ND = _complete(arch).blocks[-1].norm(Weights(p), "norm", x_ND)
    if "temperature" in batch:  # dividing here is dividing the logits, and far less work
        rows_N = batch["target_row"][batch.get("chunk", slice(None))]
        x_ND = (x_ND / batch["temperature"][rows_N, None]).to(x_ND.dtype)
    return x_ND


def logits(arch: Arch, p: Params, x_ND: Tensor, batch: Batch) -> Tensor:
    w = Weights(p, decoding="longest" in batch)
    return w.linear("head", _head_input(arch, p, x_ND, batch)).float()


def head(arch: Arch, p: Params, x_ND: Tensor, batch: Batch) -> Tensor:
    """The log-probability of each target."""
    labels_N = batch["labels"][batch.get("chunk", slice(None))]
    if "staged" in batch and x_ND.is_cpu and x_ND.dtype == torch.float32:
        return blockwise_logprobs(_head_input(arch, p, x_ND, batch), p["head.weight"], labels_N, _VOCABULARY_BLOCK)
    return -F.cross_entropy(logits(arch, p, x_ND, batch), labels_N, reduction="none")


def score(arch: Arch, p: Params, x_ND: Tensor, batch: Batch) -> Tensor:
    """A reward model's number for each marked token. Its head has one row."""
    return F.linear(_head_input(arch, p, x_ND, batch).float(), p["head.weight"].float())[:, 0]


# The chain


def _compile(half: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for any number of tokens. The mixer stays outside, because its plan differs for each batch."""
    compiled = torch.compile(half, fullgraph=True)

    def call(p: Params, x_TD: Tensor, other: Tensor | None) -> Any:
        if len(x_TD) == 1:  # the compiler would make a special case of it
            return half(p, x_TD, other)
        torch._dynamo.maybe_mark_dynamic(x_TD, 0)
        if other is not None:
            torch._dynamo.maybe_mark_dynamic(other, 0)
        return compiled(p, x_TD, other)

    return call


def stages(arch: Arch, lora: LoraConfig, max_logits: int = 2**25, compile: bool = False) -> list[Stage]:
    """The chain. The head makes at most `max_logits` numbers at a time."""
    arch = _complete(arch)
    first, *middle, last = layout(arch, lora)[0]
    chain = [Stage(partial(embed, arch), first)]
    halves: dict[Block, list[Any]] = {}  # blocks that are alike share theirs, and so are compiled once
    compiled: dict[Block, list[Any]] = {}
    for i, (described, names) in enumerate(zip(arch.blocks, middle, strict=True)):
        if described not in halves:
            halves[described] = [partial(half, described, lora.scale) for half in (_before, _after)]
            compiled[described] = [_compile(half) for half in halves[described]] if compile else []
        fast = partial(block, arch, i, compiled[described]) if compile else None
        chain.append(Stage(BlockFunction(arch, i, halves[described]), names, compiled=fast))
    chain.append(Stage(partial(head, arch), last, chunk=max(max_logits // arch.vocab, 1)))
    return chain


def flops(
    arch: Arch, lora: LoraConfig, trained: Iterable[str], remat: bool, head_rows: int | None = None
) -> Callable[[Batch], float]:
    """Count the operations that training really spends on a micro-batch, in matrix products and in the mixers."""
    arch, learning = _complete(arch), set(trained)
    names, shapes = layout(arch, lora)
    lowest = min((i for i, stage in enumerate(names) if learning & set(stage.values())), default=0)

    per_token, per_target, mixers = 0, 0, []
    for i, described in enumerate(arch.blocks, 1):
        is_pulled_back = i >= lowest
        passes = 2 + remat if is_pulled_back else 1  # forward, perhaps again, and for the gradient of the input
        after_mixing = {"o", *described.mlp.modules(arch.width)}
        for local, name in names[i].items():
            if len(shapes[name]) != 2:
                continue
            cost = 2 * math.prod(shapes[name]) * (passes + (name in learning))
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
