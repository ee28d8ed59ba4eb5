"""A recipe's distinct training set-ups, each of which one doctor job proves, and the stored results of those jobs."""

import math
from dataclasses import dataclass, field, fields
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from megatron_ext.config.pipeline import peak_in_flight
from megatron_ext.config.sizes import ModelSizes
from megatron_ext.job_specs import TrialResult
from midtrain.graph.estimates import memory_per_gpu, micro_batches_per_rank, state_memory
from midtrain.graph.memory_budget import MemoryBudget
from midtrain.graph.scope import Scope
from midtrain.workdir.lineage import Lineage
from midtrain_common.files import Json, digest, file_digest, file_stamps, read_json
from midtrain_common.installation import ROOT
from recipes.expand.runs import TrainRun
from recipes.schema.slurm import Slurm

DOCTOR = "doctor"
"""The name of the job that checks a CPU node. Those of the set-ups are `doctor-STAGE`."""
EXTRA_MEMORY = 0.1
"""How much more memory a GPU may need in a doctor job than in its stage, whose optimizer state has more shards."""
MICRO_BATCHES_PER_STAGE = 16
"""For each pipeline stage, the most micro-batches in a step of a trial. More would only make it longer."""
KERNEL_PACKAGES = ("torch", "megatron-core", "transformer-engine", "apex")
SCHEDULING_KEYS = {
    *("site", "account", "qos", "time", "warning", "max_restarts", "max_outage_restarts", "max_queued", "array_limit"),
    *("doctor", "wait_for_base_scores", "tflops", "gpu_memory"),
}
"""The keys under `slurm` that do not decide where or how a job runs."""


class DoctorResult(TypedDict):
    """The content of `doctor/KEY.json`, which a doctor job writes once all of its checks have passed."""

    node_list: str
    checks: list[str]
    folders: list[str]
    """The folders in which the job found all files."""
    bus_bandwidth: NotRequired[float | None]
    trial: NotRequired[TrialResult]


def result_path(scope: Scope, key: str) -> Path:
    return scope.layout.doctor / f"{key}.json"


def read_result(scope: Scope, key: str) -> DoctorResult | None:
    path = result_path(scope, key)
    return cast(DoctorResult, read_json(path)) if path.is_file() else None


def installed_versions() -> dict[str, str]:
    return {package.name.replace("_", "-"): package.version for package in metadata.distributions()}


@cache
def installation_digest() -> str:
    """A digest of the code that the ranks run, as this interpreter has it."""
    files = sorted((ROOT / "megatron_ext").rglob("*.py"))
    versions = installed_versions()
    return digest([list(map(file_digest, files)), [versions.get(name) for name in KERNEL_PACKAGES]])


def site_definition(slurm: Slurm, ignored_keys: set[str]) -> Json:
    """What decides the nodes and the software of a job with these settings."""
    programs = [slurm.python, slurm.container.image if slurm.container else None]
    settings = slurm.model_dump(mode="json") | {"cpu": slurm.cpu.model_dump(mode="json", exclude=SCHEDULING_KEYS)}
    return {
        "slurm": {key: value for key, value in settings.items() if key not in SCHEDULING_KEYS | ignored_keys},
        "programs": file_stamps(filter(None, programs)),
        "installation": installation_digest(),
    }


def cpu_key(scope: Scope) -> str:
    """The key of the result of the job that checks a CPU node."""
    return digest(site_definition(scope.slurm(None), {"nodes", "gpus_per_node", "cpus_per_rank", "directives"}))


def base_of(lineage: Lineage, name: str) -> str:
    """The base that the named run descends from. Its weights stand in for those of a parent that is yet to be made."""
    return base_of(lineage, run.origins[0].name) if (run := lineage.runs.get(name)) else name


def trial_micro_batches(run: TrainRun, slurm: Slurm) -> int:
    """The micro-batches of one data-parallel rank in a step of the run's trial: as in the run, up to a limit."""
    settings = run.settings
    in_stage = micro_batches_per_rank(settings, slurm.ranks)
    return min(in_stage, MICRO_BATCHES_PER_STAGE * settings.micro_batch_group)


