"""A `Job`, which is all that is settled before the first step; and its `Schedule`."""

import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import data
import grad
import model
import pack
import parallel
from puretune import hf
from ckpt import CkptConfig
from grad import Batch, Params
from hooks import ENDING, NOTHING, Request
from layers import flops
from optim import OptimConfig, learning_rate
from puretune.folder import RunFolder
from puretune.options import Config, ValConfig
from puretune.template import Chat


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
        """The fields of an event that say where the run is."""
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


class Job(NamedTuple):
    """All that is settled before the first step. `job.plan` makes one, and nothing in it asks the machine again."""

    config: Config  # with its folder, date, length and metric filled in
    world: parallel.World
    source: hf.Source
    tokenizer: Chat
    net: hf.Model
    trained: list[str]  # the names of the weights that learn
    objective: grad.Objective
    sets: dict[str, data.Dataset]  # "train", then the validation sets
    held_out: dict[str, data.Dataset]  # the validation sets alone
    identity: dict[str, Any]  # a run folder can be resumed only by a job with the same
    folder: RunFolder
    schedule: Schedule
    dtype: torch.dtype  # to compute in
    transport: grad.Transport  # it casts to that type, and gathers and reduces over the processes
    micro_tokens: int
    memory: float  # a device's, in bytes
    remat_blocks: int = 0  # where --remat is left open: how many blocks, from the first on, have to be recomputed

    def with_options(self, **options: Any) -> "Job":
        """For options on which none of the other fields depends, such as `remat`."""
        return self._replace(config=replace(self.config, **options))

    def size(self, weights: Iterable[str]) -> int:
        """How many numbers these weights have."""
        return sum(math.prod(self.net.shapes[name]) for name in weights)

    def shards(self) -> int:
        """Into how many parts --shard splits each weight. A dry run knows this without starting the processes."""
        return min(self.config.shard_over or self.world.size, self.world.size) if self.config.shard else 1

    def remat(self) -> bool | range:
        """The stages to recompute, as `grad.value_and_grad` takes them. Those before the first block go with it."""
        if self.config.remat or not self.remat_blocks or not self.net.arch:
            return bool(self.config.remat)
        return range(len(self.net.stages) - 1 - len(self.net.arch.blocks) + self.remat_blocks)

    def shared_cost(self) -> float:
        """The memory of a shared prefix's token, in each sequence that shares it, over a computed token's."""
        return self.net.arch.shared_cost_with_remat() if self.net.arch and self.remat() else 0.0

    def rows_at(self, step: int, round: int = 0) -> list[pack.Row]:
        """The training rows of a step, on all ranks together. Each further round has an order of its own."""
        seed = self.config.seed if self.config.data.shuffle else None
        if round:
            seed = zlib.crc32(f"{self.config.seed} {round}".encode())
        return data.batch_at(self.sets["train"], self.config.batch_size, seed, step)

    def deal(self, rows: list[pack.Row]) -> list[Batch]:
        """This rank's micro-batches of some rows, on its device."""
        rank, ranks, device, *_ = self.world
        lag = 0 if self.objective.needs == "scores" else 1
        reach = self.net.arch.reach if self.net.arch else None
        batches = pack.deal(rows, self.micro_tokens, rank, ranks, self.config.shard, lag, reach, self.shared_cost())
        return [pack.to_device(batch, device) for batch in batches]

    def cast(self, params: Params, micro_batches: int) -> Params:
        """The trained weights in the compute type, if memory allows. Otherwise each stage casts its own, each time."""
        if self.remat() or self.config.shard:  # only a few stages' casts would be held at a time
            is_worth_it = self.dtype.itemsize * self.size(self.trained) / self.shards() < 0.03 * self.memory
        else:  # a micro-batch holds them all anyway
            is_worth_it = micro_batches > 1
        if not is_worth_it:
            return params
        exact = grad.exact_names(self.net.stages)
        return {name: weight if name in exact else weight.to(self.dtype) for name, weight in params.items()}

    def flop_counter(self) -> Callable[[Batch], float]:
        """A function that counts a micro-batch's operations. Those of a model of the user's own are not known."""
        if not self.net.arch:
            return lambda batch: 0
        head_rows = 1 if self.objective.needs == "scores" else None
        blocks = len(self.net.arch.blocks) if self.config.remat else self.remat_blocks
        layout = model.layout(self.net.arch, self.config.lora)
        return flops.counter(self.net.arch, layout, self.trained, blocks, head_rows)
