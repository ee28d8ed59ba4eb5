"""The command itself: listing the leftovers with their sizes, and deleting them while nothing else runs."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

from rich.filesize import decimal

from midtrain.commands.cleaning.leftovers import DRAFT, Leftovers
from midtrain.commands.cleaning.workdir import Inventory
from midtrain.console import activity, echo, show_table
from midtrain.runners.queued_stages import queued_jobs
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import remove_folder
from midtrain_common.locks import hold_lock

MAX_ROWS = 8
"""More paths of one kind in one folder than this are shown as one row."""


def refuse_while_queued(workspace: Workspace) -> None:
    """Refuses to go on while Slurm has, or may have, a job of this workdir. A queued job holds no lock."""
    if queued := queued_jobs(workspace):
        raise MidtrainError(
            f"Jobs of this workdir are queued or running: {', '.join(queued)}. "
            "Wait for them to end, or run `midtrain cancel`."
        )


def delete(leftovers: Leftovers) -> None:
    """Deletes the leftovers in their order. A folder is first renamed to a draft, which the next `clean` finds."""
    with activity("deleting") as reporter:
        for done, path in enumerate(leftovers.kinds):
            reporter.progress(done, len(leftovers.kinds), "")
            if path.is_symlink() or not path.is_dir():
                path.unlink(missing_ok=True)
            elif DRAFT.fullmatch(path.name):
                shutil.rmtree(path)
            else:
                remove_folder(path)


def table_rows(leftovers: Leftovers, sizes: dict[Path, int]) -> list[list[str]]:
    groups = defaultdict(list)
    for path, kind in leftovers.kinds.items():
        groups[kind, path.parent].append(path)
    rows = []
    for (kind, folder), paths in groups.items():
        if len(paths) <= MAX_ROWS:
            rows += [[str(path.relative_to(leftovers.root)), kind, decimal(sizes[path])] for path in paths]
        else:
            place = f"{len(paths):,} in {folder.relative_to(leftovers.root)}/"
            rows.append([place, kind, decimal(sum(sizes[path] for path in paths))])
    return rows


def show_leftovers(leftovers: Leftovers, sizes: dict[Path, int], is_deleted: bool, as_json: bool) -> None:
    total = sum(sizes.values())
    if as_json:
        listed = [{"path": str(path), "kind": kind, "bytes": sizes[path]} for path, kind in leftovers.kinds.items()]
        content = {"deleted": is_deleted, "bytes": total, "paths": listed, "remarks": leftovers.remarks}
        print(json.dumps(content, indent=1))
        return
    if sizes:
        show_table(f"Not needed in {leftovers.root}", ["path", "what", "size"], table_rows(leftovers, sizes), 2)
    for remark in leftovers.remarks:
        echo(f"Note: {remark}")
    if not sizes:
        echo("Nothing to delete.")
    elif is_deleted:
        echo(f"Deleted {decimal(total)}.")
    else:
        echo(f"Nothing was deleted. --yes deletes these, and frees {decimal(total)}.")


def clean(workspace: Workspace, deletes: bool, as_json: bool) -> None:
    """Lists what nothing needs, and deletes it if `deletes` is set. Listing writes nothing."""
    if not (deletes and workspace.root.is_dir()):
        leftovers = Inventory(workspace).find_leftovers()
        show_leftovers(leftovers, leftovers.sizes(), False, as_json)
        return
    # `Workspace.locked` would permit writing, and looking for leftovers must find just what a listing does.
    with hold_lock(workspace.layout.lock("workdir"), str(workspace.root), timeout=1):
        refuse_while_queued(workspace)
        workspace.forget_started_runs()
        leftovers = Inventory(workspace).find_leftovers()
        sizes = leftovers.sizes()
        delete(leftovers)
    show_leftovers(leftovers, sizes, True, as_json)
