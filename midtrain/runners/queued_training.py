"""Fitting a submission's training jobs to queued ones that train the same run to another step."""

from collections.abc import Collection

from midtrain.graph.build import Graph
from midtrain.graph.names import training_up_to
from recipes.expand.runs import CheckpointRef, TrainRun
from recipes.schema.experiments import step_number


def join_queued_training(graph: Graph, queued: Collection[str]) -> dict[str, list[str]]:
    """Gives each training node to a queued job that goes at least as far, if there is one.

    Returns for each of the others the queued jobs that stop earlier. It waits for them, since one job at a time
    trains a run.
    """
    points_by_training: dict[str, dict[str, str]] = {}
    for job in queued:
        training, _, point = job.partition("@")
        points_by_training.setdefault(training, {})[job] = point
    earlier_jobs = {}
    for run in graph.scope.runs_of(TrainRun):
        stop_step = graph.scope.stop_steps.get(run.name)
        node = graph[training_up_to(CheckpointRef(run.name, stop_step))]
        points = points_by_training.get(training_up_to(CheckpointRef(run.name)), {})
        steps = {job: step_number(point) or run.last_step for job, point in points.items()}
        if covering := [job for job, step in steps.items() if step >= (stop_step or run.last_step)]:
            node.job = min(covering, key=steps.__getitem__)
        else:
            earlier_jobs[node.name] = list(steps)
    return earlier_jobs
