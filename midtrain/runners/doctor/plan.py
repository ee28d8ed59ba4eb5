"""Which doctor jobs a submission needs, what they ask Slurm for, and which jobs wait for them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from evals.suite import capabilities_running_code
from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.graph.build import Graph
from midtrain.graph.names import scores_of, training_up_to
from midtrain.graph.setups import (
    DOCTOR,
    Setup,
    cpu_key,
    distinct_setups,
    extra_memory,
    read_result,
    result_path,
    trial_micro_batches,
    trial_nodes,
)
from midtrain.runners.doctor.orders import Orders
from midtrain.runners.doctor.paths import files_for_data_jobs, files_for_ranks, folders_of_workdir
from midtrain.runners.slurm_plan import in_order
from midtrain.scoring.prerequisites import sources_running_code
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import CheckpointRef, TrainRun
from recipes.schema.slurm import DoctorJobs, Slurm, slurm_seconds
from slurm.job import Job
from slurm.queue import QueuedJob

BASE_MINUTES = 20
PARAMETERS_PER_MINUTE = 1e9
"""A job has `BASE_MINUTES`, and more for loading and saving a large model."""
WARNING_SECONDS = 60
"""How long before its time limit a job is told to say where it is stuck."""


def waiting_for(jobs: list[Job], gates: Collection[str], is_held: Callable[[Job], bool]) -> list[Job]:
    """The jobs, with each held one after all `gates`. A gate that it waits for through another job is not added."""
    gates_before: dict[str, set[str]] = {}
    result = []
    for job in jobs:
        passed = {gate for name in job.after for gate in (name, *gates_before.get(name, ())) if gate in gates}
        added = [gate for gate in gates if gate not in passed] if job.name not in gates and is_held(job) else []
        gates_before[job.name] = {*passed, *added}
        result.append(replace(job, after=(*job.after, *added)))
    return in_order(result)


def short_time(usual_time: str, minutes: int) -> str:
    """A time limit of that many minutes, unless the usual one is shorter, which the partition is known to allow."""
    return str(minutes) if 60 * minutes < slurm_seconds(usual_time) else usual_time


def cpu_settings(slurm: Slurm) -> Slurm:
    wishes = slurm.doctor or DoctorJobs()
    time = wishes.time or short_time(slurm.cpu.time or slurm.time, BASE_MINUTES)
    cpu = slurm.cpu.model_copy(update={"time": time, "qos": wishes.qos or slurm.cpu.qos})
    return slurm.model_copy(update={"cpu": cpu})


def trial_settings(slurm: Slurm, nodes: int, parameters: int) -> Slurm:
    wishes = slurm.doctor or DoctorJobs()
    time = wishes.time or short_time(slurm.time, BASE_MINUTES + math.floor(parameters / PARAMETERS_PER_MINUTE))
    warning = min(WARNING_SECONDS, slurm_seconds(time) // 4)
    return slurm.model_copy(update={"nodes": nodes, "time": time, "warning": warning, "qos": wishes.qos or slurm.qos})


class DoctorPlan:
    """The doctor jobs of one submission."""

    def __init__(self, graph: Graph, queued: Mapping[str, QueuedJob]) -> None:
        self.graph = graph
        self.scope = graph.scope
        self.workspace = graph.scope.workspace
        self.queued = queued
        self.awaited: list[str] = []
        """The names of the doctor jobs that are in the queue, or about to be."""
        self._new: list[tuple[Job, Orders]] = []

    def in_front_of(self, jobs: list[Job]) -> list[Job]:
        """The jobs, after the doctor jobs that they still need. Training also waits for the bases' scores.

        A run that has a checkpoint has proven more than either could, and waits for neither.
        """
        trained = {job.name: run for job in jobs if (run := self._run_trained_by(job))}
        starting = {name: run for name, run in trained.items() if not saved_steps(self.scope.layout.stage(run.name))}
        to_come = {*self.queued, *(job.name for job in jobs)}
        base_scores = [
            name for base in self.workspace.runs.bases if (name := scores_of(CheckpointRef(base))) in to_come
        ]
        jobs = waiting_for(jobs, base_scores, lambda job: job.name in starting and job.slurm.wait_for_base_scores)
        if self.scope.has_architectures:
            self._add_jobs([run for run in starting.values() if self.scope.slurm(run.stage).doctor], is_repeated=False)
        # Scoring waits too, since scores from wrong kernels would be stored.
        resumed = trained.keys() - starting.keys()
        jobs = waiting_for(jobs, self.awaited, lambda job: job.kind == "ranks" and job.name not in resumed)
        return [*(job for job, _ in self._new), *jobs]

    def all_jobs(self) -> list[Job]:
        """The doctor jobs of all training runs, whether or not they have passed before."""
        self._add_jobs(self.scope.runs_of(TrainRun), is_repeated=True)
        return [job for job, _ in self._new]

    def write(self, submission: Path) -> None:
        """Writes each new job's orders beside its script."""
        for job, orders in self._new:
            orders.write(submission, job.name)

    def _run_trained_by(self, job: Job) -> TrainRun | None:
        """The run on whose nodes the job trains, or searches for LongRoPE factors."""
        if job.kind != "ranks" or not (node := self.graph[job.name]).resources.stage:
            return None
        return self.workspace.runs.training.get(node.run_name or "")

    def _add_jobs(self, runs: Sequence[TrainRun], is_repeated: bool) -> None:
        if not runs:
            return
        names = {run.name for run in runs}
        setups = [setup for setup in distinct_setups(self.scope) if any(run.name in names for run in setup.runs)]
        for key, job, orders in (self._cpu_job(), *map(self._trial_job, setups)):
            if queued := self.queued.get(job.name):
                if Orders.read(queued.script.parent, job.name).result != orders.result:
                    raise MidtrainError(f"{job.name} is in the queue with other settings. Run `midtrain cancel` first.")
            elif is_repeated or not self._has_passed(key, orders):
                self._new.append((job, orders))
            else:
                continue
            self.awaited.append(job.name)

    def _has_passed(self, key: str, orders: Orders) -> bool:
        """Whether a job with this key has passed, and has looked at all that these orders ask for."""
        if not (result := read_result(self.scope, key)):
            return False
        has_sandbox = "sandbox" in result["checks"] or not orders.needs_sandbox
        return has_sandbox and orders.all_folders <= set(result["folders"])

    @cached_property
    def _files_for_ranks(self) -> dict[str, int]:
        return files_for_ranks(self.workspace)

    def _orders(self, key: str, job: Job, packages: list[str], needs_sandbox: bool) -> Orders:
        return Orders(
            result=str(result_path(self.scope, key)),
            lock=str(self.scope.layout.lock(job.name)),
            files=self._files_for_ranks,
            folders=folders_of_workdir(self.workspace),
            in_container=job.slurm.container is not None,
            packages=packages,
            needs_sandbox=needs_sandbox,
        )

    def _cpu_job(self) -> tuple[str, Job, Orders]:
        """The job that stands for the data jobs, and for the exports that come only after training."""
        key = cpu_key(self.scope)
        job = Job(DOCTOR, "cpu", cpu_settings(self.scope.slurm(None)), is_doctor=True)
        recipe = self.scope.recipe
        unprepared = [name for name in recipe.sources if name not in self.scope.readable_sources]
        runs_code = any(sources_running_code(recipe, unprepared))
        orders = self._orders(key, job, ["torch", "transformers"], runs_code)
        files = orders.files | files_for_data_jobs(self.workspace, unprepared)
        caches = {str(folder.absolute()): False for folder in self.workspace.fetched if folder.is_dir()}
        return key, job, replace(orders, files=files, folders=caches | orders.folders)

    def _trial_job(self, setup: Setup) -> tuple[str, Job, Orders]:
        run = setup.runs[0]
        slurm = self.scope.slurm(run.stage)
        last_model = CheckpointRef(run.name, self.scope.stop_steps.get(run.name))
        self.graph[training_up_to(last_model)].resources.check_ranks(slurm.ranks)
        nodes = trial_nodes(self.scope, run)
        parameters = self.scope.lineage.architecture(run.name).parameters
        job = Job(setup.job, "ranks", trial_settings(slurm, nodes, parameters), is_doctor=True)
        packages = ["torch", *(["wandb"] if any(each.settings.wandb for each in setup.runs) else [])]
        memory_note = ""
        if nodes < slurm.nodes:
            memory_note = (
                f" On the stage's {slurm.nodes} nodes each GPU holds {extra_memory(self.scope, run, nodes) / 1e9:.1f} "
                f"GB less optimizer state. If that may be enough, set slurm.doctor.nodes to {slurm.nodes}."
            )
        orders = replace(
            self._orders(setup.key, job, packages, bool(capabilities_running_code(self.scope.recipe))),
            run=run.name,
            num_micro_batches=trial_micro_batches(run, slurm),
            stage_ranks=slurm.ranks,
            memory_note=memory_note,
        )
        return setup.key, job, orders
