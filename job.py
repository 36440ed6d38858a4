"""From a config to a job: the model and the data, opened and checked against each other. No weight is loaded."""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import arch
import ckpt
import data
import export
import grad
import hf
import options
import pack
import parallel
import prepare
import records
from _internal.folder.paths import RunFolder
from _internal.images.marking import picture_wrapper
from _internal.images.processing import with_image_settings
from _internal.images.tower import can_see, with_tower
from _internal.memory import device_bytes
from _internal.plan import checks
from _internal.plan.learning import learning
from _internal.plan.padding import check_classifier, padding
from _internal.plan.values import Archive, Manifest, Program, Schedule
from _internal.sampling.session import Session
from _internal.scores import SCORING, data_key, scoring
from _internal.traits import traits_of
from _internal.weight_names import SCORE
from hf.opening import open_adapter
from model import Arch, as_under_autocast
from options import Config
from options import demo as demo
from safeio import read_text, require, say, warn
from template import Chat

BuildModel = Callable[[Config, hf.Source, torch.device], hf.Model]


class Job(NamedTuple):
    """What is settled before the first step.

    Functions at the top take it apart. What they pass on is a group of the config, or one of `program`, `schedule`,
    `folder` and `archive`. Those four are for the trainer's own use, and may change in the next release.
    """

    config: Config  # with its folder, date, length and metric filled in
    world: parallel.World
    source: hf.Source
    tokenizer: Chat
    net: hf.Model
    trained: list[str]  # the names of the weights that learn
    loss: grad.Loss
    sets: dict[str, data.Dataset]  # "train", then the validation sets
    identity: dict[str, Any]  # a run folder can be resumed only by a job with the same

    @property
    def out(self) -> Path:
        return Path(self.config.out or "")

    @property
    def dtype(self) -> torch.dtype:
        return parallel.compute_dtype(self.config.dtype, self.world.device)

    @property
    def transport(self) -> grad.Transport:
        return parallel.transport(self.world, self.dtype)

    @property
    def steps_per_epoch(self) -> int:
        return data.steps_per_epoch(self.sets["train"], self.config.batch_size)

    @property
    def total_steps(self) -> int:
        return self.config.max_steps or self.config.epochs * self.steps_per_epoch

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.out)

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.total_steps, self.steps_per_epoch, self.config.optim, self.config.val, self.config.ckpt)

    @property
    def program(self) -> Program:
        config, device = self.config, self.world.device
        return Program(
            self.net,
            self.trained,
            grad.as_objective(self.loss),
            config.lora,
            self.world,
            self.dtype,
            micro_tokens=config.micro_tokens or parallel.usual_micro_tokens(device, self.dtype),
            remat=config.remat,
            shard=config.shard,
            compile=config.compile,
            memory=device_bytes(device, config.memory_gb),
            shard_over=config.shard_over,
        )

    @property
    def archive(self) -> Archive:
        rows = self.config.data
        has_template = bool(self.source.template or rows.template or rows.train_on == "all" or has_chats(self))
        manifest = Manifest(self.identity, self.program, self.source, self.tokenizer, has_template, rows.date)
        return Archive(self.world, self.folder, self.config.ckpt, self.schedule, manifest)

    @property
    def held_out(self) -> dict[str, data.Dataset]:
        return {name: dataset for name, dataset in self.sets.items() if name != "train"}

    @property
    def checkpoint_bytes(self) -> int:
        return self.archive.manifest.checkpoint_bytes

    def size(self, weights: Iterable[str]) -> int:
        return self.program.size(weights)

    def epoch_of(self, step: int) -> int:
        return self.schedule.epoch_of(step)

    def is_due(self, step: int, every_steps: int, every_epochs: int | None = 0) -> bool:
        return self.schedule.is_due(step, every_steps, every_epochs)

    def deal(self, rows: list[pack.Row]) -> list[grad.Batch]:
        """This rank's micro-batches of some rows, on its device."""
        return self.program.deal(rows)

    def load_step(self, step: int) -> tuple[list[pack.Row], list[grad.Batch]]:
        rows = rows_at(self, step)
        return rows, self.deal(rows)


