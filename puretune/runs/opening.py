"""Open a run: set up the process and plan the job, as an evaluation does too; then claim the run's folder.

A claim refuses a folder that holds another run, locks it, and mends what a kill may have left in it.
"""

import gc
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from tqdm import tqdm

import ckpt
import grad
import parallel
from puretune import hf, launch, options
from hooks import Hook
from puretune.folder import RunFolder, check_for_evaluation, check_for_training, read_manifest, set_damaged_aside
from puretune.job import BuildModel, Job, plan
from puretune.job.checks import check_source
from puretune.prepare import Encode, Reading
from puretune.privacy import as_private_as
from puretune.runs import branching
from puretune.scores import data_sets, scored_like
from safeio import Address, UserError, explaining_failed_writes, forgiving_console, recover, require, say, typed

_P = ParamSpec("_P")
_T = TypeVar("_T")
_NEW_DATA = (
    "\nIf the files are unchanged, this version of puretune may read some of their rows differently than the one that "
    "began the run. --ckpt.accept-new-data goes on with the rows as they are now."
)


def leaving_nothing_behind(run: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a function that makes a run. A notebook's process lives on after that, and may begin another."""

    @wraps(run)
    def tidy(*arguments: _P.args, **named: _P.kwargs) -> _T:
        had_monitor = tqdm.monitor and tqdm.monitor.is_alive()  # the thread that tqdm starts with its first bar
        determinism = torch.get_deterministic_debug_mode()
        try:
            return run(*arguments, **named)
        except BaseException as last:
            # A notebook keeps its last error, whose frames hold the weights. So those frames become text.
            error = last if hasattr(sys, "ps1") and torch.cuda.is_available() else None
            while error and error.__traceback__:
                error.add_note("It was raised in:\n" + "".join(traceback.format_tb(error.__traceback__)))
                error = error.with_traceback(None).__cause__ or error.__context__
            raise
        finally:
            torch.set_deterministic_debug_mode(determinism)
            if tqdm.monitor and not had_monitor:
                tqdm.monitor.exit()
            if torch.cuda.is_available():
                gc.collect()
                torch.cuda.empty_cache()

    return tidy


@contextmanager
def opened(
    config: options.Config, hooks: Sequence[Hook], build: BuildModel, encode: Encode | Reading | None, loss: grad.Loss
) -> Iterator[tuple[Job, list[Hook]]]:
    """The job, and these hooks with those of --hooks. Within the block, running out of disk or memory is explained."""
    launch.configure_process(config)
    addresses = typed(hooks, tuple[Address, ...], "hooks") + config.hooks
    own_hooks = [launch.load_function(address, "--hooks") for address in addresses]
    folder, trains = RunFolder(options.run_folder(config)), not config.val.only
    if trains:
        check_source(config.model)
    else:
        check_for_evaluation(folder)

    def what_is_safe() -> str:
        return ckpt.what_is_safe(folder.checkpoints) if trains else "The evaluation is not saved."

    failed_writes = explaining_failed_writes(folder.root, what_is_safe)
    with forgiving_console(), parallel.connect(config.shard, config.dryrun, config.shard_over) as world, failed_writes:
        if trains and not config.dryrun:
            parallel.on_leader(world, partial(branching.keep_base, config, folder, grad.as_objective(loss)))
        job = plan(config, build, encode, loss, world, trains)
        with launch.advise_on_memory(), as_private_as(path for rows in job.sets.values() for path in rows.paths):
            yield job, own_hooks


def _differences(then: dict[str, Any], job: Job) -> dict[str, str]:
    """A line for each way in which a stored identity differs from the job's. Validation and rewards are left out."""
    now, source = job.identity, job.source
    then = {"objective": now["objective"]} | scored_like(then, now)  # format version 1 names no objective
    if then.get("model") != now["model"]:  # it may be a fingerprint of version 1's kind, and a dry run has none yet
        now = now | {"model": hf.fingerprint_like(then.get("model", ""), source) if source.shapes else then["model"]}
    changed = [key for key in then | now if then.get(key) != now.get(key)]
    return {key: f"\n  {key}: was {then.get(key)}, now {now.get(key)}" for key in changed}


def check_folder(job: Job) -> None:
    """Refuse a folder that holds another run, or a file that we would write over. Nothing is touched."""
    folder = job.folder
    check_for_training(folder)
    newest = [read_manifest(folder.export), *ckpt.infos(folder.checkpoints).values()][-1]
    differences = _differences(newest["identity"], job) if newest else {}
    is_only_data = len(data_sets(differences)) == len(differences)
    lines = "".join(differences.values())
    if differences and is_only_data and job.config.ckpt.accept_new_data:
        say(f"Going on with new data:{lines}")
    elif differences:
        advice = _NEW_DATA if is_only_data else ""
        raise UserError(f"{folder.root} holds a different run; choose another --out. What differs:{lines}{advice}")


def take_folder(job: Job, stack: ExitStack) -> None:
    """Check the folder, and lock it for as long as the stack lasts. Only rank 0 calls this."""
    config, folder = job.config.ckpt, job.folder
    advice = "give --data.val, --data.val-fraction or --ckpt.metric train:loss"
    require(config.export == "last" or config.metric, f"--ckpt.export best has nothing to rank by; {advice}")
    check_folder(job)
    if start := branching.start_of(config, folder):  # it may have other data, another seed or another objective
        differences = _differences(ckpt.read_info(start)["identity"], job)
        lines = "".join(x for key, x in differences.items() if key.startswith(("model", "--model.", "--lora.")))
        require(not lines, f"a branch has to train the weights that {start} has. What differs:{lines}")
    stack.enter_context(folder.locked())
    recover(folder.export)
    recover(folder.adapter)
    set_damaged_aside(folder.root)


@contextmanager
def claim(job: Job) -> Iterator[tuple[Job, Path | None]]:
    """Agree on rank 0's folder, make it, and keep any second run out of it. Also find the checkpoint to resume."""
    world = job.world
    out = parallel.collect(world, job.folder.root.resolve())[0]
    if job.folder.root.resolve() != out:
        job = job.with_options(out=str(out))._replace(folder=RunFolder(out))
    alike = all(identity == job.identity for identity in parallel.collect(world, job.identity))
    require(alike, "the processes differ in their model, data or flags")
    with ExitStack() as stack:
        parallel.on_leader(world, lambda: take_folder(job, stack))
        require(all(parallel.collect(world, out.is_dir())), f"--out: every machine must see the same folder {out}")
        resume = ckpt.latest(world, job.folder.checkpoints)
        # A branch takes the trunk's checkpoint if it is new, or if its own have just been set aside as damaged.
        if job.config.ckpt.branch_from and not resume:
            resume = parallel.on_leader(world, partial(branching.copy_checkpoint, job))
        yield job, resume
