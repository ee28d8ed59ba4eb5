"""`midtrain job-doctor`, which every task of a doctor job runs: the checks, from the cheapest to the dearest."""

import importlib
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

from data_prep.loader.data_loader import DataLoaderConfig
from data_prep.sandbox.bubblewrap import sandbox_fault
from megatron_ext.checkpoint.record import CheckpointRecord
from megatron_ext.job_specs import CollectivesJob, KernelCheckJob, MicroBatchTooLarge, OutOfMemory, TrainJob, TrialJob
from megatron_ext.launch.slurm import SlurmRank, SlurmRankWorker
from midtrain.graph.memory_budget import MemoryBudget, micro_batch_options, store_budget
from midtrain.graph.setups import DoctorResult, base_of
from midtrain.runners.doctor.orders import Orders
from midtrain.runners.doctor.paths import check_paths
from midtrain.runners.doctor.watchdog import Check, FailureKind, Watchdog
from midtrain.runners.slurm_job import require_gpus
from midtrain.runners.submission import Submission
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.faults import is_passing
from midtrain_common.files import Json, partial_name, remove_folder, write_json
from midtrain_common.locks import gets_past_lock
from recipes.loading.loader import parse_recipe
from slurm.journal import Attempt

PATIENCE = 600
"""Seconds without progress after which a check counts as hung, unless its length depends on the model."""
CAUSE_LENGTH = 600
NETWORK_REMEDY = (
    "Name the cluster's interface in slurm.env, as NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. With NCCL_DEBUG: INFO "
    "there, the log shows what NCCL chose."
)
STORAGE_REMEDY = "Check the workdir's file system and your quota, or move the workdir."
MEMORY_REMEDY = "Lower micro_batch, set recompute: true, or raise parallel.tensor, pipeline or context."

START = Check(
    "start",
    "Each node must see the workdir, slurm.python and the container's image under the login node's paths.",
    PATIENCE,
)
MOUNTS = Check("mounts", "Put them on storage that these nodes share with the login node.", PATIENCE)
CONTAINER_MOUNTS = MOUNTS._replace(
    remedy="If the node has them outside the container, add their folder to slurm.container.mounts. Otherwise put "
    "them on storage that it shares."
)
LOCKS = Check(
    "locks",
    "Put the workdir on a file system whose locks hold across nodes: Lustre mounted with flock, BeeGFS with "
    "tuneUseGlobalFileLocks, GPFS, or NFS without nolock and local_lock.",
    PATIENCE,
)
SANDBOX = Check(
    "sandbox",
    "Install bubblewrap there, in the container too, and ask the site to allow user namespaces; or take out what "
    "runs code.",
    PATIENCE,
)
PACKAGES = Check("packages", "Check the container, or slurm.python and slurm.modules.", PATIENCE)
NETWORK = Check("network", NETWORK_REMEDY, PATIENCE)
COLLECTIVES = Check(
    "collectives", f"Keep off a faulty node with --exclude in slurm.directives. {NETWORK_REMEDY}", PATIENCE
)
KERNELS = Check("kernels", "`backend: torch` and `precision: bf16` need the least of the software.")
TRIAL_CHECKS = {
    check.name: check
    for check in (
        Check("load", "Check the base's files and their storage."),
        Check("steps", "Try another backend or precision, or keep off the node with --exclude in slurm.directives."),
        Check("save", STORAGE_REMEDY),
        Check("resume", STORAGE_REMEDY),
    )
}


class CheckReporter:
    """The `Reporter` of the ranks' jobs. Each report of progress is a move of the watchdog."""

    stop_requested = False

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog

    def echo(self, message: str) -> None:
        if self.watchdog.task.rank == 0:
            print(message, flush=True)

    def progress(self, done: int, total: int, detail: str) -> None:
        if check := TRIAL_CHECKS.get(detail):
            self.watchdog.begin(check)
        else:
            self.watchdog.begin(self.watchdog.check, detail)


def check_locks(path: Path, watchdog: Watchdog) -> None:
    if gets_past_lock(path, holds=watchdog.task.rank == 0, barrier=watchdog.wait_for_all):
        raise MidtrainError(f"it could lock {path} while the job's first task held that lock.")
    watchdog.wait_for_all()


def check_sandbox() -> None:
    if fault := sandbox_fault():
        raise MidtrainError(fault)


def check_packages(names: list[str], task: SlurmRank) -> None:
    try:
        require_gpus(task)
        for name in names:
            importlib.import_module(name)
    except ImportError as error:
        raise MidtrainError(f"{sys.executable} cannot import what the jobs need: {error}.") from None


def check_node(orders: Orders, watchdog: Watchdog) -> None:
    """Makes the checks that need no network. All tasks wait for each one, so that a hang is blamed on its node."""

    def once_per_node(check: Check, make_check: Callable[[], None]) -> None:
        watchdog.begin(check)
        if watchdog.task.local_rank == 0:
            make_check()
        watchdog.wait_for_all()

    watchdog.wait_for_all()
    once_per_node(
        CONTAINER_MOUNTS if orders.in_container else MOUNTS, lambda: check_paths(orders, watchdog.note_progress)
    )
    if watchdog.task.world_size > 1:
        watchdog.begin(LOCKS)
        check_locks(Path(orders.lock), watchdog)
    if orders.needs_sandbox:
        once_per_node(SANDBOX, check_sandbox)
    watchdog.begin(PACKAGES)
    check_packages(orders.packages, watchdog.task)
    watchdog.wait_for_all()


