"""Distillation: move the student's distribution over the next token towards a teacher's.

    python -m recipes.distill --distill.teacher HuggingFaceTB/SmolLM2-360M-Instruct --data.train prompts.jsonl

The feed runs the teacher up to its head, and keeps one hidden vector for each target. The loss turns those into logits,
a chunk of targets at a time. So the divergence is exact, and no tensor has the size of all targets x the vocabulary.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

import numpy as np
import torch
from torch import Tensor

import data
import grad
import pack
import train
from puretune import feeds, hf, options, prepare, rollout, vocab
from grad import Batch, Objective, Params, Stage, Sums
from hooks import Hook
from model import LoraConfig
from optim import TrainState
from pack import Row
from puretune.capacity import Held
from puretune.decoding import SampleConfig
from puretune.images.processing import with_image_settings
from puretune.images.tower import with_tower_like
from puretune.job import Job, decoder
from puretune.template import decode
from safeio import UserError, check_types, require, warn


@dataclass(frozen=True)
class DistillConfig:
    """Distillation."""

    teacher: str | None = None
    """A model of any family with the student's tokenizer: a hub id, a folder, an adapter or a checkpoint."""
    divergence: Literal["forward", "reverse", "jsd"] = "reverse"
    """forward is KL(teacher || student), reverse is KL(student || teacher), and jsd is Jensen and Shannon's."""
    on_policy: float = 1.0
    """The share of rows on which the student's own sample takes the place of the file's reply."""
    quantize: Literal["nf4"] | None = None
    """Keep the teacher's blocks in 4 bits. --model.quantize does that for the student."""

    def __post_init__(self) -> None:
        check_types(self, "distill.")
        require(0 <= self.on_policy <= 1, "--distill.on-policy must be from 0 to 1")


@dataclass(frozen=True)
class Config(options.Config):
    """Distil a teacher into the model. With no --data.train, run a small demo."""

    sample: SampleConfig = SampleConfig()
    distill: DistillConfig = DistillConfig()

    recipe = "distill"
    rates = (1e-5, 1e-4)
    first_flags = ("distill.teacher", "distill.on_policy", "sample.max_new_tokens")

    def ignored(self) -> dict[str, str]:
        found = super().ignored()
        if self.distill.on_policy == 0:
            how = ["sample.temperature", "sample.top_p", "sample.top_k", "sample.stop"]
            found |= dict.fromkeys(how, "with --distill.on-policy 0, nothing is sampled")
        if self.distill.on_policy == 1:
            found["data.train_on"] = "with --distill.on-policy 1, the student's own replies are trained"
            if self.data.overlong == "cut":
                found["data.overlong"] = "a prompt that is too long is dropped"
        return found


def divergence(kind: str, student_NV: Tensor, teacher_NV: Tensor) -> Tensor:
    """The divergence at each of N targets, from the two models' logits over a vocabulary of V."""

    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return (log_p.exp() * (log_p - log_q)).sum(-1)

    student, teacher = student_NV.log_softmax(-1), teacher_NV.log_softmax(-1)
    if kind == "jsd":
        mixture = torch.logaddexp(student, teacher) - math.log(2)
        return (kl(student, mixture) + kl(teacher, mixture)) / 2
    return kl(teacher, student) if kind == "forward" else kl(student, teacher)


def check_tokenizers(student: hf.Source, teacher: hf.Source) -> int:
    """The teacher must have each of the student's tokens under the same id. Returns the number of the student's ids."""
    students, teachers = (hf.open_chat(one, None, {}, date.today()).tokenizer.get_vocab() for one in (student, teacher))
    others = sorted(token for token, number in students.items() if teachers.get(token) != number)
    require(
        not others,
        f"--distill.teacher has another tokenizer: {len(others):,} of the student's tokens, such as {others[:1]}, are "
        "missing or have other ids. Choose another teacher, or let it write replies and give those to train.py.",
    )
    return max(students.values()) + 1


