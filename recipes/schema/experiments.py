"""The designs of experiments: their recipe keys, the arms they expand into, and their targets.

A kind of experiment is one subclass of `ExperimentDesign`. A sweep and a fitted mix have modules of their own.
What is concluded from its runs is a `Decision` in `midtrain.experiments`.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PlainValidator,
    PositiveFloat,
    model_validator,
)

from midtrain_common.errors import MidtrainError, suggest
from recipes.schema.base import ConfigModel, Name, Names
from recipes.schema.mix import Mix, MixPoint, parse_point
from recipes.schema.units import Share

if TYPE_CHECKING:
    from recipes.schema.recipe import Recipe

CONTROL = "control"
"""The label of the arm that trains on the anchor alone."""
OBJECTIVE = "the objective's"
"""The name of a target that is a weighted mean of capabilities. No capability can have this name."""
MAX_ARMS = 256
GRADIENT_BATCHES = 16
"""The independent batches of each source from whose spread the noise of its gradient is told."""


def parse_weights(value: Any) -> dict[str, float]:
    """Returns shares that sum to one, from one name or from weights by name. Zero weights are left out."""
    weights = parse_point(0, {value: 1} if isinstance(value, str) else value).weights
    return {name: weight for name, weight in weights.items() if weight}


def check_distinct[Item](items: list[Item]) -> list[Item]:
    """Returns the list, or raises if an item is in it twice."""
    for index, item in enumerate(items):
        if item in items[:index]:
            raise ValueError(f"{item} stands twice")
    return items


def step_number(point: str) -> int | None:
    """Returns the N of a point along a stage that is written `step-N`, and None for any other text."""
    match = re.fullmatch(r"step-([0-9]{1,18})", point)
    return int(match[1]) if match else None


Weights = Annotated[
    dict[str, float], PlainValidator(parse_weights, json_schema_input_type=str | dict[str, NonNegativeFloat])
]
Distinct = Annotated[Names, Field(min_length=1, max_length=MAX_ARMS), AfterValidator(check_distinct)]
MetricChoice = str | dict[str, str]
"""One metric for all capabilities of an objective, or metrics by capability."""


@dataclass(frozen=True)
class Arm:
    """One of the mixes that an experiment compares. It is trained once for each seed and each parent model."""

    label: str
    mix: tuple[MixPoint, ...]
    data: str | None = None
    """The source or bucket under test, in a microanneal or a sweep."""
    share: float | None = None
    """The share of the tokens that `data` has."""
    start: str | None = None
    """In a sweep, the point of the parent stage at which the arm branches off, such as `20%` or `step-600`."""
    control: str | None = None
    """The label of the arm that it is compared with, in an experiment that has a control for each start."""
    candidate_shares: dict[str, float] = field(default_factory=dict)
    """In a `fit_mix`, each candidate's share of the tokens."""


@dataclass(frozen=True)
class Target:
    """A number that an arm should improve: a metric of one capability, or its weighted mean over several."""

    name: str
    """The capability's name, or OBJECTIVE."""
    metric: str
    """Such as `loss` or `score`. For a mean of different ones, their names together."""
    weights: dict[str, float] = field(hash=False)
    """By capability."""
    metrics: dict[str, str] = field(default_factory=dict, hash=False)
    """By capability, where it may differ from `metric`."""

    @staticmethod
    def single(capability: str, metric: str) -> "Target":
        return Target(capability, metric, {capability: 1.0})

    @property
    def parts(self) -> dict["Target", float]:
        """Each capability's metric, with its weight."""
        return {Target.single(name, self.metrics.get(name, self.metric)): share for name, share in self.weights.items()}

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weights of the capabilities that it takes the `loss` of."""
        return {part.name: weight for part, weight in self.parts.items() if part.metric == "loss"}


def mix_with_anchor(anchor: dict[str, float], shares: dict[str, float]) -> tuple[MixPoint, ...]:
    """Returns the constant mix in which sources have `shares` of the tokens, and the anchor has the rest."""
    rest = max(1 - math.fsum(shares.values()), 0)
    weights = {name: rest * weight for name, weight in anchor.items()} | shares
    return (parse_point(0, {name: weight for name, weight in weights.items() if weight > 1e-12}),)


def unguarded_capabilities(recipe: "Recipe") -> list[str]:
    return [name for name, capability in recipe.evals.items() if not capability.guard]


def capability_named_like(data: str | None, recipe: "Recipe") -> list[str]:
    """Returns the capability named like a source's bucket, or else like the source or bucket itself, or nothing."""
    bucket = recipe.sources[data].bucket if data in recipe.sources else None
    return [name for name in (bucket, data) if name in recipe.evals][:1]


