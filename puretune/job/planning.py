"""`plan` makes a job of a config: it opens the model and the data, and fills in what the user has left open."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from shlex import quote
from typing import TypeVar

import torch
from torch import Tensor

import ckpt
import data
import families
import grad
import parallel
from puretune import hf, options, prepare, records
from layers.decoder import Arch
from layers.weight_names import SCORE
from puretune.folder import RunFolder, has_weights, read_manifest, trunk_of
from puretune.hf.opening import open_adapter
from puretune.images.marking import picture_wrapper
from puretune.images.processing import with_image_settings
from puretune.images.tower import can_see
from puretune.job import checks
from puretune.job.assembling import max_logits, ready_to_run, with_head_and_tower
from puretune.job.identity import identity
from puretune.job.learning import learning, marker_to_learn, with_marker
from puretune.job.values import Job, Schedule
from puretune.memory import device_bytes
from puretune.options import Config, kept
from safeio import read_text, require, say, warn

_C = TypeVar("_C", bound=Config)
BuildModel = Callable[[Config, hf.Source, torch.device], hf.Model]


def decoder(
    config: Config,
    source: hf.Source,
    device: torch.device,
    fresh: Mapping[str, Tensor] | None = None,
    score: bool = False,
) -> hf.Model:
    """The model that is trained unless you pass your own. `hf.decoder` explains `fresh` and `score`."""
    dropouts = families.dropouts(source.json("config.json"))
    if dropouts:
        say(f"The model's config asks for dropout ({', '.join(dropouts)}); puretune trains without it.")
    return hf.decoder(
        source,
        config.lora,
        config.seed,
        fresh=fresh,
        score=score or source.for_scores,
        balance=config.model.balance_loss,
        max_logits=max_logits(device),
        compile=config.compile,
        plain=config.plain,
    )


def as_before(config: _C) -> _C:
    """A resumed run keeps what it has settled on for the options that are left open. So does a branch of it."""
    own, start = RunFolder(options.run_folder(config)), config.ckpt.branch_from
    if not has_weights(own) and not start:
        return kept.as_settled(config, {})
    stored = records.stored_options(trunk_of(Path(start)) if start and not has_weights(own) else own)
    if stored.get("ckpt", {}).get("metric") not in (None, config.ckpt.metric or "None"):
        stored["ckpt"].pop("higher_is_better", None)  # that was the direction of another metric
    return kept.as_settled(config, kept.with_earlier_defaults(stored))


def _with_rate(config: Config) -> Config:
    if config.optim.lr is not None:
        return config
    in_full, with_lora = config.rates
    return replace(config, optim=replace(config.optim, lr=with_lora if config.lora.rank else in_full))


def _resolve(config: Config, objective: grad.Objective) -> Config:
    """Fill in the run folder and the metric that ranks checkpoints."""
    ranking = config.ckpt
    if not ranking.metric and (config.data.val or config.data.val_fraction):
        # An earlier release's config says `higher_is_better = false` of any metric that it does not name.
        direction = ranking.higher_is_better or None
        ranking = replace(ranking, metric=f"val:{objective.ranked_by}", higher_is_better=direction)
    kind = ckpt.kind_of(ckpt.metric_name(ranking.metric or ""))
    if kind == objective.ranked_by and kind not in ckpt.DIRECTIONS and ranking.higher_is_better is None:
        ranking = replace(ranking, higher_is_better=True)  # an objective's own score
    compile = config.compile and not config.deterministic
    return replace(config, out=str(options.run_folder(config)), compile=compile, ckpt=ranking)


def _resumed(config: Config, folder: RunFolder) -> ckpt.Info:
    """The info.json of the run's newest checkpoint, or else of the one that it branches from. Empty for a new run."""
    if own := ckpt.infos(folder.checkpoints):
        return own[max(own)]
    return ckpt.read_info(Path(config.ckpt.branch_from).expanduser()) if config.ckpt.branch_from else {}


def _as_it_began(config: Config, resumed: ckpt.Info, world: parallel.World) -> Config:
    """A run keeps its date, which a template may print. With --dtype auto it keeps its precision, on any machine."""
    day = config.data.date or resumed.get("date") or (resumed and records.first_day(Path(config.out or "")))
    here = parallel.dtype_name(parallel.compute_dtype(config.dtype, world.device))
    on_rank_0 = parallel.collect(world, here)[0] if world.host else here
    unrecorded = "float32" if resumed and world.device.type == "cpu" else on_rank_0  # as earlier releases chose
    began_in = resumed.get("compute_dtype", unrecorded)
    if config.dtype == "auto" and began_in != here:
        say(f"The run began in {began_in}, and goes on in it. --dtype {here} would suit this machine.")
        config = replace(config, dtype=began_in)
    return replace(config, data=replace(config.data, date=day or str(date.today())))


