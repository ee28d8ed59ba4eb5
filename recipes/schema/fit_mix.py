"""The design of a search for a mix: its recipe keys, and the mixes that it trains or merges."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    model_validator,
)

from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest
from recipes.schema.experiments import (
    CONTROL,
    MAX_ARMS,
    Arm,
    Design,
    Distinct,
    ExperimentDesign,
    MetricChoice,
    Microanneal,
    Target,
    Weights,
    mix_with_anchor,
    unguarded_capabilities,
)
from recipes.schema.mix import MixPoint
from recipes.schema.units import PositiveCount, Share

if TYPE_CHECKING:
    from recipes.schema.recipe import Recipe

UNIFORM = "uniform"
"""The label of the `fit_mix` arm that gives every candidate the same weight."""


class FitMix(ExperimentDesign):
    """A search for a mix: short runs on varied mixes, a regression of their scores on the weights, and its optimum."""

    anchor: Weights
    """The general data that fills each mix beside the candidates: a source, a bucket, or weights of several."""
    candidates: Distinct
    """The sources or buckets whose weights are searched for."""
    for_tokens: PositiveCount
    """The token budget of the run that the mix is for. With a source's `max_epochs`, it caps that source's weight."""
    method: Literal["train", "merge"] = "train"
    """How a mix is tried. `train` gives each mix a run. `merge` trains one run for each candidate and one on the anchor
    alone, and scores a weighted soup of them for each mix."""
    runs: Annotated[int, Field(le=MAX_ARMS)] | None = None
    """The number of mixes to train or merge, counting the uniform mix and not the anchor-only control. It must be at
    least the number of candidates plus four. Default: three for each candidate, plus four."""
    min_anchor: Annotated[Share, Field(lt=1)] = 0.4
    """The anchor's smallest share of the tokens, in the mixes that are tried and in the one that is proposed."""
    objective: dict[str, PositiveFloat] = {}
    """Weights by capability. The proposed mix optimizes their weighted mean. Default: equal weights for all
    capabilities without a guard."""
    by: MetricChoice = "loss"
    """The metric that is fitted, such as `loss`, `score`, `tool_call_loss`, `ruler` or a command's name. Or metrics by
    capability, with `loss` for the rest. They must all be losses, or all be scores that run one way."""
    screened_by: str | None = None
    """The name of a microanneal stage. A candidate that it drops gets no weight in the proposed mix."""

    @model_validator(mode="after")
    def has_enough_runs(self) -> Self:
        min_runs = len(self.candidates) + 4
        if self.runs is not None and self.runs < min_runs:
            raise ValueError(f"runs must be at least {min_runs}, or the fit's error cannot be told")
        return self

    @model_validator(mode="after")
    def no_merged_candidate_is_called_control(self) -> Self:
        if self.merges and CONTROL in self.candidates:
            raise ValueError(f"'{CONTROL}' names the anchor-only arm. Rename that source")
        return self

    @property
    def merges(self) -> bool:
        return self.method == "merge"

    @property
    def mix_count(self) -> int:
        """The number of mixes that are tried besides the control."""
        return self.runs or min(3 * len(self.candidates) + 4, MAX_ARMS)

    def names(self) -> list[str]:
        return [*self.anchor, *self.candidates]

    def arms(self, parent_mix: tuple[MixPoint, ...] = ()) -> list[Arm]:
        """Returns the mixes, or for merging the corners of the allowed ones: the control, and each candidate's most.

        A corner does not depend on the other candidates, so one more candidate changes no arm.
        """
        if not self.merges:
            return self.mixes()
        corners = [Arm(name, mix_with_anchor(self.anchor, {name: 1 - self.min_anchor})) for name in self.candidates]
        return [Arm(CONTROL, mix_with_anchor(self.anchor, {})), *corners]

    def soup_shares(self, mix: Arm) -> list[float]:
        """Returns the share of each of the `arms` in the soup for a mix. The arms' mixes then average to that mix."""
        shares = [mix.candidate_shares[name] / (1 - self.min_anchor) for name in self.candidates]
        return [max(round(1 - math.fsum(shares), 12), 0.0), *shares]

    def mixes(self) -> list[Arm]:
        """Returns the mixes that are tried: the control, the uniform mix, and the random ones."""
        count = len(self.candidates)
        uniform_share = min(1 / (count + 1), (1 - self.min_anchor) / count)
        trials = {CONTROL: dict.fromkeys(self.candidates, 0.0), UNIFORM: dict.fromkeys(self.candidates, uniform_share)}
        for number in range(1, self.mix_count):
            trials[f"mix{number}"] = self._random_shares(number)
        return [
            Arm(label, mix_with_anchor(self.anchor, shares), candidate_shares=shares)
            for label, shares in trials.items()
        ]

    def _random_shares(self, number: int) -> dict[str, float]:
        """Returns the candidates' shares in one trial, drawn uniformly from all allowed mixes (a flat Dirichlet).

        The draw is a hash of the trial's number, so raising `runs` changes no earlier trial.
        """
        draws = [-math.log((int(digest([number, name]), 16) + 1) / 2**64) for name in ("", *self.candidates)]
        scale = (1 - self.min_anchor) / math.fsum(draws)
        # The first draw is the anchor's share above `min_anchor`.
        pairs = zip(self.candidates, draws[1:], strict=True)
        return {name: math.floor(draw * scale * 1e4) / 1e4 for name, draw in pairs}

    def targets_for(self, arm: Arm, recipe: "Recipe") -> list[Target]:
        weights = self.objective or dict.fromkeys(unguarded_capabilities(recipe), 1.0)
        return [self._objective_target(weights, self.by, arm, recipe)]

    def prerequisites(self) -> list[str]:
        return [self.screened_by] if self.screened_by else []

    def check(self, recipe: "Recipe", designs: Mapping[str, Design]) -> None:
        recipe.refuse_overlap(list(self.anchor), self.candidates)
        for index, name in enumerate(self.candidates):
            recipe.refuse_overlap(self.candidates[:index], [name], "another candidate")
        if self.screened_by and not isinstance(designs.get(self.screened_by), Microanneal):
            raise MidtrainError(f"screened_by: there is no microanneal '{self.screened_by}'.")
