"""Which checkpoints along a run are kept, which are still to come, and which it has passed for good."""

from megatron_ext.checkpoint.stage_folder import checkpoint_path, last_metrics, saved_steps
from midtrain.workdir.definitions import changed_settings
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_state import is_finished, last_saved_step
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import partial_name
from midtrain_common.locks import holder_of
from recipes.expand.runs import CheckpointRef


def stage_claim(name: str) -> str:
    """The lock that a node holds while it works in the named run's folder."""
    return f"stage-{name}"


def step_of(workspace: Workspace, model: CheckpointRef) -> int:
    """The optimizer step that names the checkpoint of a run's model."""
    return model.step or workspace.runs.by_name[model.name].last_step


def is_kept(workspace: Workspace, model: CheckpointRef) -> bool:
    """Whether the checkpoint of a run's model is on disk."""
    return checkpoint_path(workspace.layout.stage(model.name), step_of(workspace, model)).is_dir()


def is_reached(workspace: Workspace, model: CheckpointRef) -> bool:
    """Whether the model's run has saved that step or a later one, and so will not take it again."""
    run = workspace.runs.by_name[model.name]
    # A soup's only step is 0, which is also the last saved step of a run that has saved nothing.
    return is_finished(workspace, run) or last_saved_step(workspace, run) >= max(step_of(workspace, model), 1)


def is_passed_unsaved(workspace: Workspace, model: CheckpointRef) -> bool:
    """Whether a running job has taken a later step, and is not saving this one. A stopped one would take it again."""
    stage = workspace.layout.stage(model.name)
    step = step_of(workspace, model)
    metrics = last_metrics(stage)
    if not metrics or metrics["step"] <= step or partial_name(checkpoint_path(stage, step)).exists():
        return False
    return holder_of(workspace.layout.lock(stage_claim(model.name))) is not None


def kept_in_words(workspace: Workspace, name: str) -> str:
    """A sentence that lists the named run's checkpoints, each with its share of the run."""
    last_step = workspace.runs.by_name[name].last_step
    if not (steps := saved_steps(workspace.layout.stage(name))):
        return "It keeps no checkpoint."
    shares = (f" ({100 * step / last_step:.3g}%)" if last_step else "" for step in steps)
    return f"It keeps {', '.join(f'{name}@step-{step}{share}' for step, share in zip(steps, shares, strict=True))}."


def refuse_unkept(lineage: Lineage, model: CheckpointRef, key: str) -> None:
    """Refuses a checkpoint that its run has passed and not kept. `key` names what needs it, such as `stages.decay`."""
    workspace = lineage.workspace
    run = lineage.runs.get(model.name)
    # In this order, a checkpoint that appears meanwhile is not refused.
    is_passed = run and (is_passed_unsaved(workspace, model) or is_reached(workspace, model))
    if not run or not is_passed or is_kept(workspace, model):
        return
    # A changed run has an error of its own, and its step numbers are those of other settings.
    if not changed_settings(lineage, run):
        raise MidtrainError(
            f"{key} needs step {step_of(workspace, model)} of '{run.name}', which has passed it. "
            f"{kept_in_words(workspace, run.name)} Name one that it keeps, or use --restart {run.name}."
        )