def trial_job(
    workspace: Workspace, run_name: str, num_micro_batches: int, folder: Path, stage_ranks: int = 1, job_ranks: int = 1
) -> TrialJob:
    """The trial of a run, from the weights of its base, saving into `folder`."""
    lineage = Lineage(workspace)
    run = workspace.runs.training[run_name]
    base = workspace.base_named(base_of(lineage, run_name))
    budget = MemoryBudget(lineage.architecture(run_name), run.settings)
    training = TrainJob(
        name=run_name,
        folder=folder,
        parent=base,
        architecture=budget.model,
        keep_optimizer_state=base.has_optimizer_state and lineage.keeps_optimizer_state(run),
        loader_config=DataLoaderConfig(run.settings, run.seed, mixes={}, shards={}, before={}),
        needed_steps=frozenset(),
        tokenizer=None,
        record=CheckpointRecord(stage=run_name),
        micro_batch_options=micro_batch_options(workspace.layout, run, budget, stage_ranks, job_ranks),
    )
    return TrialJob(training, num_micro_batches)


def store_result(name: str, orders: Orders, watchdog: Watchdog, measured: Json) -> None:
    checks = [*watchdog.passed, watchdog.check.name]
    result = DoctorResult(node_list=watchdog.node_list, checks=checks, folders=sorted(orders.all_folders))
    write_json(Path(orders.result), {**result, **measured})
    print(f"{name} passed on {watchdog.node_list}: {', '.join(checks)}.", flush=True)


def check_ranks(workspace: Workspace, name: str, orders: Orders, watchdog: Watchdog) -> None:
    """Makes the checks in which each task is a rank, and stores the result."""
    assert orders.run
    # Beside the stages' folders, which may be on other storage than the rest of the workdir.
    scratch = partial_name(workspace.layout.stage(name))
    trial = trial_job(
        workspace, orders.run, orders.num_micro_batches, scratch, orders.stage_ranks, watchdog.task.world_size
    )
    runtime = trial.training.loader_config.settings.runtime_config()
    reporter = CheckReporter(watchdog)
    watchdog.begin(NETWORK)
    worker = SlurmRankWorker()
    worker.set_up()
    watchdog.begin(COLLECTIVES)
    bus_bandwidth = worker.perform(CollectivesJob(runtime), reporter)
    watchdog.begin(KERNELS)
    if watchdog.task.rank == 0:
        remove_folder(scratch)
        watchdog.scratch = scratch
    reporter.echo(worker.perform(KernelCheckJob(trial.training.architecture, runtime, scratch / "miniature"), reporter))
    trial_result = worker.perform(trial, reporter)
    if watchdog.task.rank == 0:
        remove_folder(scratch)
        settings = trial.training.loader_config.settings
        budget = MemoryBudget(trial.training.architecture, settings, trial_result, watchdog.task.world_size)
        store_budget(workspace.layout, budget)
        store_result(name, orders, watchdog, {"bus_bandwidth": bus_bandwidth, "trial": trial_result})
    # All tasks end together: a minute after the first, srun kills the rest.
    worker.broadcast()


def make_checks(submission: Submission, name: str, orders: Orders, watchdog: Watchdog) -> None:
    is_first = watchdog.task.rank == 0
    if is_first:
        Path(orders.result).unlink(missing_ok=True)
    watchdog.start()
    check_node(orders, watchdog)
    if orders.run:
        workspace = Workspace(parse_recipe(submission.written_recipe(), expand=False))
        with workspace.locked(shared=True) if is_first else nullcontext():
            check_ranks(workspace, name, orders, watchdog)
    elif is_first:
        store_result(name, orders, watchdog, {})
    watchdog.finish()


def report_failure(error: BaseException, orders: Orders, watchdog: Watchdog) -> NoReturn:
    """Ends the job with a message that names the check, the node, the cause and the remedy."""
    kind: FailureKind = "verdict"
    cause = str(error)
    if not isinstance(error, MidtrainError):
        traceback.print_exception(error)
        kind = "crash"
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:CAUSE_LENGTH]
    remedy = MEMORY_REMEDY + orders.memory_note if isinstance(error, OutOfMemory) else watchdog.check.remedy
    where = f"{watchdog.node} (task {watchdog.task.rank})"
    message = f"The check '{watchdog.check.name}' failed on {where}: {cause.rstrip('.')}. {remedy}"
    watchdog.fail(message, "outage" if is_passing(error) else kind)


def run_doctor_job(folder: Path, name: str) -> None:
    attempt = Attempt.current()
    watchdog = Watchdog(attempt, SlurmRank.current(), START)
    orders = Orders.read(folder, name)
    try:
        make_checks(Submission(folder), name, orders, watchdog)
    except MicroBatchTooLarge as error:
        # Like any crash it is requeued, and then takes a smaller size.
        watchdog.fail(str(error), "crash")
    except Stopped:
        attempt.file("paused").touch()
        watchdog.fail(f"It was stopped during the check '{watchdog.check.name}'.", "crash")
    except BaseException as error:
        report_failure(error, orders, watchdog)
