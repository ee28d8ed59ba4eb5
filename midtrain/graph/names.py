"""The names by which nodes of different kinds need each other."""

from midtrain.graph.scope import Scope
from recipes.expand.runs import CheckpointRef

DATA = "data"
"""Every source is prepared."""
KEEP = "keep"
"""The checkpoints that stages start from are marked, so that no job prunes them."""
CHECK = "check"
"""The data is prepared, and the runs have passed the checks that need it. Every node that loads a model needs this."""


def shards_of(source: str) -> str:
    """The source's shards are written."""
    return f"shards-{source}"


def checkpoints_of(run: str) -> str:
    """The run has written its last checkpoint. Each kind of run has a node that provides this."""
    return f"checkpoints of {run}"


def reached(model: CheckpointRef) -> str:
    """The run has saved that step along its way."""
    return f"checkpoint {model}"


def training_up_to(model: CheckpointRef) -> str:
    """The node and the job that train a run to its end, or only to that step."""
    return f"train-{model}"


def export_of(run: str) -> str:
    """The run has written its Hugging Face export. Each kind of run has a node that provides this."""
    return f"export of {run}"


def scores_of(model: CheckpointRef) -> str:
    """The model is scored on all of the recipe's evaluations."""
    return f"score-{model}"


def gate_of(run: str) -> str:
    """The run has passed its gate."""
    return f"gate-{run}"


def checkpoint_of(scope: Scope, model: CheckpointRef) -> str:
    """What a node needs before it can read the model's checkpoint."""
    if model.name not in scope.lineage.runs:
        return CHECK
    if model.step in scope.workspace.runs.checkpoints_needed(model.name):
        return reached(model)
    return checkpoints_of(model.name)


def ready_to_load(scope: Scope, model: CheckpointRef) -> list[str]:
    """What a node needs before it may start from the model's checkpoint.

    A gate judges a run's final model, so a run that stops before its end holds nothing back.
    """
    needs = [CHECK, checkpoint_of(scope, model)]
    run = scope.lineage.runs.get(model.name)
    if run and run.gate and run.name not in scope.stop_steps:
        needs.append(gate_of(run.name))
    return needs
