"""Moving the work that an amendment or a rewind replaces. Each function may be killed, and called again."""

import re
import shutil
import time
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from megatron_ext.checkpoint.stage_folder import checkpoint_path, drop_metrics_after, saved_steps
from megatron_ext.curves.dashboards import TENSORBOARD, wandb_run_id
from megatron_ext.curves.divergence import DIVERGED
from megatron_ext.curves.eval_rows import drop_eval_rows_after
from megatron_ext.curves.rank_times import RANK_TIMES
from megatron_ext.curves.spikes import SPIKES
from midtrain.workdir.layout import STAGE_RECORD, Layout
from midtrain.workdir.stage_record import Rewind, StageRecord, load_record
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.faults import suppress_unless_passing
from midtrain_common.files import new_file, read_json, sync
from recipes.expand.runs import CheckpointRef

DESCENDANTS = "descendants"
"""The subfolder of a rewind's folder for the runs that had started from abandoned checkpoints."""


def refuse_moving_a_base(workspace: Workspace, folders: Iterable[Path], option: str) -> None:
    for folder, base in product(folders, workspace.runs.bases):
        if workspace.base_named(base).path.resolve().is_relative_to(folder.resolve()):
            raise MidtrainError(f"{option}: the base lies in {folder}, which would be moved. Copy it elsewhere first.")


def move(paths: Iterable[Path], old_folder: Path, new_folder: Path) -> None:
    """Moves those of the paths that exist to the same place under another folder. It replaces nothing."""
    for path in paths:
        if path.exists():
            target = new_folder / path.relative_to(old_folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                target.rename(target.with_name(f"{target.name}-{time.time_ns()}"))
            path.rename(target)
            sync(target.parent)
            sync(path.parent)


def copy_file(path: Path, target: Path) -> None:
    with new_file(target) as draft:
        shutil.copyfile(path, draft)


def final_results(layout: Layout, name: str) -> list[Path]:
    """What only a finished run has. The export comes last, since the run counts as finished while that is there."""
    guards = layout.stage(name).glob(f"{layout.guards(name).stem}.*")
    return [layout.gate(name), *guards, layout.evals(CheckpointRef(name)), layout.export(name)]


def keep_former_end(workspace: Workspace, name: str, step: int) -> Path:
    """Moves a finished run's results out of the way of a longer run, and returns their folder.

    The folder also keeps the checkpoint of that step from being pruned. Its scores stay valid, under its new name.
    """
    layout = workspace.layout
    folder = layout.former_end(name, step)
    folder.mkdir(parents=True, exist_ok=True)
    if (summary := layout.evals(CheckpointRef(name))).is_file():
        copy_file(summary, layout.evals(CheckpointRef(name, step)))
    move(final_results(layout, name), layout.stage(name), folder)
    return folder


def cut_logs(stage: Path, step: int) -> None:
    """Takes the rows of later steps out of a run's logs."""
    drop_metrics_after(stage, step)
    if (stage / SPIKES).is_file():
        drop_metrics_after(stage, step, SPIKES)
    drop_eval_rows_after(stage, step)


def abandoned_weights(layout: Layout, name: str, step: int) -> list[Path]:
    """The checkpoints and exports of the named run that come after that step."""
    stage = layout.stage(name)
    checkpoints = [checkpoint_path(stage, saved) for saved in saved_steps(stage) if saved > step]
    ends = [layout.former_end(name, end) for end in layout.former_ends(name) if end > step]
    return [layout.export(name), *ends, *reversed(checkpoints)]


def after_step(paths: Iterable[Path], step: int) -> list[Path]:
    """Those of the paths whose names, such as `evals-step-N.json`, have a later step."""
    return [path for path in paths if (named := re.search(r"step-(\d+)", path.name)) and int(named[1]) > step]


def abandoned_scores(layout: Layout, name: str, old_record: StageRecord, rewind: Rewind) -> list[Path]:
    keys = set(map(old_record.weights_key, range(rewind.step + 1, rewind.last_step + 1)))
    paths = []
    for path in layout.scores(name).glob("*.json"):
        # A damaged file can stay. No step is scored under its name again.
        with suppress_unless_passing(MidtrainError):
            if read_json(path)["model"]["weights"] in keys:
                paths.append(path)
    return paths


def move_abandoned_work(layout: Layout, name: str, number: int, rewind: Rewind) -> None:
    """Moves all that a run and its descendants made after the step of its `number`-th rewind."""
    stage = layout.stage(name)
    folder = layout.rewind(name, number)
    move(map(layout.stage, rewind.descendants), layout.stage(""), folder / DESCENDANTS)
    for log in stage.glob("*.jsonl"):
        if not (folder / log.name).exists():
            copy_file(log, folder / log.name)
    cut_logs(stage, rewind.step)
    by_step = [*stage.glob("evals-step-*.json"), *stage.glob("traces/step-*")]
    abandoned = [
        *final_results(layout, name),
        *abandoned_weights(layout, name, rewind.step),
        *after_step(by_step, rewind.step),
        *abandoned_scores(layout, name, load_record(folder / STAGE_RECORD), rewind),
        stage / DIVERGED,
        stage / RANK_TIMES,
        stage / TENSORBOARD,
    ]
    move(abandoned, stage, folder)
    # Weights & Biases cannot take steps back, so the stage goes on there as a new run.
    if not (folder / "wandb").exists():
        move([stage / "wandb"], stage, folder)
    for run_id in folder.glob("wandb/*run-id"):
        wandb_run_id(stage, run_id.name)
