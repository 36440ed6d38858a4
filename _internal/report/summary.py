"""A run's last lines."""

import shlex
import sys
from pathlib import Path

import ckpt
import export
from _internal.folder.paths import RunFolder
from _internal.plan.values import Archive
from _internal.report import svg
from _internal.report.curves import Curve, as_table, read_curves
from _internal.saving.exporting import ranked_steps, run_step
from _internal.weight_names import SCORE
from safeio.terminal import say


def _sample_command(model: Path) -> str:
    here = f"{Path.cwd()}/"
    script = Path(export.__file__).with_name("sample.py")
    program = [path.removeprefix(here) for path in (sys.executable, str(script))]
    return shlex.join([*program, "--model", str(model)])


def _say_best(folder: RunFolder, config: ckpt.CkptConfig, curves: list[Curve]) -> None:
    best, metric = folder.checkpoints / "best", config.metric
    info = ckpt.read_info(best)
    if info:
        value = info["metrics"].get(ckpt.metric_name(metric or ""))
        reason = "the newest" if value is None else f"{metric} {value:.4f}"
        say(f"Best checkpoint: {best} -> step_{info['step']} ({reason})")
    peak = next((curve.best for curve in curves if curve.name == ckpt.metric_name(metric or "")), None)
    was_missed = peak and peak[0] and peak[0] not in ckpt.find(best.parent)
    if peak and was_missed and (metric or "").startswith("val:") and config.export == "last":
        say(
            f"{metric} was best at step {peak[0]}, which has no checkpoint. A new run with --ckpt.export best keeps it."
        )


def say_export(archive: Archive, last: int) -> None:
    """Where the model of a run that has come to step `last` is, and which step it holds."""
    folder, config, net = archive.folder.export, archive.config, archive.manifest.program.net
    stamp = export.read_stamp(folder)
    if not last or run_step(stamp) != last:
        return
    ranked = ranked_steps(archive.folder, config)
    which = "the last" if stamp["step"] == last else "the best"
    say(f"The model is in {folder} (step {stamp['step']}, {which})")
    if config.export == "last" and config.keep_top_k != 0 and ranked and ranked[0] != last:
        say(f"For step {ranked[0]} in its place, run the same command with --ckpt.export best.")
    for card in archive.folder.root.glob("*/puretune.README.md"):
        say(f"{card.with_name('README.md')} is yours, so it stays as it is. This model's card is {card.name}.")
    if net.arch and SCORE not in net.fresh:
        own = " --build FILE.py:NAME, with the function that builds your model" if net.fresh else ""
        say(f"Try it: {_sample_command(folder)}{own}")


def say_all(archive: Archive, step: int) -> None:
    folder, last = archive.folder, archive.schedule.total_steps
    curves = read_curves(folder, archive.config, archive.manifest.program.objective)
    if curves:
        say(f"\n{as_table(curves)}\n")
    ending = "Finished at step {}." if step >= last else "Stopped at step {}; the same command resumes."
    say(ending.format(f"{step} of {last}"))
    if curves and svg.write(folder.curves, curves):
        say(f"The curves are in {folder.curves}")
    _say_best(folder, archive.config, curves)
    say_export(archive, step)
