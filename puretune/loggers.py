"""The console, JSON Lines files, TensorBoard and W&B. Each logger is a hook that runs on rank 0."""

import json
import sys
import textwrap
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hooks import STEP_METRICS, Event, Hook, Metrics, forgiving
from puretune.privacy import redacted
from safeio import IntFrom0, IntFrom1, aside, check_types, printable, read_json, with_nulls, write_json


@dataclass(frozen=True)
class LogConfig:
    """What is logged, and where. The console and metrics.jsonl are always on."""

    every_steps: IntFrom1 = 1
    """Log the training metrics every N steps, and at the last."""
    tensorboard: bool = True
    """Write event files to OUT/tensorboard."""
    wandb: str | None = None
    """Log to this Weights & Biases project."""
    conversations: IntFrom0 | None = None
    """Log up to N training rows at regular steps, and N validation rows at each validation. Only if you give this are
    rows sent to W&B. None: 16 in GRPO, and otherwise 0."""
    conversations_every_steps: IntFrom1 = 50
    """Log those training rows every N steps, and at the first and the last step."""

    def __post_init__(self) -> None:
        check_types(self, "log.")


def _step_summary(metrics: Metrics) -> str:
    """The loss, whatever the objective and the hooks have added, the learning rate and the speed."""
    names = {name: name.removeprefix("train/") for name in metrics}
    added = "".join(f"  {short} {metrics[name]:.4g}" for name, short in names.items() if short not in STEP_METRICS)
    speed = metrics.get("train/sampled_tokens", metrics["train/tokens"]) / metrics["train/step_seconds"]
    return f"loss {metrics['train/loss']:.4f}{added}  lr {metrics['train/lr']:.1e}  {speed:,.0f} tokens/s"


def console() -> Hook:
    """A progress bar on a terminal, and plain lines elsewhere."""
    bar: Any = None
    began = 0.0

    def write(text: str) -> None:
        tqdm.write(printable(text))
        sys.stdout.flush()

    def hook(event: Event) -> None:
        nonlocal bar, began
        if event.name == "pre_training_step" and bar is None:
            layout = "step {n}/{total} {bar} {desc}  {remaining} left"
            is_hidden = False if "ipykernel" in sys.modules else None  # a notebook is no terminal, but shows a bar
            steps = {"total": event.total_steps, "initial": event.resumed_from}
            bar = tqdm(**steps, bar_format=layout, file=sys.stdout, disable=is_hidden)
            began = time.monotonic()
        elif event.name == "post_training_step":
            bar.set_description_str(printable(_step_summary(event.metrics)), refresh=False)
            bar.update()
        elif event.name == "metrics" and "train/tokens" not in event.metrics:
            write(f"step {event.step}: " + "  ".join(f"{name} {value:.4f}" for name, value in event.metrics.items()))
        elif event.name == "metrics" and bar.disable:
            pace = (time.monotonic() - began) / (event.step - event.resumed_from)
            left = tqdm.format_interval(pace * (event.total_steps - event.step))
            write(f"step {event.step}/{event.total_steps}  {_step_summary(event.metrics)}  {left} left")
        elif event.name == "metrics":  # by now, later hooks have added their metrics
            bar.set_description_str(printable(_step_summary(event.metrics)))
        elif event.name == "conversations":
            for row in [row for row in event.rows if "reply" in row][:4]:
                asked = " ".join(row["prompt"].split())
                write(f"  > {'...' * (len(asked) > 300)}{asked[-300:]}\n{textwrap.indent(row['reply'][:400], '    ')}")
        elif event.name == "checkpoint_loaded":
            write(f"Resuming from {event.path}")
        elif event.name == "post_training" and bar is not None:
            bar.close()

    return hook


def _drop_later_steps(path: Path, after_step: int) -> None:
    """Drop the lines of steps that are about to be repeated, and a line that a kill cut short."""
    if not path.exists():
        return
    with open(path, "rb") as old, open(aside(path), "wb") as new:
        for line in old:
            try:
                if after_step and json.loads(line)["step"] <= after_step:
                    new.write(line.rstrip(b"\r\n") + b"\n")
            except (ValueError, KeyError, TypeError):
                continue
    aside(path).replace(path)


def jsonl(out: Path) -> Hook:
    """metrics.jsonl and conversations.jsonl. JSON has no NaN or infinity, so they are written as null."""

    def hook(event: Event) -> None:
        if event.name == "pre_training":
            for name in ("metrics", "conversations"):
                _drop_later_steps(out / f"{name}.jsonl", event.resumed_from)
        elif event.name in ("metrics", "conversations"):
            with open(out / f"{event.name}.jsonl", "a") as file:
                for entry in event.rows or [{"step": event.step, **event.metrics}]:
                    file.write(json.dumps(with_nulls(entry)) + "\n")

    return hook


