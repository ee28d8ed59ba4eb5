"""`midtrain rewind`: takes a run back to a checkpoint, and leaves out the batches of some steps."""

from collections.abc import Sequence
from contextlib import ExitStack

from midtrain.console import echo
from midtrain.runners.queued_stages import queued_jobs, refuse_while_queued
from midtrain.workdir.branching.kept import refuse_unkept
from midtrain.workdir.changes import refuse_unrecorded
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import Rewind, StageRecord, read_stage_record
from midtrain.workdir.steering.history import rewind_in_words, steps_in_words
from midtrain.workdir.steering.moving_aside import DESCENDANTS, abandoned_weights, refuse_moving_a_base
from midtrain.workdir.steering.rewinding import begin_rewind, complete_rewind, plan_rewind, unfinished_descendants
from midtrain.workdir.steering.schedule import rates_in_words
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from recipes.schema.units import parse_step_range

CLAIM_SECONDS = 1


def rewind(workspace: Workspace, stage: str, step: int, skip_steps: Sequence[str], with_descendants: bool) -> None:
    """Rewinds the named run. It trains nothing, and other stages' Slurm jobs may go on beside it."""
    run = workspace.runs.training_run(stage)
    name = run.name
    layout = workspace.layout
    try:
        skipped = [parse_step_range(text) for text in skip_steps]
    except ValueError as error:
        raise MidtrainError(f"--skip-steps: {error}.") from None
    refuse_unrecorded(workspace, run)
    if not read_stage_record(workspace, name):
        raise MidtrainError(f"'{name}' has taken no step, so there is nothing to rewind.")
    with ExitStack() as locks:
        with error_context("rewind"):
            locks.enter_context(workspace.locked(shared=True))
            locks.enter_context(workspace.claim("submit"))
        refuse_while_queued(workspace, [name], queued_jobs(workspace), "rewind")
        with error_context("rewind"):
            locks.enter_context(workspace.claim(f"stage-{name}", CLAIM_SECONDS))
        record = read_stage_record(workspace, name)
        assert record
        was_interrupted = record.is_rewinding
        if was_interrupted:
            record = complete_rewind(layout, name, record)
            show_outcome(workspace, name, record)
        if not (planned := plan_rewind(layout, name, record, step, skipped)):
            if not was_interrupted:
                is_left_out = ", and those batches of its last curve are left out already" if skipped else ""
                echo(f"Nothing to do: '{name}' stands at step {step}{is_left_out}.")
            return
        if not step and not run.starts_from_export:
            refuse_unkept(Lineage(workspace), run.parent, f"rewind: '{name}'")
        if planned.descendants and not with_descendants:
            raise descendants_error(name, planned)
        for descendant in planned.descendants:
            locks.enter_context(workspace.claim(f"stage-{descendant}", CLAIM_SECONDS))
        moved = [*abandoned_weights(layout, name, step), *map(layout.stage, planned.descendants)]
        refuse_moving_a_base(workspace, moved, "rewind")
        record = complete_rewind(layout, name, begin_rewind(layout, name, record, planned))
    show_outcome(workspace, name, record)


def descendants_error(name: str, planned: Rewind) -> MidtrainError:
    return MidtrainError(
        f"rewind: these runs descend from checkpoints of '{name}' after step {planned.step}: "
        f"{', '.join(planned.descendants)}. --with-descendants moves their work aside too, and the next run trains "
        f"them again. To keep them as they are, add a stage with `from: {name}@step-N` instead."
    )


def show_outcome(workspace: Workspace, name: str, record: StageRecord) -> None:
    """Says what the record's last rewind has done, and how the run goes on."""
    done = record.rewinds[-1]
    folder = workspace.layout.rewind(name, len(record.rewinds))
    echo(f"{name}: rewound {rewind_in_words(done)}. The abandoned work is in {folder}.")
    if done.descendants:
        echo(f"{', '.join(done.descendants)}: moved to {folder / DESCENDANTS}.")
    if done.left_out and (branches := unfinished_descendants(workspace.layout, name)):
        echo(
            f"{', '.join(branches)}: began from an earlier checkpoint, and may still read that data, since a started "
            "stage keeps its batches. With --restart, it begins again without that data."
        )
    if later := [amendment.step for amendment in record.amendments if amendment.step > done.step]:
        echo(
            f"It is amended again after {steps_in_words([(step, step) for step in later])}, as it was before. "
            f"{rates_in_words(record.schedule, done.step)} "
            f"With --amend, the recipe's settings apply from step {done.step + 1}."
        )
    echo(f"`midtrain run` or `midtrain submit` goes on from step {done.step + 1}.")
