"""Checks that refuse, before anything runs, a probe that cannot be measured, and data or models in the wrong stage."""

from collections.abc import Iterable, Mapping

from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.runs import Run, TrainRun
from recipes.schema.recipe import Recipe
from recipes.schema.sources import Shape
from recipes.schema.stages import BaseStage, ProbeStage, SoupStage, SweepStage

CONTENTS: dict[Shape, str] = {
    "text": "plain text",
    "chats": "conversations",
    "pairs": "preference pairs",
    "problems": "problems",
}
KEYS: dict[Shape, str] = {
    "text": "'prompt' and 'text'",
    "chats": "'messages'",
    "pairs": "'chosen' and 'rejected'",
    "problems": "'prompt' and 'reference'",
}
"""The keys that give a source each shape."""


def check_probe(recipe: Recipe, name: str, stage: ProbeStage) -> None:
    """Raises MidtrainError if a probe has no anchor, or data that it cannot train on."""
    design = stage.design
    with error_context(f"stages.{name}.{design.KEY}"):
        for source in recipe.members(list(design.data)):
            if (shape := recipe.sources[source].shape) not in design.SHAPES:
                keys = ", or with ".join(KEYS[wanted] for wanted in design.SHAPES)
                raise MidtrainError(
                    f"source '{source}' holds {CONTENTS[shape]}, which {design.LABEL} cannot train on. "
                    f"Name a source with {keys}."
                )
        if not (anchor := design.anchor_sources(recipe)):
            raise MidtrainError("no source is an anchor. Name one under 'anchor'.")
        refuse_all_but_text(recipe, anchor, "an anchor")
        design.check(recipe, stage)


def check_mixed_sources(recipe: Recipe, name: str, stage: BaseStage) -> None:
    """Raises MidtrainError if a stage that is no probe trains on a source that only a probe can read."""
    for key, names in stage.data_names.items():
        with error_context(f"stages.{name}.{key}"):
            refuse_all_but_text(recipe, recipe.members(names), "a mix")


def refuse_all_but_text(recipe: Recipe, sources: Iterable[str], reader: str) -> None:
    for name in sources:
        if (shape := recipe.sources[name].shape) != "text":
            raise MidtrainError(
                f"source '{name}' holds {CONTENTS[shape]}, and {reader} takes text. Leave it out, or add a source that "
                "makes text of its files, with a 'text' template or the flatten_chat step."
            )


def check_origins(recipe: Recipe, run: Run, earlier: Mapping[str, Run]) -> None:
    """Raises MidtrainError if a run that is no probe starts from a probe's model that only a probe may go on from."""
    stage = recipe.stages[run.stage]
    if isinstance(stage, ProbeStage):
        return
    for origin in run.origins:
        parent = earlier.get(origin.name)
        while isinstance(parent, TrainRun) and parent.probe:
            if isinstance(stage, SweepStage) or not parent.probe.is_ordinary_training(recipe):
                key = "soup" if isinstance(stage, SoupStage) else "from" if isinstance(run, TrainRun) else "pick.best"
                raise MidtrainError(
                    f"stages.{run.stage}.{key}: '{origin.name}' has been through the {parent.label} probe "
                    f"'{parent.stage}', and only another probe goes on from that. Start from '{parent.parent}' instead."
                )
            parent = earlier.get(parent.parent.name)
