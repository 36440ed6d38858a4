"""The most memory that a job needs: its training step, and beside that a sampler, a reference or other models."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile
from typing import NamedTuple

import numpy as np
import torch

import data
import pack
from puretune import hf, rollout
from grad import Batch
from layers.traits import traits_of
from optim import Optimizer
from puretune.capacity import hardest
from puretune.capacity.counting import Need, forward_bytes, of_step, weight_bytes
from puretune.decoding import SampleConfig
from puretune.decoding.cache import Cache
from puretune.decoding.prefill import TOKENS_IN_A_PASS
from puretune.decoding.sessions import Session
from puretune.job import Job

_USABLE_SHARE = 0.9  # the rest is for what no estimate sees: the libraries' own memory, and fragmentation
_USUAL_EPISODE = 2048  # tokens
_LOGIT_COPIES = 8  # how many float32 tensors of the logits' size it takes to draw a token, or to compute a divergence


class Held(NamedTuple):
    """What a feed and its loss keep on the device. Pass one to `train`, and the memory estimate counts it."""

    sampling: SampleConfig | None = None  # `Objective.replies` says how many replies a row gets
    turns: int = 1  # the most replies in an episode
    reference: bool = False  # a frozen copy of the trained weights, as `rollout.reference` keeps
    teacher: hf.Model | None = None  # it is sharded as the trained model is, and leaves a vector for each target
    reward_models: tuple[hf.Model, ...] = ()  # every rank has a whole copy of each


class _SamplerBytes(NamedTuple):
    cache: int = 0  # that it cannot do without
    copies: int = 0  # of the weights, cast or gathered
    work: int = 0  # activations and logits


class _Parts(NamedTuple):
    need: Need  # without the sampler
    others: dict[str, int]  # the bytes of `need.weights` that other models have, by a name such as "teacher"
    sampler: _SamplerBytes
    whole_cache: int  # the bytes that hold all replies at their limits


def runs_on_meta(job: Job) -> bool:
    """A stage of the user's own may need real numbers, or keep a meta tensor that it was given."""
    return all(traits_of(stage.fn).runs_on_meta for stage in job.net.stages)


def fits(needed: Need, job: Job) -> bool:
    return needed.total <= _USABLE_SHARE * job.memory


def _longest_row(sets: Iterable[data.Dataset]) -> int:
    return max(int(dataset.column("tokens").max()) for dataset in sets)


