"""The runs that a recipe's stages expand into. A run makes one model, in the folder `stages/NAME`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from midtrain_common.files import Json
from recipes.schema.evals import Gate
from recipes.schema.experiments import Arm
from recipes.schema.probes import ProbeDesign
from recipes.schema.published import PublishedBranch
from recipes.schema.stages import Branch, ExperimentStage, PickStage, SoupStage, SweepStage, TrainStage
from recipes.schema.training import RuntimeConfig

NOT_DEFINING = {
    *RuntimeConfig.model_fields,
    *("save_every", "keep_checkpoints", "eval_every", "tasks_every", "divergence", "profile", "wandb", "gate", "slurm"),
} - {"precision"}
"""The keys of a training stage that alter no result."""
STORED_RESOLVED = {"tokens", "followed", "lr", "parent", "seeds", "mix"}
"""The keys of a training stage that its record holds in another form than the recipe's."""

HasOptimizerState = Callable[[str], bool]
"""Tells whether the base or run with that name has Adam's moments."""


@dataclass(frozen=True)
class CheckpointRef:
    """Names a model: a base or the end of a run, or with `step` a checkpoint along a run."""

    name: str
    step: int | None = None

    def __str__(self) -> str:
        return self.name if self.step is None else f"{self.name}@step-{self.step}"


@dataclass(frozen=True, kw_only=True)
class Run(ABC):
    """What the rest of midtrain may ask of any kind of run. Each kind overrides the answers that differ."""

    KIND: ClassVar[str]
    """Its `kind` in the output of `plan --json`."""

    name: str
    stage: str
    """The name of the recipe's stage that it was expanded from."""
    group: str
    """The name that it shares with its other seeds."""
    origins: tuple[CheckpointRef, ...]
    """The models that it starts from. The first one gives it the precision, unless it sets its own."""
    seed: int = 0
    is_arm: bool = False
    """Whether it belongs to an experiment, whose arms are reported by their verdicts and not one by one."""

    @property
    @abstractmethod
    def label(self) -> str:
        """The word for its kind in the report and in messages."""

    @property
    @abstractmethod
    def last_step(self) -> int:
        """The optimizer step that names its final checkpoint."""

    @abstractmethod
    def definition(self, has_optimizer_state: HasOptimizerState, without_defaults: bool) -> Json:
        """The settings that decide its result, apart from its mix. A started run is held to them."""

    @property
    def tokens(self) -> int:
        """How many tokens it trains on."""
        return 0

    @property
    def precision(self) -> str | None:
        """The precision of its export, or None for that of its first origin."""
        return None

    @property
    def gate(self) -> Gate | None:
        """The thresholds that it must meet before another run starts from it."""
        return None

    @property
    def starts_from_export(self) -> bool:
        """Whether it loads its origin's Hugging Face export, and not the fp32 checkpoint."""
        return False

    @property
    def needs_origin_scores(self) -> bool:
        """Whether its results are read against its origin's, even if that is only a checkpoint along a run."""
        return False

    @property
    def follows_parent_mix(self) -> bool:
        """Whether its mix follows from its name and its parent's mix, so that no recipe can change it alone."""
        return False

    @property
    def moment_origins(self) -> tuple[CheckpointRef, ...]:
        """The origins one of which passes Adam's moments on to it. Empty if it computes its own."""
        return ()

    def baseline(self, baseline_of: Callable[[str], CheckpointRef | None]) -> CheckpointRef:
        """The model that its scores are compared with. `baseline_of` gives that of another run, by name."""
        return self.origins[0]


@dataclass(frozen=True, kw_only=True)
class TrainRun(Run):
    """A run that trains one parent model on a mix of sources."""

    KIND = "train"

    settings: TrainStage
    probe: ProbeDesign | None = None
    """Set for a probe, which reads the same batches whatever its parent has read."""
    control: str | None = None
    """For one of a probe's `controls`, its label."""

    @property
    def parent(self) -> CheckpointRef:
        return self.origins[0]

    @property
    def label(self) -> str:
        if self.probe:
            return self.probe.LABEL
        return "experiment" if self.is_arm else "training"

    @property
    def last_step(self) -> int:
        return self.settings.steps

    @property
    def tokens(self) -> int:
        return self.settings.steps * self.settings.batch_tokens

    @property
    def precision(self) -> str:
        return self.settings.precision

    @property
    def gate(self) -> Gate | None:
        return self.settings.gate

    @property
    def starts_from_export(self) -> bool:
        return self.probe is not None and not self.parent.step

    @property
    def needs_origin_scores(self) -> bool:
        return self.probe is not None

    @property
    def follows_parent_mix(self) -> bool:
        return self.is_arm and isinstance(self.settings, Branch) and not isinstance(self.settings, PublishedBranch)

    def keeps_optimizer_state(self, has_optimizer_state: HasOptimizerState) -> bool:
        """Whether Adam goes on from the parent's moments. By default it does if the parent has any."""
        if state := self.settings.optimizer.state:
            return state == "keep"
        return has_optimizer_state(self.parent.name)

    def definition(self, has_optimizer_state: HasOptimizerState, without_defaults: bool) -> Json:
        settings = self.settings.model_dump(
            mode="json", exclude=NOT_DEFINING | STORED_RESOLVED, exclude_defaults=without_defaults
        )
        settings.setdefault("optimizer", {})["state"] = (
            "keep" if self.keeps_optimizer_state(has_optimizer_state) else "fresh"
        )
        if self.probe:
            settings |= self.probe.definition(without_defaults)
        return settings | {
            "from": str(self.parent),
            "seed": self.seed,
            "tokens": self.tokens,
            "lr": self.settings.schedule.model_dump(exclude_defaults=without_defaults),
        }


