"""Looking over the finished work of a workdir's runs, which no node may ever read again."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from megatron_ext.checkpoint.identify import describe_damage
from megatron_ext.checkpoint.model_card import model_card, with_scores_section
from megatron_ext.checkpoint.record import RECORD, find_damage, find_missing, listed_files, read_record
from megatron_ext.checkpoint.stage_folder import checkpoint_path, saved_steps
from megatron_ext.curves.eval_rows import EVALS, locked_evals
from midtrain.workdir.layout import Layout
from midtrain.workdir.workspace import Workspace
from midtrain_common import spares
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.files import file_digest, read_json, write_bytes


def touched_damage(folder: Path) -> str | None:
    """A sentence on damage to a checkpoint or an export. It is read only if a file is newer than its record."""
    if missing := find_missing(folder):
        return missing
    record = folder / RECORD
    record_time = record.stat().st_mtime_ns
    if all((folder / name).stat().st_mtime_ns <= record_time for name in listed_files(folder)):
        return None
    if not (damage := find_damage(folder)):
        # So it is not read again. Another user's folder cannot be marked.
        with suppress(PermissionError):
            record.touch()
    return damage


def mend_file(path: Path) -> bool:
    """Mends a file of a run's folder from its spare, and returns whether it was damaged."""
    if path.name == EVALS:
        with locked_evals(path.parent) as was_damaged:
            return was_damaged
    if path.suffix == ".json" and path.is_file():
        # It has a checksum of its own. While that holds, it is the spare that is out of date or damaged.
        with suppress(Damaged):
            read_json(path)
            if path.read_bytes() != b"".join(piece.path.read_bytes() for piece in spares.pieces_of(path)):
                spares.write_with_spare(path, path.read_bytes())
            return False
        spares.write_json_with_spare(path, spares.read_json_or_spare(path))
        return True
    return spares.mend(path)


def edited_or_damaged(path: Path) -> str:
    return f"{path} is edited or damaged. If you did not edit it, delete it, and the next run writes it again."


def look_over_card(export: Path, path: Path) -> Iterator[str]:
    """Writes a deleted card again, and names one that is not what the export's record gives."""
    record = read_record(export)
    # The first release worded its cards otherwise, and listed no checksums.
    if "files" not in record:
        return
    if not path.is_file():
        with suppress(PermissionError):
            write_bytes(path, model_card(record).encode())
    elif with_scores_section(path.read_bytes().decode(errors="replace"), "") != model_card(record):
        yield edited_or_damaged(path)


def look_over_run(layout: Layout, name: str) -> Iterator[str]:
    stage = layout.stage(name)
    for path in filter(mend_file, spares.files_with_spares(stage)):
        yield f"{path} had been changed, and was mended from its spare copy."
    export = layout.export(name)
    checkpoints = [checkpoint_path(stage, step) for step in saved_steps(stage)]
    # The trainer sees to the checkpoint that it resumes from.
    for folder in [*checkpoints, export] if export.is_dir() else checkpoints[:-1]:
        if damage := touched_damage(folder):
            yield describe_damage(folder, damage)
        elif folder == export:
            yield from look_over_card(export, layout.model_card(name))


def look_over_runs(workspace: Workspace) -> Iterator[str]:
    """Mends the files that have a spare. Yields a sentence on each of those, and on all other damage that it finds.

    None of that stops a command: a node that needs a damaged file refuses it.
    """
    layout = workspace.layout
    for name in (name for name in workspace.runs.by_name if layout.stage(name).is_dir()):
        with ExitStack() as stack:
            try:
                stack.enter_context(workspace.claim(f"stage-{name}", timeout=0))
            except MidtrainError:
                continue  # A job works on it.
            yield from look_over_run(layout, name)
    for name in workspace.runs.experiments:
        proposal, checksum = layout.proposal(name), layout.proposal_checksum(name)
        if proposal.is_file() and checksum.is_file() and read_json(checksum)["proposal"] != file_digest(proposal):
            yield edited_or_damaged(proposal)