class Teacher:
    """The parts that need the teacher: the student, the feed and the loss. `make_feed` loads the teacher's weights."""

    def __init__(self, config: Config) -> None:
        require(config.distill.teacher, "name the teacher with --distill.teacher; train.py trains without one")
        self.config = config
        teacher = hf.ModelConfig(
            config.distill.teacher or "", quantize=config.distill.quantize, ignore_history=config.model.ignore_history
        )
        try:
            self.source = hf.open_source(teacher, 0, not config.dryrun)
        except UserError as error:
            raise UserError(str(error).replace("--model.source", "--distill.teacher")) from error
        self.net = hf.decoder(self.source, LoraConfig(), plain=config.plain)
        self.head: Params = {}

    def student(self, config: options.Config, source: hf.Source, device: torch.device) -> hf.Model:
        """Build the student. If the two vocabularies are padded differently, its logits leave the padding out."""
        net, token_count = decoder(config, source, device), check_tokenizers(source, self.source)
        assert net.arch and self.net.arch
        sizes = {net.arch.vocab, self.net.arch.vocab}
        if len(sizes) > 1:
            net = net._replace(arch=replace(net.arch, logit_count=min(token_count, *sizes)))
        last = hf.logit_stage(net)  # the divergence makes several tensors of a chunk's size, so its chunks are smaller
        return net._replace(stages=[*net.stages[:-1], last._replace(chunk=max(last.chunk // 4, 1))])

    def check_lengths(self, job: Job) -> None:
        """Past its context a teacher teaches badly, so that takes a --data.max-len. GPT-2 has no positions there."""
        assert self.net.arch and job.net.arch
        most, sampled = self.net.arch.context, job.objective.reply_tokens
        room = most + 1 - sampled if most + 1 < job.net.arch.context else math.inf
        rows = (data.row(one, int(i)) for one in job.sets.values() for i in np.flatnonzero(one.column("tokens") > room))
        if row := next((row for row in rows if any(len(ids) > room for ids, _ in row.sequences)), None):
            problem = f"{row.file}:{row.line} is longer than the teacher's context of {most:,} tokens"
            problem += f", with a reply of {sampled:,}" if sampled else ""
            advice = "lower --data.max-len or --sample.max-new-tokens"
            require(self.config.data.max_len and not self.net.arch.gpt2, f"{problem}; {advice}")
            warn(f"{problem}, past which it teaches badly; {advice}")

    def make_feed(self, job: Job) -> feeds.Feed:
        config, net, world, stop = self.config, self.net, job.world, job.tokenizer.stops[0]
        if job.net.tower:
            source = with_image_settings(self.source, config.data.image_tiles, config.data.image_pixels)
            net = with_tower_like(net, source, job.source, job.tokenizer)
        if stop not in vocab.stop_ids(self.source.files):
            warn(f"the teacher does not stop at {decode(job.tokenizer, [stop])}, so the student may unlearn to stop")
        weights, head_names = hf.load_weights(net, net.shapes, world, job.dtype), net.stages[-1].names
        self.head = job.transport.gather({local: weights[name] for local, name in head_names.items()})()
        up_to_the_head = [*net.stages[:-1], Stage(lambda p, x, batch: x, {})]
        reach = net.arch.reach if net.arch else None

        def hidden(batch: Batch) -> Tensor:
            """The rows are packed again, because the prefixes that they can share depend on the model's RoPE."""
            batch = pack.to_device(pack.pack(batch["rows"], reach=reach), world.device)
            return grad.forward(up_to_the_head, weights, batch, job.transport)

        def feed(params: Params, rows: list[Row], step: int, split: str) -> feeds.Fed:
            """In a share of the rows, the student's own reply takes the place of the file's."""
            seeds = rollout.seeds(config.seed, step, split, rows)
            drawn = [i for i, seed in enumerate(seeds) if np.random.RandomState(seed).rand() < config.distill.on_policy]
            episodes = rollout.play(job, params, [rows[i] for i in drawn], [seeds[i] for i in drawn], config.sample)
            sampled = {i: episode.as_row() for i, episode in zip(drawn, episodes, strict=True)}
            rows = [sampled.get(i, row) for i, row in enumerate(rows)]
            cut = [episode.was_cut for episode in episodes]
            return feeds.Fed(feeds.with_numbers(rows, job.deal(rows), "teacher", hidden), {"truncated": cut})

        return feed

    def loss(self, logits_NV: Tensor, batch: Batch) -> tuple[Tensor, int, Sums]:
        teacher_NV = hf.logit_stage(self.net).fn(self.head, batch["teacher"], {})[:, : logits_NV.shape[1]]
        return divergence(self.config.distill.divergence, logits_NV, teacher_NV), len(logits_NV), {}


@train.leaving_nothing_behind
def run(config: Config, hooks: Sequence[Hook] = ()) -> TrainState | None:
    require(hasattr(config, "distill"), "this Config has no `distill` options; use recipes.distill.Config")
    teacher = Teacher(config)
    # The name is part of the run's identity, so a run resumes only with the same teacher.
    name = f"distill ({config.distill.divergence}) from {hf.fingerprint(teacher.source)}"
    if quantize := config.distill.quantize or teacher.source.rounded_for_adapter:
        name += f" in {quantize}"
    objective = Objective(name, teacher.loss, "logits", is_sum=True, metrics=("truncated",))
    if config.distill.on_policy:
        objective = replace(objective, replies=1, reply_tokens=config.sample.max_new_tokens)
    reading = prepare.PROMPTS if config.distill.on_policy == 1 else None  # then the file needs no replies
    held = Held(config.sample if config.distill.on_policy else None, teacher=teacher.net)
    return train.train(
        config,
        hooks,
        model=teacher.student,
        encode=reading,
        loss=objective,
        feed=teacher.make_feed,
        held=held,
        on_plan=teacher.check_lengths,
    )


if __name__ == "__main__":
    train.main(run, Config)
