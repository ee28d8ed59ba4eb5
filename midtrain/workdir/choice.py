"""`choice.json`: which checkpoint a pick stage chose, and among which."""

from typing import TypedDict, cast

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


def read_choice(layout: Layout, run: Run) -> Choice | None:
    """What the run chose, if it is a pick and has chosen."""
    if not isinstance(run, PickRun) or not layout.choice(run.name).is_file():
        return None
    try:
        choice = cast(Choice, read_json(layout.choice(run.name)))
    except Damaged:
        # The run's node writes it again, from the copy in the run's checkpoint.
        return None
    return choice if any(origin.name == choice["run"] for origin in run.origins) else None


def chosen_model(choice: Choice) -> CheckpointRef:
    return CheckpointRef(choice["run"], choice["step"])


def taken_origins(layout: Layout, run: Run) -> tuple[CheckpointRef, ...]:
    """The models whose weights a run takes: its origins, or the one checkpoint that a pick has chosen."""
    if not (choice := read_choice(layout, run)):
        return run.origins
    # The final model is the pick's origin, which has a step of its own once its run has been lengthened.
    final = next(origin for origin in run.origins if origin.name == choice["run"])
    return (chosen_model(choice) if choice["step"] else final,)


def choice_in_words(name: str, choice: Choice) -> str:
    chosen = str(chosen_model(choice))
    candidates = choice["candidates"]
    return (
        f"{name}: chose {chosen} of {len(candidates)} checkpoints, with a {choice['by']} of {candidates[chosen]:.4f}."
    )
