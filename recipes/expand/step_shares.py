"""Respelling the steps that a stage names as shares, for a copy of the recipe whose stages have other lengths."""

from typing import Any

from midtrain_common.files import Json
from recipes.expand.run_graph import RunGraph
from recipes.schema.experiments import step_number
from recipes.schema.published import PublishedStage
from recipes.schema.stages import SweepStage


def as_share(runs: RunGraph, name: str, point: str) -> str:
    """A point along the named stage, as a percentage if it was `step-N`."""
    if (step := step_number(point)) is None:
        return point
    stage = runs.recipe.stages.get(name)
    last_step = stage.steps if isinstance(stage, PublishedStage) else runs.named(name)[0].last_step
    return f"{100 * step / last_step:.6f}".rstrip("0").rstrip(".") + "%" if last_step else ""


def respelled(written: Any, spellings: dict[str, str]) -> Any:
    """A part of the written recipe, with each string that is in `spellings` replaced."""
    if isinstance(written, dict):
        return {key: respelled(value, spellings) for key, value in written.items()}
    if isinstance(written, list):
        return [respelled(value, spellings) for value in written]
    return spellings.get(written, written) if isinstance(written, str) else written


def with_shares_for_steps(runs: RunGraph, stage_name: str) -> Json:
    """The stage as it is written, with `main@60%` for `main@step-600`, and likewise points along a parent."""
    stage = runs.recipe.stages[stage_name]
    spellings = {}
    for reference in stage.input_models:
        name, _, point = reference.partition("@")
        spellings[reference] = f"{name}@{as_share(runs, name, point)}".removesuffix("@")
    if isinstance(stage, SweepStage):
        starts = filter(None, [*stage.sweep.starts, stage.sweep.pure_from])
        spellings |= {start: as_share(runs, stage.parents[0], start) for start in starts}
    if isinstance(stage, PublishedStage):
        spellings |= {point: as_share(runs, stage_name, point) for point in stage.published.values()}
    return respelled(runs.recipe.written["stages"][stage_name], spellings)
