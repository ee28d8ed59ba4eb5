"""`slurm`: what to ask the cluster for. A site file has the same keys."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from recipes.schema.base import ConfigModel, Location, Locations, as_list
from recipes.schema.units import Seconds


def slurm_seconds(text: str) -> int:
    """Slurm's spellings: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise ValueError(f"'{text}' is not a time as Slurm writes one, such as 04:00:00 or 2-00:00:00")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def check_time(text: str) -> str:
    if slurm_seconds(text) < 60:
        raise ValueError("must be a minute or more")
    return text


def matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {what}")
        return text

    return AfterValidator(check)


def check_not_ours(directive: str) -> str:
    """Finding, signalling and requeueing a job depend on these."""
    ours = "job-name|output|error|signal|dependency|array|no-requeue|open-mode|wrap|nodes|ntasks[a-z-]*|time"
    if found := re.search(rf"(?:^|\s)(--(?:{ours})(?![\w-])|-[JoeadNnt])", directive):
        raise ValueError(f"midtrain sets {found[1]} itself. Take it out, and use the keys nodes and time")
    return directive


def as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


Text = Annotated[str, BeforeValidator(as_text)]
Word = Annotated[Text, matching(r"[\w.,:+@-]+", "a name that Slurm takes")]
Time = Annotated[Text, AfterValidator(check_time)]
Directive = Annotated[str, matching(r"--[a-z][^\n\r]*", "one long sbatch option"), AfterValidator(check_not_ours)]
Directives = Annotated[list[Directive], BeforeValidator(as_list)]


class Container(ConfigModel):
    runtime: Literal["pyxis", "apptainer"]
    """How it is started."""
    image: Location
    """Its file or name."""
    mounts: Locations = []
    """Besides the workdir, the current folder, the base and the tokenizer."""


class CpuJobs(ConfigModel):
    """Data tasks, soups and exports. What is left out is as for training."""

    partition: Word | None = None
    """Default: as for training."""
    account: Word | None = None
    """Default: as for training."""
    qos: Word | None = None
    """Default: as for training."""
    time: Time | None = None
    """Default: as for training."""
    cpus: PositiveInt = 8
    """For each job."""
    memory: Word = "32G"
    """For each job."""
    directives: Directives = []
    """More sbatch options for these jobs."""


class Slurm(ConfigModel):
    site: Location | None = None
    """A file of these keys, which the recipe overrides. Default: the variable `MIDTRAIN_SITE`."""
    account: Word | None = None
    """Default: the cluster's."""
    partition: Word | None = None
    """Default: the cluster's."""
    qos: Word | None = None
    """Default: the cluster's."""
    nodes: PositiveInt = 1
    """For training."""
    gpus_per_node: NonNegativeInt = 1
    """One rank for each; 0 means one CPU rank a node. A job that asked for GPUs and finds none fails."""
    cpus_per_rank: PositiveInt = 4
    """As in `--cpus-per-task`."""
    memory: Word | None = None
    """For each node, as in `--mem`."""
    time: Time = "04:00:00"
    """Of one allocation. A longer stage is requeued."""
    warning: Seconds | None = None
    """How long before the limit ranks save: a step and two saves. Default: a quarter of `time`, up to 10min."""
    max_restarts: NonNegativeInt = 3
    """In a row, without progress."""
    directives: Directives = []
    """More sbatch options for jobs with ranks. Those that midtrain sets, such as `--job-name`, are refused."""
    cpu: CpuJobs = CpuJobs()
    array_limit: PositiveInt = 1000
    """The largest job array. The cluster's own limit applies too."""
    modules: Annotated[list[Text], BeforeValidator(as_list)] = []
    """Loaded before each task."""
    env: dict[Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name")], Text] = {}
    """Set inside each task, from a file that only you can read."""
    container: Container | None = None
    """To run every task in."""
    python: Location | None = None
    """Default: the one that submitted, or `python` in a container."""
    tflops: PositiveFloat = 400.0
    """What one GPU sustains, for the plan's estimate."""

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


def known_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Values wait for `plan` and `submit`: they may name variables and files that only the cluster has."""
    Slurm.check_keys(given)
    return given


SlurmKeys = Annotated[dict[str, Any], AfterValidator(known_keys)]