def extra_memory(scope: Scope, run: TrainRun, nodes: int) -> float:
    """The bytes of optimizer state that a GPU holds on that many nodes, beyond what it holds in the run itself."""
    slurm = scope.slurm(run.stage)
    model = scope.lineage.architecture(run.name)
    on_fewer = state_memory(model, run.settings, nodes * slurm.ranks_per_node)
    return on_fewer - state_memory(model, run.settings, slurm.ranks)


def trial_nodes(scope: Scope, run: TrainRun) -> int:
    """The fewest nodes that hold whole copies of the model, use the network, and need about the run's memory."""
    slurm = scope.slurm(run.stage)
    model = scope.lineage.architecture(run.name)
    nodes_per_copy = math.lcm(slurm.ranks_per_node, run.settings.parallel.ranks) // slurm.ranks_per_node
    memory = memory_per_gpu(model, run.settings, slurm.ranks)

    def is_enough(nodes: int) -> bool:
        if slurm.doctor and slurm.doctor.nodes:
            return nodes >= slurm.doctor.nodes
        return nodes >= 2 and extra_memory(scope, run, nodes) <= EXTRA_MEMORY * memory

    return next(filter(is_enough, range(nodes_per_copy, slurm.nodes, nodes_per_copy)), slurm.nodes)


def setup_key(scope: Scope, run: TrainRun) -> str:
    """A digest of all that the result of the run's doctor job depends on. Seeds, mixes and rates do not count."""
    slurm = scope.slurm(run.stage)
    settings = run.settings
    model = scope.lineage.architecture(run.name)
    # Neither of these is final before a tokenizer is trained or LongRoPE's factors are found.
    unsettled = {"vocab_size"} if scope.recipe.tokenizer.train else set()
    rope_types = {layer_type: rope["rope_type"] for layer_type, rope in model.ropes.items()}
    return digest(
        {
            "base": scope.recipe.all_bases[base_of(scope.lineage, run.name)].model_dump(mode="json"),
            "sizes": [repr(getattr(model, size.name)) for size in fields(ModelSizes) if size.name not in unsettled],
            "rope": rope_types,
            "runtime": settings.runtime_config().model_dump(mode="json", exclude={"timeout", "peak_tflops"}),
            "sequences": [settings.seq_len, settings.mask_documents],
            "in flight": peak_in_flight(settings, 0, trial_micro_batches(run, slurm), [1] * settings.parallel.virtual),
            "nodes": trial_nodes(scope, run),
            "site": site_definition(slurm, {"nodes", "cpu"}),
        }
    )


@dataclass(frozen=True)
class Setup:
    """The training runs that one doctor job stands for. It tries the first."""

    job: str
    key: str
    runs: list[TrainRun] = field(default_factory=list)


def distinct_setups(scope: Scope) -> list[Setup]:
    """The set-ups of the scope's training runs, in order. Each job is named after the first stage that has it."""
    by_key: dict[str, Setup] = {}
    for run in scope.runs_of(TrainRun):
        key = setup_key(scope, run)
        if key not in by_key:
            is_taken = any(setup.runs[0].stage == run.stage for setup in by_key.values())
            by_key[key] = Setup(f"{DOCTOR}-{run.name if is_taken else run.stage}", key)
        by_key[key].runs.append(run)
    return list(by_key.values())


def memory_budget(scope: Scope, run: TrainRun) -> MemoryBudget:
    """The run's memory, by what a doctor job measured if one has tried its set-up."""
    model = scope.lineage.architecture(run.name)
    if not scope.layout.doctor.is_dir() or not (result := read_result(scope, setup_key(scope, run))):
        return MemoryBudget(model, run.settings)
    trial_ranks = trial_nodes(scope, run) * scope.slurm(run.stage).ranks_per_node
    return MemoryBudget(model, run.settings, result["trial"], trial_ranks)


def passed_jobs(scope: Scope) -> dict[str, Json]:
    """The stored results that hold for the recipe as it is now, by the names of their jobs."""
    if not scope.layout.doctor.is_dir():
        return {}
    keys = {DOCTOR: cpu_key(scope)} | {setup.job: setup.key for setup in distinct_setups(scope)}
    return {name: dict(result) for name, key in keys.items() if (result := read_result(scope, key))}