def _rows_to_score(tokens: int, longest: int) -> Batch:
    lengths = [longest] * (tokens // longest) + [tokens % longest + 1]
    return pack.pack([pack.Row([pack.marked_at_the_end(np.full(n, i))]) for i, n in enumerate(lengths)], lag=0)


def _sampler_bytes(
    job: Job, config: SampleConfig, all_prompts: int, replies: int, prompt_tokens: int, has_turns: bool
) -> tuple[_SamplerBytes, int]:
    """What a rank needs to sample this many replies to each of its prompts; and the cache that would hold them all."""
    net, prompts = job.net, math.ceil(all_prompts / job.world.size)
    assert net.arch
    reply = min(config.max_new_tokens, net.arch.context)
    rows, longest = min(prompts * replies, net.stages[-1].chunk or 2**30), prompt_tokens + reply
    cache = Cache(net.stages, longest, job.dtype, job.world.device)
    cache.clear(has_turns)
    group = 1 if has_turns else replies  # episodes soon part ways
    whole = cache.bytes_for(cache.at_most([(prompt_tokens, group, reply)] * math.ceil(rows / group)))
    needed = cache.bytes_for(cache.at_most([(prompt_tokens, 1, reply)]))
    if config.cache_gb or job.world.device.type != "cuda":  # otherwise, the cache takes only what is left
        whole = needed = max(min(whole, int(Session().budget(job.world.device, config))), needed)

    copied = net.shapes.keys() - net.packed.keys() if job.shards() > 1 else job.trained
    copies = job.dtype.itemsize * job.size(copied) * (job.shards() > 1 or job.dtype != torch.float32)
    tokens = min(prompts * longest, TOKENS_IN_A_PASS + longest)
    work = forward_bytes(net, _rows_to_score(tokens, longest), job.dtype, 1)
    logits = 4 * _LOGIT_COPIES * cache.batch_size(rows) * net.arch.vocab
    return _SamplerBytes(needed, copies, work + logits), whole


def _with_other_models(need: Need, job: Job, held: Held, batch: Batch, step_tokens: int) -> tuple[Need, dict[str, int]]:
    """`batch` is the hardest micro-batch, and `step_tokens` the most tokens that a rank has in one step."""
    dtype, shards, teacher, longest = job.dtype, job.shards(), held.teacher, max(batch["lengths"])
    weights, peaks = {}, [need.step]
    if job.held_out and (longest_held_out := _longest_row(job.held_out.values())) > len(batch["tokens"]):
        peaks.append(forward_bytes(job.net, _rows_to_score(longest_held_out, longest_held_out), dtype, shards))
    if held.reference:
        weights["reference"] = weight_bytes(job.net, set(job.trained), dtype, shards)
    if teacher and teacher.arch:
        whole_head = weight_bytes(teacher, set(teacher.stages[-1].names.values()), dtype, 1) * (shards > 1)
        weights["teacher"] = weight_bytes(teacher, set(teacher.shapes), dtype, shards) + whole_head
        chunk = min(job.net.stages[-1].chunk or 2**30, len(batch["labels"]))
        vectors = 2 * step_tokens * teacher.arch.width * dtype.itemsize  # on the rows, and again in the batches
        peaks.append(need.step + vectors + 4 * _LOGIT_COPIES * chunk * teacher.arch.vocab)
        peaks.append(vectors + forward_bytes(teacher, batch, dtype, shards))
    if held.reward_models:
        weights["reward models"] = sum(weight_bytes(net, set(net.shapes), dtype, 1) for net in held.reward_models)
        rows = _rows_to_score(max(min(step_tokens, 4096), longest), longest)
        peaks += [forward_bytes(net, rows, dtype, 1) for net in held.reward_models]
    return Need(need.weights + sum(weights.values()), need.optimizer, max(peaks)), weights


class Estimator:
    """Call it with the job, or with a variant that has other options. It reads the job's rows at most once."""

    def __init__(self, job: Job, optimizer: Optimizer, held: Held) -> None:
        self.job, self.optimizer, self.held = job, optimizer, held
        self._known: dict[tuple[object, ...], tuple[Job, _Parts]] = {}

    @cached_property
    def episode_tokens(self) -> int:
        """How long an episode of several turns is taken to get: to the user's limit, if there is one.

        Few episodes fill a model's whole context. So without a limit, each answer is taken to be as long as a reply.
        """
        job = self.job
        limit = job.config.data.max_len or 0
        if job.net.arch and limit != job.net.arch.context:
            return limit
        turns_before_the_last = 2 * (self.held.turns - 1) * job.objective.reply_tokens
        return min(limit, max(_USUAL_EPISODE, _longest_row([job.sets["train"]]) + turns_before_the_last))

    @cached_property
    def _extremes(self) -> hardest.Extremes:
        train, objective, turns = self.job.sets["train"], self.job.objective, self.held.turns
        if turns > 1:  # a template may drop each reply from the next prompt
            growth = self.episode_tokens - int(train.column("tokens").min())
            objective = replace(objective, reply_tokens=growth + turns * objective.reply_tokens)
        return hardest.extremes(train, self.job.config.batch_size, objective)

    @cached_property
    def _picture_tokens(self) -> float:
        """The most in one step."""
        train = self.job.sets["train"]
        in_rows = (sum(one.count for one in data.row(train, i).pictures) for i in range(len(train.members)))
        return math.inf if self.job.objective.adds_pictures else self.job.config.batch_size * max(in_rows)

    def _tower_bytes(self, job: Job, batch: Batch) -> int:
        """Its activations, from its first trained weight on. It branches on its input, so it cannot run on meta."""
        shapes = [job.net.shapes[name] for name in dropwhile(lambda name: name not in job.trained, job.net.tower)]
        if not shapes:  # then no row needs to be read
            return 0
        numbers = job.net.tower_keeps * sum(sum(shape) for shape in shapes if len(shape) == 2)
        return int(numbers * job.dtype.itemsize * min(self._picture_tokens, len(batch["tokens"])))

    @cached_property
    def _judges(self) -> tuple[hf.Model, ...]:
        """The reward models of --val.generate."""
        val = self.job.config.val
        is_used = val.generate and self.job.net.arch
        return rollout.reward_models(rollout.load_rewards(val.reward, "--val.reward")) if is_used else ()

    def _sampler(self, job: Job) -> tuple[_SamplerBytes, int]:
        """What the feed samples with, or --val.generate if that is more."""
        val, objective, uses = job.config.val, job.objective, [(_SamplerBytes(), 0)]
        if self.held.sampling:
            has_turns = self.held.turns > 1
            longest = self.episode_tokens if has_turns else self._extremes.longest_sequence - objective.reply_tokens
            prompts, replies = job.config.batch_size, objective.replies or 1
            uses.append(_sampler_bytes(job, self.held.sampling, prompts, replies, longest, has_turns))
        if val.generate and job.net.arch:
            config, longest = SampleConfig(val.max_new_tokens), _longest_row(job.held_out.values())
            uses.append(_sampler_bytes(job, config, val.generate, val.samples, longest, has_turns=False))
        return max(uses, key=lambda use: sum(use[0]))

    def parts(self, job: Job) -> _Parts:
        key = id(job.net), job.micro_tokens, job.remat(), job.shards(), job.world.size
        if key not in self._known:
            batches = hardest.batches(self._extremes, job)
            held = self.held._replace(reward_models=self.held.reward_models + self._judges)
            step_tokens, alone = self._extremes.tokens_on_a_rank(job.world.size), of_step(job, self.optimizer, batches)
            alone = alone._replace(step=alone.step + self._tower_bytes(job, batches[0]))
            need, others = _with_other_models(alone, job, held, batches[0], step_tokens)
            self._known[key] = job, _Parts(need, others, *self._sampler(job))  # keeping the job keeps the id unique
        return self._known[key][1]

    def _total(self, job: Job, sampler_lasts: bool) -> Need:
        (weights, optimizer, step), _, (cache, copies, work), whole_cache = self.parts(job)
        if sampler_lasts:  # through the step, it holds its cache, and up to a copy of every weight
            step += whole_cache + job.dtype.itemsize * job.size(job.net.shapes) + work
        else:  # it runs while there are no gradients or activations, and does without copies if it must
            has_copies = weights + optimizer + 2 * copies < _USABLE_SHARE * job.memory
            step = max(step, cache + copies * has_copies + work)
        return Need(weights, optimizer, step)

    def _sampler_lasts(self, job: Job) -> bool:
        """On a GPU, the sampler keeps its graphs for the whole run if it fits beside the usual micro-batch."""
        if not self.held.sampling or job.world.device.type != "cuda":
            return False
        usual = job._replace(micro_tokens=self.job.micro_tokens)
        return fits(self._total(usual, sampler_lasts=True), job)

    def __call__(self, job: Job) -> Need:
        return self._total(job, self._sampler_lasts(job))

    def _session_on_a_gpu(self, job: Job) -> Session:
        """While no step is trained, all is free but the weights and the optimizer's state.

        The cache leaves room for a copy of the weights, made ready, unless it would then get under a fifth of all.
        """
        (weights, optimizer, _), _, (least, copies, work), whole_cache = self.parts(job)
        usable, one_copy = _USABLE_SHARE * job.memory, job.dtype.itemsize * job.size(job.net.shapes)
        free = usable - weights - optimizer - work
        cache = max(free - one_copy, min(whole_cache, job.memory / 5, free - copies), least)
        beside_a_step = usable - self._total(job, sampler_lasts=True).total + whole_cache
        return Session(free - copies - cache, cache, lasting_bytes=beside_a_step if self.held.sampling else 0)

    def session(self, job: Job) -> Session:
        """The sampler's session. On a GPU it may use all free memory, and on a CPU only as much as a step takes."""
        on_gpu = job.world.device.type == "cuda"
        with suppress(Exception):  # a part of the user's own may need real numbers
            if runs_on_meta(job) and (self.held.sampling or (on_gpu and job.config.val.generate)):
                return self._session_on_a_gpu(job) if on_gpu else Session(self(job).step - sum(self.parts(job).sampler))
        return Session(spare_bytes=0)
