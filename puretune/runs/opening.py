"""What a training run and an evaluation both begin with: the process, the user's hooks, the other ranks, the job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import ckpt
import grad
import parallel
from puretune import hf, launch, options, records
from hooks import Hook
from puretune.folder import STAMP, RunFolder, check_for_evaluation, check_replaceable, has_weights, read_stamp
from puretune.hf.exports import copy_exactly
from puretune.job import BuildModel, Job, plan
from puretune.job.checks import check_source
from puretune.prepare import Encode, Reading
from puretune.runs import branching
from safeio import UserError, say, write_json


def _keep_base(config: options.Config, folder: RunFolder, may_be_opened_again: bool) -> None:
    """If --model.source is a checkpoint, copy it to OUT/base, since its own run may prune it or move `best`.

    The copy is a Hugging Face folder, so PEFT can put this run's adapter on it. If the user's own code may open the
    source too, as for a reference, that has to be the same model still.
    """
    if branching.copy_base(config.ckpt, folder):
        return
    source = config.model.source
    named, base, stamp = Path(os.path.abspath(os.path.expanduser(source))), folder.base, read_stamp(folder.base)
    uses_the_copy = has_weights(folder) and stamp.get("copy_of") == str(named)
    if uses_the_copy:
        say(f"The run began from step {stamp['step']} of {source}, and uses its copy in {base}.")
    if not ckpt.is_checkpoint(named) or (uses_the_copy and not may_be_opened_again):
        return
    checkpoint = hf.open_source(hf.ModelConfig(source))
    notes = {"copy_of": str(named), "source_dtype": checkpoint.dtype, "fingerprint": hf.fingerprint(checkpoint)}
    if stamp.get("fingerprint") == notes["fingerprint"]:
        with folder.locked():
            write_json(base / STAMP, stamp | notes)
    elif uses_the_copy:
        raise UserError(f"{source} is another model by now; resume with --model.source {base}")
    elif not has_weights(folder):
        records.check(folder.root)
        check_replaceable(base)
        with folder.locked():
            copy_exactly(checkpoint, base, notes)


@contextmanager
def opened(
    config: options.Config, hooks: Sequence[Hook], build: BuildModel, encode: Encode | Reading | None, loss: grad.Loss
) -> Iterator[tuple[Job, list[Hook]]]:
    """The job, and these hooks with those of --hooks. Within the block, running out of disk or memory is explained."""
    launch.configure_process(config)
    own_hooks = [*hooks, *(launch.load_function(address, "--hooks") for address in config.hooks)]
    folder, trains = RunFolder(options.run_folder(config)), not config.val.only
    if trains:
        check_source(config.model)
    else:
        check_for_evaluation(folder)

    def what_is_safe() -> str:
        return ckpt.what_is_safe(folder.checkpoints) if trains else "The evaluation is not saved."

    failed_writes = ckpt.explaining_failed_writes(folder.root, what_is_safe)
    with parallel.connect(config.shard, config.dryrun, config.shard_over) as world, failed_writes:
        if trains and not config.dryrun:
            parallel.on_leader(world, partial(_keep_base, config, folder, grad.as_objective(loss).holds_a_model))
        job = plan(config, build, encode, loss, world, trains)
        with launch.advise_on_memory():
            yield job, own_hooks
