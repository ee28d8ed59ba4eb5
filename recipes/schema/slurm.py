"""`slurm`: what to ask the cluster for. A site file has the same keys."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    WithJsonSchema,
    model_validator,
)

from recipes.schema.base import TYPE_NAME, ConfigModel, Location, as_list
from recipes.schema.container import Container
from recipes.schema.training import parse_switch
from recipes.schema.units import Seconds


def slurm_seconds(text: str) -> int:
    """Returns the seconds in a time limit, in any of Slurm's spellings: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(?P<days>\d+)-)?(?P<clock>\d+(?::\d+){0,2})", text)
    if not match:
        raise ValueError(f"'{text}' is not a time as Slurm writes one, such as 04:00:00 or 2-00:00:00")
    parts = [int(part) for part in match["clock"].split(":")]
    units = (3600, 60, 1) if match["days"] or len(parts) == 3 else (60, 1)
    return int(match["days"] or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def check_time(text: str) -> str:
    if slurm_seconds(text) < 60:
        raise ValueError("must be a minute or more")
    return text


def matching(pattern: str, description: str) -> AfterValidator:
    """Returns a validator for text that matches `pattern`. Its error says that the text is not `description`."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {description}")
        return text

    return AfterValidator(check)


def check_not_reserved(directive: str) -> str:
    """Refuses the sbatch options that midtrain sets, since finding, signalling and requeueing a job depend on them."""
    reserved = "job-name|output|error|signal|dependency|array|no-requeue|open-mode|wrap|nodes|ntasks[a-z-]*|time"
    if match := re.search(rf"(?:^|\s)(--(?:{reserved})(?![\w-])|-[JoeadNnt])", directive):
        raise ValueError(f"midtrain sets {match[1]} itself. Take it out, and use the keys nodes and time")
    return directive


def number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


# YAML reads `account: 123` as a number and `DEBUG: true` as a boolean, and both are meant as text.
Text = Annotated[
    str, BeforeValidator(number_as_text), WithJsonSchema({TYPE_NAME: "string", "type": ["string", "number", "boolean"]})
]
Word = Annotated[Text, matching(r"[\w.,:+@-]+", "a name that Slurm takes")]
Time = Annotated[
    Text,
    AfterValidator(check_time),
    WithJsonSchema({TYPE_NAME: "Slurm time", "type": ["string", "integer"], "pattern": r"^(\d+-)?\d+(:\d+){0,2}$"}),
]
Directive = Annotated[str, matching(r"--[a-z][^\n\r]*", "one long sbatch option"), AfterValidator(check_not_reserved)]
Directives = Annotated[list[Directive], BeforeValidator(as_list)]


class CpuJobs(ConfigModel):
    """The resources of the jobs that need no GPU: data preparation, exports, and soups that are not `greedy`."""

    partition: Word | None = None
    """The Slurm partition of jobs that need no GPU. Default: `slurm.partition`."""
    account: Word | None = None
    """The Slurm account that jobs with no GPU are charged to. Default: `slurm.account`."""
    qos: Word | None = None
    """The Slurm quality of service of jobs that need no GPU. Default: `slurm.qos`."""
    time: Time | None = None
    """The time limit of one allocation of a job that needs no GPU. Default: `slurm.time`."""
    cpus: PositiveInt = 8
    """The number of CPU cores for each job that needs no GPU."""
    memory: Word | None = "32G"
    """The memory for each job that needs no GPU, written as for sbatch's `--mem`. In a site file, `null` leaves it to
    the cluster."""
    memory_per_cpu: Word | None = None
    """The memory for each core of a job that needs no GPU, written as for sbatch's `--mem-per-cpu`. It is asked for in
    place of `slurm.cpu.memory`."""
    directives: Directives = []
    """Further sbatch options for jobs that need no GPU, each in its long form, such as `--constraint=icelake`."""


class DoctorJobs(ConfigModel):
    """The short jobs that prove the cluster's set-up before training."""

    time: Time | None = None
    """The time limit of a doctor job. Default: 20 minutes and one more for each billion parameters, up to
    `slurm.time`."""
    nodes: PositiveInt | None = None
    """The number of nodes of a doctor job, up to the stage's own. Default: the fewest on which a GPU needs at most a
    tenth more memory than in the stage, and at least two if the stage has as many."""
    qos: Word | None = None
    """The Slurm quality of service of the doctor jobs, such as a site's debug queue. Default: that of the jobs they
    stand for."""


class Slurm(ConfigModel):
    """The resources and environment of the jobs that `submit` queues."""

    site: Location | None = None
    """The path of a YAML file that holds a cluster's values for these keys. The recipe's own values override it.
    Default: the environment variable `MIDTRAIN_SITE`."""
    account: Word | None = None
    """The Slurm account that jobs are charged to. Default: the cluster's default."""
    partition: Word | None = None
    """The Slurm partition that jobs are queued in. Default: the cluster's default."""
    qos: Word | None = None
    """The Slurm quality of service that jobs ask for. Default: the cluster's default."""
    nodes: PositiveInt = 1
    """The number of nodes that a training job asks for."""
    gpus_per_node: NonNegativeInt = 1
    """The number of GPUs on each node, with one rank for each. 0 runs one CPU rank on each node. With any other number,
    a job that finds fewer GPUs fails."""
    gpu_request: Literal["gpus-per-node", "gres", "none"] = "gpus-per-node"
    """The sbatch option that asks for the GPUs. With `none`, for a cluster that does not schedule GPUs, jobs with ranks
    ask for whole nodes and use the GPUs that they find there."""
    cpus_per_rank: PositiveInt = 4
    """The number of CPU cores for each rank (sbatch's `--cpus-per-task`)."""
    memory: Word | None = None
    """The memory on each node of a job with ranks, written as for sbatch's `--mem`. Default: the cluster's default."""
    memory_per_cpu: Word | None = None
    """The memory for each core of a job with ranks, written as for sbatch's `--mem-per-cpu`. It is asked for in place
    of `slurm.memory`."""
    time: Time = "04:00:00"
    """The time limit of one allocation. A stage that needs longer saves a checkpoint and is requeued."""
    warning: Seconds | None = None
    """How long before the time limit the ranks are told to save and stop. It must cover one step and two saves. Jobs
    under `cpu` always take the default. Default: a quarter of `time`, up to 10min."""
    max_restarts: NonNegativeInt = 3
    """How many times in a row a job is restarted without making progress before it gives up."""
    max_outage_restarts: NonNegativeInt = 30
    """How many times in a row a job is restarted after a passing fault of storage or the network. The wait doubles from
    four minutes up to an hour, so 30 restarts outlast a day. They do not count toward `max_restarts`."""
    max_queued: Annotated[int, Field(ge=2)] | None = None
    """The most jobs of this workdir in Slurm's queue at a time, counting each array element. The others are queued as
    room is made. Default: as many as sbatch accepts."""
    doctor: Annotated[DoctorJobs | None, BeforeValidator(parse_switch)] = DoctorJobs()
    """The short jobs that `submit` puts in front of training, to prove the mounts, locks, collectives, kernels, memory
    and checkpoints. `false` goes without them."""
    wait_for_base_scores: bool = True
    """Whether the first training job waits until the base is scored, so that a broken evaluation shows before the
    GPU-hours are spent."""
    directives: Directives = []
    """Further sbatch options for jobs with ranks, each in its long form, such as `--exclusive`. Those that midtrain
    sets, such as `--job-name`, are refused."""
    cpu: CpuJobs = CpuJobs()
    """The resources of the jobs that need no GPU: data preparation, exports, and soups that are not `greedy`."""
    array_limit: PositiveInt = 1000
    """The most elements in one job array of data preparation. With fewer elements, each does more of the work. The
    cluster's own limit applies too."""
    modules: Annotated[list[Text], BeforeValidator(as_list)] = []
    """The environment modules that are loaded before each task starts."""
    env: dict[Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name")], Text] = {}
    """Environment variables that are set inside each task. Their values are passed in a file that only you can read, so
    they may be secrets."""
    container: Container | None = None
    """A container that every task runs in. Without it, tasks run directly on the nodes."""
    python: Location | None = None
    """The Python interpreter that tasks run. Default: the one that ran `submit`, or `python` in a container."""
    tflops: PositiveFloat = 400.0
    """The TFLOP/s that one GPU is assumed to sustain. It is used only for the estimate of time that `plan` prints."""
    gpu_memory: PositiveFloat = 80.0
    """The gigabytes that one GPU is assumed to have, until a doctor job has seen one. It is used only for the
    micro-batch and the layout that `plan` prints."""

    @property
    def ranks_per_node(self) -> int:
        return self.gpus_per_node or 1

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @model_validator(mode="after")
    def warning_comes_in_time(self) -> Self:
        # Slurm may warn up to a minute early, and takes no more than 65,535 seconds.
        if self.warning and self.warning > min(slurm_seconds(self.time) - 60, 65_535):
            raise ValueError("warning must be at least a minute shorter than time, and under 18 hours")
        return self


def check_slurm_keys(given: dict[str, Any]) -> dict[str, Any]:
    Slurm.check_keys(given)
    return given


SlurmKeys = Annotated[dict[str, Any], AfterValidator(check_slurm_keys)]
"""A `slurm` section of which only the keys are checked on loading.

Its values may name variables and files that only the cluster has. `slurm_settings` makes a `Slurm` of them.
"""
