"""The steps that stages expand into."""

from dataclasses import dataclass

from recipes.expand.arms import Arm
from recipes.schema.experiments import Sft
from recipes.schema.stages import ExperimentStage, SoupStage, SweepStage, TrainStage

BASE = "base"


@dataclass(frozen=True)
class CheckpointRef:
    """A model that a step starts from: a base, the end of another step, or one of its checkpoints."""

    name: str
    step: int | None = None

    def __str__(self) -> str:
        return self.name if self.step is None else f"{self.name}@step-{self.step}"


@dataclass(frozen=True)
class TrainRun:
    name: str
    stage: str
    settings: TrainStage
    seed: int
    parent: CheckpointRef
    group: str
    """The name that it shares with its other seeds."""
    is_arm: bool = False
    """Of an experiment. Outside an integration test, it keeps its checkpoints only if another step needs them."""
    sft: Sft | None = None
    """An SFT probe starts from its parent's export, and reads the same batches whatever that parent has read."""

    @property
    def origins(self) -> tuple[CheckpointRef, ...]:
        return (self.parent,)

    @property
    def last_step(self) -> int:
        return self.settings.steps


@dataclass(frozen=True)
class SoupRun:
    name: str
    stage: str
    settings: SoupStage
    origins: tuple[CheckpointRef, ...]

    last_step = 0

    @property
    def group(self) -> str:
        return self.name


Run = TrainRun | SoupRun


@dataclass(frozen=True)
class Experiment:
    name: str
    settings: ExperimentStage | SweepStage
    arms: list[Arm]
    """The control comes first."""
    runs: dict[str, list[list[TrainRun]]]
    """By the model that they start from: for each arm, its seeds."""

    @property
    def steps(self) -> list[TrainRun]:
        return [step for arms in self.runs.values() for seeds in arms for step in seeds]

    @property
    def all_runs(self) -> list[TrainRun]:
        return self.steps

    def judged(self, step: TrainRun) -> str:
        """The step whose model stands for this one's."""
        return sft_name(self.settings.judge_after, CheckpointRef(step.name)) if self.settings.judge_after else step.name


def as_name(reference: str) -> str:
    """`pretrain@50%`, as part of a folder's name."""
    return reference.replace("@", "-").replace("%", "").replace(" ", "")


def sft_name(stage: str, parent: CheckpointRef) -> str:
    return f"{stage}-{as_name(str(parent))}"
