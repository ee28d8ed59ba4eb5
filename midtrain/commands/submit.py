"""`midtrain submit` and `midtrain cancel`, and the script that `slurm/train.sbatch` runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from midtrain.console import echo, show_table
from midtrain.graph import preflight
from midtrain.graph.build import Graph, build_graph
from midtrain.graph.node import RunContext
from midtrain.graph.scope import Scope
from midtrain.runners.diverged_runs import left_out_in_words
from midtrain.runners.doctor.plan import DoctorPlan
from midtrain.runners.execution import Execution
from midtrain.runners.local import run_closing_nodes
from midtrain.runners.notify import LocalNotifier
from midtrain.runners.queued_gates import gates_unknown_to_jobs
from midtrain.runners.queued_stages import refuse_while_queued
from midtrain.runners.slurm_plan import allocation_job_name, missing_jobs
from midtrain.runners.submission import Submission, frozen_recipe
from midtrain.scoring.prerequisites import missing_images
from midtrain.workdir.offline import absent_data, absent_weights, stand_in_for_bases, unfetched_data
from midtrain.workdir.steering.restarting import restarting
from midtrain.workdir.workspace import CLAIM_TIMEOUT, Workspace
from midtrain_common.errors import Diverged, MidtrainError
from recipes.loading.loader import slurm_settings
from slurm import feeder, limits, queue
from slurm.backlog import FEEDER
from slurm.commands import slurm
from slurm.job import Job
from slurm.journal import Journal
from slurm.queue import QueuedJob

NAMES_SHOWN = 3
"""How many of the jobs that a job waits for are named in a table."""


def submit(workspace: Workspace, stages: Sequence[str], restart: Sequence[str], amend: bool) -> None:
    """Queues the jobs that the named stages still need, or that all stages need if none is named."""
    workspace.expect_changes(restart, amend)
    submit_scope(Scope.for_stages(workspace, stages, amend), restart)


def submit_scope(scope: Scope, restart: Sequence[str] = ()) -> None:
    workspace = scope.workspace
    scope.slurm(None)
    journal = Journal(workspace.root)
    with workspace.locked(shared=True), workspace.claim("submit"):
        # The queue is read first: a job that ends in between is then seen as finished, and not as missing.
        queued = queue.queued(journal)
        refuse_while_queued(workspace, restart, queued, "--restart")
        if scope.amend:
            refuse_while_queued(workspace, [run.name for run in scope.runs], queued, "--amend")
        notifier = LocalNotifier(workspace)
        renew_notify(workspace, queued)
        if messages := gates_unknown_to_jobs(workspace, queued):
            raise MidtrainError("\n".join(messages))
        graph = build_graph(scope)
        scripts = {}
        with restarting(workspace, restart):
            preflight.check_recipe(scope, graph)
            workspace.fetch_all()
            execution = Execution(graph, RunContext(graph.nodes, claim_timeout=CLAIM_TIMEOUT), notifier)
            jobs = missing_jobs(
                graph, queued, limits.largest_array(), lambda node: execution.run([node]), limits.most_elements()
            )
            divergence = left_out_in_words(graph, {*queued, *(job.name for job in jobs)})
            doctor = DoctorPlan(graph, queued)
            if jobs := doctor.in_front_of(jobs):
                submission = Submission.new(workspace)
                scripts = submission.write(scope, jobs)
                doctor.write(submission.folder)
                submission.save_prepared_shards(workspace)
                limits.check_requests(scripts)
        note_older_recipes(workspace, queued)
        if scripts:
            enqueue(scripts, queued, journal)
            for note in missing_images(workspace.recipe):
                echo(f"Note: {note}")
        elif not divergence:
            echo(nothing_to_submit(queued, execution.is_held_back))
        if not scripts or execution.is_held_back:
            echo(f"The report is {run_closing_nodes(graph, notifier)}")
        forget_mended_gates(graph, queued, journal)
    for node in graph:
        notifier.catch_up(node)
    notifier.send_left_over()
    if divergence and execution.is_held_back:
        echo(divergence)
    execution.raise_if_held_back()
    if divergence:
        raise Diverged(divergence)


def renew_notify(workspace: Workspace, queued: dict[str, QueuedJob]) -> None:
    """Gives the present `notify` to this user's queued jobs, which may have days to run."""
    for submission in map(Submission, {job.script.parent for job in queued.values()}):
        if submission.recipe_path.is_file() and submission.recipe_path.stat().st_uid == os.getuid():
            submission.write_notify(workspace)


def forget_mended_gates(graph: Graph, queued: dict[str, QueuedJob], journal: Journal) -> None:
    """Files away the failure of a job whose gate has been relaxed since, which `status` would go on showing."""
    for name, nodes in graph.nodes_by_job().items():
        attempt = journal.latest(name)
        is_held = attempt and attempt.file("held").exists()
        if is_held and name not in queued and not any(node.why_held_back() for node in nodes):
            journal.begin(name)


