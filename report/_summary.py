"""A run's last lines."""

import shlex
import sys
from pathlib import Path

import ckpt
import export
from job import Job
from report import _curves, _exporting, _picture, _table
from safeio.terminal import say


def _sample_command(model: Path) -> str:
    here = f"{Path.cwd()}/"
    script = Path(__file__).parent.with_name("sample.py")
    program = [path.removeprefix(here) for path in (sys.executable, str(script))]
    return shlex.join([*program, "--model", str(model)])


def _say_best(job: Job, curves: list[_curves.Curve]) -> None:
    best, metric = job.out / "checkpoints" / "best", job.config.ckpt.metric
    info = ckpt.read_info(best)
    if info:
        value = info["metrics"].get(ckpt.metric_name(metric or ""))
        reason = "the newest" if value is None else f"{metric} {value:.4f}"
        say(f"Best checkpoint: {best} -> step_{info['step']} ({reason})")
    peak = next((curve.best for curve in curves if curve.name == ckpt.metric_name(metric or "")), None)
    was_missed = peak and peak[0] and peak[0] not in ckpt.find(best.parent)
    if peak and was_missed and (metric or "").startswith("val:") and job.config.ckpt.export == "last":
        say(
            f"{metric} was best at step {peak[0]}, which has no checkpoint. A new run with --ckpt.export best keeps it."
        )


def say_export(job: Job, last: int) -> None:
    """Where the model of a run that has come to step `last` is, and which step it holds."""
    folder, config = job.out / "export", job.config.ckpt
    stamp = export.read_stamp(folder)
    if not last or _exporting.run_step(stamp) != last:
        return
    scores = ckpt._scores(config, ckpt.infos(job.out / "checkpoints"))
    ranked = [step for step in ckpt.ranking(scores) if scores[step] is not None]
    which = "the last" if stamp["step"] == last else "the best"
    say(f"The model is in {folder} (step {stamp['step']}, {which})")
    if config.export == "last" and config.keep_top_k != 0 and ranked and ranked[0] != last:
        say(f"For step {ranked[0]} in its place, run the same command with --ckpt.export best.")
    for card in job.out.glob("*/puretune.README.md"):
        say(f"{card.with_name('README.md')} is yours, so it stays as it is. This model's card is {card.name}.")
    if job.net.arch and not job.net.fresh:
        say(f"Try it: {_sample_command(folder)}")


def say_all(job: Job, step: int) -> None:
    curves, picture = _curves.read(job), job.out / "curves.svg"
    if curves:
        say(f"\n{_table.as_text(curves)}\n")
    ending = "Finished at step {}." if step >= job.total_steps else "Stopped at step {}; the same command resumes."
    say(ending.format(f"{step} of {job.total_steps}"))
    if curves and _picture.write(picture, curves):
        say(f"The curves are in {picture}")
    _say_best(job, curves)
    say_export(job, step)
