"""`explain`: the documents in one step's batch."""

from data_prep.feed import Feed
from midtrain.console import show_table
from midtrain.definitions import changed_settings
from midtrain.lineage import Lineage
from midtrain.workspace import Workspace
from recipes.errors import MidtrainError
from recipes.step_types import TrainStep
from recipes.storage import Json


def explain(workspace: Workspace, name: str, number: int) -> Json:
    step, *others = workspace.steps.named(name)
    if others:
        raise MidtrainError(f"'{name}' has seeds. Name one: {', '.join(one.name for one in (step, *others))}.")
    if not isinstance(step, TrainStep):
        raise MidtrainError(f"'{name}' is a soup, which reads no data.")
    if not 1 <= number <= step.settings.steps:
        raise MidtrainError(f"--step: '{name}' has steps 1 to {step.settings.steps}.")
    lineage = Lineage(workspace)
    refuse_changed(lineage, step)
    feed, sequences = Feed(lineage.feed_plan(step)), []
    for source, index in feed.draws(number):
        corpus = feed.readings[source].corpus
        documents = [
            corpus.describe(piece.document) | {"offset": piece.offset, "tokens": piece.length}
            for piece in feed.pieces(source, index)
        ]
        sequences.append({"source": source, "documents": documents})
    return {"stage": step.name, "step": number, "sequences": sequences}


def refuse_changed(lineage: Lineage, step: TrainStep) -> None:
    """A batch depends on the settings of the stage and of all before it."""
    for one in lineage.workspace.steps.needed_for([step.name]):
        if changes := changed_settings(lineage, one):
            raise MidtrainError(
                f"'{one.name}' was started with other settings ({'; '.join(changes)}). "
                "Give the recipe and the --set options that it ran with."
            )


def show_batch(batch: Json) -> None:
    rows = [
        [
            str(number),
            sequence["source"],
            repr(piece["id"])[1:-1],
            piece["place"],
            f"{piece['offset']}",
            f"{piece['tokens']}",
        ]
        for number, sequence in enumerate(batch["sequences"], 1)
        for piece in sequence["documents"]
    ]
    header = ["sequence", "source", "document", "found in", "from token", "tokens"]
    show_table(f"Step {batch['step']} of {batch['stage']}", header, rows, 4)
