"""What a job needs at most, under its own program or any other; and what that leaves to its sampler."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import data
import rollout
from _internal.plan.values import Program
from _internal.sampling.session import Session
from capacity import _fitting, _hardest, _held
from capacity._held import Held, Parts, Sampling
from capacity._need import Need, of_step
from decoding import SampleConfig
from optim import Optimizer
from options import Config


class Estimator:
    """The rows are looked through once, if at all."""

    def __init__(self, config: Config, rows: data.Dataset, program: Program, optimizer: Optimizer, held: Held) -> None:
        self.config, self.rows, self.program, self.optimizer, self.held = config, rows, program, optimizer, held
        self._known: dict[tuple[int, ...], tuple[Program, Need, Parts]] = {}

    @cached_property
    def _extremes(self) -> _hardest.Extremes:
        objective, turns = self.program.objective, self.held.turns
        if turns > 1:  # an environment may fill the context, and a template may drop each reply from it again
            objective = replace(
                objective, reply_tokens=(self.config.data.max_len or 0) + turns * objective.reply_tokens
            )
        return _hardest.extremes(self.rows, self.config.batch_size, objective)

    @cached_property
    def _with_validation(self) -> tuple[Held, list[Sampling]]:
        config, held, objective, max_len = self.config, self.held, self.program.objective, self.config.data.max_len or 0
        samplings = []
        if held.sampling:
            has_turns = held.turns > 1
            longest = max_len if has_turns else self._extremes.longest_sequence - objective.reply_tokens
            samplings.append(Sampling(held.sampling, config.batch_size, objective.replies or 1, longest, has_turns))
        if config.val.generate and self.program.net.arch:
            val = config.val
            samplings.append(Sampling(SampleConfig(val.max_new_tokens), val.generate, val.samples, max_len, False))
            judges = rollout.reward_models(rollout.load_rewards(config.val.reward, "--val.reward"))
            held = held._replace(reward_models=held.reward_models + judges)
        return held, samplings

    def apart(self, program: Program) -> tuple[Need, Parts]:
        """The step's own need, and all the rest."""
        key = id(program.net), program.micro_tokens, program.remat, program.shards, program.world.size
        if key not in self._known:
            batches = _hardest.batches(self._extremes, program)
            tokens = int(self._extremes.rows[: math.ceil(len(self._extremes.rows) / program.world.size)].sum())
            found = _held.parts(program, *self._with_validation, batches[0], tokens)
            self._known[key] = program, of_step(program, self.optimizer, batches), found  # so that its id stays taken
        return self._known[key][1:]

    def _total(self, program: Program, lasts: bool) -> Need:
        need, found = self.apart(program)
        return _held.added(need, found, _fitting.usable(program), _held.lasting_bytes(program, found.sampler) * lasts)

    def lasts(self, program: Program) -> bool:
        """On a GPU, graphs are kept for the run if there is room for them beside the usual micro-batch."""
        if not self.held.sampling or program.world.device.type != "cuda":
            return False
        usual = program._replace(micro_tokens=self.program.micro_tokens)
        return _fitting.fits(self._total(usual, lasts=True), program)

    def __call__(self, program: Program) -> Need:
        return self._total(program, self.lasts(program))

    def session(self, program: Program) -> Session:
        """A GPU's sampler may have all that is free while it runs; a CPU's only what a step would take anyway."""
        on_gpu = program.world.device.type == "cuda"
        with suppress(Exception):  # a part of the user's own may need real numbers
            if program.runs_on_meta and (self.held.sampling or (on_gpu and self.config.val.generate)):
                needed, sampler = self(program), self.apart(program)[1].sampler
                room = _fitting.usable(program) - needed.weights - needed.optimizer if on_gpu else needed.step
                return Session(spare_bytes=room - sum(sampler), lasts=self.lasts(program))
        return Session(spare_bytes=0)
