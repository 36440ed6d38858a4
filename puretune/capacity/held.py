"""The memory of what a run has beside the model that it trains: the sampler, a reference, a teacher, reward models."""

import math
from typing import NamedTuple

import numpy as np
import torch

import grad
import pack
from puretune import hf
from grad import Batch
from puretune.capacity.counting import LiveBytes
from puretune.capacity.steps import Need, meta_transport, placeholders
from puretune.decoding import SampleConfig
from puretune.decoding.cache import STATE, Cache, batch_size, budget, least_saving
from puretune.decoding.prefill import TOKENS_IN_A_PASS
from puretune.job import Job

_META = torch.device("meta")
_LOGIT_COPIES = 8  # float32 tensors of the logits' size that drawing a token, or a divergence, has at once


class Held(NamedTuple):
    """What a feed and its loss keep on the device. Pass one to `train`, and the memory estimate counts it."""

    sampling: SampleConfig | None = None  # `Objective.replies` says how many replies a row gets
    turns: int = 1  # the most replies in an episode
    reference: bool = False  # `rollout.reference`
    teacher: hf.Model | None = None  # it is split as the model is, and leaves a vector for each target
    reward_models: tuple[hf.Model, ...] = ()  # each rank has all of each


class Sampling(NamedTuple):
    """The most that is sampled at once, over all ranks."""

    config: SampleConfig
    prompts: int
    replies: int  # for each
    prompt_tokens: int
    has_turns: bool


class Sampler(NamedTuple):
    """In bytes."""

    cache: int = 0
    copies: int = 0  # of the weights, cast or gathered
    work: int = 0


class Parts(NamedTuple):
    weights: dict[str, int]  # by whose they are
    in_the_step: int
    forward: int  # the most that another model's pass takes
    sampler: Sampler


def _weight_bytes(net: hf.Model, names: set[str], dtype: torch.dtype, shards: int) -> int:
    exact = grad.exact_names(net.stages)
    plain = sum(
        math.prod(net.shapes[name]) * (4 if name in exact else dtype.itemsize) for name in names - net.packed.keys()
    )
    return plain // shards + sum(net.packed[name].nbytes for name in names & net.packed.keys())


def _forward_bytes(net: hf.Model, batch: Batch, dtype: torch.dtype, shards: int) -> int:
    weights, batch = placeholders(net, net.shapes, dtype), pack.to_device(batch, _META)
    with LiveBytes() as counter:
        grad.forward(net.stages, weights, batch, meta_transport(dtype, shards))
    return counter.peak


def _rows_to_score(tokens: int, longest: int) -> Batch:
    lengths = [longest] * (tokens // longest) + [tokens % longest + 1]
    return pack.pack([pack.Row([pack.marked_at_the_end(np.full(n, i))]) for i, n in enumerate(lengths)], lag=0)


def _sampler(job: Job, most: Sampling) -> Sampler:
    net, prompts = job.net, math.ceil(most.prompts / job.world.size)
    assert net.arch
    reply = min(most.config.max_new_tokens, net.arch.context)
    rows, longest = min(prompts * most.replies, net.stages[-1].chunk or 2**30), most.prompt_tokens + reply
    unshared = most.prompt_tokens
    if most.replies > 1 and not most.has_turns:
        unshared = min(unshared, least_saving(job.world.device) // (most.replies - 1))
    all_places = prompts * (most.prompt_tokens - unshared) + rows * (unshared + reply)
    wanted = for_one = states = 0
    rows = batch_size(job.world.device, rows)
    for store in Cache(net.stages, longest, job.dtype, _META).stores.values():
        is_ring = store.window is not None and store.window < longest
        in_a_row = (store.window or 1) if is_ring else longest
        wanted += store.bytes_for_a_place * (in_a_row * rows * (1 + most.has_turns) if is_ring else all_places)
        for_one += store.bytes_for_a_place * in_a_row
        states += store.bytes_for_a_place * rows * (store.window == STATE)
    cache = max(min(wanted, int(budget(job.world.device, most.config.cache_gb))), for_one)

    copied = net.shapes.keys() - net.packed.keys() if job.shards() > 1 else job.trained
    copies = job.dtype.itemsize * job.size(copied) * (job.shards() > 1 or job.dtype != torch.float32)
    tokens = min(prompts * longest, TOKENS_IN_A_PASS + longest)
    work = _forward_bytes(net, _rows_to_score(tokens, longest), job.dtype, 1)
    logits = 4 * _LOGIT_COPIES * rows * net.arch.vocab
    return Sampler(cache, copies, max(work, min(states, cache)) + logits)  # a graph's check copies the states


def parts(job: Job, held: Held, samplings: list[Sampling], batch: Batch, step_tokens: int) -> Parts:
    """`batch` is the hardest micro-batch, and a step has up to `step_tokens` on a rank."""
    dtype, shards, teacher, longest = job.dtype, job.shards(), held.teacher, max(batch["lengths"])
    weights, in_the_step, passes = {}, 0, [0]
    if held.reference:
        weights["reference"] = _weight_bytes(job.net, set(job.trained), dtype, shards)
    if teacher and teacher.arch:
        whole_head = _weight_bytes(teacher, set(teacher.stages[-1].names.values()), dtype, 1) * (shards > 1)
        weights["teacher"] = _weight_bytes(teacher, set(teacher.shapes), dtype, shards) + whole_head
        chunk = min(job.net.stages[-1].chunk or 2**30, len(batch["labels"]))
        vectors = 2 * step_tokens * teacher.arch.width * dtype.itemsize  # on the rows, and again in the batches
        in_the_step = vectors + 4 * _LOGIT_COPIES * chunk * teacher.arch.vocab
        passes.append(vectors + _forward_bytes(teacher, batch, dtype, shards))
    if held.reward_models:
        weights["reward models"] = sum(_weight_bytes(net, set(net.shapes), dtype, 1) for net in held.reward_models)
        rows = _rows_to_score(max(min(step_tokens, 4096), longest), longest)
        passes += [_forward_bytes(net, rows, dtype, 1) for net in held.reward_models]
    samplers = [_sampler(job, most) for most in samplings]
    return Parts(weights, in_the_step, max(passes), max(samplers, key=sum, default=Sampler()))


def lasting_bytes(job: Job, sampler: Sampler) -> int:
    """What a sampler that keeps its graphs holds through a step: room to grow, and at most a copy of every weight."""
    return int(1.5 * sampler.cache) + job.dtype.itemsize * job.size(job.net.shapes) + sampler.work


def added(need: Need, found: Parts, usable: float, lasting: int = 0) -> Need:
    """A feed runs while there are neither gradients nor activations. The sampler does without copies if it must."""
    weights, (cache, copies, work) = need.weights + sum(found.weights.values()), found.sampler
    has_copies = weights + need.optimizer + 2 * copies < usable
    step = max(need.step + found.in_the_step, found.forward)
    return Need(weights, need.optimizer, step + lasting if lasting else max(step, cache + copies * has_copies + work))