def write_scripts_only(workspace: Workspace, stages: Sequence[str]) -> None:
    """`submit --dry-run`: writes the scripts that `submit` would queue, and fetches what they read.

    It changes no source and no stage. It works without a cluster, and without the base or the data.
    """
    slurm_settings(workspace.recipe)
    has_cluster = queue.answers()
    queued = queue.queued(Journal(workspace.root)) if has_cluster else {}
    has_architectures, absences = stand_in_for_bases(workspace)
    absences += absent_data(workspace)
    if not absences:
        absences = absent_weights(workspace)
    scope = Scope.for_stages(workspace, stages, offline=bool(absences))
    scope.has_architectures = has_architectures
    graph = build_graph(scope)
    if has_architectures:
        preflight.check_recipe(scope, graph)
    if not absences:
        with workspace.locked(shared=True):
            workspace.fetch_all()
        if workspace.has_all_data():
            preflight.check_data(graph)
            preflight.check_workdir(scope, graph.nodes)
    largest_array, most_elements = (limits.largest_array(), limits.most_elements()) if has_cluster else (None, None)
    jobs = missing_jobs(graph, queued, largest_array, lambda _node: None, most_elements)
    doctor = DoctorPlan(graph, queued)
    jobs = doctor.in_front_of(jobs)
    note_older_recipes(workspace, queued)
    failed_gates = [reason for node in graph if (reason := node.why_held_back())]
    for note in (*gates_unknown_to_jobs(workspace, queued), *failed_gates):
        echo(f"Note: {note}")
    if divergence := left_out_in_words(graph, {*queued, *(job.name for job in jobs)}):
        echo(f"Note: {divergence}")
    if not jobs:
        if not divergence:
            echo(nothing_to_submit(queued, bool(failed_gates)))
        return
    submission = Submission.new(workspace, "-dry-run")
    scripts = submission.write(scope, jobs)
    doctor.write(submission.folder)
    submission.save_prepared_shards(workspace)
    rows = [[script.name, waits_for(job)] for script, job in scripts.items()]
    show_table(f"Scripts in {submission.folder}, in order", ["script", "after"], rows, 2)
    for note in (*missing_images(workspace.recipe), *unfetched_data(workspace), *absences):
        echo(f"Note: {note}")
    if absences:
        echo("Note: Until that is mended, these scripts cannot run, and `submit` refuses.")


def nothing_to_submit(queued: dict[str, QueuedJob], is_held_back: bool) -> str:
    if is_held_back:
        return "Nothing to submit: a gate has failed, and all that does not wait for it is done or queued."
    if queued:
        return f"Nothing to submit: {len(queued)} jobs are queued, and the rest is done."
    return "Nothing to submit: every step is done."


def waits_for(job: Job) -> str:
    names = ", ".join(job.after[-NAMES_SHOWN:])
    return f"{names} and {len(job.after) - NAMES_SHOWN} more" if len(job.after) > NAMES_SHOWN else names


def note_older_recipes(workspace: Workspace, queued: dict[str, QueuedJob]) -> None:
    """Says so if queued jobs were submitted with another recipe than the present one."""
    for folder in {job.script.parent for job in queued.values()}:
        submission = Submission(folder)
        if os.access(submission.recipe_path, os.R_OK) and submission.written_recipe() != frozen_recipe(workspace):
            echo(
                f"Note: queued jobs run the recipe as it was, in {submission.recipe_path}. `midtrain cancel` ends them."
            )


def enqueue(scripts: dict[Path, Job], queued: dict[str, QueuedJob], journal: Journal) -> None:
    """Submits the scripts, each after the jobs that it waits for, and lists them."""
    ids = feeder.enqueue(scripts, queued, journal)
    if rows := [[job.name, ids[job.name], waits_for(job)] for job in scripts.values() if job.name in ids]:
        show_table(f"Queued, with logs under {journal.logs}", ["job", "id", "after"], rows, 3)
    if waiting := len(scripts) - len(ids):
        echo(f"The queue is full, and {waiting} jobs wait for room. The job '{FEEDER}' queues them as others end.")


def cancel(workspace: Workspace) -> None:
    if count := queue.cancel(Journal(workspace.root)):
        echo(f"Cancelled jobs: {count}. `midtrain submit` goes on from what is saved.")
    else:
        echo("No job of this run is queued.")


def script_for_allocation(workspace: Workspace, stage: str) -> Path:
    """The script that runs a stage inside the present allocation. A requeued job gets the one that it began with."""
    if not (job_id := os.environ.get("SLURM_JOB_ID")):
        raise MidtrainError("This is for slurm/train.sbatch, under sbatch.")
    scope = Scope.for_stages(workspace, [stage])
    job = Job(allocation_job_name(stage), "allocation", scope.slurm(None), run_name=stage)
    if job.slurm.gpus_per_node and job.slurm.gpu_request != "none" and not os.environ.get("SLURM_GPUS_ON_NODE"):
        raise MidtrainError(
            "This allocation has no GPUs. Give sbatch --gpus-per-node. If the cluster does not schedule GPUs, set "
            "slurm.gpu_request to none and slurm.gpus_per_node. To train on CPUs, set slurm.gpus_per_node to 0."
        )
    submission = Submission(workspace.layout.submission(f"job-{job_id}"))
    slurm("scontrol", "update", f"JobId={job_id}", f"JobName={Journal(workspace.root).queue_name(job.name)}")
    if not submission.script_path(job.name).is_file():
        with workspace.locked(shared=True):
            preflight.check_recipe(scope, build_graph(scope))
            workspace.fetch_all()
            submission.write(scope, [job])
    return submission.script_path(job.name)
