"""The kinds of entry under `stages`: training, soup, pick, experiment, sweep and probe."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from recipes.schema.base import BASE, ConfigModel, Names
from recipes.schema.evals import Gate
from recipes.schema.experiments import Distinct, Integration, Microanneal, check_distinct
from recipes.schema.fit_mix import FitMix
from recipes.schema.mix import Mix, parse_point
from recipes.schema.probes import ProbeDesign, Sft
from recipes.schema.rope import Rope
from recipes.schema.slurm import SlurmKeys
from recipes.schema.soup_weights import LINEAR_DECAY, SoupWeights
from recipes.schema.sweep import Sweep
from recipes.schema.training import Schedule, StageConfig
from recipes.schema.units import StageSpan

Seeds = Annotated[list[NonNegativeInt], Field(min_length=1, max_length=64), AfterValidator(check_distinct)]


class BaseStage(ConfigModel):
    """What the rest of midtrain may ask of any kind of stage. Each kind overrides the answers that differ."""

    SELECTING_KEYS: ClassVar[tuple[str, ...]] = ()
    """A stage that has one of these keys is of this kind."""

    @property
    def input_models(self) -> list[str]:
        """The models that the stage starts from, as the recipe spells them: `base`, `anneal`, `anneal@50%`."""
        return []

    @property
    def data_names(self) -> dict[str, list[str]]:
        """The sources and buckets that the stage names, by the key under which they stand."""
        return {}

    @property
    def slurm_overrides(self) -> dict[str, Any]:
        """The stage's own `slurm` keys."""
        return {}

    @property
    def slurm_parent(self) -> str | None:
        """The stage whose `slurm` keys this one inherits, if any."""
        return None

    @property
    def judging_stage(self) -> str | None:
        """The probe that this one's models go through before they are judged, if any."""
        return None

    @property
    def pretraining_seq_len(self) -> int | None:
        """The `seq_len` that the stage sets for training on a mix. None for soups, sweeps and probes."""
        return None

    @property
    def averages_recent_checkpoints(self) -> bool:
        """Whether the stage needs several of its parents' newest checkpoints."""
        return False


class TrainStage(StageConfig, BaseStage):
    """A stage that trains on a mix."""

    SELECTING_KEYS = ("mix",)

    parent: str = Field(BASE, alias="from")
    """The model that training starts from: a base, a stage, or a checkpoint along a stage such as `STAGE@50%` or
    `STAGE@step-600`."""
    mix: Mix
    """The share of tokens that each source or bucket gets: one set of weights, or weights at points along the stage
    (`0%`, `100%`) with linear interpolation between them."""
    seeds: Seeds | None = None
    """The stage runs once for each of these seeds. A seed changes only the order of the data. If the parent has several
    seeds, each run starts from the parent's run of the same seed. Default: the parent's seeds, or one run with seed
    0."""
    rope: Rope | None = None
    """A new rotary position embedding for this stage and its descendants. It replaces the parent's scaling, and does
    not compound it. Default: the parent's."""
    gate: Gate | None = None
    """Thresholds that the stage's final model must meet before any other stage starts from it."""
    slurm: SlurmKeys = {}
    """Slurm settings for this stage's jobs, merged over the recipe's `slurm`. Scoring jobs take the recipe's alone."""

    @classmethod
    def like(cls, other: StageConfig, **changes: Any) -> "TrainStage":
        """Returns an unvalidated stage with those of `other`'s settings that this kind has, and with `changes`."""
        shared_keys = cls.model_fields.keys() & type(other).model_fields.keys()
        settings = {key: getattr(other, key) for key in shared_keys}
        return cls.model_construct(**settings | changes)

    @property
    def input_models(self) -> list[str]:
        return [self.parent]

    @property
    def data_names(self) -> dict[str, list[str]]:
        return {"mix": [name for point in self.mix for name in point.weights]}

    @property
    def slurm_overrides(self) -> dict[str, Any]:
        return self.slurm

    @property
    def pretraining_seq_len(self) -> int | None:
        return self.seq_len


class Branch(TrainStage):
    """The rest of another stage, on that stage's learning-rate schedule. Sweeps make these; no recipe names one."""

    followed: Schedule
    """The schedule of the stage that this one branches from."""

    @property
    def schedule(self) -> Schedule:
        return self.followed


