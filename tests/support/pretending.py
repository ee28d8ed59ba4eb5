"""Stages that count as started and trained, with a record and an empty checkpoint, though nothing was trained."""

from megatron_ext.checkpoint.stage_folder import checkpoint_path
from midtrain.cli import open_workspace
from midtrain.workdir.changes import check_or_amend
from midtrain.workdir.definitions import new_stage_record
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import write_stage_record


def lineage_of(project, restart=(), amend=False):
    workspace = open_workspace(str(project.path), [])
    workspace.expect_changes(restart, amend)
    return Lineage(workspace)


def pretend_to_run(project, stages, amend=False):
    lineage = lineage_of(project)
    for run in lineage.workspace.runs.needed_for(stages):
        record = check_or_amend(lineage, run, amend) or new_stage_record(lineage, run)
        write_stage_record(lineage.workspace, run.name, record)
        checkpoint_path(project.stage(run.name), run.last_step).mkdir(parents=True, exist_ok=True)
