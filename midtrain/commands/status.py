"""`midtrain status`: where each source and run stands. It only reads."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cached_property

from data_prep.build.integrity import readable_manifest
from megatron_ext.curves.divergence import read_divergence
from midtrain.console import echo, show_table
from midtrain.experiments.gates import GateState, gate_states
from midtrain.experiments.saved import outdated_decisions
from midtrain.graph.build import build_graph
from midtrain.graph.names import checkpoints_of, export_of
from midtrain.graph.scope import Scope
from midtrain.graph.setups import passed_jobs
from midtrain.runners.queued_gates import gates_unknown_to_jobs
from midtrain.runners.slurm_plan import allocation_job_name
from midtrain.scoring.held_steps import task_failures
from midtrain.views.decision_table import show_decisions, show_gates
from midtrain.views.doctor_table import show_doctor_results
from midtrain.views.follow import Snapshot, follow, follow_as_json
from midtrain.views.loss_table import read_scores, show_losses
from midtrain.views.progress import has_gone_quiet, read_progress
from midtrain.views.queue_status import (
    job_failures,
    queued_jobs,
    read_queue,
    running_since,
    show_jobs,
    state_of_jobs,
)
from midtrain.views.run_status import RunStatus, collapse_in_words, show_runs
from midtrain.workdir.export_settings import notes_on_exports
from midtrain.workdir.stage_record import read_stage_record
from midtrain.workdir.staleness import export_damage, run_changes, run_state, source_state
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.files import Json
from midtrain_common.locks import holder_of
from recipes.expand.runs import Run, TrainRun
from slurm.journal import Journal
from slurm.queue import QueuedJob


class Status:
    """One look at a workdir and its jobs. `recipe_arguments` stand for the recipe in the commands that it suggests."""

    def __init__(self, workspace: Workspace, queued: dict[str, QueuedJob], recipe_arguments: str) -> None:
        self.workspace = workspace
        self.queued = queued
        self.recipe_arguments = recipe_arguments
        self.journal = Journal(workspace.root)
        self.scope = Scope(workspace, workspace.runs.needed_for([]), offline=True)
        self.graph = build_graph(self.scope)

    @cached_property
    def gates(self) -> dict[str, GateState]:
        return gate_states(self.scope.scores)

    @cached_property
    def runs(self) -> dict[str, RunStatus]:
        return {run.name: self._run_status(run) for run in self.scope.runs}

    def _training_jobs(self, run: Run) -> list[str]:
        """The names of the jobs that may make a run's checkpoints. One that trains up to a branch has a step in it."""
        job = self.graph[checkpoints_of(run.name)].job
        in_part = [name for name in self.queued if name.startswith(f"{job}@")]
        return [*in_part, *filter(None, [job, allocation_job_name(run.name)])]

    def _run_status(self, run: Run) -> RunStatus:
        workspace = self.workspace
        jobs = dict.fromkeys([*self._training_jobs(run), self.graph[export_of(run.name)].job])
        job_state, restarts = state_of_jobs(self.journal, self.queued, [job for job in jobs if job])
        holder = holder_of(workspace.layout.lock(self.graph[checkpoints_of(run.name)].claim))
        state = self._state(run, "running" if holder else job_state)
        status = RunStatus(run.name, state, restarts=restarts, process=holder and holder.description)
        if not isinstance(run, TrainRun):
            return status
        record = read_stage_record(workspace, run.name) if state == "changed" else None
        status.last_step = record.length if record else run.last_step
        status.progress = read_progress(workspace.layout.stage(run.name), status.last_step, with_trend=state != "done")
        since = holder.since if holder else running_since(self.journal, self.queued, self._training_jobs(run))
        if state == "running" and since and has_gone_quiet(run, status.progress, since):
            status.state = "quiet"
        # An experiment may have hundreds of finished arms, and its verdicts say what matters of them.
        if not (run.is_arm and state == "done"):
            status.add_details(workspace, run, self.recipe_arguments)
        return status

    def _state(self, run: Run, job_state: str | None) -> str:
        state = run_state(self.scope.lineage, run)
        if state == "done" and export_damage(self.workspace, run):
            return "damaged"
        if state in ("done", "changed"):
            return state
        if job_state in (None, "failed"):
            if read_divergence(self.workspace.layout.stage(run.name)):
                return "diverged"
            if any(gate.state == "failed" and run.stage in gate.held_back for gate in self.gates.values()):
                return "held back"
        return job_state or ("stopped" if state == "started" else state)

    def notes_on_runs(self) -> list[str]:
        """Sentences on the runs that have left the queue, have changed or are damaged, and on gates and tasks."""
        notes = []
        # Beside a table of other jobs, such a run would seem to be on its way.
        idle = [name for name, status in self.runs.items() if self.queued and status.state in ("to do", "stopped")]
        if dropped := [name for name in idle if self._was_submitted(name)]:
            notes.append(
                f"Submitted, and no longer queued: {', '.join(dropped)}. `midtrain submit` queues what is missing."
            )
        changes_by_stage: dict[str, list[str]] = {}
        for run in self.scope.runs:
            if self.runs[run.name].state == "changed":
                changes_by_stage.setdefault(run.stage, []).extend(run_changes(self.scope.lineage, run))
        for stage, changes in changes_by_stage.items():
            listed = "; ".join(dict.fromkeys(changes))
            notes.append(f"{stage} has changed since it began, and its figures are of that run: {listed}.")
        notes += [f"{run.name}: {damage}" for run in self.scope.runs if (damage := export_damage(self.workspace, run))]
        notes += [collapse_in_words(status) for status in self.runs.values() if status.collapsing_routers]
        notes += notes_on_exports(
            self.scope.lineage, [run for run in self.scope.runs if self.runs[run.name].state == "done"]
        )
        notes += [gate.message for gate in self.gates.values() if gate.message]
        return [*notes, *gates_unknown_to_jobs(self.workspace, self.queued), *task_failures(self.workspace)]

    def _was_submitted(self, name: str) -> bool:
        job = self.graph[export_of(name)].job
        return job is not None and self.journal.folder_of(job).is_dir()

    def snapshot(self) -> Snapshot:
        # Asked before the runs are read, so that the last snapshot has all that happened.
        is_busy = bool(self.queued or holder_of(self.workspace.layout.lock("workdir")))
        return Snapshot(self.runs, [*self.notes_on_runs(), *job_failures(self.journal, self.queued)], is_busy)

    def to_json(self) -> Json:
        workspace = self.workspace
        snapshot = self.snapshot()
        return {
            "workdir": str(workspace.root),
            "sources": {name: source_state(workspace, name).word for name in workspace.recipe.sources},
            "stages": {name: asdict(status) for name, status in snapshot.runs.items()},
            "gates": {name: gate_as_json(gate) for name, gate in self.gates.items()},
            "jobs": {name: {"id": job.id, "state": job.state.lower()} for name, job in self.queued.items()},
            "outdated": outdated_decisions(self.scope.scores),
            "notes": snapshot.notes,
        }

    def show(self) -> None:
        """Prints the results first, so that what goes on now stays on the screen."""
        workspace = self.workspace
        echo(f"workdir: {workspace.root}")
        show_sources(workspace)
        # Which results hold cannot be told without the base and the site's settings.
        with contextlib.suppress(MidtrainError):
            show_doctor_results(passed_jobs(self.scope))
        show_losses(workspace)
        show_outdated_scores(self.scope)
        show_decisions(workspace, outdated_decisions(self.scope.scores))
        show_gates(self.gates)
        show_jobs(self.journal, self.queued)
        show_runs(list(self.runs.values()))
        for note in self.notes_on_runs():
            echo(note)


