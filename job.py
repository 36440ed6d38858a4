"""From a config to a job: the model and the data, opened and checked against each other. No weight is loaded."""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import arch
import data
import export
import grad
import hf
import options
import pack
import parallel
import prepare
import records
from hf import _starting
from hf._learning import learning
from hf._padding import padding
from hf.opening import open_adapter
from model import Arch, as_under_autocast
from options import Config
from options import demo as demo
from safeio.errors import require
from safeio.terminal import say, warn
from safeio.text import read_text
from template import Chat, decode
from vision._processing import with_image_settings
from vision._reading import picture_wrapper
from vision._tower import with_tower

BuildModel = Callable[[Config, hf.Source, torch.device], hf.Model]


class Job(NamedTuple):
    """What is settled before the first step. Functions at the top take it apart, and pass on what is used."""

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
    def checkpoint_bytes(self) -> int:
        return 12 * self.size(self.trained)  # float32 weights and AdamW's two moments

    def size(self, weights: Iterable[str]) -> int:
        return sum(math.prod(self.net.shapes[name]) for name in weights)

    def epoch_of(self, step: int) -> int:
        return max(math.ceil(step / self.steps_per_epoch), 1)

    def is_due(self, step: int, every_steps: int, every_epochs: int | None = 0) -> bool:
        """Is this step one of every N, the end of every Nth epoch, or the last? An interval of 0 is never due."""
        epochs = int(not every_steps) if every_epochs is None else every_epochs
        intervals = (every_steps, epochs * self.steps_per_epoch, self.total_steps)
        return any(interval and step % interval == 0 for interval in intervals)

    def deal(self, rows: list[pack.Row]) -> list[grad.Batch]:
        """This rank's micro-batches of some rows, on its device."""
        rank, ranks, device, *_ = self.world
        budget = self.config.micro_tokens or parallel.usual_micro_tokens(device, self.dtype)
        lag = 0 if grad.as_objective(self.loss).needs == "scores" else 1
        reach = self.net.arch.reach if self.net.arch else None
        shared_cost = self.net.arch.shared_cost_with_remat() if self.net.arch and self.config.remat else 0.0
        batches = pack.deal(rows, budget, rank, ranks, self.config.shard, lag, reach, shared_cost)
        return [pack.to_device(batch, device) for batch in batches]

    def load_step(self, step: int) -> tuple[list[pack.Row], list[grad.Batch]]:
        rows = rows_at(self, step)
        return rows, self.deal(rows)


def rows_at(job: Job, step: int) -> list[pack.Row]:
    """The training rows of a step, on all ranks together."""
    seed = job.config.seed if job.config.data.shuffle else None
    return data.batch_at(job.sets["train"], job.config.batch_size, seed, step)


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
    max_logits = 2**28 if device.type == "cuda" else 2**25
    return hf.decoder(
        source,
        config.lora,
        config.seed,
        fresh=fresh,
        score=score,
        balance=config.model.balance_loss,
        max_logits=max_logits,
        compile=config.compile,
    )


def _resolve(config: Config, objective: grad.Objective) -> Config:
    """Fill in what the user has left open."""
    out = options.run_folder(config)
    # A template may print the date, and the data must not change under a resumed run.
    day = config.data.date or records.first_day(out) or str(date.today())
    ranking = config.ckpt
    if not ranking.metric and (config.data.val or config.data.val_fraction):
        ranking = replace(ranking, metric=f"val:{objective.ranked_by}")
    if objective.ranked_by != "loss" and re.split("[:/]", ranking.metric or "")[-1] == objective.ranked_by:
        ranking = replace(ranking, higher_is_better=True)
    compile = config.compile and not config.deterministic
    return replace(config, out=str(out), compile=compile, data=replace(config.data, date=day), ckpt=ranking)


def _open_source(config: hf.ModelConfig, seed: int, out: Path, download_weights: bool) -> hf.Source:
    """A run that began from a checkpoint has its own copy of it; see `runs.keep_base`."""
    stamp = export.read_stamp(out / "base")
    if stamp.get("copy_of") == os.path.abspath(os.path.expanduser(config.source)):
        copy = hf.open_source(replace(config, source=str(out / "base")))
        return copy._replace(dtype=stamp["source_dtype"], dtypes=stamp.get("source_dtypes", {}))
    return hf.open_source(config, seed, download_weights)


def _open_model(config: Config) -> tuple[Config, hf.Source, str | None]:
    """The config with what its adapter brings, the model as the flags change it, and the chat template."""
    adapter = open_adapter(config.lora.adapter) if config.lora.adapter else None
    if adapter:
        model, lora = _starting.with_settings_of(adapter, config.model, config.lora)
        config = replace(config, model=model, lora=lora)
    template = read_text(config.data.template) if config.data.template else None
    source = _open_source(config.model, config.seed, Path(config.out or ""), download_weights=not config.dryrun)
    source = _starting.prepared(source, config.model, config.lora, adapter, template)
    template = source.template if template is None else template
    require(template is None or template.strip(), "the chat template is empty; see --data.template")
    return config, with_image_settings(source, config.data.image_tiles, config.data.image_pixels), template