def rows_at(job: Job, step: int, round: int = 0) -> list[pack.Row]:
    """The training rows of a step, on all ranks together.

    A feed that wants more rows asks for round 1, 2 and so on. Each round goes through the data in an order of its own,
    so its rows follow from the seed, the step and the round alone, and may include some of another round's.
    """
    seed = job.config.seed if job.config.data.shuffle else None
    if round:
        seed = zlib.crc32(f"{job.config.seed} {round}".encode())
    return data.batch_at(job.sets["train"], job.config.batch_size, seed, step)


def has_chats(job: Job) -> bool:
    return checks.has_chats(job.sets["train"])


def _max_logits(device: torch.device) -> int:
    return 2**28 if device.type == "cuda" else 2**25


def decoder(
    config: Config,
    source: hf.Source,
    device: torch.device,
    fresh: Mapping[str, Tensor] | None = None,
    score: bool = False,
) -> hf.Model:
    """The model that is trained unless you pass your own. `hf.decoder` explains `fresh` and `score`."""
    dropouts = arch.dropouts(source.json("config.json"))
    if dropouts:
        say(f"The model's config asks for dropout ({', '.join(dropouts)}); puretune trains without it.")
    return hf.decoder(
        source,
        config.lora,
        config.seed,
        fresh=fresh,
        score=score or source.for_scores,
        balance=config.model.balance_loss,
        max_logits=_max_logits(device),
        compile=config.compile,
    )


def _resolve(config: Config, objective: grad.Objective) -> Config:
    """Fill in what the user has left open."""
    out = options.run_folder(config)
    # A template may print the date, and the data must not change under a resumed run.
    trunk = ckpt.read_info(Path(config.ckpt.branch_from).expanduser()) if config.ckpt.branch_from else {}
    day = config.data.date or records.first_day(out) or trunk.get("date") or str(date.today())
    ranking = config.ckpt
    if not ranking.metric and (config.data.val or config.data.val_fraction):
        ranking = replace(ranking, metric=f"val:{objective.ranked_by}")
    if objective.ranked_by != "loss" and re.split("[:/]", ranking.metric or "")[-1] == objective.ranked_by:
        ranking = replace(ranking, higher_is_better=True)
    compile = config.compile and not config.deterministic
    return replace(config, out=str(out), compile=compile, data=replace(config.data, date=day), ckpt=ranking)


def _open_model(config: Config) -> tuple[Config, hf.Source, str | None]:
    """The config with what its adapter brings, the model as the flags change it, and the chat template."""
    if config.lora.adapter:
        model, lora = checks.with_settings_of(open_adapter(config.lora.adapter), config.model, config.lora)
        config = replace(config, model=model, lora=lora)
    template = read_text(config.data.template) if config.data.template else None
    open_source = partial(hf.open_source, lora=config.lora, template=template)
    copy = RunFolder(Path(config.out or "")).base  # a run that began from a checkpoint has one; see `runs.keep_base`
    stamp = export.read_stamp(copy)
    if stamp.get("copy_of") == os.path.abspath(os.path.expanduser(config.model.source)):
        source = open_source(replace(config.model, source=str(copy)))
        source = source._replace(dtype=stamp["source_dtype"], dtypes=stamp.get("source_dtypes", {}))
    else:
        source = open_source(config.model, config.seed, download_weights=not config.dryrun)
    template = source.template if template is None else template
    require(template is None or template.strip(), "the chat template is empty; see --data.template")
    return config, with_image_settings(source, config.data.image_tiles, config.data.image_pixels), template


def _build(build: Callable[[hf.Source], hf.Model], source: hf.Source, needs: str) -> hf.Model:
    """For an objective that needs scores, a head of one row takes the place of the language model's."""
    net = build(source._replace(for_scores=needs == "scores" and SCORE in source.shapes))
    if needs == "scores" and traits_of(net.stages[-1].fn).head == "logprobs":
        return build(source._replace(for_scores=True))
    return net


def _max_len(wanted: int | None, decoder: Arch | None) -> int:
    if decoder is None:
        return wanted or 2048
    if wanted and wanted > decoder.context:
        message = f"--data.max-len {wanted} is more than the model's context of {decoder.context} tokens"
        require(not decoder.gpt2, message)  # learned positions simply end
        warn(message)
    return wanted or min(2048, decoder.context)


