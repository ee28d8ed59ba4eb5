"""How far a run has come, by the files in its folder."""

from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.workdir.stage_record import (
    read_stage_record,
)
from midtrain.workdir.steering.amendments import can_change_course
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import Run


def is_finished(workspace: Workspace, run: Run) -> bool:
    """Whether the run's export exists, which is the last thing that it writes, and the recipe has no more steps."""
    if not workspace.layout.export(run.name).is_dir():
        return False
    record = read_stage_record(workspace, run.name) if can_change_course(run) else None
    return not record or record.length >= run.last_step


def last_saved_step(workspace: Workspace, run: Run) -> int:
    """The optimizer step from which the run would resume. It is 0 if the run has no checkpoint."""
    return max(saved_steps(workspace.layout.stage(run.name)), default=0)