def _max_len(wanted: int | None, decoder: Arch | None) -> int:
    if decoder is None:
        return wanted or 2048
    if wanted and wanted > decoder.context:
        message = f"--data.max-len {wanted} is more than the model's context of {decoder.context} tokens"
        require(not decoder.gpt2, message)  # learned positions simply end
        warn(message)
    return wanted or min(2048, decoder.context)


def has_chats(job: Job) -> bool:
    """Plain text is trained from its second token on, and a chat is not."""
    return not all(data.row(job.sets["train"], i).sequences[0].trained[1:].all() for i in (0, -1))


def _check_ids(sets: Iterable[data.Dataset], rows: int) -> None:
    highest = max(int(dataset.arrays["ids"].max()) for dataset in sets)
    require(highest < rows, f"the data has the token id {highest}, but the model has only {rows} rows")


def _knows_token(read: hf.Read, head: str, token: int) -> bool:
    """A row of the head that was never trained is still near zero, or a twin of the unused rows around it."""
    row, near = read(head, slice(token, token + 1)), read(head, slice(max(token - 2, 0), token + 3))
    return bool(row.norm() >= 1e-3 * near.norm() and (torch.cosine_similarity(row, near) > 0.999).sum() <= 1)


def _check_tokens(job: Job, vocabulary: int) -> None:
    chat = job.tokenizer
    if chat.tokenizer.get_vocab_size() > vocabulary:
        _check_ids(job.sets.values(), vocabulary)
    head, stop = job.net.stages[-1].names.get("head.weight"), chat.stops[0]
    if head is None or not job.trained or head in job.trained or not job.source.shapes or not has_chats(job):
        return
    if stop in job.source.trained_tokens:
        return
    if stop not in hf.stop_ids(job.source) or not _knows_token(job.net.read, head, stop):
        text = decode(chat, [stop])
        warn(
            f"the model may never have learned the stop token {text}, and its head is frozen. Train that token's rows "
            f"with --model.add-tokens {shlex.quote(text)}, and name the template's other markers there too."
        )


def _check_new_tokens(job: Job) -> None:
    ids, id_of = job.sets["train"].arrays["ids"], job.tokenizer.tokenizer.token_to_id
    unseen = [text for text in job.config.model.add_tokens if id_of(text) not in ids]
    if unseen:
        warn(f"--model.add-tokens: no training row has {shlex.join(unseen)}")


def _with_larger_chunks(net: hf.Model, trained: list[str]) -> hf.Model:
    """For each chunk, a trained head makes a gradient of its own full size.

    A very large vocabulary leaves room for few targets in a chunk, and that gradient then costs as much as they do.
    """
    last = net.stages[-1]
    if net.arch and last.names.get("head.weight") in trained and 0 < last.chunk < 256:
        return net._replace(stages=[*net.stages[:-1], last._replace(chunk=512)])
    return net


def _identity(config: Config, source: hf.Source, sets: dict[str, data.Dataset], objective: str) -> dict[str, Any]:
    return {
        "model": None if config.dryrun else hf.fingerprint(source),  # it takes a pass over all the weights
        "objective": objective,
        **{f"data ({name})": prepare.fingerprint(dataset) for name, dataset in sets.items()},
        "--batch-size": config.batch_size,
        "--seed": config.seed,
        "--data.shuffle": config.data.shuffle,
        "--lora.rank": config.lora.rank,
        "--lora.alpha / rank": config.lora.scale,
        "--lora.targets": sorted(config.lora.targets),
        "--model.freeze": sorted(config.model.freeze),
        **_starting.identity(source, config.model, config.lora),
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
    is_all_ours = build is decoder  # a stage of the user's own may count on one dtype for everything
    if objective.needs == "scores" and is_all_ours:
        build = partial(decoder, score=True)
    net = build(config, source, world.device)
    _starting.check(net, source, config.model, config.lora)

    config = replace(config, data=replace(config.data, max_len=_max_len(config.data.max_len, net.arch)))
    chat = hf.open_chat(source, template, config.data.template_vars, date.fromisoformat(config.data.date or ""))
    wrapper = picture_wrapper(source, chat) if net.arch else None
    sets = prepare.load_sets(config.data, chat, encode, config.seed, config.val.max_rows, wrapper)
    if any(dataset.column("pictures").any() for dataset in sets.values()):
        net = with_tower(net, source, chat, is_frozen=not config.model.train_tower)
    trained = learning(net, source, config.lora, config.model) if trains else []
    net = net._replace(packed={name: net.packed[name] for name in net.packed.keys() - trained})

    if objective.needs == "logits":
        net = net._replace(stages=[*net.stages[:-1], hf.logit_stage(net)])
    elif objective.needs == "scores":
        net = net._replace(config={**padding(chat, source), **net.config})
    elif is_all_ours:
        net = _with_larger_chunks(net, trained)
    if is_all_ours:
        net = net._replace(stages=as_under_autocast(net.stages, trained))
    job = Job(config, world, source, chat, net, trained, loss, sets, _identity(config, source, sets, objective.name))
    if net.arch:
        _check_tokens(job, net.arch.vocab)
    if trains:
        _check_new_tokens(job)
    return job
