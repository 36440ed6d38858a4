"""`plan` makes a job of a config: it opens and checks the model and the data, and fills in what is left open."""

import math
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

import ckpt
import data
import families
import grad
import parallel
from puretune import hf, launch, options, prepare, records
from layers.decoder import Arch
from layers.weight_names import SCORE, is_routed
from puretune.folder import RunFolder, has_weights, read_manifest, trunk_of
from puretune.hf.opening import base_of, open_adapter
from puretune.hf.peft_folder import is_adapter
from puretune.images.marking import picture_wrapper
from puretune.images.processing import with_image_settings
from puretune.images.tower import can_see
from puretune.job.assembling import learning, marker_to_learn, max_logits, ready_to_run, with_head_and_tower
from puretune.job.values import Job, Schedule
from puretune.memory import device_bytes
from puretune.options import Config, kept
from puretune.scores import CONTENT, SCORING, data_key, digest, scoring, scoring_options
from safeio import read_text, require, say, warn

_C = TypeVar("_C", bound=Config)
BuildModel = Callable[[Config, hf.Source, torch.device], hf.Model]
# The model types for which transformers 5.27 has no class that scores a sequence.
NO_CLASSIFIER = {"gemma4", "gemma4_text", "granite", "idefics3", "smolvlm"}
NO_CLASSIFIER |= {"qwen2_5_vl", "qwen3_vl", "qwen3_5_moe", "qwen3_5_moe_text"}
NO_CLASSIFIER |= {"gemma4_unified", "gemma4_unified_text", "lfm2", "mistral3"}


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


# Settling the options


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


def _with_marker(config: Config, marker: str) -> Config:
    return replace(config, model=replace(config.model, add_tokens=(*config.model.add_tokens, marker)))


def _resolve(config: Config, objective: grad.Objective) -> Config:
    """Fill in the run folder, the date and the metric that ranks checkpoints."""
    out = options.run_folder(config)
    # A template may print the date, and the data must not change under a resumed run.
    trunk = ckpt.read_info(Path(config.ckpt.branch_from).expanduser()) if config.ckpt.branch_from else {}
    day = config.data.date or records.first_day(out) or trunk.get("date") or str(date.today())
    ranking = config.ckpt
    if not ranking.metric and (config.data.val or config.data.val_fraction):
        # An earlier release's config says `higher_is_better = false` of any metric that it does not name.
        direction = ranking.higher_is_better or None
        ranking = replace(ranking, metric=f"val:{objective.ranked_by}", higher_is_better=direction)
    kind = ckpt.kind_of(ckpt.metric_name(ranking.metric or ""))
    if kind == objective.ranked_by and kind not in ckpt.DIRECTIONS and ranking.higher_is_better is None:
        ranking = replace(ranking, higher_is_better=True)  # an objective's own score
    compile = config.compile and not config.deterministic
    return replace(config, out=str(out), compile=compile, data=replace(config.data, date=day), ckpt=ranking)


def _with_adapters_settings(config: Config) -> Config:
    """Take rank, alpha, targets and base from the adapter. The user may give them too, as a config.toml does."""
    model, lora = config.model, config.lora
    if not lora.adapter:
        return config
    adapter = open_adapter(lora.adapter)
    targets = tuple(sorted({name.split(".")[-2] for name in adapter.low_rank if not is_routed(name)}))
    has_experts = any(map(is_routed, adapter.low_rank))
    agreements = {
        f"--lora.rank {adapter.rank}": lora.rank in (0, adapter.rank),
        f"--lora.alpha {adapter.alpha:g}": lora.alpha is None or math.isclose(lora.alpha, adapter.alpha, rel_tol=1e-5),
        f"--lora.targets {' '.join(targets)}": set(lora.targets) in (set(), set(targets)),
        "--lora.no-experts": has_experts or not lora.experts,
    }
    for own, agrees in agreements.items():
        require(agrees, f"--lora.adapter brings its own {own}; leave that flag out")
    if model.source == hf.ModelConfig.source:
        model = replace(model, source=base_of(adapter))
        say(f"The base model is the adapter's own, {model.source}.")
    lora = replace(lora, rank=adapter.rank, alpha=float(adapter.alpha), targets=targets, experts=has_experts)
    return replace(config, model=model, lora=lora)


def _open_model(config: Config, folder: RunFolder) -> tuple[hf.Source, str | None]:
    """The model's files, and the chat template."""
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
    return with_image_settings(source, config.data.image_tiles, config.data.image_pixels), template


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


# Checking the flags, the model and the data against each other


def _check_own_model(net: hf.Model, source: hf.Source, config: Config) -> None:
    """A model of the user's own may load the source's folder itself, and would silently miss these changes to it."""
    needs = {
        "4-bit weights": source.packed,
        "an adapter": source.adapter or is_adapter(source.folder),
        "--model.add-tokens": config.model.add_tokens,
    }
    for what, is_used in needs.items():
        require(net.arch or not is_used, f"only the built-in decoder takes {what}")
    if config.lora.rank and is_adapter(source.folder):
        say("PEFT cannot put an adapter on an adapter, so this run writes none. --lora.adapter goes on with the first.")


def _check_lora(job: Job) -> None:
    """Earlier releases let these options pass, so a run that has begun with them goes on."""
    lora = job.config.lora
    given = {"alpha": lora.alpha, "targets": lora.targets, "experts": lora.experts, "also-train": lora.also_train}
    if not (lora.rank or has_weights(job.folder) or job.config.ckpt.branch_from):
        for name, value in given.items():
            require(not value, f"--lora.{name} needs --lora.rank; without it all weights are trained")


