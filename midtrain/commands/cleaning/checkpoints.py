"""The marks under `needed/` that hold a step for nothing any more, and the checkpoints that outlasted their use.

A run prunes its checkpoints only when it saves one. So what is let go after its last save stays until `clean`.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from megatron_ext.checkpoint.needed_steps import mark_path, read_marks
from megatron_ext.checkpoint.stage_folder import checkpoint_path, saved_steps
from megatron_ext.curves.divergence import last_divergence
from midtrain.scoring.held_steps import FOR_EVAL, held_steps, planned_candidates, task_steps, waiting_task_steps
from midtrain.workdir.choice import taken_origins
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.stage_record import StageRecord, load_record
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import CheckpointRef, PickRun, TrainRun


class HeldCheckpoints:
    """Finds both for the recipe's training runs. It writes nothing."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.layout = workspace.layout
        self.picks = [run for run in workspace.runs.by_name.values() if isinstance(run, PickRun)]

    @cached_property
    def records(self) -> dict[str, StageRecord]:
        return {path.parent.name: load_record(path) for path in self.layout.stage_records()}

    def leftovers(self) -> Iterator[tuple[str, Path]]:
        """Yields each with its kind. A checkpoint comes before its marks, so that a kill does not leave it unmarked."""
        for run in self.workspace.runs.training.values():
            stage = self.layout.stage(run.name)
            folder = self.layout.needed_steps(run.name)
            marks = sorted(read_marks(folder))
            prunable = saved_steps(stage)[: -run.settings.keep_checkpoints]
            if not (marks or prunable):
                continue
            needed = self._needed_steps(run)
            # A run that goes on prunes them itself, and knows which of them a rising loss may call for.
            if is_finished(self.workspace, run):
                held = {*(step for step, _ in marks), *task_steps(self.workspace.recipe, run), *self._candidates(run)}
                steps = (step for step in prunable if step in held and step not in needed)
                yield from (("checkpoint", checkpoint_path(stage, step)) for step in steps)
            yield from (("mark", mark_path(folder, step, owner)) for step, owner in marks if step not in needed)

    def _picks_of(self, run: TrainRun) -> list[tuple[PickRun, CheckpointRef]]:
        return [(pick, origin) for pick in self.picks for origin in pick.origins if origin.name == run.name]

    def _candidates(self, run: TrainRun) -> list[int]:
        return [
            step for pick, origin in self._picks_of(run) for step in planned_candidates(self.workspace, pick, origin)
        ]

    def _needed_steps(self, run: TrainRun) -> set[int]:
        """The steps that a stage starts or started from, or that wait to be scored, chosen among or rewound to."""
        workspace = self.workspace
        stage = self.layout.stage(run.name)
        saved = saved_steps(stage)
        needed = {step for step, _ in workspace.runs.readers_of(run.name)} | self.layout.former_ends(run.name)
        needed.update(waiting_task_steps(workspace, run))
        for step in held_steps(workspace, run.name, FOR_EVAL):
            if step in saved and not self.layout.evals(CheckpointRef(run.name, step)).is_file():
                needed.add(step)
        if own_record := self.records.get(run.name):
            for record in self.records.values():
                needed.update(record.origin_steps(run.name, own_record).values())
        for pick, origin in self._picks_of(run):
            if is_finished(workspace, pick):
                chosen = taken_origins(self.layout, pick)
                needed.update(model.step for model in chosen if model.name == run.name and model.step)
            else:
                needed.update(saved, planned_candidates(workspace, pick, origin))
        if (divergence := last_divergence(stage)) and divergence.last_good_step:
            needed.add(divergence.last_good_step)
        return needed
