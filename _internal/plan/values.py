"""The small values that a `Job` is taken apart into: what a step computes, when things happen, and what is saved."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

import export
import grad
import hf
import model
import pack
import parallel
from _internal.adapters.peft_folder import is_adapter
from _internal.folder.paths import RunFolder
from _internal.traits import traits_of
from _internal.weight_names import SCORE
from ckpt import CkptConfig
from grad import Batch, Params
from hooks import Request
from optim import OptimConfig, learning_rate
from options import ValConfig
from parallel import World
from safeio.atomic import to_json
from template import Chat, decode

NOTHING = Request(0)
ENDING = Request.STOP | Request.SUSPEND


class Program(NamedTuple):
    """All that a step computes with, but for the weights and the rows. It asks the machine nothing."""

    net: hf.Model
    trained: list[str]
    objective: grad.Objective
    lora: model.LoraConfig
    world: parallel.World
    dtype: torch.dtype  # to compute in
    micro_tokens: int
    remat: bool
    shard: bool
    compile: bool
    memory: float  # a device's, in bytes
    shard_over: int | None = None

    @property
    def transport(self) -> grad.Transport:
        return parallel.transport(self.world, self.dtype)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def shards(self) -> int:
        return min(self.shard_over or self.world.size, self.world.size) if self.shard else 1

    @property
    def runs_on_meta(self) -> bool:
        return all(traits_of(stage.fn).runs_on_meta for stage in self.net.stages)

    @property
    def shared_cost(self) -> float:
        """What a token of a shared prefix takes of a micro-batch, in each sequence that shares it. 0: the usual."""
        return self.net.arch.shared_cost_with_remat() if self.net.arch and self.remat else 0.0

    def size(self, weights: Iterable[str]) -> int:
        return sum(math.prod(self.net.shapes[name]) for name in weights)

    def deal(self, rows: list[pack.Row]) -> list[Batch]:
        """This rank's micro-batches of some rows, on its device."""
        rank, ranks, device, *_ = self.world
        lag = 0 if self.objective.needs == "scores" else 1
        reach = self.net.arch.reach if self.net.arch else None
        batches = pack.deal(rows, self.micro_tokens, rank, ranks, self.shard, lag, reach, self.shared_cost)
        return [pack.to_device(batch, device) for batch in batches]

    def cast(self, params: Params, micro_batches: int) -> Params:
        """The trained weights in the compute type, if memory allows. Otherwise each stage casts its own, each time."""
        if self.remat or self.shard:  # only a few stages' casts would be held at a time
            is_worth_it = self.dtype.itemsize * self.size(self.trained) / self.shards < 0.03 * self.memory
        else:  # a micro-batch holds them all anyway
            is_worth_it = micro_batches > 1
        if not is_worth_it:
            return params
        exact = grad.exact_names(self.net.stages)
        return {name: weight if name in exact else weight.to(self.dtype) for name, weight in params.items()}

    def flops(self) -> Callable[[Batch], float]:
        """What counts a micro-batch's operations. Those of a model of the user's own are not known."""
        if not self.net.arch:
            return lambda batch: 0
        head_rows = 1 if self.objective.needs == "scores" else None
        return model.flops(self.net.arch, self.lora, self.trained, self.remat, head_rows)


class Schedule(NamedTuple):
    """What happens at which step. Steps are counted from 1."""

    total_steps: int
    steps_per_epoch: int
    optim: OptimConfig
    val: ValConfig
    ckpt: CkptConfig

    def lr(self, step: int) -> float:
        return learning_rate(self.optim, self.total_steps, self.steps_per_epoch, step)

    def epoch_of(self, step: int) -> int:
        return max(math.ceil(step / self.steps_per_epoch), 1)

    def place(self, step: int) -> dict[str, Any]:
        """As an event tells it."""
        return {"step": step, "epoch": self.epoch_of(step), "is_last": step == self.total_steps}

    def is_due(self, step: int, every_steps: int, every_epochs: int | None = 0) -> bool:
        """Is this step one of every N, the end of every Nth epoch, or the last? An interval of 0 is never due."""
        epochs = int(not every_steps) if every_epochs is None else every_epochs
        intervals = (every_steps, epochs * self.steps_per_epoch, self.total_steps)
        return any(interval and step % interval == 0 for interval in intervals)

    def due(self, step: int, asked: Request = NOTHING) -> Request:
        """Whether to validate and to save after a step, by the flags and by what the hooks have asked."""
        val, saving = self.val, self.ckpt
        due = asked | Request.SAVE if asked & ENDING else asked
        if step == 0:
            return due | Request.VALIDATE if val.at_start else due
        if Request.STOP in asked:
            due |= Request.VALIDATE
        if self.is_due(step, val.every_steps, val.every_epochs):  # only a step that was saved can be exported
            due |= Request.VALIDATE | Request.SAVE if saving.export == "best" else Request.VALIDATE
        if self.is_due(step, saving.every_steps, saving.every_epochs):
            needs_score = (saving.metric or "").startswith("val:")
            due |= Request.SAVE | Request.VALIDATE if needs_score else Request.SAVE
        return due


class Manifest(NamedTuple):
    """What is the same in all of a launch's checkpoints."""

    identity: dict[str, Any]
    program: Program
    source: hf.Source
    chat: Chat
    has_template: bool  # a base model that sees only plain text stays without one
    date: str | None

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.program.size(self.program.trained)  # float32 weights and AdamW's two moments

    def facts(self) -> dict[str, Any]:
        """For info.json."""
        net, trained, source = self.program.net, self.program.trained, self.source
        needs_base = len(trained) < len(net.shapes) or net.carried
        has_other_weights = bool(set(net.fresh) - {SCORE}) or bool(set(net.tower) & set(trained))
        return {
            "date": self.date,
            "identity": self.identity,
            "base": source.address if needs_base else None,
            "dtype": source.dtype,
            "compute_dtype": self.program.dtype_name,
            "dtypes": dict(source.dtypes),
            "lora_scale": self.program.lora.scale,
            "trained_tokens": list(source.trained_tokens),
            "fits_peft": not has_other_weights and not is_adapter(source.folder),
            "shapes": net.shapes,
            "stored_as": dict(net.stored_as),
            "carried": {name: source.shapes[name] for name in net.carried},
        }

    def model_files(self) -> dict[str, bytes]:
        """The config and tokenizer, which make a checkpoint a model of its own."""
        source, chat, changes = self.source, self.chat, dict(self.program.net.config)
        edits = {"config.json": changes}
        if "pad_token_id" in changes:  # the tokenizer has to pad with what the model takes for padding
            pad = {"pad_token": decode(chat, [changes["pad_token_id"]])}
            edits |= dict.fromkeys(source.files.keys() & {"tokenizer_config.json", "special_tokens_map.json"}, pad)
        edited = {name: to_json(source.json(name) | edit).encode() for name, edit in edits.items()}
        template = chat.template if self.has_template else None
        return export.small_files(source._replace(files=source.files | edited), template, chat.stops)


class Archive(NamedTuple):
    """All that saving needs to know of a run."""

    world: World
    folder: RunFolder
    config: CkptConfig
    schedule: Schedule
    manifest: Manifest
