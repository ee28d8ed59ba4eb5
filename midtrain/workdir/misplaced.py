"""Noticing an export or a checkpoint that is whole, and so passes its checksums, but was copied in from elsewhere."""

from megatron_ext.checkpoint.record import RECORD, CheckpointRecord, read_record
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from midtrain.workdir.stage_record import read_stage_record
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import Damaged


def is_another_runs(workspace: Workspace, name: str, record: CheckpointRecord) -> bool:
    """Whether the named run has started, and did not write the export or checkpoint with this record."""
    if not (stage_record := read_stage_record(workspace, name)):
        return False
    # A descendant has this run among its ancestors too, and in its history before the last entry.
    earlier_runs = [entry["name"] for entry in record.get("history", [])[:-1]]
    is_descendants = record.get("stage") != name and name in earlier_runs
    return is_descendants or stage_record.identity not in record.get("ancestors", [])


def misplaced_export(workspace: Workspace, name: str) -> str | None:
    """A message if the named run did not write the export in its folder."""
    export = workspace.layout.export(name)
    if (export / RECORD).is_file() and is_another_runs(workspace, name, read_record(export)):
        return f"{export} is the export of another run than '{name}'. Delete it, and run again to redo it."
    return None


def refuse_misplaced_checkpoint(workspace: Workspace, name: str, step: int) -> None:
    """Refuses a checkpoint in the named run's folder that another run wrote, or that is of another step."""
    folder = checkpoint_path(workspace.layout.stage(name), step)
    if not (folder / RECORD).is_file():
        return
    try:
        record = read_record(folder)
    except Damaged:
        return  # Whatever reads it says so, with the remedy for that.
    remedy = f"Put the right one back, or train the run again with --restart {name}."
    if is_another_runs(workspace, name, record):
        raise Damaged(f"{folder} is a checkpoint of another run than '{name}'. {remedy}")
    if record.get("step", step) != step:
        raise Damaged(f"{folder} is the checkpoint of step {record['step']:,}. {remedy}")
