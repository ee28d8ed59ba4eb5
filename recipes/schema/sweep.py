"""The design of a sweep: when specialized data comes in, and at what share."""

import re
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    WithJsonSchema,
    model_validator,
)

from recipes.schema.base import TYPE_NAME, as_list
from recipes.schema.experiments import (
    CONTROL,
    MAX_ARMS,
    Arm,
    Distinct,
    VerdictDesign,
    capability_named_like,
    check_distinct,
    mix_with_anchor,
    step_number,
    unguarded_capabilities,
)
from recipes.schema.mix import MixPoint
from recipes.schema.units import PercentText, Share, parse_percent

if TYPE_CHECKING:
    from recipes.schema.recipe import Recipe


def parse_start(value: Any) -> str:
    """Returns a sweep's branching point, such as `20%` or `step-600`, without white space."""
    if (step := step_number(str(value))) is not None:
        return f"step-{step}"
    try:
        share = parse_percent(value)
    except ValueError as error:
        raise ValueError(f"{error}, nor a step such as step-60") from None
    if not 0 < share < 1:
        raise ValueError("a branch starts after 0% and before 100%")
    return re.sub(r"\s", "", value)


def start_order(start: str) -> float:
    """Returns the number of a sweep's branching point, by which points of one form are sorted."""
    return float(start.removeprefix("step-").removesuffix("%"))


def start_label(start: str) -> str:
    """Returns a sweep's branching point as it stands in an arm's label: `at20` or `step600`."""
    return f"at{start.removesuffix('%')}" if start.endswith("%") else start.replace("-", "")


StepText = Annotated[str, WithJsonSchema({TYPE_NAME: "`step-N`", "type": "string", "pattern": "^step-[0-9]+$"})]
Start = Annotated[str, BeforeValidator(parse_start, json_schema_input_type=PercentText | StepText)]


class Sweep(VerdictDesign):
    """A grid over when specialized data enters a training stage, and at what share of the tokens."""

    data: Distinct
    """The specialized sources or buckets. Each gets its own grid of `starts` by `shares`."""
    starts: Annotated[list[Start], BeforeValidator(as_list), Field(min_length=1), AfterValidator(check_distinct)]
    """The points of the parent stage at which branches start: all as percentages of its tokens, such as `20%`, or all
    as steps, such as `step-600`. If the parent has passed one, it must have kept that checkpoint."""
    shares: Annotated[
        list[Annotated[Share, Field(gt=0, lt=1)]],
        BeforeValidator(as_list),
        Field(min_length=1),
        AfterValidator(check_distinct),
    ]
    """The shares of the tokens that the specialized data has from a branch's start to its end."""
    pure_from: Start | None = None
    """The point of the parent stage at which the branch of specialized data alone starts. Default: the latest of
    `starts`."""

    @model_validator(mode="after")
    def is_within_the_limit(self) -> Self:
        if len(self.data) * len(self.starts) * len(self.shares) > MAX_ARMS:
            raise ValueError(f"data x starts x shares makes over {MAX_ARMS} arms")
        return self

    @model_validator(mode="after")
    def starts_have_one_form(self) -> Self:
        if len({start.endswith("%") for start in [*self.starts, self.pure_from] if start}) > 1:
            raise ValueError("write 'starts' and 'pure_from' all as percentages, or all as steps")
        return self

    def names(self) -> list[str]:
        return self.data

    def arms(self, parent_mix: tuple[MixPoint, ...] = ()) -> list[Arm]:
        """Returns the control, the grid, and a branch of each specialized source alone.

        The anchor is the parent's mix, because any other would differ between early and late branches. Each arm's mix
        spans the whole parent, and the branch takes what follows its start.
        """
        starts = sorted(self.starts, key=start_order)

        def branch(data: str, start: str, share: float) -> Arm:
            suffix = f"share{100 * share:g}" if share < 1 else "pure"
            points = [mix_with_anchor(point.weights, {data: share})[0] for point in parent_mix]
            if len(parent_mix) > 1:
                points = [replace(old, weights=new.weights) for old, new in zip(parent_mix, points, strict=True)]
            return Arm(f"{data}-{start_label(start)}-{suffix}", tuple(points), data=data, share=share, start=start)

        grid = [branch(*cell) for cell in product(self.data, starts, sorted(self.shares))]
        pure = [branch(data, self.pure_from or starts[-1], 1.0) for data in self.data]
        return [Arm(CONTROL, parent_mix, start=starts[0]), *grid, *pure]

    def default_capabilities(self, arm: Arm, recipe: "Recipe") -> list[str]:
        return capability_named_like(arm.data, recipe) or unguarded_capabilities(recipe)
