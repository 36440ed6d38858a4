"""A run's last lines."""

import shlex
import sys
from pathlib import Path

import ckpt
from layers.weight_names import SCORE
from puretune.folder import RunFolder, read_manifest
from puretune.importing import HAS_PLAIN_NAMES, ROOT
from puretune.job import Job
from puretune.report import as_table, read_curves, write_picture
from puretune.runs.exporting import ranked_steps, run_step
from safeio import say


def _sample_command(model: Path) -> str:
    program = [str(ROOT / "sample.py")] if HAS_PLAIN_NAMES else ["-m", "puretune", "sample"]
    words = [word.removeprefix(f"{Path.cwd()}/") for word in [sys.executable, *program]]
    return shlex.join([*words, "--model", str(model)])


def _say_best(folder: RunFolder, config: ckpt.CkptConfig) -> None:
    best, metric = folder.checkpoints / "best", config.metric
    info, name = ckpt.read_info(best), ckpt.metric_name(metric or "")
    if info:
        value = info["metrics"].get(name)
        reason = "the newest" if value is None else f"{metric} {value:.4f}"
        say(f"Best checkpoint: {best} -> step_{info['step']} ({reason})")


def say_export(job: Job, last: int) -> None:
    """Where the model of a run that has come to step `last` is, and which step it holds."""
    folder, config, net = job.folder.export, job.config.ckpt, job.net
    info = read_manifest(folder)
    if not last or run_step(info) != last:
        return
    ranked = ranked_steps(job)
    which = "the last" if info["step"] == last else "the best"
    say(f"The model is in {folder} (step {info['step']}, {which})")
    if edited := info.get("edited_formulas"):
        say(f"It was trained with edited formulas, which other programs do not have: {', '.join(edited)}")
    if config.export == "last" and config.keep_top_k != 0 and ranked and ranked[0] != last:
        say(f"For step {ranked[0]} in its place, run the same command with --ckpt.export best.")
    for card in job.folder.root.glob("*/puretune.README.md"):
        say(f"{card.with_name('README.md')} is yours, so it stays as it is. This model's card is {card.name}.")
    if net.arch and SCORE not in net.fresh:
        own = " --build FILE.py:NAME, with the function that builds your model" if net.fresh else ""
        say(f"Try it: {_sample_command(folder)}{own}")


def say_all(job: Job, step: int, is_complete: bool) -> None:
    folder, last = job.folder, job.schedule.total_steps
    curves = read_curves(folder, job.config.ckpt, job.objective)
    if curves:
        say(f"\n{as_table(curves)}\n")
    ending = "Finished at step {}." if is_complete else "Stopped at step {}; the same command resumes."
    say(ending.format(f"{step} of {last}"))
    if curves and write_picture(folder.curves, curves):
        say(f"The curves are in {folder.curves}")
    _say_best(folder, job.config.ckpt)
    say_export(job, step)
