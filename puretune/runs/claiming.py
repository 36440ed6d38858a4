"""Take a run folder: refuse one that holds another run, lock it, and mend what a kill may have left in it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ckpt
import parallel
from puretune import hf, records
from puretune.folder import RunFolder, check_weights, read_stamp
from puretune.job import Job
from puretune.runs import branching
from puretune.scores import SCORING, data_key, data_sets, validation_sets
from safeio import UserError, recover, require, say

_NEW_DATA = (
    "\nIf the files are unchanged, this version of puretune may read some of their rows differently than the one that "
    "began the run. --ckpt.accept-new-data goes on with the rows as they are now."
)


def _differences(then: dict[str, Any], job: Job) -> dict[str, str]:
    """How a stored identity differs from the job's. Validation data and rewards may differ, and are left out."""
    now, source = job.identity, job.source
    then = {"objective": now["objective"]} | then  # format version 1 names none
    if then.get("model") != now["model"]:  # it may be a fingerprint of version 1's kind, and a dry run has none yet
        now = now | {"model": hf.fingerprint_like(then.get("model", ""), source) if source.shapes else then["model"]}
    may_change = {SCORING, *map(data_key, validation_sets(then | now))}
    changed = [key for key in then | now if then.get(key) != now.get(key) and key not in may_change]
    return {key: f"was {then.get(key)}, now {now.get(key)}" for key in changed}


def check_folder(job: Job) -> None:
    """Refuse a folder that holds another run, or a file that we would write over. Nothing is touched."""
    folder = job.folder
    records.check(folder.root)
    check_weights(folder)
    newest = [read_stamp(folder.export), *ckpt.infos(folder.checkpoints).values()][-1]
    differences = _differences(newest["identity"], job) if newest else {}
    is_only_data = len(data_sets(differences)) == len(differences)
    lines = "".join(f"\n  {key}: {change}" for key, change in differences.items())
    if differences and is_only_data and job.config.ckpt.accept_new_data:
        say(f"Going on with new data:{lines}")
    elif differences:
        advice = _NEW_DATA if is_only_data else ""
        raise UserError(f"{folder.root} holds a different run; choose another --out. What differs:{lines}{advice}")


def take(job: Job, stack: ExitStack) -> None:
    """Check the folder, and lock it for as long as the stack lasts. Only rank 0 calls this."""
    config, folder = job.config.ckpt, job.folder
    advice = "give --data.val, --data.val-fraction or --ckpt.metric train:loss"
    require(config.export == "last" or config.metric, f"--ckpt.export best has nothing to rank by; {advice}")
    check_folder(job)
    if start := branching.start_of(config, folder):
        branching.check(start, _differences(ckpt.read_info(start)["identity"], job))
    stack.enter_context(folder.locked())
    recover(folder.export)
    recover(folder.adapter)
    records.set_damaged_aside(folder.root)


@contextmanager
def claim(job: Job) -> Iterator[Job]:
    """Agree on rank 0's folder, make it, and keep any second run out of it."""
    world = job.world
    out = parallel.collect(world, job.folder.root.resolve())[0]
    if job.folder.root.resolve() != out:
        job = job.with_options(out=str(out))._replace(folder=RunFolder(out))
    alike = all(identity == job.identity for identity in parallel.collect(world, job.identity))
    require(alike, "the processes differ in their model, data or flags")
    with ExitStack() as stack:
        parallel.on_leader(world, lambda: take(job, stack))
        parallel.on_leader(world, lambda: branching.copy_checkpoint(job))
        require(all(parallel.collect(world, out.is_dir())), f"--out: every machine must see the same folder {out}")
        yield job
