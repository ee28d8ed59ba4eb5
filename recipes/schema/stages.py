"""The kinds of entry under `stages`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, model_validator

from recipes.schema.base import ConfigModel, Names
from recipes.schema.evals import Gate
from recipes.schema.experiments import Design, Distinct, FitMix, Integration, Microanneal, Sft, Sweep, check_distinct
from recipes.schema.mix import Mix
from recipes.schema.rope import Rope
from recipes.schema.slurm import SlurmKeys
from recipes.schema.training import Schedule, StageConfig

Seeds = Annotated[list[NonNegativeInt], Field(min_length=1, max_length=64), AfterValidator(check_distinct)]


class TrainStage(StageConfig):
    """Training on a mix."""

    parent: str = Field("base", alias="from")
    """A base, a stage, or `STAGE@50%`."""
    mix: Mix
    """Shares of tokens by source or bucket, constant or at points along the stage."""
    seeds: Seeds | None = None
    """One run for each. A seed changes the data order only."""
    rope: Rope | None = None
    """A change to the position embedding."""
    gate: Gate | None = None
    """What it must reach before anything starts from it."""
    slurm: SlurmKeys = {}
    """Overrides of the recipe's `slurm`."""

    @classmethod
    def like(cls, other: StageConfig, **changes: Any) -> "TrainStage":
        """With the other stage's settings, as far as this kind has them."""
        shared = {key: getattr(other, key) for key in cls.model_fields.keys() & type(other).model_fields.keys()}
        return cls.model_construct(**shared | changes)


class Branch(TrainStage):
    """The rest of another stage, on its learning-rate schedule. Sweeps make these."""

    followed: Schedule

    @property
    def schedule(self) -> Schedule:
        return self.followed


class SoupStage(ConfigModel):
    """An average of models."""

    soup: Annotated[Names, Field(min_length=1)]
    """Stages or checkpoints. A stage with seeds stands for all of them."""
    weights: list[PositiveFloat] | None = None
    """One for each ingredient. Default: equal."""
    last: Annotated[int, Field(ge=2)] | None = None
    """Take this many of each stage's newest checkpoints."""
    select: Literal["all", "greedy"] = "all"
    """`greedy` keeps only ingredients that lower the held-out loss."""


class ExperimentStage(StageConfig):
    """Arms of equal cost that differ in their mix. It has one of `microanneal`, `integration` and `fit_mix`."""

    microanneal: Microanneal | None = None
    integration: Integration | None = None
    fit_mix: FitMix | None = None
    parents: Distinct = Field(["base"], alias="from")
    """One or more models. Every arm runs from each."""
    seeds: Seeds | None = None
    """Every arm runs once for each."""
    rope: Rope | None = None
    """A change to the position embedding, in every arm."""
    judge_after: str | None = None
    """An SFT stage that every arm goes through before it is judged."""
    slurm: SlurmKeys = {}
    """Overrides of the recipe's `slurm`."""

    @property
    def design(self) -> Microanneal | Integration | FitMix:
        design = self.microanneal or self.integration or self.fit_mix
        assert design
        return design

    @model_validator(mode="after")
    def has_one_design(self) -> Self:
        if sum(map(bool, (self.microanneal, self.integration, self.fit_mix))) != 1:
            raise ValueError("give one of 'microanneal', 'integration' and 'fit_mix'")
        if self.fit_mix and len(self.parents) > 1:
            raise ValueError("a mix is fitted for one model, so 'from' takes one")
        if self.rope and self.rope.needs_search:
            raise ValueError("rope: a search on one arm's data would favour that arm. Give long_factor")
        return self


class SweepStage(ConfigModel):
    """Branches of a stage, with its settings, its schedule and its total of tokens."""

    sweep: Sweep
    parents: Distinct = Field(alias="from")
    """One or more training stages, each with a constant mix. That mix is the anchor."""
    seeds: Seeds | None = None
    """Every branch runs once for each. Default: the parent's."""
    judge_after: str | None = None
    """An SFT stage that every branch goes through before it is judged."""
    slurm: SlurmKeys = {}
    """Overrides of the parent's `slurm`."""

    @property
    def design(self) -> Sweep:
        return self.sweep


class SftStage(StageConfig):
    """The same short fine-tuning of each model that is compared."""

    sft: Sft
    parents: Names = Field([], alias="from")
    """Models or whole experiments, besides those that name it under `judge_after`."""
    slurm: SlurmKeys = {}
    """Overrides of the recipe's `slurm`."""

    @property
    def design(self) -> Sft:
        return self.sft


Stage = TrainStage | SoupStage | ExperimentStage | SweepStage | SftStage
KINDS: dict[str, type[Stage]] = {
    "soup": SoupStage,
    "sweep": SweepStage,
    "sft": SftStage,
    **dict.fromkeys(("microanneal", "integration", "fit_mix"), ExperimentStage),
}


def design_of(stage: Stage) -> Design | None:
    return getattr(stage, "design", None)


def references(stage: Stage) -> list[str]:
    """The models that it names."""
    return (
        stage.soup
        if isinstance(stage, SoupStage)
        else getattr(stage, "parents", None) or ([stage.parent] if isinstance(stage, TrainStage) else [])
    )
