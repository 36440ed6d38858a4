"""What a job needs at most, with its own options or with others; and what that leaves to its sampler."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from puretune import rollout
from optim import Optimizer
from puretune.capacity import fitting, hardest, held
from puretune.capacity.held import Held, Parts, Sampling
from puretune.capacity.steps import Need, of_step
from puretune.decoding import SampleConfig
from puretune.decoding.sessions import Session
from puretune.job import Job


class Estimator:
    """The rows are looked through once, if at all."""

    def __init__(self, job: Job, optimizer: Optimizer, held: Held) -> None:
        self.config, self.job, self.optimizer, self.held = job.config, job, optimizer, held
        self._known: dict[tuple[int, ...], tuple[Job, Need, Parts]] = {}

    @cached_property
    def _extremes(self) -> hardest.Extremes:
        objective, turns = self.job.objective, self.held.turns
        if turns > 1:  # an environment may fill the context, and a template may drop each reply from it again
            objective = replace(
                objective, reply_tokens=(self.config.data.max_len or 0) + turns * objective.reply_tokens
            )
        return hardest.extremes(self.job.sets["train"], self.config.batch_size, objective)

    @cached_property
    def _with_validation(self) -> tuple[Held, list[Sampling]]:
        config, held, objective, max_len = self.config, self.held, self.job.objective, self.config.data.max_len or 0
        samplings = []
        if held.sampling:
            has_turns = held.turns > 1
            longest = max_len if has_turns else self._extremes.longest_sequence - objective.reply_tokens
            samplings.append(Sampling(held.sampling, config.batch_size, objective.replies or 1, longest, has_turns))
        if config.val.generate and self.job.net.arch:
            val = config.val
            samplings.append(Sampling(SampleConfig(val.max_new_tokens), val.generate, val.samples, max_len, False))
            judges = rollout.reward_models(rollout.load_rewards(config.val.reward, "--val.reward"))
            held = held._replace(reward_models=held.reward_models + judges)
        return held, samplings

    def apart(self, job: Job) -> tuple[Need, Parts]:
        """The step's own need, and all the rest."""
        key = id(job.net), job.micro_tokens, job.config.remat, job.shards(), job.world.size
        if key not in self._known:
            batches = hardest.batches(self._extremes, job)
            tokens = int(self._extremes.rows[: math.ceil(len(self._extremes.rows) / job.world.size)].sum())
            found = held.parts(job, *self._with_validation, batches[0], tokens)
            self._known[key] = job, of_step(job, self.optimizer, batches), found  # so that its id stays taken
        return self._known[key][1:]

    def _total(self, job: Job, lasts: bool) -> Need:
        need, found = self.apart(job)
        return held.added(need, found, fitting.usable(job), held.lasting_bytes(job, found.sampler) * lasts)

    def lasts(self, job: Job) -> bool:
        """On a GPU, graphs are kept for the run if there is room for them beside the usual micro-batch."""
        if not self.held.sampling or job.world.device.type != "cuda":
            return False
        usual = job._replace(micro_tokens=self.job.micro_tokens)
        return fitting.fits(self._total(usual, lasts=True), job)

    def __call__(self, job: Job) -> Need:
        return self._total(job, self.lasts(job))

    def session(self, job: Job) -> Session:
        """A GPU's sampler may have all that is free while it runs; a CPU's only what a step would take anyway."""
        on_gpu = job.world.device.type == "cuda"
        with suppress(Exception):  # a part of the user's own may need real numbers
            if fitting.runs_on_meta(job) and (self.held.sampling or (on_gpu and self.config.val.generate)):
                needed, sampler = self(job), self.apart(job)[1].sampler
                room = fitting.usable(job) - needed.weights - needed.optimizer if on_gpu else needed.step
                return Session(spare_bytes=room - sum(sampler), lasts=self.lasts(job))
        return Session(spare_bytes=0)
