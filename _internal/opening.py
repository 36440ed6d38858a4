"""What a training run and an evaluation both begin with: the process, the user's hooks, the other ranks, the job."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import ckpt
import grad
import launch
import options
import parallel
import runs
from _internal.folder.ownership import check_for_evaluation
from _internal.folder.paths import RunFolder
from _internal.plan.checks import check_source
from _internal.saving import branching
from hooks import Hook
from job import BuildModel, Job, plan
from prepare import Encode, Reading


def _keep_base(config: options.Config, folder: RunFolder, may_be_opened_again: bool) -> None:
    start = branching.start_of(config.ckpt, folder)
    if not (start and branching.copy_base(start, folder)):
        runs.keep_base(config.model.source, folder.root, may_be_opened_again)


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
