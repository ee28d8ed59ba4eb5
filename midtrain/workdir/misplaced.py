"""Noticing an export that is whole, and so passes its checksums, but was copied in from another run."""

from megatron_ext.checkpoint.record import RECORD, read_record
from midtrain.workdir.stage_record import read_stage_record
from midtrain.workdir.workspace import Workspace


def misplaced_export(workspace: Workspace, name: str) -> str | None:
    """A message if the named run did not write the export in its folder."""
    export = workspace.layout.export(name)
    stage_record = read_stage_record(workspace, name)
    if not stage_record or not (export / RECORD).is_file():
        return None
    record = read_record(export)
    # A descendant's export has this run among its ancestors too, and in its history before the last entry.
    earlier_runs = [entry["name"] for entry in record.get("history", [])[:-1]]
    is_descendants = record.get("stage") != name and name in earlier_runs
    if stage_record.identity in record.get("ancestors", []) and not is_descendants:
        return None
    return f"{export} is the export of another run than '{name}'. Delete it, and run again to redo it."