def _with_larger_chunks(net: hf.Model, trained: list[str], device: torch.device) -> hf.Model:
    """For each chunk, a trained head makes a gradient of its own full size.

    A very large vocabulary leaves room for few targets in a chunk, and that gradient then costs as much as they do.
    """
    last = net.stages[-1]
    if not net.arch or traits_of(last.fn).head != "logprobs" or last.names["head.weight"] not in trained:
        return net
    if last.chunk == _max_logits(device) // net.arch.vocab < 256:  # a size that the user has chosen stays
        return net._replace(stages=[*net.stages[:-1], last._replace(chunk=512)])
    return net


def _with_precision(net: hf.Model, trained: list[str]) -> hf.Model:
    """As under autocast, unless a function of the user's own may count on one dtype for everything."""
    functions = [stage.fn for stage in net.stages] + ([net.logits] if net.logits else [])
    is_chosen = any(stage.exact for stage in net.stages)
    if not is_chosen and all(traits_of(function).mixes_dtypes for function in functions):
        return net._replace(stages=as_under_autocast(net.stages, trained))
    return net


def _identity(
    config: Config, source: hf.Source, sets: dict[str, data.Dataset], objective: grad.Objective
) -> dict[str, Any]:
    newer_flags = {
        "--model.train-tower": config.model.train_tower,
        "--model.quantize": config.model.quantize,
        "--model.add-tokens": list(config.model.add_tokens),
        "--lora.adapter": source.adapter and source.adapter.digest,
        "--lora.also-train": sorted(config.lora.also_train),
        "--lora.experts": config.lora.experts and config.lora.rank > 0,
        SCORING: scoring(asdict(config), objective.scoring),  # like the validation sets, it may change at a resume
    }
    return {
        "model": None if config.dryrun else hf.fingerprint(source),  # it takes a pass over all the weights
        "objective": objective.name,
        **{data_key(name): prepare.fingerprint(dataset) for name, dataset in sets.items()},
        "--batch-size": config.batch_size,
        "--seed": config.seed,
        "--data.shuffle": config.data.shuffle,
        "--lora.rank": config.lora.rank,
        "--lora.alpha / rank": config.lora.scale,
        "--lora.targets": sorted(config.lora.targets),
        "--model.freeze": sorted(config.model.freeze),
        **{flag: value for flag, value in newer_flags.items() if value},  # so that runs from before them resume
    }


def plan(
    config: Config,
    build: BuildModel = decoder,
    encode: prepare.Encode | prepare.Reading | None = None,
    loss: grad.Loss = grad.token_loss,
    world: parallel.World | None = None,
    trains: bool = True,
) -> Job:
    """Unless it `trains`, every weight is frozen."""
    objective = grad.as_objective(loss)
    config, world = _resolve(config, objective), world or parallel.find_world()
    config, source, template = _open_model(config)
    net = _build(lambda source: build(config, source, world.device), source, objective.needs)
    checks.check_own_model(net, source, config.model, config.lora)

    config = replace(config, data=replace(config.data, max_len=_max_len(config.data.max_len, net.arch)))
    chat = hf.open_chat(source, template, config.data.template_vars, date.fromisoformat(config.data.date or ""))
    wrapper = picture_wrapper(source, chat) if net.arch else None
    sets = prepare.load_sets(config.data, chat, encode, config.seed, config.val.max_rows, wrapper)
    has_pictures = any(dataset.column("pictures").any() for dataset in sets.values())
    if has_pictures or (objective.adds_pictures and wrapper and can_see(net)):
        net = with_tower(net, source, chat, is_frozen=not config.model.train_tower)
    trained = learning(net, source, config.lora, config.model) if trains else []
    net = net._replace(packed={name: net.packed[name] for name in net.packed.keys() - trained})

    if objective.needs == "logits":
        net = net._replace(stages=[*net.stages[:-1], hf.logit_stage(net)])
    elif objective.needs == "scores":
        net = net._replace(config={**padding(chat, source), **net.config})
    net = _with_precision(_with_larger_chunks(net, trained, world.device), trained)._replace(session=Session())
    if objective.float32_logits:
        *body, last = net.stages
        net = net._replace(stages=[*body, last._replace(exact=(*last.exact, "head.weight"))])

    if net.arch:
        checks.check_ids(sets.values(), chat, net.arch.vocab)
    if objective.needs == "scores" and trains:
        check_classifier(source)
    if net.arch and trains:
        checks.check_stop(net, trained, source, chat, sets["train"])
        checks.check_new_tokens(config.model.add_tokens, chat, sets["train"])
    return Job(config, world, source, chat, net, trained, loss, sets, _identity(config, source, sets, objective))
