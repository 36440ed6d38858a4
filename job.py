"""All that is settled before a weight is loaded or a process group starts: what a dry run shows, and a run then uses."""

import fnmatch
import math
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import torch

import arch
import chat
import data
import export
import hf
import prepare
import settings
from safeio import read_text, require, say, warn


class Job(NamedTuple):
    out: Path
    source: hf.Source
    tokenizer: chat.Chat
    net: hf.Model
    trained: list[str]  # the names of the weights that learn
    sets: dict[str, data.Dataset]  # "train", then the validation sets
    steps_per_epoch: int
    total_steps: int
    identity: dict[str, Any]  # a run folder can be resumed only by a job with the same

    def epoch_of(self, step: int) -> int:
        return max(math.ceil(step / self.steps_per_epoch), 1)

    def is_due(self, step: int, every_steps: int, every_epochs: int = 0) -> bool:
        """Is this step one of every N, the end of every Nth epoch, or the last? An interval of 0 is never due."""
        intervals = (every_steps, every_epochs * self.steps_per_epoch, self.total_steps)
        return any(interval and step % interval == 0 for interval in intervals)

    def count(self, names: Any) -> int:
        return sum(math.prod(self.net.shapes[name]) for name in names)

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.count(self.trained)  # float32 weights and AdamW's two moments


def demo() -> dict[str, Any]:
    """examples/demo.toml, with its files found from any working directory."""
    root = Path(__file__).parent
    table = settings.read_toml(str(root / "examples" / "demo.toml"))
    for key in ("train", "val"):
        table["data"][key] = [name if root == Path.cwd() else str(root / name) for name in table["data"][key]]
    return table


def open_tokenizer(source: hf.Source, config: data.DataConfig) -> chat.Chat:
    template = read_text(config.template) if config.template else source.template
    require(template is None or template.strip(), f"--data.template: {config.template} is empty")
    day = date.fromisoformat(config.date) if config.date else None
    files, special = source.files["tokenizer.json"], hf.special_tokens(source)
    return chat.make_chat(files, template, special, hf.stop_ids(source), config.template_vars, day)


def choose_trained(net: hf.Model, lora: bool, freeze: tuple[str, ...]) -> list[str]:
    """LoRA is one more way to freeze: all but the adapters."""
    for pattern in freeze:
        require(
            fnmatch.filter(net.shapes, pattern),
            f"--model.freeze {pattern} matches none of {', '.join(list(net.shapes)[:12])}, ...",
        )
    frozen = {name for pattern in freeze for name in fnmatch.filter(net.shapes, pattern)}
    trained = [name for name in net.shapes if name not in frozen and (".lora_" in name or not lora)]
    require(trained, "--model.freeze and --lora.rank leave nothing to train")
    return trained


def max_len(wanted: int | None, net: hf.Model) -> int:
    context = net.arch.context if net.arch else math.inf
    if wanted and wanted > context:
        message = f"--data.max-len {wanted} is more than the model's context of {context} tokens"
        require(not (net.arch and net.arch.gpt2), message)  # learned positions simply end
        warn(message)
    return wanted or int(min(2048, context))


def has_chats(job: Job) -> bool:
    """Plain text is trained from its second token on, and a chat is not."""
    return not all(data.row(job.sets["train"], i).sequences[0].trained[1:].all() for i in (0, -1))


def files_to_carry(job: Job, config: data.DataConfig) -> dict[str, bytes]:
    """The config and tokenizer for checkpoints. A base model that sees only plain text stays without a template."""
    templated = job.source.template or config.template or config.train_on == "all" or has_chats(job)
    return export.small_files(job.source, job.tokenizer.template if templated else None, job.tokenizer.stops)


def check_model(job: Job) -> None:
    """Say where the model and the data do not suit each other."""
    if dropouts := arch.dropouts(job.source.json("config.json")):
        say(f"The model's config asks for dropout ({', '.join(dropouts)}); puretune trains without it.")
    if not job.net.arch:
        return
    if job.tokenizer.tokenizer.get_vocab_size() > job.net.arch.vocab:
        highest = max(int(dataset.arrays["ids"].max()) for dataset in job.sets.values())
        require(
            highest < job.net.arch.vocab,
            f"the data has the token id {highest}, beyond the model's {job.net.arch.vocab} embeddings",
        )
    head, stop = job.net.stages[-1].names["head.weight"], job.tokenizer.stops[0]
    if head not in job.trained and job.source.shapes and has_chats(job):
        # A row that was never trained is still near zero, or a twin of the unused rows around it.
        row, near = job.net.read(head, slice(stop, stop + 1)), job.net.read(head, slice(max(stop - 2, 0), stop + 3))
        blank = row.norm() < 1e-3 * near.norm() or (torch.cosine_similarity(row, near) > 0.999).sum() > 1
        if blank or stop not in hf.stop_ids(job.source):
            token = chat.decode(job.tokenizer, [stop])
            warn(
                f"the model may never have learned the stop token {token}, and its head is frozen, so it may not learn "
                "to stop. Train all weights, start from an instruct model, or use a template that ends on its EOS."
            )


def describe(job: Job, statistics: dict[str, dict[str, Any]], ranks: int, shard: bool) -> None:
    trained, total = job.count(job.trained), job.count(job.net.shapes)
    state = (16 * trained + 4 * (total - trained)) / (ranks if shard else 1)
    say(
        f"Model: {trained:,} of {total:,} weights are trained; the training state takes up to {state / 1e9:.2f} GB a process"
    )
    for name, counts in statistics.items():
        rows = "{kept:,} of {rows:,} rows ({truncated:,} cut), {tokens:,} tokens, {targets:,} targets".format(**counts)
        say(f"Data, {name}: {rows}{', cached' if counts['cached'] else ''}")
    say(f"Steps: {job.total_steps:,}, at {job.steps_per_epoch:,} an epoch; run folder: {job.out}")


def identify(source: hf.Source, sets: dict[str, data.Dataset], fixed: dict[str, Any]) -> dict[str, Any]:
    datasets = {f"data ({name})": prepare.fingerprint(dataset) for name, dataset in sets.items()}
    return {"model": hf.fingerprint(source), **datasets, **fixed}