@dataclass(frozen=True, kw_only=True)
class SoupRun(Run):
    """A run that averages the weights of its origins."""

    KIND = "soup"

    settings: SoupStage
    weights: tuple[float, ...] = ()
    """The weight of each origin. Without any, they are equal."""

    @property
    def label(self) -> str:
        return "soup"

    @property
    def last_step(self) -> int:
        return 0

    @property
    def gate(self) -> Gate | None:
        return self.settings.gate

    @property
    def is_greedy(self) -> bool:
        return self.settings.select == "greedy"

    @property
    def moment_origins(self) -> tuple[CheckpointRef, ...]:
        """A soup takes the moments of the first ingredient that it uses, and a greedy one may leave any out."""
        return self.origins if self.is_greedy else self.origins[:1]

    def baseline(self, baseline_of: Callable[[str], CheckpointRef | None]) -> CheckpointRef:
        """A soup is compared with the model that its first ingredient began from."""
        return baseline_of(self.origins[0].name) or self.origins[0]

    def definition(self, has_optimizer_state: HasOptimizerState, without_defaults: bool) -> Json:
        settings = self.settings.model_dump(exclude={"soup", "gate"}, exclude_defaults=without_defaults)
        return {"soup": [str(origin) for origin in self.origins], **settings}


@dataclass(frozen=True, kw_only=True)
class PickRun(Run):
    """A run that takes the best of the checkpoints up to its origins. Which one is known only once it has run."""

    KIND = "pick"

    settings: PickStage
    metric: str
    """The metric of the capability that decides."""

    @property
    def label(self) -> str:
        return "pick"

    @property
    def last_step(self) -> int:
        return 0

    @property
    def gate(self) -> Gate | None:
        return self.settings.gate

    @property
    def moment_origins(self) -> tuple[CheckpointRef, ...]:
        return self.origins

    def baseline(self, baseline_of: Callable[[str], CheckpointRef | None]) -> CheckpointRef:
        return baseline_of(self.origins[0].name) or self.origins[0]

    def definition(self, has_optimizer_state: HasOptimizerState, without_defaults: bool) -> Json:
        pick = self.settings.pick
        every = pick.every and pick.every.as_written()
        return {"best": [str(origin) for origin in self.origins], "by": pick.by, "metric": self.metric, "every": every}


@dataclass(frozen=True)
class Experiment:
    """An experiment stage with the training runs of its arms."""

    name: str
    settings: ExperimentStage | SweepStage
    arms: list[Arm]
    """The control comes first."""
    runs: dict[str, list[list[TrainRun]]]
    """Indexed by the model that the arms start from, then by arm, then by seed."""
    probes: tuple[str, ...] = ()
    """The probes that every arm goes through before it is judged, in their order."""

    @property
    def all_runs(self) -> list[TrainRun]:
        return [run for arms in self.runs.values() for seeds in arms for run in seeds]

    @property
    def tested_arms(self) -> list[Arm]:
        """The arms that are no control."""
        return [arm for arm in self.arms if arm.control] or self.arms[1:]

    @property
    def comparisons(self) -> list["Experiment"]:
        """The experiment in parts that have one control each, with the arms that are compared with it."""
        parts = []
        for control in dict.fromkeys(arm.control for arm in self.arms if arm.control):
            numbers = [number for number, arm in enumerate(self.arms) if control in (arm.label, arm.control)]
            runs = {parent: [arms[number] for number in numbers] for parent, arms in self.runs.items()}
            parts.append(replace(self, arms=[self.arms[number] for number in numbers], runs=runs))
        return parts or [self]

    def judged(self, run: TrainRun) -> str:
        """The name of the run whose scores stand for this arm's: that of its last probe, or itself."""
        name = run.name
        for probe in self.probes:
            name = probe_run_name(probe, CheckpointRef(name))
        return name


def as_name(reference: str) -> str:
    """A reference to a model in a form fit for a folder's name: `pretrain@50%` becomes `pretrain-50`."""
    return reference.replace("@", "-").replace("%", "").replace(" ", "")


def probe_run_name(stage: str, parent: CheckpointRef) -> str:
    """The name of the run in which a probe post-trains `parent`."""
    return f"{stage}-{as_name(str(parent))}"