def refuse_unlike_metrics(metrics: dict[str, str], recipe: "Recipe") -> None:
    """Raises MidtrainError if these metrics, by capability, differ in unit or direction, so that no mean is sound."""
    by_kind = {
        config.metric_kind: f"the {metric} of evals.{name}"
        for name, metric in metrics.items()
        for config in recipe.evals[name].measure_configs
        if config.metric_name == metric
    }
    if len(by_kind) > 1:
        first, second, *_ = (f"{label} is {kind}" for kind, label in by_kind.items())
        raise MidtrainError(f"by: {first}, and {second}, so they cannot be averaged.")


class Design(ConfigModel):
    """The settings of an experiment or of a probe."""

    @abstractmethod
    def names(self) -> list[str]:
        """Returns the names of the sources and buckets that the design refers to."""


class ExperimentDesign(Design):
    """An experiment: arms of equal cost that differ in their mix, and the targets on which they are compared."""

    KEEPS_CHECKPOINTS: ClassVar[bool] = False
    """Whether every arm keeps its checkpoints after its export, so that a stage added later can start from it."""

    @abstractmethod
    def arms(self, parent_mix: tuple[MixPoint, ...] = ()) -> list[Arm]:
        """Returns the arms, with the control first. `parent_mix` is given if they branch from a training stage."""

    @abstractmethod
    def targets_for(self, arm: Arm, recipe: "Recipe") -> list[Target]:
        """Returns what the arm should improve. Raises MidtrainError if the recipe's `evals` cannot measure that."""

    def excluded_sources(self, arm: Arm, recipe: "Recipe") -> frozenset[str]:
        """Returns the sources whose held-out text does not count in this arm's targets and guards."""
        return frozenset()

    def prerequisites(self) -> list[str]:
        """Returns the other experiments whose verdicts this one's decision reads."""
        return []

    def check(self, recipe: "Recipe", designs: Mapping[str, Design]) -> None:
        """Raises MidtrainError if the design conflicts with the rest of the recipe. `designs` is by experiment."""

    def _metrics_by_capability(
        self, capabilities: list[str], key: str, arm: Arm, recipe: "Recipe"
    ) -> dict[str, list[str]]:
        """Returns the metrics that count for the arm. `key` is the recipe key that an error should point to."""
        if not capabilities:
            raise MidtrainError(
                f"nothing says what '{arm.label}' should improve. Add an entry under evals, named like its bucket and "
                f"without a guard, or name one under '{key}'."
            )
        metrics = {}
        for name in capabilities:
            if name not in recipe.evals:
                hint = suggest(name, recipe.evals)
                raise MidtrainError(f"{key}: there is no capability '{name}' under evals. {hint}")
            metrics[name] = recipe.evals[name].metric_names(self.excluded_sources(arm, recipe))
            if not metrics[name]:
                raise MidtrainError(
                    f"evals.{name} holds only the held-out text of '{arm.label}' itself, on which even useless data "
                    "wins. Add a benchmark's files or a task."
                )
        return metrics

    def _objective_target(self, weights: dict[str, float], by: MetricChoice, arm: Arm, recipe: "Recipe") -> Target:
        """Returns the weighted mean over capabilities of the metric that `by` chooses for each."""
        offered = self._metrics_by_capability(list(weights), "objective", arm, recipe)
        chosen = dict.fromkeys(weights, by) if isinstance(by, str) else dict.fromkeys(weights, "loss") | by
        for name, metric in chosen.items():
            if name not in weights:
                raise MidtrainError(f"by: '{name}' is not in the objective. {suggest(name, weights)}")
            if metric not in offered[name]:
                raise MidtrainError(
                    f"it goes by '{metric}', and evals.{name} has none. It has {', '.join(offered[name])}. Change "
                    "'objective' or 'by', which may name a metric for each capability."
                )
        refuse_unlike_metrics(chosen, recipe)
        return Target(OBJECTIVE, " and ".join(dict.fromkeys(chosen.values())), weights, chosen)