def gate_as_json(gate: GateState) -> Mapping[str, object]:
    return {"state": gate.state, "checks": [check.model_dump() for check in gate.checks], "held_back": gate.held_back}


def show_sources(workspace: Workspace) -> None:
    rows = []
    sources_by_explanation: dict[str, list[str]] = {}
    for name in workspace.recipe.sources:
        state = source_state(workspace, name)
        row = [name, state.word]
        if manifest := readable_manifest(workspace.layout.source(name)):
            counts = (manifest.documents_in, manifest.documents_kept, manifest.train_tokens, manifest.heldout_tokens)
            row += [f"{count:,}" for count in counts]
        rows.append(row)
        if state.explanation:
            sources_by_explanation.setdefault(state.explanation, []).append(name)
    if rows:
        show_table("Sources", ["source", "state", "documents", "kept", "training tokens", "held-out tokens"], rows, 2)
    for explanation, names in sources_by_explanation.items():
        echo(f"{', '.join(names)}: {explanation}")


def show_outdated_scores(scope: Scope) -> None:
    """Names the scored models that lack a score which the recipe now asks for."""
    try:
        outdated = [str(model) for model in read_scores(scope.workspace) if not scope.scores.is_scored(model)]
    except MidtrainError:
        echo("These scores may be of other texts than the recipe's. That can be told once the sources are prepared.")
        return
    if outdated:
        names = ", ".join(outdated)
        echo(f"The evaluations or the model have changed since these were scored: {names}. `run` scores them.")


def show_status(workspace: Workspace, recipe_arguments: str, as_json: bool) -> None:
    status = Status(workspace, read_queue(Journal(workspace.root)), recipe_arguments)
    if as_json:
        print(json.dumps(status.to_json(), indent=1))
    else:
        status.show()


def follow_status(
    open_workspace: Callable[[], Workspace], recipe_arguments: str, as_json: bool, seconds: float
) -> None:
    """Shows the status, and then what happens until nothing is running or queued, or until Ctrl-C."""

    def look() -> Status:
        workspace = open_workspace()
        return Status(workspace, queued_jobs(Journal(workspace.root)), recipe_arguments)

    def look_again(before: Snapshot) -> Snapshot:
        # Over a week the recipe is edited, files are moved under the reader, and Slurm is away at times.
        try:
            return look().snapshot()
        except Stopped:
            raise
        except (MidtrainError, OSError) as error:
            print(f"The status cannot be read now: {error}", file=sys.stderr)
            return before

    status = look()
    first = status.snapshot()
    with contextlib.suppress(Stopped):
        if as_json:
            follow_as_json(first, look_again, seconds)
        else:
            status.show()
            follow(first, look_again, seconds)
