"""From a config to a job: all that is settled, and checked, before a weight is loaded or a process group starts."""

import fnmatch
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

import arch
import ckpt
import data
import grad
import hf
import pack
import parallel
import prepare
import settings
from safeio.errors import require
from safeio.terminal import say, warn
from safeio.text import read_text
from template import Chat, decode

if TYPE_CHECKING:
    from train import Config

BuildModel = Callable[["Config", hf.Source, torch.device], hf.Model]


class Job(NamedTuple):
    config: "Config"  # with its folder, date, length and metric filled in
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
        budget = self.config.micro_tokens or (4096 if device.type == "cuda" else 640)
        batches = pack.deal(rows, budget, rank, ranks, lockstep=self.config.shard)
        return [pack.to_device(batch, device) for batch in batches]

    def load_step(self, step: int) -> tuple[list[pack.Row], list[grad.Batch]]:
        seed = self.config.seed if self.config.data.shuffle else None
        rows = data.batch_at(self.sets["train"], self.config.batch_size, seed, step)
        return rows, self.deal(rows)


def demo() -> dict[str, Any]:
    """examples/demo.toml, with its files found from any working directory."""
    root = Path(__file__).parent
    table = settings.read_toml(str(root / "examples" / "demo.toml"))
    for key in ("train", "val"):
        table["data"][key] = [name if root == Path.cwd() else str(root / name) for name in table["data"][key]]
    return table


def decoder(config: "Config", source: hf.Source, device: torch.device) -> hf.Model:
    """The model that is trained unless you pass your own."""
    if dropouts := arch.dropouts(source.json("config.json")):
        say(f"The model's config asks for dropout ({', '.join(dropouts)}); puretune trains without it.")
    max_logits = 2**28 if device.type == "cuda" else 2**25
    return hf.decoder(source, config.lora, config.seed, max_logits=max_logits, compile=config.compile)


def _resolve(config: "Config") -> "Config":
    require(config.data.train, "name the data to train on with --data.train")
    name = re.sub(r"[^\w-]", "", Path(config.data.train[0]).name.partition(".")[0]) or "run"
    out = Path(config.out or f"runs/{name}").expanduser()
    # A template may print the date, and the data must not change under a resumed run.
    has_begun = ckpt.find(out / "checkpoints") and (out / "config.toml").exists()
    first_day = settings.read_toml(str(out / "config.toml")).get("data", {}).get("date") if has_begun else None
    validates = config.data.val or config.data.val_fraction
    return replace(
        config,
        out=str(out),
        compile=config.compile and not config.deterministic,
        data=replace(config.data, date=config.data.date or str(first_day or date.today())),
        ckpt=replace(config.ckpt, metric=config.ckpt.metric or ("val:loss" if validates else None)),
    )


def _trained(config: "Config", net: hf.Model) -> list[str]:
    """LoRA is one more way to freeze: all but the adapters."""
    frozen = {name for name in net.shapes if config.lora.rank and ".lora_" not in name}
    for pattern in config.model.freeze:
        examples = ", ".join(list(net.shapes)[:12])
        require(fnmatch.filter(net.shapes, pattern), f"--model.freeze {pattern} matches none of {examples}, ...")
        frozen.update(fnmatch.filter(net.shapes, pattern))
    halves = {name.replace("lora_A", "lora_B") for name in frozen if "lora_A" in name}
    require(halves == {name for name in frozen if "lora_B" in name}, "--model.freeze cannot split an adapter's A and B")
    if not config.lora.rank and (config.lora.alpha or config.lora.targets):
        warn("--lora.rank is 0, so the other LoRA options have no effect, and every weight is trained")
    require(len(frozen) < len(net.shapes), "--model.freeze and --lora.rank leave nothing to train")
    require(not frozen or config.model.source != "scratch", "a model from scratch has to train all its weights")
    return [name for name in net.shapes if name not in frozen]


def _max_len(wanted: int | None, net: hf.Model) -> int:
    context = net.arch.context if net.arch else math.inf
    if wanted and wanted > context:
        message = f"--data.max-len {wanted} is more than the model's context of {context} tokens"
        require(not (net.arch and net.arch.gpt2), message)  # learned positions simply end
        warn(message)
    return wanted or int(min(2048, context))


def has_chats(job: Job) -> bool:
    """Plain text is trained from its second token on, and a chat is not."""
    return not all(data.row(job.sets["train"], i).sequences[0].trained[1:].all() for i in (0, -1))


def _check_tokens(job: Job, vocabulary: int) -> None:
    if job.tokenizer.tokenizer.get_vocab_size() > vocabulary:
        highest = max(int(dataset.arrays["ids"].max()) for dataset in job.sets.values())
        require(highest < vocabulary, f"the data has the token id {highest}, but the model has only {vocabulary} rows")
    head, stop = job.net.stages[-1].names["head.weight"], job.tokenizer.stops[0]
    if head not in job.trained and job.source.shapes and has_chats(job):
        # A row that was never trained is still near zero, or a twin of the unused rows around it.
        row, near = job.net.read(head, slice(stop, stop + 1)), job.net.read(head, slice(max(stop - 2, 0), stop + 3))
        blank = row.norm() < 1e-3 * near.norm() or (torch.cosine_similarity(row, near) > 0.999).sum() > 1
        if blank or stop not in hf.stop_ids(job.source):
            warn(
                f"the model may never have learned the stop token {decode(job.tokenizer, [stop])}, and its head "
                "is frozen. Train all weights, start from an instruct model, or use a template that ends on its EOS."
            )


def plan(
    config: "Config",
    build: BuildModel = decoder,
    encode: prepare.Encode | None = None,
    loss: grad.Loss = grad.token_loss,
    world: parallel.World | None = None,
) -> Job:
    config, world = _resolve(config), world or parallel.find_world()
    source = hf.open_source(config.model, config.seed, download_weights=not config.dryrun)
    net = build(config, source, world.device)
    config = replace(config, data=replace(config.data, max_len=_max_len(config.data.max_len, net)))
    template = read_text(config.data.template) if config.data.template else source.template
    require(template is None or template.strip(), "the chat template is empty; see --data.template")
    day, trained = date.fromisoformat(config.data.date or ""), _trained(config, net)
    tokenizer = hf.open_chat(source, template, config.data.template_vars, day)
    sets = prepare.load_sets(config.data, tokenizer, encode, config.seed, config.val.max_rows)
    identity = {
        "model": hf.fingerprint(source),
        **{f"data ({name})": prepare.fingerprint(dataset) for name, dataset in sets.items()},
        **{"--batch-size": config.batch_size, "--seed": config.seed, "--data.shuffle": config.data.shuffle},
        **{"--lora.rank": config.lora.rank, "--lora.alpha / rank": config.lora.scale},
        **{"--lora.targets": sorted(config.lora.targets), "--model.freeze": sorted(config.model.freeze)},
    }
    job = Job(config, world, source, tokenizer, net, trained, loss, sets, identity)
    if net.arch:
        _check_tokens(job, net.arch.vocab)
    return job