def _check_job(job: Job) -> None:
    """The rows' tokens against the model's, and a reward model against what transformers can load."""
    arch, tokenizer, kind = job.net.arch, job.tokenizer.tokenizer, job.source.json("config.json").get("model_type")
    if arch and tokenizer.get_vocab_size() > arch.vocab:
        highest = max(int(dataset.arrays["ids"].max()) for dataset in job.sets.values())
        require(highest < arch.vocab, f"the data has the token id {highest}, but the model has only {arch.vocab} rows")
    if not job.trained:
        return
    _check_lora(job)
    if job.objective.needs == "scores" and kind in NO_CLASSIFIER:
        warn(
            f"transformers has no reward model of the type {kind}, so the export will not load in "
            "AutoModelForSequenceClassification. puretune takes it, as --grpo.reward or --val.reward."
        )
    ids = job.sets["train"].arrays["ids"]
    if unseen := [text for text in job.config.model.add_tokens if tokenizer.token_to_id(text) not in ids]:
        warn(f"--model.add-tokens: no training row has {shlex.join(unseen)}")


# What makes a run the run that it is. Checkpoints store that, and a resume compares it.


def _content(address: str, flag: str) -> Any:
    """What a reward model's folder holds, or the code of a function. None for any other value of an option."""
    if os.path.isdir(os.path.expanduser(address)):
        return hf.fingerprint(hf.open_source(hf.ModelConfig(address)))
    return launch.code_at(address, flag)


def _scoring(config: Config, objective: grad.Objective) -> dict[str, str]:
    """The options that score replies, and what those name: an edited reward is another reward."""
    options = asdict(config)
    digests = scoring(options, objective.scoring)
    for flag, value in scoring_options(options, objective.scoring).items():
        addresses = [one for one in (value if isinstance(value, tuple) else [value]) if isinstance(one, str)]
        if addresses and not config.dryrun:
            digests[flag + CONTENT] = digest([_content(address, flag) for address in addresses])
    return digests


def _identity(
    config: Config, source: hf.Source, sets: dict[str, data.Dataset], objective: grad.Objective
) -> dict[str, Any]:
    newer_flags = {
        "--model.train-tower": config.model.train_tower,
        "--model.quantize": config.model.quantize or source.rounded_for_adapter,
        "--model.add-tokens": list(config.model.add_tokens),
        "--lora.adapter": source.adapter and source.adapter.digest,
        "--lora.also-train": sorted(config.lora.also_train),
        "--lora.experts": config.lora.experts and config.lora.rank > 0,
        SCORING: _scoring(config, objective),  # like the validation sets, it may change at a resume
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
    """The job that a config describes. Unless it `trains`, as in an evaluation, every weight is frozen."""
    objective = grad.as_objective(loss)
    config, world = as_before(_resolve(config, objective)), world or parallel.find_world()
    folder = RunFolder(Path(config.out or ""))
    config = _with_rate(_with_adapters_settings(config))  # the rate depends on an adapter's rank
    source, template = _open_model(config, folder)
    is_a_reward_model = objective.needs == "scores" and SCORE in source.shapes
    built = build(config, source._replace(for_scores=is_a_reward_model), world.device)
    _check_own_model(built, source, config)

    config = replace(config, data=_settled_data(config.data, source, built.arch))
    day = date.fromisoformat(config.data.date or "")
    chat = hf.open_chat(source, template, config.data.template_vars, day)
    marker = marker_to_learn(config, source, built, chat, objective) if trains else None
    marked = _open_model(_with_marker(config, marker), folder)[0] if marker else source
    reading = hf.open_chat(marked, template, config.data.template_vars, day) if marker else chat
    wrapper = picture_wrapper(source, reading) if built.arch else None
    sets = prepare.load_sets(config.data, reading, encode, config.seed, config.val.max_rows, wrapper)
    if marker and reading.stops[0] in sets["train"].arrays["ids"]:  # plain text does not have it
        flag = shlex.join(["--model.add-tokens", marker])
        say(f"The model has not learned to stop at {marker}, so the run takes {flag}.")
        config, source, chat = _with_marker(config, marker), marked, reading
        built = build(config, source, world.device)
    has_pictures = any(dataset.column("pictures").any() for dataset in sets.values())
    sees = has_pictures or bool(objective.adds_pictures and wrapper and can_see(built))

    whole = with_head_and_tower(built, config, source, chat, objective.needs, sees)
    trained = learning(whole, source, config.lora, config.model) if trains else []
    net = ready_to_run(whole, trained, objective, world.device)

    dtype = parallel.compute_dtype(config.dtype, world.device)
    steps_per_epoch = data.steps_per_epoch(sets["train"], config.batch_size) if "train" in sets else 1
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
        identity=_identity(config, source, sets, objective),
        folder=folder,
        schedule=Schedule(total_steps, steps_per_epoch, config.optim, config.val, config.ckpt),
        dtype=dtype,
        transport=parallel.transport(world, dtype),
        micro_tokens=config.micro_tokens or parallel.usual_micro_tokens(world.device, dtype),
        memory=device_bytes(world.device, config.memory_gb),
    )
    _check_job(job)
    return job
