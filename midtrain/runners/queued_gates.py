"""Finding queued jobs that would pass a gate by, because they were submitted before it was as it is now."""

import os
from collections.abc import Mapping

from midtrain.graph.build import build_graph
from midtrain.graph.names import gate_of
from midtrain.graph.scope import Scope
from midtrain.runners.slurm_plan import allocation_job_name
from midtrain.runners.submission import Submission
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json
from recipes.expand.runs import Run
from slurm.queue import QueuedJob


def gate_as_written(workspace: Workspace, run: Run, written: Json) -> list[object]:
    """What a written recipe says of a run's gate, and of the guards that the gate now rests on."""
    guarded = run.gate.guarded(workspace.recipe.evals) if run.gate else []
    guards = [written.get("evals", {}).get(name, {}).get("guard") for name in guarded]
    return [written.get("stages", {}).get(run.stage, {}).get("gate"), *guards]


def gates_unknown_to_jobs(workspace: Workspace, queued: Mapping[str, QueuedJob]) -> list[str]:
    """A message for each stage whose gate was added or changed after jobs were queued that judge it or wait for it."""
    gated = [run for run in workspace.runs.by_name.values() if run.gate]
    submissions = map(Submission, {job.script.parent for job in queued.values()} if gated else ())
    recipes = {each.folder: each.written_recipe() for each in submissions if os.access(each.recipe_path, os.R_OK)}
    graph = None
    unaware: dict[str, dict[str, QueuedJob]] = {}
    for run in gated:
        now = gate_as_written(workspace, run, workspace.recipe.written)
        older = {folder for folder, written in recipes.items() if gate_as_written(workspace, run, written) != now}
        if not older:
            continue
        graph = graph or build_graph(Scope(workspace, workspace.runs.needed_for([]), offline=True))
        behind = {gate_of(run.name)}
        for node in graph:
            if any(need.name in behind for need in graph.needs_of(node)):
                behind.add(node.name)
        later_names = {graph[name].run_name for name in behind} - {run.name}
        later_runs = [each for each in graph.scope.runs if each.name in later_names]
        names = {graph[name].job for name in behind}
        names |= {allocation_job_name(name) for each in later_runs for name in (each.name, each.group, each.stage)}
        for name, job in queued.items():
            # A job that trains only up to a branch has the step after its name.
            if {name, name.partition("@")[0]} & names and job.script.parent in older:
                unaware.setdefault(run.stage, {})[name] = job
    return [message_on(stage, jobs) for stage, jobs in unaware.items()]


def message_on(stage: str, jobs: Mapping[str, QueuedJob]) -> str:
    ids = [job.id for job in jobs.values()]
    remedy = f"`scancel {' '.join(ids)}`" if all(ids) else "`midtrain cancel`"
    return (
        f"The gate of '{stage}' has changed since {', '.join(jobs)} were queued, and they go by the old one, or by "
        f"none. Run {remedy}, and submit again."
    )
