"""`midtrain explain`: the documents in the batch of one optimizer step. It only reads."""

import contextlib
from dataclasses import replace
from typing import TypedDict

from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from data_prep.shards.spans import Spans
from midtrain.console import echo, show_table
from midtrain.workdir.definitions import changed_settings
from midtrain.workdir.exposure import matches_by_source
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_state import is_finished, last_saved_step
from midtrain.workdir.stage_record import read_stage_record
from midtrain.workdir.staleness import changed_inputs, run_changes
from midtrain.workdir.steering.history import rewind_in_words
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.expand.runs import TrainRun


class ExplainedSequence(TypedDict):
    source: str
    documents: list[Json]
    """What the shards know of each document, with the `offset` and the number of `tokens` that the sequence takes."""


class ExplainedBatch(TypedDict):
    """The output of `explain --json`."""

    stage: str
    step: int
    sequences: list[ExplainedSequence]
    remarks: list[str]


def explain(workspace: Workspace, name: str, step: int) -> ExplainedBatch:
    """The batch that the named run read, or will read, at a step that counts from 1."""
    run = workspace.runs.training_run(name)
    if not 1 <= step <= run.last_step:
        raise MidtrainError(f"--step: '{name}' has steps 1 to {run.last_step}.")
    lineage = Lineage(workspace)
    refuse_changed(lineage, run)
    loader = DataLoader(with_coming_skips(lineage, run))
    sequences = []
    for source, index in loader.draws(step):
        dataset = loader.samplers[source].dataset
        documents = [
            {**dataset.describe(span.document), "offset": span.offset, "tokens": span.length}
            for span in loader.pieces(source, index)
        ]
        sequences.append(ExplainedSequence(source=source, documents=documents))
    remarks = [*remarks_on_rewinds(workspace, run, step), *remarks_on_changes(lineage, run)]
    return ExplainedBatch(stage=run.name, step=step, sequences=sequences, remarks=remarks)


def with_coming_skips(lineage: Lineage, run: TrainRun) -> DataLoaderConfig:
    """The run's loader config, with the skips that its next start will add for matches that `prepare` has found."""
    workspace = lineage.workspace
    config = lineage.loader_config(run)
    if is_finished(workspace, run):
        return config
    step = last_saved_step(workspace, run)
    skips = dict(config.skips)
    # While the sources are not prepared for the present recipe, no match is known.
    with contextlib.suppress(MidtrainError):
        for source, matches in matches_by_source(workspace, run.name):
            earlier = skips.get(source, {})
            skips[source] = earlier | {step: earlier.get(step, Spans.of()) | Spans.of(matches.starts, matches.ends)}
    return replace(config, skips=skips)


def remarks_on_rewinds(workspace: Workspace, run: TrainRun, step: int) -> list[str]:
    """A note for each rewind that gave the step another batch than it had before."""
    record = read_stage_record(workspace, run.name)
    return [
        f"'{run.name}' was rewound {rewind_in_words(rewind)}. This is the step's batch since then."
        for rewind in (record.rewinds if record else [])
        if rewind.skipped_steps and rewind.skipped_steps[0][0] <= step
    ]


def remarks_on_changes(lineage: Lineage, run: TrainRun) -> list[str]:
    """Notes on what has changed since the run began. A started run is explained as it ran."""
    workspace = lineage.workspace
    if not (record := read_stage_record(workspace, run.name)):
        return []
    remarks = []
    if record.is_mix_rewritten(run):
        remarks.append(f"This is the mix that '{run.name}' was started with. The recipe's has changed since.")
    for source in changed_inputs(workspace, record):
        remarks.append(
            f"The files or settings of '{source}' have changed since. Its ids and places are those of that time."
        )
    if not remarks and (changes := run_changes(lineage, run)):
        remarks.append(f"This is '{run.name}' as it ran. It has changed since: {'; '.join(changes)}.")
    return remarks


def refuse_changed(lineage: Lineage, run: TrainRun) -> None:
    """Refuses changed settings of the run or of any ancestor, since its batches depend on them all."""
    for ancestor in lineage.workspace.runs.needed_for([run.name]):
        if changes := changed_settings(lineage, ancestor):
            raise MidtrainError(
                f"'{ancestor.name}' was started with other settings ({'; '.join(changes)}). "
                "Give the recipe and the --set options that it ran with."
            )


def show_batch(batch: ExplainedBatch) -> None:
    rows = []
    for number, sequence in enumerate(batch["sequences"], 1):
        for document in sequence["documents"]:
            # An id is text from the data, so its control characters are escaped.
            escaped_id = repr(document["id"])[1:-1]
            place = [document["place"], str(document["offset"]), str(document["tokens"])]
            rows.append([str(number), sequence["source"], escaped_id, *place])
    header = ["sequence", "source", "document", "found in", "from token", "tokens"]
    show_table(f"Step {batch['step']} of {batch['stage']}", header, rows, 4)
    for remark in batch["remarks"]:
        echo(f"Note: {remark}")