def _as_markdown(row: dict[str, Any]) -> str:
    """An indented block is the one Markdown form that nothing inside it can end."""
    facts = "  ".join(f"{name} {value:.4f}" for name, value in row.items() if isinstance(value, float))
    text = f"{row['file']}:{row['line']}  {facts}\n\n{row['text']}"
    text += "".join(f"\n\n{name}: {row[name]}" for name in ("reward_by_turn", "advantage_by_turn") if name in row)
    text += f"\n\nReply:\n{row['reply']}" if "reply" in row else ""
    return "\n".join(f"    {line}" for line in printable(text).splitlines())


def _as_cell(value: Any) -> Any:
    """W&B refuses a column whose lists and objects differ in their form, as messages do."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Options as TensorBoard's HParams table takes them: numbers, switches and text."""
    flat = {}
    for key, value in table.items():
        if isinstance(value, dict) and value:
            flat.update(_flattened(value, f"{prefix}{key}."))
        else:
            text = " ".join(map(str, value)) if isinstance(value, list | tuple | dict) else str(value)
            flat[f"{prefix}{key}"] = value if isinstance(value, int | float) else printable(text)
    return flat


def _append(path: Path, step: int, contents: Iterable[dict[str, Any]]) -> None:
    """Write TensorBoard's events at once. torch's writer has a thread, in which a failed write prints a traceback."""
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    with open(path, "ab") as file:
        for content in contents:
            RecordWriter(file).write(event_pb2.Event(wall_time=time.time(), step=step, **content).SerializeToString())


def tensorboard(folder: Path, summary: Callable[[], Metrics]) -> Hook:
    """`summary` gives more metrics for the HParams table, when the run ends."""
    events, options_file = folder / f"events.out.tfevents.{time.time():.6f}", folder / "events.out.tfevents.0.options"

    def hook(event: Event) -> None:
        from torch.utils.tensorboard.summary import hparams, scalar, text

        if event.name == "pre_training":
            folder.mkdir(exist_ok=True)
            start = {"status": "START"}  # it hides earlier launches' later steps
            first = event.resumed_from and event.resumed_from + 1
            _append(events, first, [{"file_version": "brain.Event:2"}, {"session_log": start}])
            # TensorBoard keeps the first options that it reads, so each launch puts them in the file that sorts first.
            # We write no list of columns, so that it shows the columns of all runs together.
            _, options, _ = hparams(_flattened(redacted(asdict(event.config)) if event.config else {}), {})
            options_file.unlink(missing_ok=True)
            _append(options_file, 0, [{"summary": options}])
        elif event.name in ("metrics", "post_training"):
            metrics = event.metrics if event.name == "metrics" else summary()
            _append(events, event.step, [{"summary": scalar(name, value)} for name, value in metrics.items()])
        elif event.name == "conversations":
            by_tag = {f"{row['split']}/conversations/{i}": row for i, row in enumerate(event.rows, 1)}
            _append(events, event.step, [{"summary": text(tag, _as_markdown(row))} for tag, row in by_tag.items()])

    return forgiving(hook, "TensorBoard")


def wandb(out: Path, project: str) -> Hook:
    """One W&B run for a run folder. W&B cannot take a step back, so steps that it already has are not sent again."""
    run: Any = None
    note, first_step = out / "wandb.json", 0
    open_step: int | None = None  # logged, but not yet committed

    def hook(event: Event) -> None:
        nonlocal run, first_step, open_step
        import wandb

        if event.name == "pre_training":
            saved = read_json(note) if note.exists() and event.resumed_from else {"id": uuid.uuid4().hex[:12]}
            config = redacted(json.loads(json.dumps(asdict(event.config), default=str)))
            # W&B would send the console, which shows rows, and the command line and the diff, with their secrets.
            settings = wandb.Settings(console="off", x_disable_meta=True, save_code=False, resume="allow")
            run = wandb.init(project=project, name=out.name, dir=out, id=saved["id"], config=config, settings=settings)
            first_step = int(saved.get("next_step", 0)) if run.offline else run.step  # online, the server knows
            write_json(note, {"format_version": 1, "id": run.id, "next_step": first_step})
        elif event.name == "metrics" and event.step >= first_step:
            run.log(event.metrics, step=(open_step := event.step))
        elif event.name == "conversations" and event.step >= first_step and event.config.log.conversations:
            columns: list[Any] = list(dict.fromkeys(name for row in event.rows for name in row))
            cells = [[_as_cell(row.get(name)) for name in columns] for row in event.rows]
            table = wandb.Table(columns=columns, data=cells)
            run.log({f"{event.rows[0]['split']}/conversations": table}, step=(open_step := event.step))
        elif event.name in ("pre_training_step", "post_training") and open_step is not None:
            run.log({}, step=open_step, commit=True)
            write_json(note, {"format_version": 1, "id": run.id, "next_step": open_step + 1})
            open_step = None
        if event.name == "post_training" and run:
            run.finish(exit_code=int(event.outcome == "failed"))

    return forgiving(hook, "W&B")
