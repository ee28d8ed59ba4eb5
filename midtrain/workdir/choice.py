"""`choice.json`: which checkpoint a pick stage chose, and among which."""

from contextlib import suppress
from typing import TypedDict, cast

from megatron_ext.checkpoint.record import RECORD, read_record
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from midtrain.workdir.layout import Layout
from midtrain_common.errors import Damaged
from midtrain_common.files import read_json
from recipes.expand.runs import CheckpointRef, PickRun, Run


class Choice(TypedDict):
    run: str
    step: int | None
    """None for the run's final model."""
    by: str
    """The capability and its metric, such as `math/loss`."""
    candidates: dict[str, float]
    """Each model's value of that metric."""


def read_choice_file(layout: Layout, name: str) -> Choice | None:
    """The content of `choice.json`, or None if it is missing or damaged."""
    if layout.choice(name).is_file():
        with suppress(Damaged):
            return cast(Choice, read_json(layout.choice(name)))
    return None


def read_choice(layout: Layout, run: Run) -> Choice | None:
    """What the run chose, if it is a pick and has chosen.

    The batches of its descendants depend on it. So without the file, it is read from the run's checkpoint or export.
    """
    if not isinstance(run, PickRun):
        return None
    choice = read_choice_file(layout, run.name)
    for folder in (checkpoint_path(layout.stage(run.name), run.last_step), layout.export(run.name)):
        if not choice and (folder / RECORD).is_file():
            choice = cast(Choice, read_record(folder)["choice"])
    return choice if choice and any(origin.name == choice["run"] for origin in run.origins) else None


def chosen_model(choice: Choice) -> CheckpointRef:
    return CheckpointRef(choice["run"], choice["step"])


def taken_origins(layout: Layout, run: Run) -> tuple[CheckpointRef, ...]:
    """The models whose weights a run takes: its origins, or the one checkpoint that a pick has chosen."""
    if not (choice := read_choice(layout, run)):
        return run.origins
    # The final model is the pick's origin, which has a step of its own once its run has been lengthened.
    final = next(origin for origin in run.origins if origin.name == choice["run"])
    return (chosen_model(choice) if choice["step"] else final,)


def choice_in_words(layout: Layout, run: Run) -> str | None:
    """A sentence on what the run chose, if it is a pick and has chosen."""
    if not (choice := read_choice(layout, run)):
        return None
    (chosen,) = taken_origins(layout, run)
    candidates = choice["candidates"]
    value = candidates[str(chosen_model(choice))]
    return f"{run.name}: chose {chosen} of {len(candidates)} checkpoints, with a {choice['by']} of {value:.4f}."