def _open_model(config: Config, folder: RunFolder) -> tuple[Config, hf.Source, str | None]:
    """The config with the options that its adapter brings, the model's files, and the chat template."""
    if config.lora.adapter:
        model, lora = checks.with_settings_of(open_adapter(config.lora.adapter), config.model, config.lora)
        config = replace(config, model=model, lora=lora)
    template = read_text(config.data.template) if config.data.template else None
    open_source = partial(hf.open_source, lora=config.lora, template=template)
    manifest = read_manifest(folder.base)  # a run that began from a checkpoint has its own copy of that
    if manifest.get("copy_of") == os.path.abspath(os.path.expanduser(config.model.source)):
        source = open_source(replace(config.model, source=str(folder.base)))
        source = source._replace(dtype=manifest["source_dtype"], dtypes=manifest.get("source_dtypes", {}))
    else:
        source = open_source(config.model, config.seed, download_weights=not config.dryrun)
    template = source.template if template is None else template
    require(template is None or template.strip(), "the chat template is empty; see --data.template")
    return config, with_image_settings(source, config.data.image_tiles, config.data.image_pixels), template


def _context(source: hf.Source, arch: Arch | None) -> int | None:
    """For a model of the user's own, the context is what its config.json says, if that says any."""
    config = source.json("config.json")
    text = config.get("text_config") or config
    return arch.context if arch else text.get("max_position_embeddings") or text.get("n_positions")


def _settled_data(config: data.DataConfig, source: hf.Source, arch: Arch | None) -> data.DataConfig:
    if arch and config.max_len and config.max_len > arch.context:
        message = f"--data.max-len {config.max_len} is more than the model's context of {arch.context} tokens"
        require(not arch.gpt2, message)  # learned positions simply end
        warn(message)
    if not config.max_len:  # plain text has no rows of its own, and windows as long as the context would be costly
        config = replace(config, max_len=_context(source, arch), window=config.window or 2048)
    return config


def plan(
    config: Config,
    build: BuildModel = decoder,
    encode: prepare.Encode | prepare.Reading | None = None,
    loss: grad.Loss = grad.token_loss,
    world: parallel.World | None = None,
    trains: bool = True,
) -> Job:
    """The job that a config describes. Unless it `trains`, as in an evaluation, every weight is frozen."""
    objective = grad.as_objective(loss)
    config, world = as_before(_resolve(config, objective)), world or parallel.find_world()
    folder = RunFolder(Path(config.out or ""))
    config = _as_it_began(config, _resumed(config, folder) if trains else {}, world)
    config, source, template = _open_model(config, folder)
    config = _with_rate(config)  # only now is an adapter's rank known
    is_a_reward_model = objective.needs == "scores" and SCORE in source.shapes
    built = build(config, source._replace(for_scores=is_a_reward_model), world.device)
    checks.check_own_model(built, source, config.model, config.lora)

    config = replace(config, data=_settled_data(config.data, source, built.arch))
    day = date.fromisoformat(config.data.date or "")
    chat = hf.open_chat(source, template, config.data.template_vars, day)
    marker = marker_to_learn(config, source, built, chat, objective) if trains else None
    marked = _open_model(with_marker(config, marker), folder)[1] if marker else source
    reading = hf.open_chat(marked, template, config.data.template_vars, day) if marker else chat
    wrapper = picture_wrapper(source, reading) if built.arch else None
    sets = prepare.load_sets(config.data, reading, encode, config.seed, config.val.max_rows, wrapper)
    if marker and reading.stops[0] in sets["train"].arrays["ids"]:  # plain text does not have it
        say(f"The model has not learned to stop at {marker}, so the run takes --model.add-tokens {quote(marker)}.")
        config, source, chat = with_marker(config, marker), marked, reading
        built = build(config, source, world.device)
    has_pictures = any(dataset.column("pictures").any() for dataset in sets.values())
    sees = has_pictures or bool(objective.adds_pictures and wrapper and can_see(built))

    whole = with_head_and_tower(built, config, source, chat, objective.needs, sees)
    trained = learning(whole, source, config.lora, config.model) if trains else []
    net = ready_to_run(whole, trained, objective, world.device)

    dtype = parallel.compute_dtype(config.dtype, world.device)
    steps_per_epoch = data.steps_per_epoch(sets["train"], config.batch_size)
    total_steps = config.max_steps or config.epochs * steps_per_epoch
    job = Job(
        config=config,
        world=world,
        source=source,
        tokenizer=chat,
        net=net,
        trained=trained,
        objective=objective,
        sets=sets,
        held_out={name: dataset for name, dataset in sets.items() if name != "train"},
        identity=identity(config, source, sets, objective),
        folder=folder,
        schedule=Schedule(total_steps, steps_per_epoch, config.optim, config.val, config.ckpt),
        dtype=dtype,
        transport=parallel.transport(world, dtype),
        micro_tokens=config.micro_tokens or parallel.usual_micro_tokens(world.device, dtype),
        memory=device_bytes(world.device, config.memory_gb),
    )
    checks.check_job(job)
    return job