class SoupStage(BaseStage):
    """A stage that averages the weights of several models."""

    SELECTING_KEYS = ("soup",)

    soup: Annotated[Names, Field(min_length=1)]
    """The models whose weights are averaged: bases, stages, or checkpoints along a stage such as `STAGE@50%` and
    `STAGE@step-600`. A stage with seeds stands for all of its runs. They must come to two or more models."""
    weights: SoupWeights | None = None
    """The weight of each model in the average, in the order of `soup`. Each seed, and each checkpoint of `last` from
    the newest back, takes one. They are normalized. `linear_decay` weights one constant-rate run's checkpoints so that
    they stand in for a linear decay from the earliest to the latest. Default: equal."""
    last: Annotated[int, Field(ge=2)] | None = None
    """The number of each named stage's newest checkpoints that are averaged, counting its final model. That stage's
    `save_every` must not be a duration."""
    select: Literal["all", "greedy"] = "all"
    """Which models enter the average. `all` takes every one. `greedy` starts from the one with the lowest mean held-out
    loss, and adds each next best that does not raise the average's loss."""
    gate: Gate | None = None
    """Thresholds that the average must meet before any other stage starts from it."""

    @property
    def input_models(self) -> list[str]:
        return self.soup

    @property
    def averages_recent_checkpoints(self) -> bool:
        return self.last is not None

    @model_validator(mode="after")
    def decay_takes_every_checkpoint(self) -> Self:
        if self.weights == LINEAR_DECAY and self.select == "greedy":
            raise ValueError(f"select: greedy leaves checkpoints out, and weights: {LINEAR_DECAY} needs them all")
        return self


class Pick(ConfigModel):
    """Among which checkpoints a stage chooses, and by what."""

    best: Annotated[Names, Field(min_length=1)]
    """The training stages whose checkpoints compete, their final models included. A stage with seeds stands for all of
    its runs, and `STAGE@step-N` for the checkpoints up to that one."""
    by: str
    """The capability under `evals` that decides. Of equal scores, the later checkpoint wins."""
    metric: str | None = None
    """Which of the capability's metrics decides: `loss`, `score` for its tasks, `pass_at_k`, `long_loss`, `probes` or a
    command's name. Default: its `loss` if it has one, and else the first that it has."""
    every: StageSpan | None = None
    """The distance between the checkpoints that are saved and kept to choose from. Default: up to ten along each run,
    at its own saves unless `save_every` is a duration."""


class PickStage(BaseStage):
    """A stage whose model is the best of other stages' checkpoints."""

    SELECTING_KEYS = ("pick",)

    pick: Pick
    """Makes the stage a pick: checkpoints are scored on one capability, and the best becomes its model."""
    gate: Gate | None = None
    """Thresholds that the chosen checkpoint must meet before any other stage starts from it."""

    @property
    def input_models(self) -> list[str]:
        return self.pick.best


class ExperimentStage(StageConfig, BaseStage):
    """A stage that trains several arms of equal cost, which differ only in their mix, and compares them."""

    SELECTING_KEYS = ("microanneal", "integration", "fit_mix")

    microanneal: Microanneal | None = None
    """Makes the stage a microanneal: each candidate is mixed with the anchor, and compared with a control that
    trains on the anchor alone."""
    integration: Integration | None = None
    """Makes the stage an integration test: whole mixes are trained at equal cost, and compared with the first."""
    fit_mix: FitMix | None = None
    """Makes the stage a search for a mix: short runs on varied mixes are fitted, and the best mix is proposed."""
    parents: Distinct = Field([BASE], alias="from")
    """The models that the arms start from. Each is written like a training stage's `from`, and every arm runs from
    each of them."""
    seeds: Seeds | None = None
    """Every arm runs once for each of these seeds, which change only the order of the data. With one seed the noise is
    unknown, so every verdict is `unclear`. Default: the parent's seeds, or one run with seed 0."""
    rope: Rope | None = None
    """A new rotary position embedding for every arm. Default: the parent's."""
    judge_after: str | None = None
    """The name of a probe. Every arm goes through it, and the probes that it follows, before it is judged."""
    slurm: SlurmKeys = {}
    """Slurm settings for this stage's jobs, merged over the recipe's `slurm`. Scoring jobs take the recipe's alone."""

    @property
    def design(self) -> Microanneal | Integration | FitMix:
        design = self.microanneal or self.integration or self.fit_mix
        assert design
        return design

    @property
    def input_models(self) -> list[str]:
        return self.parents

    @property
    def data_names(self) -> dict[str, list[str]]:
        (key,) = (key for key in self.SELECTING_KEYS if getattr(self, key))
        return {key: self.design.names()}

    @property
    def slurm_overrides(self) -> dict[str, Any]:
        return self.slurm

    @property
    def judging_stage(self) -> str | None:
        return self.judge_after

    @property
    def pretraining_seq_len(self) -> int | None:
        return self.seq_len

    @model_validator(mode="after")
    def has_one_design(self) -> Self:
        designs = [design for design in (self.microanneal, self.integration, self.fit_mix) if design]
        if len(designs) != 1:
            raise ValueError("give one of 'microanneal', 'integration' and 'fit_mix'")
        if self.fit_mix and len(self.parents) > 1:
            raise ValueError("a mix is fitted for one model, so 'from' takes one")
        if self.rope and self.rope.needs_search:
            raise ValueError("rope: a search on one arm's data would favour that arm. Give long_factor")
        return self


