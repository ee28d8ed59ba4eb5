"""The names by which nodes of different kinds need each other."""

from midtrain.graph.scope import Scope
from recipes.expand.runs import CheckpointRef

DATA = "data"
"""Every source is prepared."""
CHECK = "check"
"""The data is prepared, and the runs have passed the checks that need it. Every node that loads a model needs this."""


def shards_of(source: str) -> str:
    """The source's shards are written."""
    return f"shards-{source}"


def checkpoints_of(run: str) -> str:
    """The run has written its last checkpoint. Each kind of run has a node that provides this."""
    return f"checkpoints of {run}"


def export_of(run: str) -> str:
    """The run has written its Hugging Face export. Each kind of run has a node that provides this."""
    return f"export of {run}"


def scores_of(model: CheckpointRef) -> str:
    """The model is scored on all of the recipe's evaluations."""
    return f"score-{model}"


def gate_of(run: str) -> str:
    """The run has passed its gate."""
    return f"gate-{run}"


def ready_to_load(scope: Scope, model: CheckpointRef) -> list[str]:
    """What a node needs before it may start from the model's checkpoint."""
    if not (run := scope.lineage.runs.get(model.name)):
        return [CHECK]
    needs = [CHECK, checkpoints_of(run.name)]
    if run.gate:
        needs.append(gate_of(run.name))
    return needs
