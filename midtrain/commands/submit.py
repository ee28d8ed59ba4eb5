"""`submit` and `cancel`, and the script for `slurm/train.sbatch`."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from midtrain.commands.report import write_report
from midtrain.commands.run import check_unchanged
from midtrain.console import echo, show_table
from midtrain.graph import preflight as checks
from midtrain.graph.evaluate import Evaluator
from midtrain.graph.gates import check_judgeable
from midtrain.runners.cluster_jobs import SOURCE_ACTIONS, JobGraph
from midtrain.runners.submission import RECIPE, Submission, frozen_recipe
from midtrain.workdir.changes import restarting
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.offline import absent_data, stand_in_for_bases
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, NotBuiltYet
from midtrain_common.private_files import sets_slurm_env
from recipes.expand.runs import Run
from recipes.loading.loader import slurm_settings
from slurm import limits, queue
from slurm.environment import write_environment
from slurm.job import Job
from slurm.journal import Journal


def check_and_fetch(workspace: Workspace, steps: Sequence[Run]) -> None:
    lineage = Lineage(workspace)
    for step in steps:
        checks.check_model(lineage, step)
    if not workspace.recipe.tokenizer.train:
        checks.check_vocabulary(workspace)
    workspace.fetch_all()
    workspace.fetch_data_models()
    workspace.fetch_tasks()


def check_what_is_here(workspace: Workspace, steps: Sequence[Run]) -> list[str]:
    """A dry run may be made away from the cluster. Returns what is absent."""
    has_shapes, remarks = stand_in_for_bases(workspace)
    for step in steps if has_shapes else ():
        checks.check_model(Lineage(workspace), step)
    return [*remarks, *absent_data(workspace)]


def check_with_data(workspace: Workspace, steps: Sequence[Run], amend: bool) -> None:
    """What needs the shards. If they are still to be built, a job does this."""
    checks.check_vocabulary(workspace)
    check_judgeable(Evaluator(Lineage(workspace), None), list(steps))
    check_unchanged(workspace, steps, amend)


def has_data(workspace: Workspace) -> bool:
    try:
        return all(workspace.shards(name) for name in workspace.recipe.sources)
    except NotBuiltYet:
        return False


def refuse_while_queued(workspace: Workspace, names: Sequence[str], queued: dict[str, queue.Queued], flag: str) -> None:
    steps = {step.name for step in workspace.steps.with_descendants(names)}
    if busy := [name for name in queued if name.partition("-")[2].partition("@")[0] in steps]:
        raise MidtrainError(f"{flag}: {', '.join(busy)} are in the queue. Run `midtrain cancel` first.")


def freeze(submission: Submission, workspace: Workspace, jobs: Sequence[Job]) -> None:
    """Writes all that the jobs' scripts read. The recipe's copy repeats `slurm.env`, which may hold secrets."""
    is_private = sets_slurm_env(workspace.recipe.written)
    submission.folder.mkdir(0o700 if is_private else 0o777, parents=True, exist_ok=True)
    submission.freeze(workspace)
    if is_private:
        (submission.folder / RECIPE).chmod(0o600)
    for job in jobs:
        write_environment(job, submission.folder)


def write_scripts(workspace: Workspace, jobs: list[Job], label: str) -> dict[Path, Job]:
    submission = Submission(workspace.root / "slurm" / f"{datetime.now():%Y%m%d-%H%M%S-%f}{label}")
    freeze(submission, workspace, jobs)
    for name, build in workspace.builds.items():
        if build.done:
            submission.pin_shards(name, build.shards)
    return {submission.write_script(workspace, job): job for job in jobs}


def missing_jobs(
    workspace: Workspace,
    steps: Sequence[Run],
    queued: dict[str, queue.Queued],
    amend: bool = False,
    blind: bool = False,
    has_cluster: bool = True,
) -> list[Job]:
    largest = limits.largest_array() if has_cluster else None
    jobs = JobGraph(Evaluator(Lineage(workspace), None), steps, largest, blind).missing(amend)
    # Once a source's last job is queued, its earlier ones have run or are queued too.
    begun = {name.removeprefix("shards-") for name in queued if name.startswith("shards-")}
    jobs = [job for job in jobs if job.name not in queued]
    jobs = [job for job in jobs if not (job.arguments[0] in SOURCE_ACTIONS and job.arguments[1] in begun)]
    to_come = {*queued, *(job.name for job in jobs)}
    return [replace(job, after=tuple(dict.fromkeys(name for name in job.after if name in to_come))) for job in jobs]


def submit(workspace: Workspace, names: Sequence[str], dry_run: bool, restart: list[str], amend: bool) -> None:
    steps, journal = workspace.steps.needed_for(names), Journal(workspace.root)
    if dry_run and (restart or amend):
        raise MidtrainError("--dry-run changes no stage, so it does not go with --restart or --amend.")
    slurm_settings(workspace.recipe)
    has_cluster = not dry_run or queue.answers()
    with workspace.locked(shared=True, builds=False), workspace.claim("submit"):
        # The queue first: a job that ends in between is then seen as finished, not as missing.
        queued = queue.queued(journal) if has_cluster else {}
        refuse_while_queued(workspace, restart, queued, "--restart")
        refuse_while_queued(workspace, [step.name for step in steps] * amend, queued, "--amend")
        lacking = check_what_is_here(workspace, steps) if dry_run else []
        if not lacking:
            check_and_fetch(workspace, steps)
        with restarting(workspace, restart):
            if steps and not lacking and has_data(workspace):
                check_with_data(workspace, steps, amend)
            jobs = missing_jobs(workspace, steps, queued, amend, bool(lacking), has_cluster)
            scripts = write_scripts(workspace, jobs, "-dry-run" * dry_run) if jobs else {}
            if scripts and not dry_run:
                limits.check_requests(scripts)
        remark_on_older_recipes(workspace, queued)
        if not scripts:
            waiting = f"{len(queued)} jobs are queued, and the rest" if queued else "every step"
            echo(f"Nothing to submit: {waiting} is done.")
            if not dry_run:
                echo(f"The report is {write_report(Evaluator(Lineage(workspace), None))}")
        elif dry_run:
            rows = [[script.name, waits_for(job)] for script, job in scripts.items()]
            show_table(f"Scripts in {next(iter(scripts)).parent}, in order", ["script", "after"], rows, 2)
            for remark in [
                *lacking,
                *["Until that is mended, these scripts cannot run, and `submit` refuses."] * bool(lacking),
            ]:
                echo(f"Note: {remark}")
        else:
            enqueue(scripts, {name: job.id for name, job in queued.items()}, journal)


def waits_for(job: Job) -> str:
    return ", ".join(job.after[-3:]) + (f" and {len(job.after) - 3} more" if len(job.after) > 3 else "")


def remark_on_older_recipes(workspace: Workspace, queued: dict[str, queue.Queued]) -> None:
    now = frozen_recipe(workspace)
    for folder in {job.script.parent for job in queued.values()}:
        if os.access(folder / RECIPE, os.R_OK) and Submission(folder).written != now:
            echo(f"Note: queued jobs run the recipe as it was, in {folder / RECIPE}. `midtrain cancel` ends them.")


def enqueue(scripts: dict[Path, Job], ids: dict[str, str], journal: Journal) -> None:
    rows = []
    try:
        for script, job in scripts.items():
            journal.begin(job.name)
            ids[job.name] = queue.submit(script, [ids[name] for name in job.after])
            rows.append([job.name, ids[job.name], waits_for(job)])
    except MidtrainError as error:
        raise MidtrainError(
            f"{error}\n{len(rows)} of {len(scripts)} jobs are queued. Submit again for the rest."
        ) from None
    show_table(f"Queued, with logs under {journal.logs}", ["job", "id", "after"], rows, 3)


def check_cluster(workspace: Workspace) -> None:
    """For `doctor`."""
    scripts = write_scripts(workspace, missing_jobs(workspace, workspace.steps.needed_for([]), {}), "-doctor")
    try:
        echo(f"slurm: the cluster accepts each of the {limits.check_requests(scripts)} kinds of job still to run.")
    finally:
        for folder in {script.parent for script in scripts}:
            shutil.rmtree(folder)


def cancel(workspace: Workspace) -> None:
    count = queue.cancel(Journal(workspace.root))
    echo(
        f"Cancelled jobs: {count}. `midtrain submit` goes on from what is saved."
        if count
        else "No job of this run is queued."
    )


def script_for_allocation(workspace: Workspace, stage: str) -> Path:
    """After a requeue, the job finds the recipe and code that it first started with."""
    if not (job_id := os.environ.get("SLURM_JOB_ID")):
        raise MidtrainError("This is for slurm/train.sbatch, under sbatch.")
    steps, journal = workspace.steps.needed_for([stage]), Journal(workspace.root)
    job = Job(f"run-{stage}", ("run", stage), "allocation", slurm_settings(workspace.recipe), workspace.root)
    submission = Submission(workspace.root / "slurm" / f"job-{job_id}")
    queue.slurm("scontrol", "update", f"JobId={job_id}", f"JobName={journal.queue_name(job.name)}")
    if not (script := submission.folder / f"{job.name}.sbatch").is_file():
        with workspace.locked(shared=True, builds=False):
            check_and_fetch(workspace, steps)
            freeze(submission, workspace, [job])
            submission.write_script(workspace, job)
    return script