class VerdictDesign(ExperimentDesign):
    """An experiment in which each arm gets `keep`, `drop` or `unclear`, by comparison with the control."""

    targets: Names = []
    """The capabilities under `evals` that an arm should improve. Default: the capability named like the tested source
    or its bucket. Integration tests, and sweeps that find none, take all capabilities without a guard."""
    min_gain: NonNegativeFloat = 0.0
    """The gain over the control that one target's whole 95% interval must exceed for `keep`, in the metric's unit (nats
    per token for a loss). If every target's interval lies below it, the verdict is `drop`."""

    def default_capabilities(self, arm: Arm, recipe: "Recipe") -> list[str]:
        """Returns the capabilities that the arm should improve if `targets` names none."""
        return unguarded_capabilities(recipe)

    def targets_for(self, arm: Arm, recipe: "Recipe") -> list[Target]:
        capabilities = self.targets or self.default_capabilities(arm, recipe)
        metrics = self._metrics_by_capability(capabilities, "targets", arm, recipe)
        return [Target.single(name, metric) for name in capabilities for metric in metrics[name]]


class Microanneal(VerdictDesign):
    """A screen of sources: each candidate is mixed with the anchor, and compared with the anchor alone."""

    anchor: Weights
    """The general data that every arm trains on: a source, a bucket, or weights of several."""
    candidates: Distinct
    """The sources or buckets to test. Each gets one arm."""
    share: Annotated[Share, Field(gt=0)] = 0.5
    """The candidate's share of the tokens in its arm. The anchor has the rest."""

    @model_validator(mode="after")
    def no_candidate_is_called_control(self) -> Self:
        if CONTROL in self.candidates:
            raise ValueError(f"'{CONTROL}' names the anchor-only arm. Rename that source")
        return self

    def names(self) -> list[str]:
        return [*self.anchor, *self.candidates]

    def arms(self, parent_mix: tuple[MixPoint, ...] = ()) -> list[Arm]:
        candidates = [
            Arm(name, mix_with_anchor(self.anchor, {name: self.share}), data=name, share=self.share)
            for name in self.candidates
        ]
        return [Arm(CONTROL, mix_with_anchor(self.anchor, {})), *candidates]

    def default_capabilities(self, arm: Arm, recipe: "Recipe") -> list[str]:
        return capability_named_like(arm.data, recipe)

    def excluded_sources(self, arm: Arm, recipe: "Recipe") -> frozenset[str]:
        """Returns the candidate's sources, because even a useless source lowers the loss on its own held-out text."""
        return frozenset(recipe.members([arm.data]) if arm.data else ())

    def check(self, recipe: "Recipe", designs: Mapping[str, Design]) -> None:
        recipe.refuse_overlap(list(self.anchor), self.candidates)


class Integration(VerdictDesign):
    """An integration test: whole mixes are trained at equal cost, and compared with the first."""

    # The winner is known only when all arms have finished.
    KEEPS_CHECKPOINTS = True

    mixes: Annotated[dict[Name, Mix], Field(min_length=2, max_length=MAX_ARMS)]
    """The mixes to compare, by name, each written like a stage's `mix`. The first is the control."""
    objective: dict[str, PositiveFloat] = {}
    """Weights by capability, in place of `targets`. The mixes are judged on the weighted mean, so a gain in one
    capability can make up for a loss in another."""
    by: MetricChoice = "loss"
    """The metric that `objective` averages, such as `loss`, `score`, `tool_call_loss`, `ruler` or a command's name. Or
    metrics by capability, with `loss` for the rest. They must all be losses, or all be scores that run one way."""
    gradient_sequences: Annotated[int, Field(ge=0, multiple_of=GRADIENT_BATCHES)] | None = None
    """The number of each source's sequences on which gradients are compared, to find the pairs that conflict. It is a
    multiple of 16, and 0 turns the comparison off. Default: 128, or about as many as an arm reads if that is less."""

    @model_validator(mode="after")
    def has_targets_or_objective(self) -> Self:
        if self.objective and self.targets:
            raise ValueError("give 'targets' or 'objective', not both")
        # Recipes of the first release may have either of these without an objective.
        if not self.objective and self.by not in ("loss", "score"):
            raise ValueError("'by' chooses the metrics of 'objective'. Give one, or every metric is a target")
        return self

    def names(self) -> list[str]:
        return [name for mix in self.mixes.values() for point in mix for name in point.weights]

    def arms(self, parent_mix: tuple[MixPoint, ...] = ()) -> list[Arm]:
        return [Arm(label, mix) for label, mix in self.mixes.items()]

    def targets_for(self, arm: Arm, recipe: "Recipe") -> list[Target]:
        if self.objective:
            return [self._objective_target(self.objective, self.by, arm, recipe)]
        return super().targets_for(arm, recipe)
