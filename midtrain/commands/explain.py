"""`explain`: the documents in one step's batch."""

import contextlib
from dataclasses import replace

from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from data_prep.shards.spans import Spans
from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.console import echo, show_table
from midtrain.workdir.changes import changed_settings, is_finished
from midtrain.workdir.exposure import matches_by_source
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import mix_as_written, read_pin
from midtrain.workdir.staleness import changed_inputs
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.expand.runs import TrainRun


def explain(workspace: Workspace, name: str, number: int) -> Json:
    step, *others = workspace.steps.named(name)
    if others:
        raise MidtrainError(f"'{name}' has seeds. Name one: {', '.join(one.name for one in (step, *others))}.")
    if not isinstance(step, TrainRun):
        raise MidtrainError(f"'{name}' is a soup, which reads no data.")
    if not 1 <= number <= step.settings.steps:
        raise MidtrainError(f"--step: '{name}' has steps 1 to {step.settings.steps}.")
    lineage = Lineage(workspace)
    refuse_changed(lineage, step)
    feed, sequences = DataLoader(with_coming_skips(lineage, step)), []
    for source, index in feed.draws(number):
        corpus = feed.readings[source].corpus
        documents = [
            corpus.describe(piece.document) | {"offset": piece.offset, "tokens": piece.length}
            for piece in feed.pieces(source, index)
        ]
        sequences.append({"source": source, "documents": documents})
    return {"stage": step.name, "step": number, "sequences": sequences, "remarks": remarks_on(lineage, step)}


def with_coming_skips(lineage: Lineage, step: TrainRun) -> DataLoaderConfig:
    """The stage's plan, without the matches that `prepare` has found and the next `run` will skip."""
    workspace, plan = lineage.workspace, lineage.feed_plan(step)
    taken, skips = max(saved_steps(workspace.stage_folder(step.name)), default=0), dict(plan.skips)
    with contextlib.suppress(MidtrainError):
        for source, matches in () if is_finished(workspace, step) else matches_by_source(workspace, step.name):
            earlier = skips.get(source, {})
            skips[source] = earlier | {taken: earlier.get(taken, Spans.of()) | Spans.of(matches.starts, matches.ends)}
    return replace(plan, skips=skips)


def remarks_on(lineage: Lineage, step: TrainRun) -> list[str]:
    """A started stage is explained as it ran, whatever has changed since."""
    workspace, remarks = lineage.workspace, []
    if pin := read_pin(workspace, step.name):
        if pin.written_mix != mix_as_written(list(step.settings.mix)):
            remarks.append(f"This is the mix that '{step.name}' was started with. The recipe's has changed since.")
        remarks += [
            f"The files or settings of '{name}' have changed since. Its ids and places are those of that time."
            for name in changed_inputs(workspace, pin)
        ]
    return remarks


def refuse_changed(lineage: Lineage, step: TrainRun) -> None:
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
    for remark in batch["remarks"]:
        echo(f"Note: {remark}")
