"""The checkpoints along a run that are saved and kept in order to be scored: for its tasks, a pick or `eval`.

Each is held by a mark under `needed/`, which the training job reads. Once the mark is gone, it is pruned as any other.
"""

import math
from collections.abc import Iterable

from megatron_ext.checkpoint.needed_steps import read_marks, write_marks
from midtrain.workdir.branching.kept import is_kept, is_reached
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import Damaged
from midtrain_common.files import read_json
from recipes.expand.runs import CheckpointRef, PickRun, TrainRun
from recipes.schema.measures import LossSet
from recipes.schema.recipe import Recipe
from recipes.schema.units import Span

# No stage can have these names, so a branch's marks are never taken for them.
FOR_TASKS = "(tasks)"
FOR_PICKS = "(pick)"
FOR_EVAL = "(eval)"
DEFAULT_POINTS = 10
"""By default a run is divided into at most this many parts, at whose ends it is scored."""
MIN_STEPS_FOR_TASKS = 1000
"""A shorter run has ended before a job beside it would be of use."""


def spaced_steps(run: TrainRun, interval: Span | None) -> range:
    """The steps before the run's last that lie `interval` apart. The default takes steps that are saved anyway."""
    settings = run.settings
    if interval:
        spacing = settings.steps_in(interval)
    else:
        between_saves = 1 if settings.save_every.unit == "seconds" else max(settings.steps_in(settings.save_every), 1)
        spacing = between_saves * math.ceil(run.last_step / between_saves / DEFAULT_POINTS)
    return range(max(spacing, 1), run.last_step, max(spacing, 1))


def has_tasks(recipe: Recipe) -> bool:
    """Whether the recipe has a measurement that the training job cannot make."""
    configs = (config for capability in recipe.evals.values() for config in capability.measure_configs)
    return not all(isinstance(config, LossSet) for config in configs)


def task_steps(recipe: Recipe, run: TrainRun) -> range:
    """The steps before the run's last whose checkpoints are scored beside the training."""
    settings = run.settings
    if settings.tasks_every is None or not has_tasks(recipe):
        return range(0)
    if isinstance(settings.tasks_every, Span):
        return spaced_steps(run, settings.tasks_every)
    is_long = settings.eval_every == "auto" and run.last_step >= MIN_STEPS_FOR_TASKS
    is_watched = isinstance(settings.eval_every, Span) or is_long
    return spaced_steps(run, None) if is_watched and not run.is_arm and not run.probe else range(0)


def held_steps(workspace: Workspace, name: str, purpose: str) -> set[int]:
    return {step for step, owner in read_marks(workspace.layout.needed_steps(name)) if owner == purpose}


def hold(workspace: Workspace, name: str, purpose: str, steps: Iterable[int]) -> None:
    """Makes these the steps of the named run that are held for one purpose."""
    write_marks(workspace.layout.needed_steps(name), {(step, purpose) for step in steps}, [purpose])


def waiting_task_steps(workspace: Workspace, run: TrainRun) -> list[int]:
    """The run's `task_steps` that are still to be scored, whether or not it has reached them."""
    if not (steps := task_steps(workspace.recipe, run)):
        return []
    held = held_steps(workspace, run.name, FOR_TASKS)
    is_open = not is_finished(workspace, run)

    def is_waiting(model: CheckpointRef) -> bool:
        if is_kept(workspace, model):
            return model.step in held or (is_open and not workspace.layout.evals(model).is_file())
        return not is_reached(workspace, model)

    return [step for step in steps if is_waiting(CheckpointRef(run.name, step))]


def planned_candidates(workspace: Workspace, pick: PickRun, origin: CheckpointRef) -> list[int]:
    """The steps before one of a pick's origins that are saved for it to choose from."""
    run = workspace.runs.training[origin.name]
    return [step for step in spaced_steps(run, pick.settings.pick.every) if step < (origin.step or run.last_step)]


def hold_for_scoring(workspace: Workspace) -> None:
    """Marks the steps that the recipe's tasks and unmade picks need, and no others."""
    runs = workspace.runs
    for_picks: dict[str, set[int]] = {name: set() for name in runs.training}
    for pick in runs.by_name.values():
        if isinstance(pick, PickRun) and not is_finished(workspace, pick):
            for origin in pick.origins:
                for_picks[origin.name].update(planned_candidates(workspace, pick, origin))
    for name, run in runs.training.items():
        hold(workspace, name, FOR_TASKS, waiting_task_steps(workspace, run))
        hold(workspace, name, FOR_PICKS, for_picks[name])


def task_failures(workspace: Workspace) -> list[str]:
    """A message for each run beside which the tasks have failed, and whose checkpoints still wait for them."""
    messages = []
    for run in workspace.runs.training.values():
        path = workspace.layout.task_failure(run.name)
        if path.is_file() and waiting_task_steps(workspace, run):
            try:
                messages.append(read_json(path)["message"])
            except Damaged:
                messages.append(f"The tasks of '{run.name}' failed. `run` or `submit` tries again.")
    return messages