class SweepStage(BaseStage):
    """A stage that branches from a training stage, with that stage's settings, schedule and total of tokens."""

    SELECTING_KEYS = ("sweep",)

    sweep: Sweep
    """Makes the stage a sweep: a grid of branches, over when specialized data comes in and at what share."""
    parents: Distinct = Field(alias="from")
    """The training stages or published runs to branch from. The rest of each one's mix is its branches' anchor."""
    seeds: Seeds | None = None
    """Every branch runs once for each of these seeds. Default: the parent's seeds."""
    judge_after: str | None = None
    """The name of a probe. Every branch goes through it, and the probes that it follows, before it is judged."""
    slurm: SlurmKeys = {}
    """Slurm settings for the branches' jobs, merged over the parent stage's `slurm`."""

    @property
    def design(self) -> Sweep:
        return self.sweep

    @property
    def input_models(self) -> list[str]:
        return self.parents

    @property
    def data_names(self) -> dict[str, list[str]]:
        return {"sweep": self.sweep.names()}

    @property
    def slurm_overrides(self) -> dict[str, Any]:
        return self.slurm

    @property
    def slurm_parent(self) -> str | None:
        return self.parents[0]

    @property
    def judging_stage(self) -> str | None:
        return self.judge_after


class ProbeStage(StageConfig, BaseStage):
    """A stage that gives each of several models the same short post-training, to compare them after it."""

    # Post-training has a learning rate of its own, starts with fresh moments, and keeps each example whole.
    NOT_INHERITED = frozenset({"lr", "short_context", "instance_filter"})
    KIND_DEFAULTS = {
        "lr": {"warmup": "10%"},
        "optimizer": {"state": "fresh", "skip_step": False},
        "packing": "best_fit",
        "mask_documents": True,
        "mask_prompts": True,
    }

    parents: Names = Field([], alias="from")
    """The models to post-train. An experiment or another probe stands for all of its models. The first probe of a chain
    also takes the arms that are judged after one of the chain. With neither, it takes the base."""
    slurm: SlurmKeys = {}
    """Slurm settings for this stage's jobs, merged over the recipe's `slurm`. Scoring jobs take the recipe's alone."""

    @property
    @abstractmethod
    def design(self) -> ProbeDesign:
        """What stands under the stage's selecting key."""

    def run_settings(self, parent: str) -> TrainStage:
        """Returns the settings of the run that post-trains one model."""
        return TrainStage.like(self, mix=(parse_point(0, self.design.data),), parent=parent)

    @property
    def input_models(self) -> list[str]:
        return self.parents

    @property
    def data_names(self) -> dict[str, list[str]]:
        return {self.design.KEY: self.design.names()}

    @property
    def slurm_overrides(self) -> dict[str, Any]:
        return self.slurm


class SftStage(ProbeStage):
    """A probe that is a supervised fine-tuning."""

    SELECTING_KEYS = ("sft",)

    sft: Sft
    """Makes the stage an SFT probe, and names the data to fine-tune on."""

    @property
    def design(self) -> Sft:
        return self.sft
